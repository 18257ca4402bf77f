#include "kernels/cuda/self_test.h"

#include <math.h>
#include <stdlib.h>

#include "base/log.h"
#include "kernels/cuda/self_test_case.h"

static gl_matrix random_matrix(gl_cuda *cuda, gl_matrix matrix) {
    gl_device *device = &cuda->device;
    matrix.data = gl_cuda_scratch(cuda, device->matrix_bytes(device, &matrix), 1);
    for (uint32_t group = 0; matrix.data && group < matrix.groups; group++)
        device->randomize_matrix(device, &matrix, group, matrix.rows + group,
                                 0.1F * (float)(1 + group));
    return matrix;
}

enum { FP8_INPUTS = GL_DTYPE_COUNT };

/* Two experts meet gathered and dense rows, a full and a short tile, and more steps of k than the
 * ring has stages. `variant` is the weights' dtype, or FP8_INPUTS. */
static gl_self_test_result run_experts(gl_cuda *cuda, int variant) {
    enum { ROWS = 144, EXPERTS = 2, WIDTH = 640, INNER = 128 };
    gl_device *device = &cuda->device;
    bool rounded = variant == FP8_INPUTS;
    gl_dtype dtype = rounded ? GL_FP8 : (gl_dtype)variant;
    device->reserve(device,
                    &(gl_work_limits){.fp8_experts = rounded,
                                      .expert_rows = ROWS,
                                      .experts = EXPERTS,
                                      .top_k = 1,
                                      .width = WIDTH,
                                      .expert_width = INNER},
                    NULL);
    gl_matrix gate_up = random_matrix(
        cuda, (gl_matrix){EXPERTS, 2 * INNER, WIDTH, dtype, .gated = true, .fp8_inputs = rounded});
    gl_matrix down =
        random_matrix(cuda, (gl_matrix){EXPERTS, WIDTH, INNER, dtype, .fp8_inputs = rounded});
    gl_choice *staged = device->staging(device);
    for (int row = 0; row < ROWS; row++)
        staged[row] = (gl_choice){row % 9 == 0, 1.0F};
    gl_choice *choices = gl_cuda_scratch(cuda, ROWS, sizeof *choices);
    device->write(device, choices, staged, ROWS * sizeof *choices);
    gl_experts_op op = {.partials = gl_cuda_scratch(cuda, (size_t)ROWS * WIDTH, sizeof(float)),
                        .in = gl_self_test_random(cuda, GL_BF16, (size_t)ROWS * WIDTH),
                        .choices = choices,
                        .gate_up = &gate_up,
                        .down = &down,
                        .rows = ROWS,
                        .top_k = 1};
    device->experts(device, GL_STREAM_MAIN, &op);
    return (gl_self_test_result){op.partials, GL_F32, ROWS * WIDTH};
}

/* A tolerance bounds the error's root mean square, as a share of the result's. Hidden values that
 * are rounded to FP8 may land a step apart. */
static const struct {
    const char *name;
    gl_self_test_fn *run;
    int variant;
    double tolerance;
} tests[] = {
    {"products with BF16 weights", run_experts, GL_BF16, 0.01},
    {"products with INT8 weights", run_experts, GL_INT8, 0.01},
    {"products with FP8 weights", run_experts, GL_FP8, 0.01},
    {"products with FP8 weights and inputs", run_experts, FP8_INPUTS, 0.03},
    {"absorbed latent attention", gl_self_test_absorbed, 32, 0.01},
    {"expanded latent attention", gl_self_test_expanded, 2, 0.01},
    {"attention with heads of 64", gl_self_test_gqa, 64, 0.01},
    {"attention with heads of 128", gl_self_test_gqa, 128, 0.01},
    {"sparse attention with heads of 256", gl_self_test_gqa, 256, 0.01},
};

/* The test's device borrows the streams and staging buffers, and has scratch memory of its own.
 * Returns the result, which the caller frees, or NULL if `cuda` has failed. */
static float *run_test(gl_cuda *cuda, size_t test, bool wgmma, uint32_t *count) {
    gl_cuda own = *cuda;
    pthread_mutex_init(&own.failure_lock, NULL);
    own.allocations = NULL;
    own.allocation_count = 0;
    own.multiprocessors = 2;
    own.has_wgmma = wgmma;
    gl_device *device = &own.device;
    device->deterministic = false;
    gl_self_test_result result = tests[test].run(&own, tests[test].variant);
    void *staged = device->staging(device);
    device->download(device, GL_STREAM_MAIN, staged, result.values,
                     result.count * gl_dtype_size(result.dtype));
    gl_error failure;
    float *values = NULL;
    if (device->finish(device, GL_STREAM_MAIN, &failure) == GL_OK) {
        values = gl_alloc(result.count, sizeof *values);
        for (uint32_t i = 0; i < result.count; i++)
            values[i] = gl_load(staged, result.dtype, i);
        for (size_t i = 0; i < own.allocation_count; i++)
            cudaFree(own.allocations[i]);
    } else {
        gl_cuda_fail(cuda, &failure);
    }
    free((void *)own.allocations);
    pthread_mutex_destroy(&own.failure_lock);
    *count = result.count;
    return values;
}

/* A result of zeros gives NaN, and so fails as a NaN does. */
static double relative_error(const float *got, const float *wanted, uint32_t count) {
    double errors = 0, squares = 0;
    for (uint32_t i = 0; i < count; i++) {
        errors += ((double)got[i] - wanted[i]) * ((double)got[i] - wanted[i]);
        squares += (double)wanted[i] * wanted[i];
    }
    return sqrt(errors / squares);
}

static gl_status run_tests(gl_cuda *cuda, gl_error *err) {
    for (size_t test = 0; test < GL_COUNT(tests); test++) {
        uint32_t count = 0;
        /* Freed memory comes back as it was. In the other order, a kernel that stored nothing would
         * find the right results in their place. */
        float *got = run_test(cuda, test, true, &count);
        float *wanted = run_test(cuda, test, false, &count);
        double error = got && wanted ? relative_error(got, wanted, count) : NAN;
        free(wanted);
        free(got);
        /* A kernel that faults leaves the process no GPU to fall back on. */
        gl_error cause;
        if (gl_cuda_status(cuda, &cause) != GL_OK)
            return gl_fail(err, cause.status,
                           "the self-test of %s did not finish (%s); GRAMLINE_CUDA_WGMMA=0 does "
                           "without it and its kernels",
                           tests[test].name, cause.message);
        if (!(error <= tests[test].tolerance)) {
            gl_log("GPU %d fails the self-test of %s, with an error of %.2g; it will use slower "
                   "kernels, without wgmma",
                   cuda->ordinal, tests[test].name, error);
            cuda->has_wgmma = false;
        }
    }
    return GL_OK;
}

gl_status gl_cuda_settle_wgmma(gl_cuda *cuda, gl_error *err) {
    const char *wanted = getenv("GRAMLINE_CUDA_WGMMA");
    if (!wanted || !*wanted)
        wanted = "auto";
    if (strcmp(wanted, "auto") != 0 && strcmp(wanted, "0") != 0 && strcmp(wanted, "1") != 0)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "GRAMLINE_CUDA_WGMMA is \"%s\", but must be auto, 0 or 1", wanted);
    if (!cuda->has_wgmma || cuda->device.dtype != GL_BF16)
        return GL_OK;
    if (*wanted == '0')
        cuda->has_wgmma = false;
    else if (*wanted == 'a')
        GL_TRY(run_tests(cuda, err));
    /* Attention rounds otherwise without it. The coordinator refuses deterministic workers whose
     * devices have unlike names. */
    char *name = cuda->device.name;
    if (!cuda->has_wgmma && cuda->device.deterministic)
        strncat(name, " without wgmma", sizeof cuda->device.name - strlen(name) - 1);
    return GL_OK;
}
