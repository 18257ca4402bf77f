/* device.c: finds a worker's GPU, and opens and closes it. */
#include <stdio.h>
#include <stdlib.h>

#include "kernels/backends.h"
#include "kernels/cuda/blas.h"
#include "kernels/cuda/fusions.h"
#include "kernels/cuda/ops.h"
#include "kernels/cuda/self_test.h"
#include "kernels/sample_parts.h"

/* This limit on a wait holds until the worker's links bring their own. */
#define TIMEOUT_SECONDS 900.0

gl_status gl_cuda_count_gpus(uint32_t *count, gl_error *err) {
    int found = 0, driver = 0;
    cudaError_t result = cudaGetDeviceCount(&found);
    *count = result == cudaSuccess ? (uint32_t)found : 0;
    if (*count > 0)
        return GL_OK;
    cudaDriverGetVersion(&driver);
    if (result == cudaSuccess || result == cudaErrorNoDevice)
        gl_fail(err, GL_NOT_FOUND, "no GPU is visible; check CUDA_VISIBLE_DEVICES");
    else if (result == cudaErrorStubLibrary || (result == cudaErrorInsufficientDriver && !driver))
        gl_fail(err, GL_NOT_FOUND, "there is no NVIDIA driver for CUDA %d", CUDART_VERSION / 1000);
    else if (result == cudaErrorInsufficientDriver)
        gl_fail(err, GL_FAILED_PRECONDITION,
                "the NVIDIA driver is for CUDA %d.%d, but this build uses CUDA %d; update the "
                "driver, or build with its CUDA if that is 12 or later",
                driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    else
        gl_fail(err, GL_FAILED_PRECONDITION, "CUDA does not start (%s)",
                cudaGetErrorString(result));
    return err->status;
}

/* Workers that come to the same GPU by mistake find that out later, by its UUID. */
static gl_status choose_gpu(gl_cuda *cuda, const gl_device_options *options, int *capability,
                            gl_error *err) {
    uint32_t count = 0;
    gl_status counted = gl_cuda_count_gpus(&count, err);
    if (count == 0)
        return counted;
    const char *share = getenv("GRAMLINE_SHARE_GPU");
    bool may_share = share && strcmp(share, "1") == 0;
    cuda->ordinal = (int)(options->host_rank % count);
    cuda->sharers = may_share ? GL_CEIL_DIV(GL_MAX(options->host_workers, 1), count) : 1;

    struct cudaDeviceProp gpu;
    if (!gl_cuda_check(cuda, cudaGetDeviceProperties(&gpu, cuda->ordinal), "describing itself") ||
        !gl_cuda_check(cuda, cudaSetDevice(cuda->ordinal), "starting"))
        return gl_cuda_status(cuda, err);
    if (gpu.major < 8)
        return gl_fail(err, GL_FAILED_PRECONDITION,
                       "%s has compute capability %d.%d, but 8.0 is needed", gpu.name, gpu.major,
                       gpu.minor);
    snprintf(cuda->device.name, sizeof cuda->device.name, "%.95s", gpu.name);
    cuda->device.gpu = (gl_gpu_identity){.visible = count, .shared = cuda->sharers > 1};
    memcpy(cuda->device.gpu.uuid, gpu.uuid.bytes, sizeof gpu.uuid.bytes);
    *capability = gpu.major * 10 + gpu.minor;
    cuda->multiprocessors = (uint32_t)gpu.multiProcessorCount;
    cuda->shared_bytes = gpu.sharedMemPerBlockOptin;
    return GL_OK;
}

static gl_status start_gpu(gl_cuda *cuda, const gl_device_options *options, gl_error *err) {
    int capability = 0;
    GL_TRY(choose_gpu(cuda, options, &capability, err));
    gl_cuda_streams_open(cuda);
    gl_cuda_memory_open(cuda);
    GL_TRY(gl_cuda_status(cuda, err));
    gl_cuda_find_target(cuda);
    gl_error cause;
    if (gl_cuda_status(cuda, &cause) != GL_OK)
        return gl_fail(err, GL_FAILED_PRECONDITION,
                       "%s cannot run this build's kernels (%s); build them with "
                       "-DCMAKE_CUDA_ARCHITECTURES=%d",
                       cuda->device.name, cause.message, capability);
    gl_blas_open(cuda);
    GL_TRY(gl_cuda_status(cuda, err));
    return gl_cuda_settle_wgmma(cuda, err);
}

static gl_status reserve(gl_device *device, const gl_work_limits *limits, gl_error *err) {
    gl_cuda *cuda = gl_cuda_of(device);
    cuda->limits = *limits;
    gl_cuda_reserve_products(cuda);
    cuda->unpenalized_logits =
        gl_cuda_scratch(cuda, gl_sample_scratch_floats(limits), sizeof(float));
    gl_cuda_reserve_experts(cuda);
    gl_cuda_reserve_attention(cuda);
    gl_cuda_reserve_gqa(cuda);
    gl_cuda_reserve_delta(cuda);
    return gl_cuda_status(cuda, err);
}

static void free_resources(void *cuda) {
    gl_blas_close(cuda);
    gl_cuda_memory_close(cuda);
    gl_cuda_streams_close(cuda);
}

/* Freeing waits for the GPU's kernels. If one is stuck, the end of the process frees instead. */
static void close_device(gl_device *device) {
    gl_cuda *cuda = gl_cuda_of(device);
    if (!gl_cuda_run_within(cuda, gl_cuda_closing_seconds(cuda), free_resources, cuda))
        return;
    pthread_mutex_destroy(&cuda->failure_lock);
    free(cuda);
}

/* The variable is for timing the fusions against the operations that they stand for. */
static const gl_fusions *choose_fusions(void) {
#define LIST(name) .name = gl_cuda_fuse_##name,
    static const gl_fusions all = {GL_FUSIONS(LIST)};
    const char *wanted = getenv("GRAMLINE_CUDA_FUSIONS");
    return wanted && strcmp(wanted, "0") == 0 ? NULL : &all;
}

gl_status gl_cuda_open(const gl_device_options *options, gl_device **out, gl_error *err) {
    gl_cuda *cuda = gl_alloc(1, sizeof *cuda);
    pthread_mutex_init(&cuda->failure_lock, NULL);
    cuda->timeout_seconds = TIMEOUT_SECONDS;
    cuda->device = (gl_device){
        .kind = GL_DEVICE_CUDA,
        .dtype = options->dtype,
        .deterministic = options->deterministic,
        .close = close_device,
        .measure = gl_cuda_measure,
        .reserve = reserve,
        .randomize = gl_cuda_randomize,
        .randomize_matrix = gl_cuda_randomize_matrix,
        .fusions = choose_fusions(),
    };
#define INSTALL(name) cuda->device.name = gl_cuda_##name;
    GL_OPERATIONS(INSTALL)
    gl_status status = start_gpu(cuda, options, err);
    *out = status == GL_OK ? &cuda->device : NULL;
    if (status != GL_OK)
        close_device(&cuda->device);
    return status;
}
