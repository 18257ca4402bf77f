/* Deterministic attention gives the same bits on emulated GPUs of any size. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "kernels/cuda/context.h"
#include "tests/kernels/cases.h"
#include "tests/kernels/judge.h"

/* GRAMLINE_EMU_SMS is read once in a process, so this sets what the back end would learn from it.
 */
static void run_on(trial *t, uint32_t multiprocessors, case_fn *run, const void *parameters) {
    gl_device_options options = {.kind = GL_DEVICE_CUDA, .dtype = GL_BF16, .deterministic = true};
    gl_device *device = NULL;
    gl_error err;
    assert_int_equal(gl_device_open(&options, &device, &err), GL_OK);
    gl_cuda_of(device)->multiprocessors = multiprocessors;
    trial_run(t, device, TRIAL_WHOLE, run, parameters);
}

static void check_sizes(case_fn *run, const void *parameters) {
    static const uint32_t sizes[] = {5, 132};
    trial alone, other;
    run_on(&alone, 1, run, parameters);
    for (size_t i = 0; i < GL_COUNT(sizes); i++) {
        run_on(&other, sizes[i], run, parameters);
        compare_trials(&other, &alone, true);
        assert_string_equal(other.fault, "");
        trial_free(&other);
    }
    trial_free(&alone);
}

static void latent(void **state) {
    (void)state;
    check_sizes(run_mla_attend,
                &(mla_case){.shape = {2, 64, 512, 128, 64, 128}, .spans = {{511, 2}, {3, 1}}});
}

static void grouped(void **state) {
    (void)state;
    check_sizes(run_gqa, &(gqa_case){.shape = {4, 2, 64}, .turned = 2, .rows = 3, .context = 900});
}

static void sparse(void **state) {
    (void)state;
    check_sizes(run_gqa, &(gqa_case){.shape = {2, 1, 64},
                                     .turned = 2,
                                     .block_tokens = 4,
                                     .most_blocks = 150,
                                     .spans = {{900, 3}}});
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(latent), cmocka_unit_test(grouped),
                                       cmocka_unit_test(sparse)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
