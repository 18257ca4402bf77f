/* What the scheduler puts in each step: chunks of prompts, decoders, and the turns of calls. */
#include <math.h>

#include "base/memory.h"
#include "tests/coordinator/scheduler/world.h"
#include "tests/support/testing.h"

static void one_prompt_fills_the_pipeline_in_even_chunks(void **state) {
    (void)state;
    world *w = roomy_world(4, 1);
    submit(w, new_client(w, 0, 400, 1));
    for (int step = 0; step < 4; step++)
        assert_int_equal(post_step(w), 100);
    finish_world(w);
}

static void decoding_keeps_every_stage_evenly_busy(void **state) {
    (void)state;
    for (uint32_t sequences = 4; sequences <= 21; sequences++) {
        world *w = roomy_world(4, 1);
        for (uint32_t i = 0; i < sequences; i++)
            submit(w, new_client(w, i, 2, 50));
        for (int step = 0; step < 60; step++) {
            for (size_t rows; (rows = post_step(w)) > 0;)
                if (step > 12)
                    assert_in_range(rows, sequences / 4, GL_CEIL_DIV(sequences, 4));
            if (step > 12)
                assert_int_equal(gl_scheduler_steps_in_flight(w->scheduler), 4);
            complete_oldest_step(w);
        }
        finish_world(w);
    }
}

static void later_chunks_shrink_as_attention_grows(void **state) {
    (void)state;
    gl_attention_weights weights = {.key = 0.01};
    world *w = make_world((gl_scheduler_config){4, 1, 64, 512, 8, .attention = weights});
    submit(w, new_client(w, 0, 580, 1));
    double quarter = gl_chunk_cost(&weights, 0, 580) / 4;
    for (uint32_t step = 0, first = 0; step < 4; step++) {
        uint32_t rows = (uint32_t)post_step(w);
        assert_true(fabs(gl_chunk_cost(&weights, first, rows) - quarter) < 0.03 * quarter);
        first += rows;
    }
    finish_world(w);
}

static void queued_prompts_get_one_spare_step(void **state) {
    (void)state;
    world *w = roomy_world(2, 1);
    for (uint32_t i = 0; i < 16; i++)
        submit(w, new_client(w, i, 128, 1));
    for (int step = 0; step < 4; step++)
        assert_int_equal(post_step(w), step < 3 ? 256 : 0);
    finish_world(w);
}

static void a_prompt_is_spread_over_the_steps_of_many_decoders(void **state) {
    (void)state;
    for (uint32_t stages = 1; stages <= 2; stages++) {
        world *w = roomy_world(stages, 1);
        for (uint32_t i = 0; i < 24; i++)
            submit(w, new_client(w, i, 2, 50));
        for (int step = 0; step < 12; step++, complete_oldest_step(w))
            while (post_step(w) > 0)
                continue;
        submit(w, new_client(w, 99, 500, 1));
        /* One worker has no bubbles to avoid, so it fills its step. */
        assert_int_equal(post_step(w), stages == 1 ? 256 : 12 + 64);
        finish_world(w);
    }
}

/* Returns the most rows that a lane has in the step after `prompts` long ones join three that
 * decode, each in a lane of its own. */
static size_t fullest_lane_beside_decoders(uint32_t prompts) {
    world *w = roomy_world(1, 3);
    for (uint32_t i = 0; i < 3; i++)
        submit(w, new_client(w, i, 2, 50));
    post_step(w);
    complete_oldest_step(w);
    for (uint32_t i = 0; i < prompts; i++)
        submit(w, new_client(w, 10 + i, 500, 1));
    const gl_step_message *step = gl_scheduler_plan(w->scheduler);
    size_t most = 0;
    for (size_t lane = 0; lane < step->n_lanes; lane++) {
        size_t rows = 0;
        for (size_t i = 0; i < step->lanes[lane]->n_spans; i++)
            rows += step->lanes[lane]->spans[i]->n_tokens;
        most = GL_MAX(most, rows);
    }
    fake_grid_post(w->grid, step);
    finish_world(w);
    return most;
}

static void a_long_prompt_does_not_stall_the_lanes_that_decode(void **state) {
    (void)state;
    assert_int_equal(fullest_lane_beside_decoders(1), 1 + 64);
    /* A long step wastes little once most lanes can fill it. */
    assert_int_equal(fullest_lane_beside_decoders(2), 256);
}

static void lanes_share_the_sequences(void **state) {
    (void)state;
    world *w = roomy_world(1, 3);
    for (uint32_t i = 0; i < 12; i++)
        submit(w, new_client(w, i, 5, 2));
    assert_int_equal(post_step(w), 4 * 5);
    finish_world(w);
}

static void prompt_tokens_are_announced_once_before_their_step(void **state) {
    (void)state;
    world *w = make_world((gl_scheduler_config){1, 1, 64, 100, 8, .history = 3,
                                                .prefix_cache = true, .read_ahead = true});
    for (uint32_t i = 0; i < 4; i++)
        submit(w, new_client(w, i, 250, 1));
    uint32_t announced = 100, computed = 0; /* nothing comes before the first step */
    for (const gl_step_message *step; (step = gl_scheduler_plan(w->scheduler));
         complete_oldest_step(w)) {
        for (size_t i = 0; i < step->n_ahead; announced += step->ahead[i++]->n_tokens) {
            const gl_span_message *span = step->ahead[i];
            const int32_t *tokens = w->clients[announced / 250].tokens + announced % 250;
            assert_memory_equal(span->tokens, tokens, span->n_tokens * sizeof *tokens);
            assert_int_equal(span->n_history, GL_MIN(announced % 250, 3));
        }
        computed += 100;
        assert_int_equal(announced, GL_MIN(computed + 200, 1000));
        fake_grid_post(w->grid, step);
    }
    assert_int_equal(computed, 1000);
    finish_world(w);
}

/* Prompts of one token, so that each request is one row of a step. */
static client *submit_call(world *w, uint32_t count, uint32_t max_tokens) {
    client *first = w->clients + w->client_count;
    for (uint32_t i = 0; i < count; i++) {
        client *c = new_client(w, i, 1, max_tokens);
        c->asked.share = (gl_request_share){i, count > GL_SMALL_CALL_REQUESTS};
        submit(w, c);
    }
    return first;
}

static uint32_t count_ended(const client *first, uint32_t count) {
    uint32_t ended = 0;
    for (uint32_t i = 0; i < count; i++)
        ended += first[i].finish != GL_UNFINISHED;
    return ended;
}

static void run_steps(world *w, int steps) {
    for (; steps > 0; steps--) {
        post_step(w);
        complete_oldest_step(w);
    }
}

static void calls_take_turns_and_each_keeps_its_order(void **state) {
    (void)state;
    world *w = recurrent_world(1, 1, 1);
    const client *early = submit_call(w, 30, 1);
    run_steps(w, 5);
    const client *late = submit_call(w, 20, 1);
    for (uint32_t round = 1; round <= 20; round++) {
        run_steps(w, 2);
        assert_int_equal(count_ended(early, 5 + round), 5 + round);
        assert_int_equal(count_ended(late, round), round);
    }
    finish_world(w);
}

static void small_calls_displace_up_to_half_of_a_batch(void **state) {
    (void)state;
    for (int scarce = 0; scarce < 3; scarce++) { /* rows of a step, state slots or pages */
        world *w = make_world((gl_scheduler_config){.stages = 1,
                                                    .lanes = 1,
                                                    .max_batch_tokens = 64,
                                                    .max_sequences = scarce == 0 ? 8 : 32,
                                                    .state_slots = scarce == 1 ? 8 : 0,
                                                    .pages = scarce == 2 ? 8 : 64});
        const client *batch = submit_call(w, 20, 30);
        run_steps(w, 3);
        const client *small = submit_call(w, 6, 2);
        run_steps(w, 2);
        assert_int_equal(count_ended(small, 6), 4);
        assert_int_equal(batch[3].length, 1 + 5);
        assert_int_equal(batch[4].length, 1 + 3);
        run_steps(w, 2);
        assert_int_equal(count_ended(small, 6), 6);
        finish_world(w);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_prompt_fills_the_pipeline_in_even_chunks),
        cmocka_unit_test(decoding_keeps_every_stage_evenly_busy),
        cmocka_unit_test(later_chunks_shrink_as_attention_grows),
        cmocka_unit_test(queued_prompts_get_one_spare_step),
        cmocka_unit_test(a_prompt_is_spread_over_the_steps_of_many_decoders),
        cmocka_unit_test(a_long_prompt_does_not_stall_the_lanes_that_decode),
        cmocka_unit_test(lanes_share_the_sequences),
        cmocka_unit_test(prompt_tokens_are_announced_once_before_their_step),
        cmocka_unit_test(calls_take_turns_and_each_keeps_its_order),
        cmocka_unit_test(small_calls_displace_up_to_half_of_a_batch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
