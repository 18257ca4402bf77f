/* test_judge.c: the kernel table must be able to fail. Each test plants a fault in the reference.
 */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "kernels/reference/reference.h"
#include "tests/kernels/judge.h"

typedef enum { NONE, NOT_A_NUMBER, OVERRUN, UNDERRUN, LAST_ROW, INPUT, BATCH_BITS, STALE } fault;

static fault planted;
static unsigned calls;

static void faulty_matmul(gl_device *device, gl_stream stream, const gl_matmul_op *given) {
    gl_matmul_op op = *given;
    float *out = op.out;
    op.rows -= planted == LAST_ROW;
    if (planted == STALE && calls++ > 0)
        return;
    gl_reference_matmul(device, stream, &op);
    if (planted == NOT_A_NUMBER)
        out[3] = NAN;
    if (planted == OVERRUN)
        out[(size_t)op.rows * op.matrix->rows] = 0;
    if (planted == UNDERRUN)
        out[-1] = 0;
    if (planted == INPUT)
        *(char *)op.in ^= 1;
    if (planted == BATCH_BITS && op.rows == 1)
        out[0] = nextafterf(out[0], INFINITY);
}

/* Reads the last key of a page in place of the first key of the next. */
static void faulty_attend(gl_device *device, gl_stream stream, const gl_mla_attend_op *op) {
    size_t slot = (op->cache.shape.kv_rank + op->cache.shape.rope_dim) * sizeof(gl_bf16);
    char *slots = op->cache.slots, kept[2048];
    char *lost = slots + slot * GL_PAGE_TOKENS * op->batch.pages[16];
    memcpy(kept, lost, slot);
    memcpy(lost, slots + slot * (GL_PAGE_TOKENS * (op->batch.pages[15] + 1) - 1), slot);
    gl_reference_mla_attend(device, stream, op);
    memcpy(lost, kept, slot);
}

static void expect_fault(const char *words, trial_variant variant, case_fn *run,
                         const void *parameters) {
    gl_device_options options = {.kind = GL_DEVICE_REFERENCE, .deterministic = true};
    gl_device *sound, *faulty;
    gl_error err;
    trial_must(gl_device_open(&options, &sound, &err), &err);
    trial_must(gl_device_open(&options, &faulty, &err), &err);
    faulty->matmul = faulty_matmul;
    faulty->mla_attend = faulty_attend;
    trial want, got;
    trial_run(&want, sound, TRIAL_WHOLE, run, parameters);
    trial_run(&got, faulty, variant, run, parameters);
    compare_trials(&got, &want, variant == TRIAL_SPLIT);
    trial_free(&want);
    trial_free(&got);
    if (words ? !strstr(got.fault, words) : got.fault[0] != '\0')
        fail_msg("the verdict was \"%s\"", got.fault);
}

static void faults_in_a_product_are_named(void **state) {
    static const struct {
        fault planted;
        trial_variant variant;
        const char *words;
    } rows[] = {
        {NONE, TRIAL_WHOLE, NULL},
        {NONE, TRIAL_SPLIT, NULL},
        {NONE, TRIAL_REPLAY, NULL},
        {NOT_A_NUMBER, TRIAL_WHOLE, "out[0][3] is nan"},
        {OVERRUN, TRIAL_WHOLE, "wrote past the end"},
        {UNDERRUN, TRIAL_WHOLE, "wrote before"},
        {LAST_ROW, TRIAL_WHOLE, "7 of 35 wrong, from [4][0]"},
        {INPUT, TRIAL_WHOLE, "which is an input"},
        {BATCH_BITS, TRIAL_SPLIT, "tolerance 0;"},
        {STALE, TRIAL_REPLAY, "35 of 35 wrong"},
    };
    for (size_t i = 0; i < GL_COUNT(rows); i++) {
        planted = rows[i].planted;
        expect_fault(rows[i].words, rows[i].variant, run_matmul,
                     &(matmul_case){.rows = 5, .outs = 7, .cols = 9, .epilogue = GL_STORE_F32});
    }
}

static void one_lost_key_in_a_thousand_shows_in_bf16(void **state) {
    mla_case decode = {.shape = {32, 1536, 512, 128, 64, 128}, .rows = 1, .context = 1000};
    expect_fault("out[0]", TRIAL_WHOLE, run_mla_attend, &decode);
}

/* Runs one FP8 expert. `parameters` says whether it rounds its hidden values, as it should. */
static void run_fp8_expert(trial *t, const void *parameters) {
    enum { ROWS = 8, WIDTH = 128 };
    gl_matrix gate_up = {1, 2 * WIDTH, WIDTH, GL_FP8, .gated = true, .fp8_inputs = true};
    gl_matrix down = {1, WIDTH, WIDTH, GL_FP8, .fp8_inputs = *(const bool *)parameters};
    gate_up = trial_matrix(t, gate_up, 1, false);
    down = trial_matrix(t, down, 2, false);
    gl_choice choices[ROWS];
    for (size_t r = 0; r < ROWS; r++)
        choices[r] = (gl_choice){0, 1};
    double *sums = trial_add_fp8_experts_record(t, "sums", ROWS, WIDTH);
    const void *in = trial_random_input(t, t->act, (size_t)ROWS * WIDTH, 2);
    t->device->experts(t->device, GL_STREAM_MAIN,
                       &(gl_experts_op){sums, in, choices, &gate_up, &down, ROWS, .top_k = 1});
}

/* The faulty device passes for a GPU, which has the looser tolerance. */
static void unrounded_hidden_values_show_in_the_median(void **state) {
    gl_device_options options = {.kind = GL_DEVICE_REFERENCE, .deterministic = true};
    gl_device *sound, *faulty;
    gl_error err;
    trial_must(gl_device_open(&options, &sound, &err), &err);
    trial_must(gl_device_open(&options, &faulty, &err), &err);
    faulty->kind = GL_DEVICE_CUDA;
    trial want, got;
    trial_run(&want, sound, TRIAL_WHOLE, run_fp8_expert, &(bool){true});
    trial_run(&got, faulty, TRIAL_WHOLE, run_fp8_expert, &(bool){false});
    compare_trials(&got, &want, false);
    trial_free(&want);
    trial_free(&got);
    if (!strstr(got.fault, "the median error"))
        fail_msg("the verdict was \"%s\"", got.fault);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(faults_in_a_product_are_named),
        cmocka_unit_test(one_lost_key_in_a_thousand_shows_in_bf16),
        cmocka_unit_test(unrounded_hidden_values_show_in_the_median),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
