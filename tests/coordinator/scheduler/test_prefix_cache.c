/* Which pages and snapshots the scheduler uses again. */
#include "tests/coordinator/scheduler/world.h"
#include "tests/support/testing.h"

static void a_request_goes_to_the_lane_that_has_its_prefix(void **state) {
    (void)state;
    world *w = roomy_world(2, 3);
    for (uint32_t theme = 0; theme < 3; theme++)
        submit(w, new_client(w, theme, 100, 1));
    run_until_idle(w);
    for (uint32_t theme = 0; theme < 3; theme++) {
        const client *c = submit(w, new_client(w, theme, 150, 1));
        run_until_idle(w);
        assert_int_equal(c->cached_tokens, 3 * GL_PAGE_TOKENS);
    }
    finish_world(w);
}

static void prompts_admitted_together_share_what_earlier_steps_compute(void **state) {
    (void)state;
    world *w = roomy_world(4, 1);
    for (int i = 0; i < 3; i++)
        submit(w, new_client(w, 0, 400, 1));
    assert_int_equal(post_step(w), 256);
    assert_int_equal(gl_scheduler_status(w->scheduler).running, 3);
    assert_true(finish_world(w).cached_tokens >= UINT64_C(2) * 256);
}

static void prompts_in_one_step_compute_their_shared_prefix_once(void **state) {
    (void)state;
    world *w = roomy_world(1, 1);
    for (int i = 0; i < 4; i++)
        submit(w, new_client(w, 0, 70, 1));
    assert_int_equal(post_step(w), 70 + 3 * (70 - 64));
    finish_world(w);
}

static void a_prompt_waits_one_step_for_a_snapshot_of_its_prefix(void **state) {
    (void)state;
    world *w = recurrent_world(2, 1, 16);
    for (int i = 0; i < 3; i++)
        submit(w, new_client(w, 0, 70, 1));
    assert_int_equal(post_step(w), 70);
    assert_int_equal(post_step(w), 2 * (70 - 64));
    finish_world(w);
}

static uint32_t run_alone(world *w, client *c) {
    submit(w, c);
    run_until_idle(w);
    return c->cached_tokens;
}

static void the_prefix_cache_keeps_adapters_apart(void **state) {
    (void)state;
    world *w = roomy_world(1, 1);
    for (uint32_t i = 0; i < 6; i++) {
        client *c = new_client(w, 0, 100, 1);
        c->asked.lora = i % 3;
        assert_int_equal(run_alone(w, c), i < 3 ? 0 : 96);
    }
    finish_world(w);
}

static void snapshots_serve_a_repeat_a_fork_and_the_next_turn(void **state) {
    (void)state;
    world *w = recurrent_world(2, 1, 32);
    client *first = new_client(w, 0, 300, 100);
    assert_int_equal(run_alone(w, first), 0);
    /* At 32, 64, 128 and 256, at the prompt's end, and one for all the output. */
    assert_int_equal(gl_scheduler_status(w->scheduler).cached_states, 6);
    assert_int_equal(run_alone(w, new_client(w, 0, 300, 1)), 288);
    for (int32_t fork = 1; fork <= 2; fork++) {
        client *c = new_client(w, 0, 300, 1);
        c->tokens[200] = (c->tokens[200] + fork) % FAKE_VOCAB;
        assert_int_equal(run_alone(w, c), fork == 1 ? 128 : 192);
    }
    client *turn = new_client(w, 0, 420, 1);
    memcpy(turn->tokens, first->tokens, first->length * sizeof *first->tokens);
    assert_int_equal(run_alone(w, turn), 384);
    finish_world(w);
}

/* With one page there is one bucket, so every hash clashes. */
static void the_prefix_cache_compares_tokens(void **state) {
    (void)state;
    gl_kv_pages *pool = gl_kv_pages_create(1);
    int32_t tokens[GL_PAGE_TOKENS] = {0};
    gl_prefix published = gl_empty_prefix(0, 0), sought = gl_empty_prefix(0, 0);
    gl_kv_pages_publish(pool, gl_kv_pages_take(pool), &published, tokens);
    assert_int_equal(gl_kv_pages_find(pool, &published, tokens), GL_NO_PAGE);
    tokens[GL_PAGE_TOKENS - 1] = 1;
    assert_int_equal(gl_kv_pages_find(pool, &sought, tokens), GL_NO_PAGE);
    tokens[GL_PAGE_TOKENS - 1] = 0;
    assert_int_equal(gl_kv_pages_find(pool, &sought, tokens), 0);
    gl_kv_pages_destroy(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_request_goes_to_the_lane_that_has_its_prefix),
        cmocka_unit_test(prompts_admitted_together_share_what_earlier_steps_compute),
        cmocka_unit_test(prompts_in_one_step_compute_their_shared_prefix_once),
        cmocka_unit_test(a_prompt_waits_one_step_for_a_snapshot_of_its_prefix),
        cmocka_unit_test(the_prefix_cache_keeps_adapters_apart),
        cmocka_unit_test(snapshots_serve_a_repeat_a_fork_and_the_next_turn),
        cmocka_unit_test(the_prefix_cache_compares_tokens),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
