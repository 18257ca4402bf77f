/* What a worker makes of a step before any kernel runs: checks, table lookups and padding. */
#include "tests/model/scratch.h"

#include "worker/step/step_input.h"
#include "worker/tables/lookup.h"

enum { LANES = 3, MOST_SPANS = 100, PAGES = 4 };

typedef struct {
    Gramline__Control__Share shares[LANES], *share_list[LANES];
    gl_setup_message setup;
    gl_worker_context ctx;
    int32_t tokens[MOST_SPANS + 1], page;
    gl_sampling_params params;
    gl_sampling_message sampling;
    gl_span_message span, *span_list[MOST_SPANS];
    gl_lane_message lanes[LANES], *lane_list[LANES];
    gl_step_message step;
} grid;

/* Lane 0 of three on the tiny model. Every span of `step` is `span`: one token, at position 0. */
static int make_grid(void **state) {
    grid *g = *state = test_calloc(1, sizeof *g);
    gl_model *model = open_model(TINY, true);
    const uint64_t cuts[] = {0, 2000, 2000, model->info.table_rows};
    for (size_t i = 0; i < LANES; i++) {
        g->shares[i] =
            (Gramline__Control__Share){.first_table_row = cuts[i], .end_table_row = cuts[i + 1]};
        g->share_list[i] = &g->shares[i];
        g->lanes[i].spans = g->span_list;
        g->lane_list[i] = &g->lanes[i];
    }
    for (size_t i = 0; i < MOST_SPANS; i++)
        g->span_list[i] = &g->span;
    g->span =
        (gl_span_message){.n_tokens = 1, .tokens = g->tokens, .n_pages = 1, .pages = &g->page};
    g->step = (gl_step_message){.n_lanes = LANES, .lanes = g->lane_list};
    g->setup = (gl_setup_message){.n_shares = LANES,
                                  .shares = g->share_list,
                                  .max_sequences = MOST_SPANS,
                                  .max_context = 64,
                                  .graphs = true};
    g->ctx = (gl_worker_context){.model = model, .setup = &g->setup};
    g->ctx.plan =
        (gl_stage_plan){.embedding = true, .head = true, .lanes = LANES, .tp_size = 1, .rows = 100};
    gl_error err;
    return gl_device_open(&(gl_device_options){.kind = GL_DEVICE_REFERENCE}, &g->ctx.device, &err);
}

static int free_grid(void **state) {
    grid *g = *state;
    g->ctx.device->close(g->ctx.device);
    gl_model_close((gl_model *)g->ctx.model);
    test_free(g);
    return 0;
}

static void rows_are_distinct_and_grouped_by_owner(void **state) {
    grid *g = *state;
    for (size_t i = 0; i < 30; i++)
        g->tokens[i] = (int32_t)(100 + i % 5);
    g->span.n_tokens = 30;
    g->lanes[0].n_spans = 2;
    gl_lookup lookup = gl_lookup_create(&g->ctx);
    gl_lookup_find(&lookup, &g->lanes[0], (gl_table_range){0, 6}, false);
    assert_int_equal(lookup.count, 2 * 30 * 6);
    for (size_t i = 0; i < lookup.count; i++)
        assert_int_equal(lookup.distinct[lookup.which[i]], lookup.rows[i]);
    /* A table of order n sees the cycle's five n-grams, and n - 1 shorter ones at the start.
     * In table 1, two of those share a row. */
    assert_int_equal(lookup.starts[LANES], 2 * (6 + 7 + 8) - 1);
    for (size_t owner = 0; owner < LANES; owner++)
        for (size_t i = lookup.starts[owner]; i < lookup.starts[owner + 1]; i++)
            assert_in_range(lookup.distinct[i], g->shares[owner].first_table_row,
                            g->shares[owner].end_table_row - 1);
    gl_lookup_free(&lookup);
}

static void record_nothing(gl_device *device) {
    (void)device;
}

static void only_decode_steps_on_devices_with_graphs_are_padded(void **state) {
    grid *g = *state;
    gl_step_input input;
    gl_error err;
    assert_int_equal(gl_step_input_init(&input, &g->ctx, &err), GL_OK);
    g->lanes[0].n_spans = 1;
    g->lanes[2].n_spans = 3;
    assert_int_equal(gl_step_input_fill(&input, &g->step, PAGES, &err), GL_OK);
    assert_true(input.shape.decode);
    assert_memory_equal(input.shape.lane_rows, ((uint32_t[]){1, 0, 3}), LANES * sizeof(uint32_t));

    g->ctx.device->begin_graph = record_nothing;
    static const uint32_t buckets[][2] = {{1, 1},   {3, 4},   {9, 16},  {17, 24}, {25, 32},
                                          {33, 48}, {49, 64}, {96, 96}, {97, 100}};
    for (size_t i = 0; i < GL_COUNT(buckets); i++) {
        g->lanes[2].n_spans = buckets[i][0];
        assert_int_equal(gl_step_input_fill(&input, &g->step, PAGES, &err), GL_OK);
        for (size_t lane = 0; lane < LANES; lane++)
            assert_int_equal(input.shape.lane_rows[lane], buckets[i][1]);
        for (size_t row = 0; row < input.shape.rows; row++)
            assert_int_equal(input.host.positions[row], row == 0 ? 0 : -1);
    }

    g->span.n_scored_tokens = 1;
    g->span.scored_tokens = g->tokens;
    assert_int_equal(gl_step_input_fill(&input, &g->step, PAGES, &err), GL_OK);
    assert_false(input.shape.decode);
    assert_int_equal(input.shape.rows, 1);

    g->page = PAGES;
    assert_int_equal(gl_step_input_fill(&input, &g->step, PAGES, &err), GL_INTERNAL);
    gl_step_input_free(&input);
}

static void steps_that_would_overrun_are_refused(void **state) {
    grid *g = *state;
    gl_error err;
    g->lanes[0].n_spans = 51;
    assert_int_equal(gl_context_check_step(&g->ctx, &g->step, &err), GL_OK);
    gl_span_message sound = g->span, bad[] = {sound, sound, sound, sound, sound, sound, sound};
    bad[0].n_tokens = 0;
    bad[1].n_tokens = 2; /* 102 rows in the lane */
    bad[2].tokens = &(int32_t){384};
    bad[3].tokens = &(int32_t){-1};
    bad[4].n_pages = 0;
    bad[5].first_position = 1; /* with no history */
    bad[6].scored_top_logprobs = GL_MAX_TOP_LOGPROBS + 1;
    for (size_t i = 0; i < GL_COUNT(bad); i++) {
        g->span = bad[i];
        g->ctx.plan.lane = 0;
        assert_int_equal(gl_context_check_step(&g->ctx, &g->step, &err), GL_INTERNAL);
        g->ctx.plan.lane = 1; /* which is not sent another lane's pages */
        assert_int_equal(gl_context_check_step(&g->ctx, &g->step, &err),
                         g->span.n_pages == 0 ? GL_OK : GL_INTERNAL);
    }
}

static void fill(grid *g, gl_step_input *input) {
    gl_error err;
    assert_int_equal(gl_context_check_step(&g->ctx, &g->step, &err), GL_OK);
    assert_int_equal(gl_step_input_fill(input, &g->step, PAGES, &err), GL_OK);
}

/* Makes `span` one token and these drafts. */
static void add_drafts(grid *g, const int32_t *drafts, uint32_t count) {
    memcpy(g->tokens + 1, drafts, count * sizeof *drafts);
    g->params = gl_neutral_sampling();
    g->sampling = (gl_sampling_message){.params = {sizeof g->params, (uint8_t *)&g->params}};
    g->span.sampling = &g->sampling;
    g->span.n_tokens = 1 + (g->span.drafts = count);
    g->setup.max_drafts = GL_MAX_DRAFTS;
}

static void lanes_with_unlike_drafts_agree_on_their_padding(void **state) {
    grid *g = *state;
    gl_step_input input;
    gl_error err;
    assert_int_equal(gl_step_input_init(&input, &g->ctx, &err), GL_OK);
    g->ctx.device->begin_graph = record_nothing;
    gl_span_message plain = g->span;
    g->lanes[0].n_spans = 2;
    g->lanes[1] = (gl_lane_message){.n_spans = 1, .spans = &(gl_span_message *){&plain}};
    g->span_list[1] = &plain;
    /* By the drafts of the first span, these are the padded rows and the hint. */
    static const uint32_t shapes[][2] = {{2, 0}, {4, 2}, {4, 2}, {8, 2},
                                         {8, 4}, {8, 4}, {8, 4}, {16, 4}};
    for (uint32_t drafts = 0; drafts <= GL_MAX_DRAFTS; drafts++) {
        add_drafts(g, (int32_t[GL_MAX_DRAFTS]){0}, drafts);
        for (g->ctx.plan.lane = 0; g->ctx.plan.lane < LANES; g->ctx.plan.lane++) {
            fill(g, &input);
            assert_true(input.shape.padded);
            assert_int_equal(input.shape.rows, shapes[drafts][0]);
            assert_int_equal(input.shape.samples, input.shape.rows);
            assert_int_equal(input.shape.span_rows, g->ctx.plan.lane ? 0 : shapes[drafts][1]);
        }
    }
    gl_step_input_free(&input);
}

/* Returns 0 for a token that a row has not seen, and else 1 + the times that it was generated. */
static uint32_t seen_by(const gl_step_input *input, const gl_sampling *rule, int32_t token) {
    const gl_seen_token *lists = input->host.lists;
    uint32_t found = 0;
    for (uint32_t i = 0; i < rule->seen_count + rule->own_seen_count; i++) {
        gl_seen_token seen = i < rule->seen_count
                                 ? lists[rule->seen_start + i]
                                 : lists[rule->own_seen_start + i - rule->seen_count];
        assert_false(found && seen.token == token);
        found = seen.token == token ? 1 + seen.generated : found;
    }
    return found;
}

static void each_row_sees_the_drafts_before_it_and_has_its_own_mask(void **state) {
    enum { DRAFTS = 5, WORDS = 384 / 32 };
    grid *g = *state;
    gl_step_input input;
    gl_error err;
    assert_int_equal(gl_step_input_init(&input, &g->ctx, &err), GL_OK);
    gl_span_message chunk = g->span;
    chunk.n_tokens = 3;
    g->span_list[0] = &chunk;
    g->lanes[0].n_spans = 2;
    add_drafts(g, (int32_t[]){4, 2, 4, 1, 5}, DRAFTS);
    g->params.frequency_penalty = 1;
    g->sampling.seed = 9;
    g->sampling.n_seen_tokens = g->sampling.n_seen_generated = 3;
    g->sampling.seen_tokens = (int32_t[]){1, 2, 3};
    g->sampling.seen_generated = (uint32_t[]){0, 2, 1};
    g->sampling.masked = g->step.masked = true;
    fill(g, &input);
    assert_int_equal(input.shape.samples, 1 + DRAFTS);
    static const uint32_t seen[][6] = {{0, 1, 3, 2, 0, 0}, {0, 1, 3, 2, 2, 0}, {0, 1, 4, 2, 2, 0},
                                       {0, 1, 4, 2, 3, 0}, {0, 2, 4, 2, 3, 0}, {0, 2, 4, 2, 3, 2}};
    for (uint32_t row = 0; row <= DRAFTS; row++) {
        const gl_sampling *rule = &input.host.sampling[row];
        assert_int_equal(input.host.sample_rows[row], 3 + row);
        assert_int_equal(rule->random, gl_row_random(9, row));
        for (int32_t token = 0; token < 6; token++)
            assert_int_equal(seen_by(&input, rule, token), seen[row][token]);
        assert_true(rule->masked);
        assert_int_equal(rule->mask_start, row * WORDS);
    }
    assert_int_equal(input.mask_bytes, sizeof(uint32_t) * (1 + DRAFTS) * WORDS);
    gl_step_input_free(&input);
}

static void unsound_drafts_and_masks_are_refused(void **state) {
    grid *g = *state;
    gl_error err;
    g->lanes[0].n_spans = 1;
    add_drafts(g, (int32_t[]){1, 2}, 2);
    g->setup.max_drafts = 3;
    g->setup.draft_layer = true;
    assert_int_equal(gl_context_check_step(&g->ctx, &g->step, &err), GL_OK);
    gl_sampling_message masked = g->sampling;
    masked.masked = true; /* in a step that announces no masks */
    gl_span_message bad[9];
    for (size_t i = 0; i < GL_COUNT(bad); i++)
        bad[i] = g->span;
    bad[0].drafts = 1;
    bad[1].drafts = 3;
    bad[2].n_tokens = 1 + (bad[2].drafts = 4);
    bad[3].sampling = NULL;
    bad[4].sampling = &masked;
    bad[5].n_scored_tokens = 1;
    bad[5].scored_tokens = g->tokens;
    bad[6].next_drafts = 4;
    bad[7].next_token = 384;
    bad[8].next_drafts = 2; /* which need a second page */
    bad[8].first_position = GL_PAGE_TOKENS - 3;
    bad[8].n_history = 10;
    bad[8].history = g->tokens;
    for (size_t i = 0; i < GL_COUNT(bad); i++) {
        g->span = bad[i];
        assert_int_equal(gl_context_check_step(&g->ctx, &g->step, &err), GL_INTERNAL);
    }
    g->span.next_drafts = 1;
    assert_int_equal(gl_context_check_step(&g->ctx, &g->step, &err), GL_OK);

    g->span.sampling = &masked;
    g->step.masked = true;
    g->ctx.plan.rows = 3 * MOST_SPANS;
    g->lanes[0].n_spans = GL_MAX_LOGIT_ROWS / 3;
    assert_int_equal(gl_context_check_step(&g->ctx, &g->step, &err), GL_OK);
    g->lanes[0].n_spans++;
    assert_int_equal(gl_context_check_step(&g->ctx, &g->step, &err), GL_INTERNAL);
}

int main(void) {
#define GRID_TEST(test) cmocka_unit_test_setup_teardown(test, make_grid, free_grid)
    const struct CMUnitTest tests[] = {
        GRID_TEST(rows_are_distinct_and_grouped_by_owner),
        GRID_TEST(only_decode_steps_on_devices_with_graphs_are_padded),
        GRID_TEST(steps_that_would_overrun_are_refused),
        GRID_TEST(lanes_with_unlike_drafts_agree_on_their_padding),
        GRID_TEST(each_row_sees_the_drafts_before_it_and_has_its_own_mask),
        GRID_TEST(unsound_drafts_and_masks_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
