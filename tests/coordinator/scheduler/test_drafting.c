/* What is drafted and how much, and when a step is planned before the last one's result.
 * test_scheduler.c shows that none of it changes a result. */
#include <math.h>

#include "base/memory.h"
#include "base/random.h"
#include "tests/coordinator/scheduler/world.h"
#include "tests/support/testing.h"

/* ---- Lookup. */

/* Returns its guesses at what follows `text`, whose first `prompt` letters it skips. */
static const char *look_up(const char *text, uint32_t prompt) {
    static char guesses[4];
    int32_t tokens[100] = {0};
    uint32_t length = 0;
    for (; text[length]; length++)
        tokens[length] = (unsigned char)text[length];
    gl_lookup_drafts lookup = {0};
    for (gl_lookup_drafts_skip(&lookup, tokens, prompt); lookup.length < length;)
        gl_lookup_drafts_read(&lookup, tokens);
    memset(guesses, 0, sizeof guesses);
    for (uint32_t i = 0; lookup.matched > 0 && i < 3; i++)
        guesses[i] = (char)gl_lookup_drafts_guess(&lookup, tokens, i);
    gl_lookup_drafts_free(&lookup);
    return guesses;
}

static void lookup_prefers_long_then_recent_matches(void **state) {
    (void)state;
    assert_string_equal(look_up("abcdef", 3), "");
    assert_string_equal(look_up("a123 a456 -a", 11), "456");
    assert_string_equal(look_up("xa123 ya456 -xa", 13), "123");
    assert_string_equal(look_up("-abab", 1), "aba");
    /* It stays with a match that holds, and goes back to it after an edit. */
    assert_string_equal(look_up("Xabcdefg123 Yabcdefg456 -Xabcdefg", 25), "123");
    assert_string_equal(look_up("Xabcde?f123 f456 -Xabcde!!f", 18), "123");
}

static void lookup_finds_the_start_of_a_long_text_after_its_index_has_grown(void **state) {
    (void)state;
    enum { TEXT = 5000, QUOTED = 8 };
    static int32_t tokens[TEXT + QUOTED];
    for (uint32_t i = 0; i < TEXT + QUOTED; i++)
        tokens[i] = (int32_t)(gl_random(1, i % TEXT) % 300);
    gl_lookup_drafts lookup = {0};
    for (gl_lookup_drafts_skip(&lookup, tokens, 20); lookup.length < TEXT + QUOTED;)
        gl_lookup_drafts_read(&lookup, tokens);
    assert_int_equal(lookup.source, QUOTED);
    gl_lookup_drafts_free(&lookup);
}

/* ---- The policy. */

/* Five rows take as long to compute as the weights take to read. */
static const gl_step_weights DENSE = {.dense = {1, 1}, .pass = {0.05, 0.05}, .flops_per_byte = 5};

static gl_scheduler_config drafting(gl_draft_config drafts) {
    drafts.max_context = LONGEST + GL_MAX_DRAFTS;
    drafts.weights = DENSE;
    return (gl_scheduler_config){1, 1, 1500, 512, 64, 3, .prefix_cache = true, .drafts = drafts};
}

typedef struct {
    uint32_t users, accuracy;
    float habit;      /* see fake_row */
    double free_rows; /* of the device, which the scheduler is not told */
    uint32_t requests;
    double overhead; /* of each step, likewise */
} workload;

typedef struct {
    double seconds;
    gl_engine_status status;
} outcome;

/* Keeps each user at a request, until they have sent `requests` in all. */
static const gl_step_message *next_step(world *w, workload load) {
    gl_engine_status status = gl_scheduler_status(w->scheduler);
    for (uint32_t open = status.running + status.waiting;
         open < load.users && w->client_count < GL_MAX(load.users, load.requests); open++) {
        client *c = new_client(w, w->client_count, 10, load.users > 1 ? 60 : 590);
        c->asked.sampling.min_p = load.habit;
        submit(w, c);
    }
    return gl_scheduler_plan(w->scheduler);
}

static outcome run_timed(gl_draft_config drafts, workload load) {
    world *w = make_world(drafting(drafts));
    fake_grid_set_accuracy(w->grid, load.accuracy);
    double now = 0;
    for (const gl_step_message *step; (step = next_step(w, load));) {
        double rows = 0, passes = 0, pass_rows = 0;
        for (size_t i = 0; i < step->lanes[0]->n_spans; i++) {
            const gl_span_message *span = step->lanes[0]->spans[i];
            rows += (double)span->n_tokens;
            passes = fmax(passes, span->next_drafts);
            pass_rows += span->next_drafts;
        }
        now += load.overhead + fmax(1, rows / load.free_rows) +
               0.05 * fmax(passes, pass_rows / load.free_rows);
        fake_grid_post(w->grid, step);
        gl_scheduler_expire(w->scheduler, now);
        complete_oldest_step(w);
    }
    return (outcome){now, finish_world(w)};
}

static double speedup(gl_draft_config drafts, workload load) {
    return run_timed((gl_draft_config){0}, load).seconds / run_timed(drafts, load).seconds;
}

static const gl_draft_config AUTO = {.lookup = true, .layer = true};

static void a_fixed_number_is_always_drafted_but_never_the_last_token(void **state) {
    (void)state;
    for (uint32_t tokens = 1; tokens <= GL_MAX_DRAFTS; tokens++) {
        gl_draft_config fixed = {.layer = true, .tokens = tokens};
        gl_engine_status right = run_timed(fixed, (workload){1, 100, .free_rows = 5}).status;
        assert_int_equal(right.drafted_tokens, 589 - GL_CEIL_DIV(589, 1 + tokens));
        assert_int_equal(right.accepted_tokens, right.drafted_tokens);
        gl_engine_status wrong = run_timed(fixed, (workload){1, .free_rows = 5}).status;
        assert_int_equal(wrong.drafted_tokens, 589 * tokens - tokens * (tokens + 1) / 2);
        assert_int_equal(wrong.accepted_tokens, 0);
    }
}

static void auto_takes_the_source_that_is_right(void **state) {
    (void)state;
    assert_true(speedup(AUTO, (workload){1, .accuracy = 90, .free_rows = 5}) > 2.8);
    assert_true(speedup(AUTO, (workload){1, .habit = 0.98F, .free_rows = 5}) > 2.8);
}

static void auto_costs_little_when_guesses_are_wrong_or_rows_are_dear(void **state) {
    (void)state;
    for (uint32_t users = 1; users <= 64; users *= 4)
        for (uint32_t accuracy = 0; accuracy <= 80; accuracy += 40)
            assert_true(speedup(AUTO, (workload){users, accuracy, 0.3F, .free_rows = 5}) > 0.97);
    assert_int_equal(
        run_timed(AUTO, (workload){64, 80, 0.3F, .free_rows = 5}).status.drafted_tokens, 0);
}

static void auto_learns_what_a_row_costs(void **state) {
    (void)state;
    assert_true(speedup(AUTO, (workload){1, .accuracy = 50, .free_rows = 1}) > 0.95);
    assert_true(speedup(AUTO, (workload){8, .accuracy = 90, .free_rows = 100, .requests = 64}) >
                1.8);
    assert_true(speedup(AUTO, (workload){1, .accuracy = 60, .free_rows = 1, .overhead = 4}) > 1.25);
}

/* ---- Memory. */

/* The pages are just enough for every request's own tokens, and the draft layer wants more. */
static void drafts_give_back_their_pages_before_anyone_is_preempted(void **state) {
    (void)state;
    for (uint32_t seed = 0; seed < 200; seed++) {
        gl_scheduler_config config = drafting((gl_draft_config){.layer = true, .tokens = 7});
        config.stages = 1 + seed % 4;
        config.overlap = seed % 8 == 0;
        config.pages = 4;
        world *w = make_world(config);
        fake_grid_set_accuracy(w->grid, 50);
        for (uint32_t i = 0, prompt; i < 2; i++) {
            prompt = (2 - i) * GL_PAGE_TOKENS - 1 - gl_random(seed, i) % 12;
            submit(w, new_client(w, i, prompt, 2 * GL_PAGE_TOKENS - prompt));
        }
        do {
            while (post_step(w))
                continue;
            complete_oldest_step(w);
        } while (gl_scheduler_status(w->scheduler).running > 0);
        assert_int_equal(finish_world(w).preemptions, 0);
    }
}

static void the_next_turn_starts_from_a_snapshot_among_accepted_drafts(void **state) {
    (void)state;
    gl_scheduler_config config = drafting((gl_draft_config){.layer = true, .tokens = 7});
    config.state_slots = 8;
    world *w = make_world(config);
    fake_grid_set_accuracy(w->grid, 100);
    const client *first = submit(w, new_client(w, 0, 10, 100));
    run_until_idle(w);
    client *turn = new_client(w, 0, 120, 1);
    memcpy(turn->tokens, first->tokens, first->length * sizeof *first->tokens);
    submit(w, turn);
    run_until_idle(w);
    assert_int_equal(turn->cached_tokens, 96);
    finish_world(w);
}

static void a_recovery_without_the_draft_layer_forgets_its_guesses(void **state) {
    (void)state;
    world *w = make_world(drafting((gl_draft_config){.layer = true, .tokens = 7}));
    submit(w, new_client(w, 0, 10, 30));
    post_step(w);
    complete_oldest_step(w);
    gl_scheduler_abandon_steps(w->scheduler, &(gl_error){GL_UNAVAILABLE, "it died"}, true);
    fake_grid_destroy(w->grid);
    w->config = drafting((gl_draft_config){.lookup = true, .tokens = 7});
    w->grid = fake_grid_create(&w->config);
    gl_scheduler_regrid(w->scheduler, &w->config);
    uint64_t drafted = finish_world(w).drafted_tokens;

    w = make_world(drafting((gl_draft_config){.lookup = true, .tokens = 7}));
    submit(w, new_client(w, 0, 10, 30));
    assert_in_range(drafted, 0, finish_world(w).drafted_tokens);
}

static void table_rows_are_read_ahead_along_a_match(void **state) {
    (void)state;
    gl_scheduler_config config = drafting((gl_draft_config){.lookup = true, .tokens = 3});
    config.read_ahead = true;
    world *w = make_world(config);
    client *c = new_client(w, 0, 60, 20);
    for (uint32_t i = 1; i < c->length; i++)
        c->tokens[i] = fake_sample(&(fake_row){.last = c->tokens[i - 1], .min_p = 1});
    c->asked.sampling.min_p = 1;
    memset(c->tokens + 40, 0, 19 * sizeof *c->tokens);
    c->tokens[59] = c->tokens[0];
    submit(w, c);
    post_step(w);
    complete_oldest_step(w);
    const gl_step_message *step = gl_scheduler_plan(w->scheduler);
    assert_int_equal(step->n_ahead, 1);
    int32_t listed[4];
    assert_int_equal(step->ahead[0]->n_tokens, GL_COUNT(listed));
    memcpy(listed, step->ahead[0]->tokens, sizeof listed);
    fake_grid_post(w->grid, step);
    run_until_idle(w);
    assert_memory_equal(listed, c->tokens + 64, sizeof listed);
    finish_world(w);
}

/* ---- Overlap. */

/* Returns the share of steps that were planned while another was in flight. */
static double overlapped_share(world *w, size_t *rows) {
    double steps = 0, early = 0;
    do {
        for (size_t posted; (posted = post_step(w)) > 0; *rows += posted) {
            steps++;
            early += gl_scheduler_steps_in_flight(w->scheduler) == 2;
        }
        complete_oldest_step(w);
    } while (gl_scheduler_status(w->scheduler).running > 0);
    return early / steps;
}

static void steady_decoding_keeps_two_steps_in_flight(void **state) {
    (void)state;
    for (uint32_t tokens = 0; tokens <= 3; tokens += 3) {
        gl_scheduler_config config = drafting((gl_draft_config){.layer = tokens > 0, tokens});
        config.overlap = true;
        world *w = make_world(config);
        fake_grid_set_accuracy(w->grid, 80);
        for (uint32_t i = 0; i < 3; i++)
            submit(w, new_client(w, i, 10, 300 + 100 * i));
        size_t rows = 0;
        assert_true(overlapped_share(w, &rows) > (tokens ? 0.9 : 0.99));
        gl_engine_status status = finish_world(w);
        /* An end that max_tokens sets is foreseen, and wastes no row. */
        assert_int_equal(rows, 3 * 9 + 1200 + status.drafted_tokens - status.accepted_tokens);
    }
}

static void a_stop_wastes_one_row_and_a_new_prompt_waits_for_no_third_step(void **state) {
    (void)state;
    gl_scheduler_config config = drafting((gl_draft_config){0});
    config.overlap = true;
    world *w = make_world(config);
    client *stops = new_client(w, 0, 10, 500);
    stops->stop_token = 7;
    submit(w, stops);
    size_t rows = 0;
    overlapped_share(w, &rows);
    assert_int_equal(stops->finish, GL_FINISH_STOP);
    assert_int_equal(rows, stops->length);
    run_until_idle(w);

    submit(w, new_client(w, 1, 10, 500));
    assert_int_equal(post_step(w), 10);
    assert_int_equal(post_step(w), 1);
    submit(w, new_client(w, 2, 20, 5));
    complete_oldest_step(w);
    assert_int_equal(post_step(w), 0);
    complete_oldest_step(w);
    assert_int_equal(post_step(w), 1 + 20);
    finish_world(w);
}

static void overlap_gives_way_to_lookup(void **state) {
    (void)state;
    gl_scheduler_config config = drafting((gl_draft_config){.lookup = true});
    config.overlap = true;
    world *w = make_world(config);
    client *c = new_client(w, 0, 10, 500);
    c->asked.sampling.min_p = 1;
    submit(w, c);
    assert_true(overlapped_share(w, &(size_t){0}) < 0.3);
    assert_true(finish_world(w).accepted_tokens > 380);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lookup_prefers_long_then_recent_matches),
        cmocka_unit_test(lookup_finds_the_start_of_a_long_text_after_its_index_has_grown),
        cmocka_unit_test(a_fixed_number_is_always_drafted_but_never_the_last_token),
        cmocka_unit_test(auto_takes_the_source_that_is_right),
        cmocka_unit_test(auto_costs_little_when_guesses_are_wrong_or_rows_are_dear),
        cmocka_unit_test(auto_learns_what_a_row_costs),
        cmocka_unit_test(drafts_give_back_their_pages_before_anyone_is_preempted),
        cmocka_unit_test(the_next_turn_starts_from_a_snapshot_among_accepted_drafts),
        cmocka_unit_test(a_recovery_without_the_draft_layer_forgets_its_guesses),
        cmocka_unit_test(table_rows_are_read_ahead_along_a_match),
        cmocka_unit_test(steady_decoding_keeps_two_steps_in_flight),
        cmocka_unit_test(a_stop_wastes_one_row_and_a_new_prompt_waits_for_no_third_step),
        cmocka_unit_test(overlap_gives_way_to_lookup),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
