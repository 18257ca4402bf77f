/* The arithmetic of bench, on recordings whose answers are worked out by hand. */
#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "launch/bench/measure/roofline.h"
#include "launch/bench/report/svg.h"
#include "model/cost/rates.h"
#include "tests/support/expect.h"

#define assert_near(value, expected, bound)                                                        \
    do {                                                                                           \
        if (!(fabs((value) - (expected)) <= (bound)))                                              \
            fail_msg("%s is %g, not %g", #value, (double)(value), (double)(expected));             \
    } while (0)
#define assert_about(value, expected) assert_near(value, expected, 1e-6)

/* Its tokens come one at a time, `gap` apart. */
static void add_request(gl_recording *recording, uint32_t request, double sent, double first,
                        double gap, gl_token_counts tokens) {
    gl_record_sent(recording, request, sent);
    for (uint32_t i = 0; i < tokens.output; i++)
        gl_record_tokens(recording, request, 1, first + i * gap);
    gl_record_end(recording, request, tokens.prompt, tokens.cached, NULL,
                  first + (tokens.output - 1) * gap);
}

/* The first gets its tokens at 1, 2, 3 and 4 s, the second at 2, 4 and 6 s, and the third fails. */
static gl_recording one_batch(void) {
    gl_recording recording = gl_recording_create(3, (gl_grid){1, 1, 1});
    recording.all_at_once = true;
    add_request(&recording, 0, 0, 1, 1, (gl_token_counts){.prompt = 10, .output = 4});
    add_request(&recording, 1, 0, 2, 2, (gl_token_counts){.prompt = 40, .output = 3, .cached = 32});
    gl_record_tokens(&recording, 2, 3, 9);
    gl_record_end(&recording, 2, 5, 0, &(gl_error){GL_INTERNAL, "broken"}, 9);
    return recording;
}

static void a_batch_parts_into_phases(void **state) {
    (void)state;
    gl_recording recording = one_batch();
    gl_figures figures = gl_figures_of(&recording);
    assert_int_equal(figures.failed, 1);
    assert_string_equal(recording.first_failure.message, "request 3: broken");
    assert_about(gl_phase_rate(figures.prefill), 18 / 2.0);
    assert_about(gl_phase_rate(figures.decode), 4 / 4.0);
    assert_about(gl_phase_rate(figures.total), (18 + 7) / 6.0);
    assert_about(gl_window_rate(&figures.whole), 7 / 6.0);
    assert_about(figures.first_token.median, 1);
    assert_about(figures.first_token.p99, 2);
    assert_int_equal(figures.between_tokens.count, 5);
    assert_about(figures.between_tokens.median, 1);
    assert_about(figures.between_tokens.p99, 2);
    assert_null(figures.steady.stages);
    gl_figures_free(&figures);
    gl_recording_free(&recording);
}

/* A step reads 100 bytes and does 10 flops a token. */
static gl_status count_step(gl_bench_target *target, const gl_step_limit_request *request,
                            gl_step_limit *limit, gl_error *err) {
    (void)target, (void)err;
    *limit = (gl_step_limit){.bytes = 100};
    for (size_t i = 0; i < request->n_spans; i++)
        limit->flops += 10.0 * request->spans[i]->sequences * request->spans[i]->tokens;
    limit->seconds =
        fmax(limit->bytes / request->peaks->bytes_per_second, limit->flops / request->peaks->flops);
    return GL_OK;
}

static gl_figures with_limits(const gl_recording *recording) {
    gl_figures figures = gl_figures_of(recording);
    gl_error err;
    assert_int_equal(gl_figures_add_limits(&figures, recording,
                                           &(gl_bench_target){.step_limit = count_step},
                                           (gl_peaks){.bytes_per_second = 200, .flops = 120}, &err),
                     GL_OK);
    return figures;
}

static void shares_count_only_the_work_needed(void **state) {
    (void)state;
    gl_recording recording = one_batch();
    gl_figures figures = with_limits(&recording);
    /* One step of 18 tokens, then two steps of two. */
    assert_about(figures.prefill.limit_share, 1.5 / 2);
    assert_about(figures.prefill.bandwidth_share, 0.5 / 2);
    assert_about(figures.decode.limit_share, 1.0 / 4);
    assert_about(figures.decode.arithmetic_share, 40.0 / 120 / 4);
    assert_about(figures.total.limit_share, 2.5 / 6);
    gl_figures_free(&figures);
    gl_recording_free(&recording);
}

static void a_steady_load_leaves_out_both_ends(void **state) {
    (void)state;
    gl_recording recording = gl_recording_create(4, (gl_grid){1, 1, 1});
    for (uint32_t i = 0; i < 4; i++)
        add_request(&recording, i, 3 * i, 3 * i + 1, 1, (gl_token_counts){4, 3, 0});
    gl_figures figures = with_limits(&recording);
    assert_about(figures.steady.time.from, 3);
    assert_about(figures.steady.time.to, 9);
    assert_about(figures.steady.output_tokens, 6);
    assert_about(figures.first_token.p99, 1);
    assert_about(figures.prefill.tokens, 0);
    /* Eight steps, each of which decodes one token and takes two of a prompt along. */
    assert_about(figures.total.limit_share, 8 * 0.5 / 12);
    assert_about(figures.total.arithmetic_share, 8 * 30.0 / 120 / 12);
    gl_figures_free(&figures);
    gl_recording_free(&recording);
}

static void tokens_that_come_together_share_their_gap(void **state) {
    (void)state;
    gl_recording recording = gl_recording_create(2, (gl_grid){1, 1, 1});
    gl_record_tokens(&recording, 0, 1, 1);
    gl_record_tokens(&recording, 1, 2, 1);
    gl_record_tokens(&recording, 0, 0, 2);
    for (int update = 0; update < 2; update++) {
        gl_record_tokens(&recording, 0, 2, 3);
        gl_record_tokens(&recording, 1, 1, 3);
    }
    for (uint32_t request = 0; request < 2; request++)
        gl_record_end(&recording, request, 1, 0, NULL, 3);
    gl_figures figures = gl_figures_of(&recording);
    assert_int_equal(figures.between_tokens.count, 7);
    assert_about(figures.between_tokens.median, 0.5);
    assert_about(figures.between_tokens.p99, 1);
    gl_figures_free(&figures);
    gl_recording_free(&recording);
}

static void percentiles_go_by_rank(void **state) {
    (void)state;
    double values[200];
    for (int i = 0; i < 200; i++)
        values[i] = 200 - i;
    assert_about(gl_percentile(values, 200, 50), 100);
    assert_about(gl_percentile(values, 200, 99), 198);
    assert_about(gl_percentile(values, 1, 99), 1);
}

static void assert_shares(gl_time_shares shares, gl_time_shares expected) {
    for (gl_activity activity = 0; activity < GL_ACTIVITIES; activity++)
        assert_about(shares.of[activity], expected.of[activity]);
}

/* The first stage's lanes compute for 4 and 2 s, and both end at 6 s. The second's have waited
 * since the start, have their input at 7 s, and compute until 10 s. */
static void waiting_for_a_sender_is_idle(void **state) {
    (void)state;
    gl_recording recording = gl_recording_create(0, (gl_grid){2, 2, 1});
    gl_record_step(&recording, 0,
                   &(gl_step_time){.table = 1, .compute = 4, .exchange = 1, .send = 1});
    gl_record_step(&recording, 1, &(gl_step_time){.table = 1, .compute = 2, .exchange = 3});
    for (uint32_t rank = 2; rank < 4; rank++)
        gl_record_step(&recording, rank, &(gl_step_time){.receive = 7, .compute = 3});
    gl_time_shares shares[2];
    gl_stage_shares(&recording, 0, (gl_interval){0, 10}, shares, 1);
    assert_shares(shares[0], (gl_time_shares){{0.3, 0.1, 0.1, 0.1, 0.4}});
    gl_stage_shares(&recording, 1, (gl_interval){5, 9}, shares, 2);
    assert_shares(shares[0], (gl_time_shares){{[GL_COMMUNICATING] = 0.5, [GL_IDLE] = 0.5}});
    assert_shares(shares[1], (gl_time_shares){{[GL_COMPUTING] = 1}});
    gl_recording_free(&recording);
}

static void steps_that_were_lost_are_not_idle(void **state) {
    (void)state;
    gl_recording recording = gl_recording_create(1, (gl_grid){1, 1, 1});
    add_request(&recording, 0, 0, 10, 0, (gl_token_counts){1, 1, 0});
    gl_record_step(&recording, 0, &(gl_step_time){.began = 6, .compute = 3});
    recording.steps_lost = 2;
    gl_figures figures = gl_figures_of(&recording);
    assert_int_equal(figures.steps, 3);
    assert_about(figures.whole.mean.of[GL_IDLE], 0.25);
    gl_figures_free(&figures);
    gl_recording_free(&recording);
}

static void another_hosts_clock_is_shifted(void **state) {
    (void)state;
    assert_about(gl_clock_offset(10.5, 10, 11), 0);
    assert_about(gl_clock_offset(500, 10, 11), -490);
}

static void arrivals_are_poisson_and_lengths_are_spread(void **state) {
    (void)state;
    enum { COUNT = 10000 };
    gl_bench_case shape = {10, 100, .spread = 50, .requests = COUNT, .rate = 4};
    gl_request_source source = {.vocab = 1000};
    gl_workload first = gl_workload_make(&source, &shape),
                again = gl_workload_make(&source, &shape);
    double long_gaps = 0, outputs = 0;
    int32_t least = INT32_MAX, most = 0;
    for (uint32_t i = 1; i < COUNT; i++) {
        int32_t output = first.list.requests[i]->max_tokens;
        long_gaps += first.arrivals[i] - first.arrivals[i - 1] > 0.25;
        outputs += output;
        least = GL_MIN(least, output);
        most = GL_MAX(most, output);
        assert_int_equal(again.list.requests[i]->max_tokens, output);
        assert_memory_not_equal(first.list.requests[i]->prompt_ids,
                                again.list.requests[i]->prompt_ids, 5 * sizeof(int32_t));
    }
    assert_near(first.arrivals[COUNT - 1] / COUNT, 0.25, 0.01);
    assert_near(long_gaps / COUNT, exp(-1), 0.02);
    assert_near(outputs / COUNT, 100, 1);
    assert_true(least == 50 && most == 150);
    assert_int_equal(gl_bench_case_longest(&shape), 15 + 150);
    gl_workload_free(&first);
    gl_workload_free(&again);
}

static void a_rate_curve_is_flat_then_bent_then_proportional(void **state) {
    (void)state;
    gl_rate_curve curve = {2, {2, 4}, {1, 3}};
    assert_about(gl_curve_seconds(&curve, 10, 10), 10);
    assert_about(gl_curve_seconds(&curve, 10, 30), 20);
    assert_about(gl_curve_seconds(&curve, 10, 80), 60);
}

static void any_bytes_are_escaped(void **state) {
    (void)state;
    char *text;
    size_t size;
    FILE *stream = open_memstream(&text, &size);
    gl_write_escaped(stream, "<a b='&'>\"\x01\xff\xc3\xa9\xc3");
    fclose(stream);
    assert_string_equal(text, "&#60;a b=&#39;&#38;&#39;&#62;&#34;&#xFFFD;&#xFFFD;\xc3\xa9&#xFFFD;");
    free(text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_batch_parts_into_phases),
        cmocka_unit_test(shares_count_only_the_work_needed),
        cmocka_unit_test(a_steady_load_leaves_out_both_ends),
        cmocka_unit_test(tokens_that_come_together_share_their_gap),
        cmocka_unit_test(percentiles_go_by_rank),
        cmocka_unit_test(waiting_for_a_sender_is_idle),
        cmocka_unit_test(steps_that_were_lost_are_not_idle),
        cmocka_unit_test(another_hosts_clock_is_shifted),
        cmocka_unit_test(arrivals_are_poisson_and_lengths_are_spread),
        cmocka_unit_test(a_rate_curve_is_flat_then_bent_then_proportional),
        cmocka_unit_test(any_bytes_are_escaped),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
