/* The planner's estimate of scratch memory, against what an emulated H100 is asked for. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "kernels/scratch.h"

enum { SLACK = 256 << 10 };

static uint64_t bytes_reserved(const gl_device_options *options, const gl_work_limits *limits) {
    gl_device *device = NULL;
    gl_error err;
    assert_int_equal(gl_device_open(options, &device, &err), GL_OK);
    uint64_t before = device->free_bytes(device);
    assert_int_equal(device->reserve(device, limits, &err), GL_OK);
    uint64_t after = device->free_bytes(device);
    device->close(device);
    return before - after;
}

/* What `open` takes is left out of both sides. */
static void check_limits(gl_work_limits limits) {
    for (int mode = 0; mode < 3; mode++) {
        gl_device_options options = {.kind = GL_DEVICE_CUDA,
                                     .dtype = mode == 2 ? GL_F32 : GL_BF16,
                                     .deterministic = mode == 1};
        uint64_t estimate = gl_estimate_scratch(&options, &limits) -
                            gl_estimate_scratch(&options, &(gl_work_limits){0});
        uint64_t reserved = bytes_reserved(&options, &limits);
        assert_in_range(estimate + SLACK, reserved, reserved + 2 * SLACK);
    }
}

static void split_keys(void **state) {
    (void)state;
    check_limits((gl_work_limits){.rows = 2048, .context = 8192, .gqa = {9, 3, 64}});
    check_limits((gl_work_limits){.rows = 2048, .context = 8192, .gqa = {24, 2, 256}});
    gl_mla_shape lite = {32, 1536, 512, 128, 64, 128};
    check_limits((gl_work_limits){.rows = 512, .context = 1000, .mla = lite});
    check_limits((gl_work_limits){.rows = 4096, .context = 262144, .mla = lite});
}

static void indexer(void **state) {
    (void)state;
    check_limits((gl_work_limits){.rows = 512, .context = 8192, .index = {4, 128, 4, 512}});
    check_limits((gl_work_limits){.rows = 8192, .context = 262144, .index = {4, 128, 4, 512}});
}

static void chunks(void **state) {
    (void)state;
    check_limits((gl_work_limits){.rows = 256, .delta = {16, 48, 128, 128}});
    check_limits((gl_work_limits){.rows = 8192, .delta = {16, 48, 128, 128}});
    check_limits((gl_work_limits){.rows = 8192, .delta = {16, 48, 64, 64}});
}

static void rounded_inputs(void **state) {
    (void)state;
    check_limits((gl_work_limits){.rows = 8192, .fp8_cols = 6144});
    check_limits((gl_work_limits){.fp8_experts = true,
                                  .expert_rows = 4096,
                                  .top_k = 12,
                                  .width = 3072,
                                  .expert_width = 1024});
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(split_keys), cmocka_unit_test(indexer),
                                       cmocka_unit_test(chunks), cmocka_unit_test(rounded_inputs)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
