#include "tests/coordinator/scheduler/fake_grid.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "kernels/ops.h"
#include "parallel/control/step_pack.h"
#include "tests/support/testing.h"
#include "worker/step/followers.h"

enum { MOST_STAGES = 8, MOST_LANES = 4, MOST_ROWS = 1024, MOST_TOPS = 4 };

typedef struct {
    uint32_t position, drafts;
    uint64_t digests[1 + GL_MAX_DRAFTS]; /* from `position` on */
} fake_state;

typedef struct {
    int32_t *slots; /* each has its token and its adapter */
    fake_state *states;
    gl_followers followers;
    uint64_t done; /* steps */
} fake_worker;

struct fake_grid {
    gl_scheduler_config config;
    fake_worker workers[MOST_STAGES][MOST_LANES];
    uint64_t posted;
    uint32_t accuracy;
    gl_packed_step packed;
    Gramline__Control__ToWorker *steps[MOST_STAGES][MOST_LANES];
    uint64_t digests[MOST_STAGES][MOST_LANES][MOST_ROWS]; /* what each step's first stage found */
};

static uint64_t extend(uint64_t digest, int32_t token) {
    return gl_random(digest, (uint64_t)token);
}

static int32_t stored(int32_t token, uint32_t lora) {
    return token + (int32_t)lora * FAKE_VOCAB;
}

uint64_t fake_digest(uint32_t lora, const int32_t *tokens, size_t count) {
    uint64_t digest = 0;
    for (size_t i = 0; i < count; i++)
        digest = extend(digest, stored(tokens[i], lora));
    return digest;
}

float fake_logprob(uint64_t digest, int32_t token) {
    return -(float)(extend(digest, token) >> 44);
}

int32_t fake_alternative(uint64_t digest, uint32_t place) {
    return (int32_t)(gl_random(digest + 1, place) % FAKE_VOCAB);
}

int32_t fake_sample(const fake_row *row) {
    uint64_t digest = extend(row->digest, row->biased);
    for (int token = 0; token < FAKE_VOCAB; token++)
        digest = extend(digest, row->generated[token]);
    uint64_t random = gl_random(digest, row->random);
    bool habit = (float)(random >> 48) < row->min_p * 0x1p16F;
    return (int32_t)((habit ? gl_mix((uint64_t)row->last + 1) : random) % FAKE_VOCAB);
}

fake_grid *fake_grid_create(const gl_scheduler_config *config) {
    assert_true(gl_scheduler_depth(config) <= MOST_STAGES && config->lanes <= MOST_LANES &&
                config->max_batch_tokens <= MOST_ROWS &&
                config->max_sequences * gl_most_drafts(&config->drafts) <= MOST_ROWS);
    fake_grid *grid = gl_alloc(1, sizeof *grid);
    grid->config = *config;
    for (uint32_t stage = 0; stage < config->stages; stage++)
        for (uint32_t lane = 0; lane < config->lanes; lane++)
            grid->workers[stage][lane] = (fake_worker){
                .slots = gl_alloc((size_t)config->pages * GL_PAGE_TOKENS, sizeof(int32_t)),
                .states = gl_alloc(config->state_slots, sizeof(fake_state)),
                .followers = gl_followers_create(lane, config->lanes, config->max_sequences,
                                                 config->history)};
    return grid;
}

void fake_grid_set_accuracy(fake_grid *grid, uint32_t percent) {
    grid->accuracy = percent;
}

void fake_grid_destroy(fake_grid *grid) {
    for (uint32_t stage = 0; stage < MOST_STAGES; stage++) {
        for (uint32_t lane = 0; lane < MOST_LANES; lane++) {
            gramline__control__to_worker__free_unpacked(grid->steps[stage][lane], NULL);
            free(grid->workers[stage][lane].slots);
            free(grid->workers[stage][lane].states);
            gl_followers_free(&grid->workers[stage][lane].followers);
        }
    }
    gl_packed_step_free(&grid->packed);
    free(grid);
}

static void claim(bool *written, uint32_t slots, uint32_t slot) {
    assert_true(slot < slots);
    assert_false(written[slot]);
    written[slot] = true;
}

/* A device runs a step's spans in any order, so no two of them may write one slot. */
static void check_states(uint32_t slots, const Gramline__Control__Lane *lane) {
    bool *written = gl_alloc(slots, sizeof *written);
    for (size_t i = 0; i < lane->n_state_copies; i++) {
        const Gramline__Control__StateCopy *copy = lane->state_copies[i];
        assert_true(copy->from < slots && copy->to < slots && copy->from != copy->to);
    }
    for (size_t i = 0; i < lane->n_spans; i++) {
        const gl_span_message *span = lane->spans[i];
        if (slots > 0)
            claim(written, slots, span->state_slot);
        for (size_t j = 0, done = 0; j < span->n_snapshots; done = span->snapshots[j++]->tokens) {
            assert_in_range(span->snapshots[j]->tokens, done + 1, span->n_tokens - span->drafts);
            claim(written, slots, span->snapshots[j]->slot);
        }
    }
    free(written);
}

static int kind_of(const gl_span_message *span) {
    return span->n_tokens == 1 ? 0 : span->drafts ? 1 : 2;
}

static void check_drafts(const gl_scheduler_config *config, const gl_span_message *span) {
    size_t end = span->first_position + span->n_tokens + GL_MAX(span->next_drafts, 1) - 1;
    assert_true(GL_MAX(span->drafts, span->next_drafts) <= gl_most_drafts(&config->drafts));
    assert_true(!span->drafts || (span->sampling && span->n_tokens == 1 + span->drafts));
    assert_true(!span->next_drafts ||
                (span->sampling && config->drafts.layer && end <= config->drafts.max_context));
    assert_true(!span->follows || config->overlap);
    assert_int_equal(span->n_pages, GL_CEIL_DIV(end, GL_PAGE_TOKENS));
}

static size_t check_lane(const gl_scheduler_config *config, const Gramline__Control__Lane *lane) {
    check_states(config->state_slots, lane);
    size_t rows = 0, seen = 0;
    for (size_t i = 0; i < lane->n_spans; i++) {
        const gl_span_message *span = lane->spans[i], *last = lane->spans[i - (i > 0)];
        assert_true(kind_of(span) >= kind_of(last) + (span->lora < last->lora));
        check_drafts(config, span);
        seen += span->sampling ? span->sampling->n_seen_tokens : 0;
        assert_true(span->n_tokens > 1 || (span->n_tokens == 1 && rows == i));
        assert_true(span->n_scored_tokens + (span->sampling != NULL) <= span->n_tokens);
        assert_int_equal(span->n_history, GL_MIN(config->history, span->first_position));
        for (size_t page = 0; page < span->n_pages; page++)
            assert_in_range(span->pages[page], 0, config->pages - 1);
        rows += span->n_tokens;
    }
    assert_true(rows <= config->max_batch_tokens && lane->n_spans <= config->max_sequences);
    assert_true(!config->max_seen_tokens || seen <= config->max_seen_tokens);
    return rows;
}

static Gramline__Control__ToWorker *unpack_for(gl_packed_step *packed, uint32_t lane) {
    struct iovec parts[GL_STEP_PARTS];
    gl_text_buffer joined = {0};
    gl_packed_step_parts(packed, lane, parts);
    for (int i = 0; i < GL_STEP_PARTS; i++)
        gl_text_append(&joined, (gl_text){parts[i].iov_base, parts[i].iov_len});
    Gramline__Control__ToWorker *message =
        gramline__control__to_worker__unpack(NULL, joined.size, (uint8_t *)joined.bytes);
    assert_non_null(message);
    free(joined.bytes);
    return message;
}

void fake_grid_post(fake_grid *grid, const gl_step_message *step) {
    const gl_scheduler_config *config = &grid->config;
    assert_int_equal(step->id, grid->posted);
    assert_int_equal(step->n_lanes, config->lanes);
    size_t rows = 0;
    for (uint32_t lane = 0; lane < config->lanes; lane++) {
        assert_true(grid->posted - grid->workers[config->stages - 1][lane].done <
                    gl_scheduler_depth(config));
        rows += check_lane(config, step->lanes[lane]);
    }
    assert_true(rows > 0);
    assert_true(config->read_ahead || step->n_ahead == 0);
    for (size_t i = 0; i < step->n_ahead; i++)
        assert_in_range(step->ahead[i]->n_tokens, 1, config->max_batch_tokens);

    gl_step_pack(&grid->packed, step);
    Gramline__Control__ToWorker **copies = grid->steps[grid->posted++ % MOST_STAGES];
    for (uint32_t lane = 0; lane < config->lanes; lane++) {
        gramline__control__to_worker__free_unpacked(copies[lane], NULL);
        copies[lane] = unpack_for(&grid->packed, lane);
    }
}

static int32_t *slot(const fake_worker *worker, const gl_span_message *span, size_t position) {
    return &worker->slots[(size_t)span->pages[position / GL_PAGE_TOKENS] * GL_PAGE_TOKENS +
                          position % GL_PAGE_TOKENS];
}

/* The draft layer writes past its span, so those places must be nobody else's. */
static void spoil_draft_rows(const fake_worker *worker, const gl_span_message *span) {
    for (uint32_t i = 1; i < span->next_drafts; i++)
        *slot(worker, span, span->first_position + span->n_tokens + i - 1) = -1;
}

static void attend(const fake_worker *worker, const gl_span_message *span, uint64_t *digests) {
    for (size_t i = 0; i < span->n_history; i++)
        assert_int_equal(stored(span->history[i], span->lora),
                         *slot(worker, span, span->first_position - span->n_history + i));
    uint64_t digest = 0;
    for (size_t position = 0; position < span->first_position + span->n_tokens; position++) {
        digest = extend(digest, *slot(worker, span, position));
        if (position >= span->first_position)
            digests[position - span->first_position] = digest;
    }
}

static void recur(const fake_worker *worker, const gl_span_message *span, const uint64_t *digests) {
    fake_state *state = &worker->states[span->state_slot];
    uint32_t first = span->first_position, sure = (uint32_t)span->n_tokens - span->drafts;
    if (first > 0)
        assert_in_range(first, state->position, state->position + state->drafts);
    uint64_t digest = first ? state->digests[first - state->position] : 0;
    for (size_t row = 0; row < span->n_tokens; row++) {
        digest = extend(digest, stored(span->tokens[row], span->lora));
        assert_int_equal(digest, digests[row]);
    }
    *state = (fake_state){.position = first + sure, .drafts = span->drafts};
    memcpy(state->digests, digests + sure - 1, (1 + span->drafts) * sizeof *digests);
    for (size_t i = 0; i < span->n_snapshots; i++) {
        uint32_t tokens = span->snapshots[i]->tokens;
        worker->states[span->snapshots[i]->slot] =
            (fake_state){first + tokens, .digests = {digests[tokens - 1]}};
    }
}

static void add_entry(gl_step_result *result, uint64_t digest, int32_t token, uint32_t tops) {
    assert_true(tops <= MOST_TOPS);
    result->tokens[result->n_tokens++] = token;
    result->logprobs[result->n_logprobs++] = fake_logprob(digest, token);
    for (uint32_t place = 0; place < tops; place++) {
        int32_t other = fake_alternative(digest, place);
        result->top_tokens[result->n_top_tokens++] = other;
        result->top_logprobs[result->n_top_logprobs++] = fake_logprob(digest, other);
    }
}

/* Moves a row on to the next position, which has `token`. */
static void advance_row(fake_row *row, const gl_span_message *span, uint32_t position,
                        int32_t token) {
    gl_sampling_params params;
    memcpy(&params, span->sampling->params.data, sizeof params);
    row->digest = extend(row->digest, stored(token, span->lora));
    row->random = gl_row_random(span->sampling->seed, position);
    row->last = token;
    if (gl_has_penalty(&params))
        row->generated[token] = GL_MAX(row->generated[token], 0) + 1;
}

static fake_row first_sampled_row(const gl_span_message *span, const uint64_t *digests) {
    const gl_sampling_message *sampling = span->sampling;
    gl_sampling_params params;
    assert_int_equal(sampling->params.len, sizeof params);
    memcpy(&params, sampling->params.data, sizeof params);
    uint32_t at = (uint32_t)span->n_tokens - span->drafts - 1;
    fake_row row = {digests[at], gl_row_random(sampling->seed, span->first_position + at),
                    span->tokens[at], params.min_p, .biased = sampling->n_biases > 0};
    memset(row.generated, -1, sizeof row.generated);
    for (size_t i = 0; i < sampling->n_seen_tokens; i++) {
        assert_int_equal(row.generated[sampling->seen_tokens[i]], -1);
        row.generated[sampling->seen_tokens[i]] = (int)sampling->seen_generated[i];
    }
    return row;
}

/* `row` is at `position`, and is the last that the span's sequence keeps. */
static void guess(const fake_grid *grid, const gl_span_message *span, fake_row row,
                  uint32_t position, gl_step_result *result) {
    for (uint32_t i = 0; i < span->next_drafts; i++) {
        advance_row(&row, span, ++position, fake_sample(&row));
        bool right = gl_random(row.digest, 7) % 100 < grid->accuracy;
        result->drafts[result->n_drafts++] = (fake_sample(&row) + !right) % FAKE_VOCAB;
        result->draft_logprobs[result->n_draft_logprobs++] = 0;
    }
}

static void compute_results(const fake_grid *grid, const gl_span_message *span,
                            const uint64_t *digests, gl_step_result *result) {
    for (size_t i = 0; i < span->n_scored_tokens; i++)
        add_entry(result, digests[i], span->scored_tokens[i], span->scored_top_logprobs);
    if (!span->sampling)
        return;
    fake_row row = first_sampled_row(span, digests);
    bool guessed = false;
    for (size_t next = span->n_tokens - span->drafts; next <= span->n_tokens; next++) {
        uint32_t position = span->first_position + (uint32_t)next;
        int32_t token = fake_sample(&row);
        add_entry(result, row.digest, token, span->sampling->top_logprobs);
        if (!guessed && (next == span->n_tokens || token != span->tokens[next])) {
            guess(grid, span, row, position - 1, result);
            guessed = true;
        }
        if (next < span->n_tokens)
            advance_row(&row, span, position, span->tokens[next]);
    }
}

void fake_grid_advance(fake_grid *grid, uint32_t stage, uint32_t lane, gl_scheduler *scheduler) {
    fake_worker *worker = &grid->workers[stage][lane];
    if (worker->done == (stage ? grid->workers[stage - 1][lane].done : grid->posted))
        return;
    int32_t tokens[MOST_ROWS], top_tokens[MOST_ROWS * MOST_TOPS], drafts[MOST_ROWS];
    float logprobs[MOST_ROWS], top_logprobs[MOST_ROWS * MOST_TOPS], draft_logprobs[MOST_ROWS];
    gl_step_result result = {.id = worker->done++,
                             .tokens = tokens,
                             .logprobs = logprobs,
                             .top_tokens = top_tokens,
                             .top_logprobs = top_logprobs,
                             .drafts = drafts,
                             .draft_logprobs = draft_logprobs};
    gl_error err;
    const gl_step_message *step = grid->steps[result.id % MOST_STAGES][lane]->step;
    assert_int_equal(gl_followers_complete(&worker->followers, &step, &err), GL_OK);
    const Gramline__Control__Lane *work = step->lanes[lane];
    for (size_t i = 0; i < work->n_state_copies; i++)
        worker->states[work->state_copies[i]->to] = worker->states[work->state_copies[i]->from];
    for (size_t i = 0; i < work->n_spans; i++)
        for (size_t row = 0; row < work->spans[i]->n_tokens; row++)
            *slot(worker, work->spans[i], work->spans[i]->first_position + row) =
                stored(work->spans[i]->tokens[row], work->spans[i]->lora);

    for (size_t i = 0; i < work->n_spans; i++)
        spoil_draft_rows(worker, work->spans[i]);

    uint64_t *first_found = grid->digests[result.id % MOST_STAGES][lane];
    for (size_t i = 0; i < work->n_spans; first_found += work->spans[i++]->n_tokens) {
        uint64_t found[MOST_ROWS];
        attend(worker, work->spans[i], stage == 0 ? first_found : found);
        if (stage > 0)
            assert_memory_equal(found, first_found, work->spans[i]->n_tokens * sizeof *found);
        if (grid->config.state_slots)
            recur(worker, work->spans[i], first_found);
        compute_results(grid, work->spans[i], first_found, &result);
    }
    gl_followers_remember(&worker->followers, step, &result);
    if (stage + 1 == grid->config.stages)
        assert_int_equal(gl_scheduler_complete(scheduler, lane, &result, &err), GL_OK);
}
