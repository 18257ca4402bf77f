/* Sampling options reach a worker as bytes, so it must check their size before it reads them. */
#include "kernels/sampling_params.h"
#include "tests/support/testing.h"
#include "worker/context.h"

static gl_status check_params_of_size(size_t size) {
    uint8_t bytes[sizeof(gl_sampling_params) + 1] = {0};
    gl_sampling_message sampling = {.params = {size, bytes}};
    gl_span_message span = {
        .n_tokens = 1, .tokens = &(int32_t){0}, .n_pages = 1, .sampling = &sampling};
    gl_lane_message lane = {.n_spans = 1, .spans = (gl_span_message *[]){&span}};
    gl_step_message step = {.n_lanes = 1, .lanes = (gl_lane_message *[]){&lane}};
    gl_worker_context ctx = {.model = &(gl_model){.info.vocab = 4},
                             .setup = &(gl_setup_message){.max_sequences = 1, .max_context = 4},
                             .plan = {.lanes = 1, .rows = 1}};
    return gl_context_check_step(&ctx, &step, &(gl_error){0});
}

static void only_whole_params_are_accepted(void **state) {
    (void)state;
    assert_int_equal(check_params_of_size(sizeof(gl_sampling_params)), GL_OK);
    assert_int_equal(check_params_of_size(0), GL_INTERNAL);
    assert_int_equal(check_params_of_size(sizeof(gl_sampling_params) - 1), GL_INTERNAL);
    assert_int_equal(check_params_of_size(sizeof(gl_sampling_params) + 1), GL_INTERNAL);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(only_whole_params_are_accepted)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
