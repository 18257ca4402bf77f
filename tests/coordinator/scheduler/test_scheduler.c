/* Every request ends rightly, under random loads, failed workers and bad results. */
#include <math.h>

#include "base/memory.h"
#include "base/random.h"
#include "tests/coordinator/scheduler/world.h"
#include "tests/support/testing.h"

enum { SEEDS = 200, MOST_TOKENS = 200 };

static uint32_t below(uint64_t *dice, uint32_t limit) {
    return (uint32_t)(gl_random(++*dice, 0) % limit);
}

static void submit_at_random(world *w, uint64_t *dice, double now) {
    uint32_t room = GL_MIN(w->config.pages * GL_PAGE_TOKENS, MOST_TOKENS);
    uint32_t prompt_length = 1 + below(dice, room);
    if (below(dice, 3) == 0)
        prompt_length = GL_MAX(prompt_length / GL_PAGE_TOKENS * GL_PAGE_TOKENS, 1);
    uint32_t max_tokens = below(dice, 6) ? below(dice, room - prompt_length + 1) : 0;
    client *c = new_client(w, below(dice, 3), prompt_length, max_tokens);
    if (below(dice, 2))
        c->tokens[below(dice, prompt_length)] = (int32_t)below(dice, FAKE_VOCAB);
    c->asked.logprobs = (int32_t)below(dice, 4) - 1;
    c->asked.prompt_logprobs = below(dice, 4) ? GL_NO_LOGPROBS : (int32_t)below(dice, 3);
    c->asked.sampling.repetition_penalty = below(dice, 4) ? 1 : 2;
    c->asked.sampling.frequency_penalty = below(dice, 4) ? 0 : 1;
    c->asked.sampling.min_p = (float)below(dice, 3) / 2.1F;
    c->asked.min_tokens = below(dice, 4) ? 0 : below(dice, max_tokens + 1);
    c->asked.lora = below(dice, 4) ? 0 : below(dice, 3);
    c->stop_token = (int32_t)below(dice, 4 * FAKE_VOCAB);
    c->asked.share = (gl_request_share){.ahead = below(dice, 6), .bulk = below(dice, 3) > 0};
    c->deadline = below(dice, 8) ? 0 : now + below(dice, 500);
    submit(w, c);
}

static void cancel_at_random(world *w, uint64_t *dice) {
    uint64_t numbers[2] = {below(dice, w->client_count), below(dice, w->client_count)};
    gl_scheduler_cancel(w->scheduler, numbers, GL_COUNT(numbers));
    for (size_t i = 0; i < GL_COUNT(numbers); i++) {
        w->clients[numbers[i]].cancelled = true;
        assert_int_not_equal(w->clients[numbers[i]].finish, GL_UNFINISHED);
    }
}

static void check_failures(const world *w, double now, double next_deadline) {
    for (const client *c = w->clients; c < w->clients + w->client_count; c++) {
        if (c->deadline != 0 && c->finish == GL_UNFINISHED)
            assert_true(now < next_deadline && next_deadline <= c->deadline);
        assert_true(c->error == GL_OK || (c->error == GL_CANCELLED && c->cancelled) ||
                    (c->error == GL_DEADLINE_EXCEEDED && c->deadline != 0 && c->deadline <= now));
    }
}

/* The workers die with the steps that they have in flight. Returns whether a request was blamed. */
static bool replace_workers(world *w, uint32_t stages, uint32_t lanes) {
    bool blamed =
        gl_scheduler_abandon_steps(w->scheduler, &(gl_error){GL_UNAVAILABLE, "it died"}, false);
    gl_engine_status status = gl_scheduler_status(w->scheduler);
    assert_int_equal(status.running + status.used_pages + status.used_states, 0);
    fake_grid_destroy(w->grid);
    w->config.stages = stages;
    w->config.lanes = lanes;
    w->config.overlap &= stages == 1;
    w->grid = fake_grid_create(&w->config);
    fake_grid_set_accuracy(w->grid, 70);
    gl_scheduler_regrid(w->scheduler, &w->config);
    return blamed;
}

/* A quarter of the lives have no drafts. */
static gl_draft_config random_drafts(uint64_t *dice) {
    uint32_t sources = below(dice, 4);
    return (gl_draft_config){.lookup = sources & 1,
                             .layer = sources & 2,
                             .tokens = sources < 3 ? below(dice, 1 + GL_MAX_DRAFTS) : 0,
                             .max_context = MOST_TOKENS,
                             .weights = {.dense = {1, 1}, .flops_per_byte = 20}};
}

static gl_engine_status live_at_random(uint64_t seed, bool recurrent) {
    uint64_t dice = seed << 32;
    gl_scheduler_config config = {.history = 3};
    config.stages = 1 + below(&dice, 4);
    config.lanes = 1 + below(&dice, 3);
    config.pages = 1 + below(&dice, seed % 2 ? 10 : 40);
    config.max_batch_tokens = 1 + below(&dice, seed % 3 ? 100 : 8);
    config.max_sequences = 1 + below(&dice, GL_MIN(config.max_batch_tokens, 8));
    config.prefix_cache = below(&dice, 4) > 0;
    config.state_slots = recurrent ? 1 + below(&dice, seed % 5 ? 8 : 40) : 0;
    config.max_seen_tokens = below(&dice, 2) ? FAKE_VOCAB : 0;
    config.read_ahead = below(&dice, 2);
    config.attention = (gl_attention_weights){below(&dice, 3) / 20.0, below(&dice, 3), 100};
    config.drafts = random_drafts(&dice);
    config.overlap = below(&dice, 3) == 0;
    config.stages = config.overlap ? 1 : config.stages;
    world *w = make_world(config);
    static const uint32_t perfect_wrong_and_random[] = {100, 0, 70};
    fake_grid_set_accuracy(w->grid, perfect_wrong_and_random[below(&dice, 3)]);
    for (int tick = 1; tick < 4000; tick++) {
        if (w->client_count < MOST_CLIENTS && below(&dice, 60) == 0)
            submit_at_random(w, &dice, tick);
        if (w->client_count > 0 && below(&dice, 300) == 0)
            cancel_at_random(w, &dice);
        check_failures(w, tick, gl_scheduler_expire(w->scheduler, tick));
        post_step(w);
        if (w->config.overlap && below(&dice, 8))
            post_step(w);
        for (uint32_t turn = 0; turn < w->config.stages; turn++) {
            uint32_t stage = below(&dice, w->config.stages);
            fake_grid_advance(w->grid, stage, below(&dice, w->config.lanes), w->scheduler);
        }
        /* Three failures can make a suspect, but blame nobody. */
        if (seed % 4 >= 2 && (tick == 1500 || tick == 1503 || tick == 1510))
            assert_false(replace_workers(w, 1 + tick % 4, 1 + below(&dice, 3)));
        gl_engine_status status = gl_scheduler_status(w->scheduler);
        assert_int_equal(status.used_pages + status.cached_pages + status.free_pages,
                         status.total_pages);
        assert_int_equal(status.used_states, recurrent ? status.running : 0);
    }
    return finish_world(w);
}

static void live_many_lives(bool recurrent) {
    uint64_t preemptions = 0, cached_tokens = 0, accepted = 0, rejected = 0;
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        gl_engine_status status = live_at_random(seed, recurrent);
        preemptions += status.preemptions;
        cached_tokens += status.cached_tokens;
        accepted += status.accepted_tokens;
        rejected += status.drafted_tokens - status.accepted_tokens;
    }
    assert_true(preemptions > SEEDS && cached_tokens > SEEDS * GL_PAGE_TOKENS);
    assert_true(GL_MIN(accepted, rejected) > SEEDS * GL_PAGE_TOKENS);
}

static void every_request_ends_and_every_page_comes_back(void **state) {
    (void)state;
    live_many_lives(false);
}

static void recurrent_state_is_right_and_every_slot_comes_back(void **state) {
    (void)state;
    live_many_lives(true);
}

static bool has_poison(const gl_step_message *step, uint32_t position) {
    for (size_t lane = 0; lane < step->n_lanes; lane++)
        for (size_t i = 0; i < step->lanes[lane]->n_spans; i++) {
            const gl_span_message *span = step->lanes[lane]->spans[i];
            if (span->lora && position - span->first_position < span->n_tokens)
                return true;
        }
    return false;
}

/* Requests with an adapter kill the workers at one position, in the prompt or in the output. */
static void a_request_that_keeps_killing_workers_fails_alone(void **state) {
    (void)state;
    for (uint32_t position = 0; position < 410; position += position < 300 ? 57 : 11) {
        world *w = recurrent_world(1 + position % 3, 1 + position % 2, position % 4 ? 0 : 20);
        w->config.drafts = (gl_draft_config){.layer = position % 5 > 0, 7, .max_context = LONGEST};
        assert_false(replace_workers(w, w->config.stages, w->config.lanes));
        for (uint32_t i = 0; i < 12; i++) {
            client *c = new_client(w, i, 300, 120);
            c->asked.lora = i == 2 || i == 7;
            c->asked.prompt_logprobs = i % 2 ? 0 : GL_NO_LOGPROBS;
            submit(w, c);
        }
        uint32_t failures = 0, blamed = 0;
        for (const gl_step_message *step; (step = gl_scheduler_plan(w->scheduler)) ||
                                          gl_scheduler_steps_in_flight(w->scheduler) > 0;) {
            if (!step) {
                complete_oldest_step(w);
            } else if (has_poison(step, position)) {
                blamed += replace_workers(w, w->config.stages, w->config.lanes);
                assert_true(++failures <= 4 * GL_FATAL_FAILURES);
            } else {
                fake_grid_post(w->grid, step);
            }
        }
        assert_int_equal(blamed, 2);
        for (const client *c = w->clients; c < w->clients + w->client_count; c++)
            assert_int_equal(c->error, c->asked.lora ? GL_INTERNAL : GL_OK);
        finish_world(w);
    }
}

/* Each failure comes sooner than the last, so the request never gets back to where it was. */
static void failures_at_other_places_blame_nobody(void **state) {
    (void)state;
    world *w = roomy_world(1, 1);
    w->config.max_batch_tokens = w->config.max_sequences = 8;
    assert_false(replace_workers(w, 1, 1));
    const client *c = submit(w, new_client(w, 1, 300, 4));
    for (int steps = 30; steps >= 0; steps -= 2) {
        for (int i = 0; i < steps; i++) {
            assert_true(post_step(w));
            complete_oldest_step(w);
        }
        assert_true(post_step(w));
        assert_false(replace_workers(w, 1, 1));
    }
    run_until_idle(w);
    assert_int_equal(c->finish, GL_FINISH_LENGTH);
    finish_world(w);
}

/* A request is not to blame for a draft, which it can do without. */
static void drafts_that_kill_workers_fail_no_request(void **state) {
    (void)state;
    world *w = roomy_world(1, 1);
    w->config.drafts = (gl_draft_config){.layer = true, 7, .max_context = LONGEST};
    assert_false(replace_workers(w, 1, 1));
    const client *c = submit(w, new_client(w, 1, 10, 40));
    for (const gl_step_message *step; (step = gl_scheduler_plan(w->scheduler));)
        if (step->lanes[0]->spans[0]->drafts > 0) {
            assert_false(replace_workers(w, 1, 1));
        } else {
            fake_grid_post(w->grid, step);
            complete_oldest_step(w);
        }
    assert_int_equal(c->finish, GL_FINISH_LENGTH);
    finish_world(w);
}

static void suspects_take_turns(void **state) {
    (void)state;
    world *w = roomy_world(1, 1);
    for (uint32_t i = 0; i < 3; i++)
        submit(w, new_client(w, i, 5, 4));
    for (int failure = 0; failure < 5; failure++) {
        assert_int_equal(post_step(w), failure < 2 ? 15 : 5);
        assert_false(replace_workers(w, 1, 1));
    }
    run_until_idle(w);
    finish_world(w);
}

static void only_what_a_smaller_grid_cannot_hold_fails(void **state) {
    (void)state;
    world *w = roomy_world(2, 2);
    client *fits = submit(w, new_client(w, 1, 60, 4)),
           *running = submit(w, new_client(w, 2, 60, 5));
    post_step(w);
    w->config.pages = 2;
    assert_false(replace_workers(w, 1, 1));
    client *late = submit(w, new_client(w, 3, 60, 5));
    run_until_idle(w);
    assert_int_equal(fits->finish, GL_FINISH_LENGTH);
    assert_int_equal(running->error, GL_FAILED_PRECONDITION);
    assert_int_equal(late->error, GL_FAILED_PRECONDITION);
    finish_world(w);
}

static void a_wrong_result_is_refused_and_a_nan_fails_its_request(void **state) {
    (void)state;
    world *w = roomy_world(1, 1);
    const client *c = submit(w, new_client(w, 0, 5, 5));
    int32_t token = 0;
    float logprob = NAN;
    gl_step_result result = {.tokens = &token, .logprobs = &logprob};
    gl_error err;
    assert_int_equal(gl_scheduler_complete(w->scheduler, 0, &result, &err), GL_INTERNAL);
    assert_non_null(gl_scheduler_plan(w->scheduler));
    assert_int_equal(gl_scheduler_complete(w->scheduler, 0, &result, &err), GL_INTERNAL);
    result.n_tokens = result.n_logprobs = 1;
    assert_int_equal(gl_scheduler_complete(w->scheduler, 0, &result, &err), GL_OK);
    assert_int_equal(c->error, GL_INTERNAL);
    finish_world(w);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_request_ends_and_every_page_comes_back),
        cmocka_unit_test(recurrent_state_is_right_and_every_slot_comes_back),
        cmocka_unit_test(a_request_that_keeps_killing_workers_fails_alone),
        cmocka_unit_test(failures_at_other_places_blame_nobody),
        cmocka_unit_test(drafts_that_kill_workers_fail_no_request),
        cmocka_unit_test(suspects_take_turns),
        cmocka_unit_test(only_what_a_smaller_grid_cannot_hold_fails),
        cmocka_unit_test(a_wrong_result_is_refused_and_a_nan_fails_its_request),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
