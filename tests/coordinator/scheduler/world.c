#include "tests/coordinator/scheduler/world.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "kernels/ops.h"
#include "tests/support/testing.h"

static void check_scored(const client *c, uint32_t position, const gl_scored_token *scored,
                         int32_t alternatives) {
    uint64_t digest = fake_digest(c->asked.lora, c->tokens, position);
    assert_int_equal(scored->token, c->tokens[position]);
    assert_true(scored->logprob == fake_logprob(digest, scored->token));
    assert_int_equal(scored->top_count, GL_MAX(alternatives, 0));
    for (uint32_t place = 0; place < scored->top_count; place++) {
        assert_int_equal(scored->top_tokens[place], fake_alternative(digest, place));
        assert_true(scored->top_logprobs[place] == fake_logprob(digest, scored->top_tokens[place]));
    }
}

static int32_t expected_sample(const client *c) {
    bool repetition = c->asked.sampling.repetition_penalty != 1;
    bool penalised = repetition || c->asked.sampling.frequency_penalty != 0;
    fake_row row = {fake_digest(c->asked.lora, c->tokens, c->length),
                    (uint32_t)(gl_random(c->asked.seed, c->length) >> 32), c->tokens[c->length - 1],
                    c->asked.sampling.min_p,
                    .biased = c->length - c->asked.prompt_length < c->asked.min_tokens};
    memset(row.generated, -1, sizeof row.generated);
    for (uint32_t i = repetition ? 0 : c->asked.prompt_length; penalised && i < c->length; i++)
        row.generated[c->tokens[i]] =
            GL_MAX(row.generated[c->tokens[i]], 0) + (i >= c->asked.prompt_length);
    return fake_sample(&row);
}

static bool hit_stop_token(const client *c) {
    return c->length > c->asked.prompt_length && c->tokens[c->length - 1] == c->stop_token;
}

static void check_end(const client *c) {
    bool scores = c->asked.prompt_logprobs != GL_NO_LOGPROBS;
    if (c->finish == GL_FINISH_ERROR)
        return;
    assert_int_equal(c->scored, scores ? c->asked.prompt_length - 1 : 0);
    assert_int_equal(c->finish, hit_stop_token(c) ? GL_FINISH_STOP : GL_FINISH_LENGTH);
    assert_true(hit_stop_token(c) || c->length == c->asked.prompt_length + c->asked.max_tokens);
    assert_true(c->cached_tokens < (scores ? 1 : c->asked.prompt_length));
}

static void on_update(void *context, const gl_update *update) {
    client *c = context;
    assert_int_equal(c->finish, GL_UNFINISHED);
    for (uint32_t i = 0; i < update->prompt_count; i++)
        check_scored(c, ++c->scored, &update->prompt[i], c->asked.prompt_logprobs);
    if (update->generated) {
        assert_false(hit_stop_token(c) || c->cancelled);
        c->tokens[c->length] = expected_sample(c);
        check_scored(c, c->length++, update->generated, c->asked.logprobs);
    }
    assert_int_equal(update->completion_tokens, c->length - c->asked.prompt_length);
    c->cached_tokens = update->cached_tokens;
    c->finish = update->finish;
    c->error = update->error ? update->error->status : GL_OK;
    if (c->finish != GL_UNFINISHED)
        check_end(c);
}

world *make_world(gl_scheduler_config config) {
    world *w = gl_alloc(1, sizeof *w);
    w->config = config;
    w->scheduler = gl_scheduler_create(&config);
    w->grid = fake_grid_create(&config);
    return w;
}

world *recurrent_world(uint32_t stages, uint32_t lanes, uint32_t state_slots) {
    return make_world((gl_scheduler_config){.stages = stages,
                                            .lanes = lanes,
                                            .pages = 256,
                                            .max_batch_tokens = 256,
                                            .max_sequences = 32,
                                            .history = 3,
                                            .prefix_cache = true,
                                            .state_slots = state_slots});
}

world *roomy_world(uint32_t stages, uint32_t lanes) {
    return recurrent_world(stages, lanes, 0);
}

client *new_client(world *w, uint64_t theme, uint32_t prompt_length, uint32_t max_tokens) {
    client *c = &w->clients[w->client_count++];
    c->asked = (gl_request){.prompt_length = prompt_length,
                            .max_tokens = max_tokens,
                            .sampling.repetition_penalty = 1,
                            .seed = w->client_count,
                            .logprobs = GL_NO_LOGPROBS,
                            .prompt_logprobs = GL_NO_LOGPROBS};
    c->stop_token = FAKE_VOCAB;
    for (c->length = 0; c->length < prompt_length; c->length++)
        c->tokens[c->length] = (int32_t)(gl_random(theme, c->length) % FAKE_VOCAB);
    return c;
}

client *submit(world *w, client *c) {
    gl_submission submission = {(uint64_t)(c - w->clients), c->asked, c->deadline, on_update, c};
    submission.request.prompt = gl_duplicate(c->tokens, c->length, sizeof(int32_t));
    submission.request.stop_tokens = gl_duplicate(&c->stop_token, 1, sizeof(int32_t));
    submission.request.stop_token_count = 1;
    submission.request.logit_rules = gl_duplicate(
        &(gl_logit_rule){.forbidden_for = c->asked.min_tokens}, 1, sizeof(gl_logit_rule));
    submission.request.logit_rule_count = 1;
    gl_scheduler_submit(w->scheduler, &submission);
    return c;
}

size_t post_step(world *w) {
    const gl_step_message *step = gl_scheduler_plan(w->scheduler);
    if (!step)
        return 0;
    fake_grid_post(w->grid, step);
    size_t rows = 0;
    for (size_t i = 0; i < step->lanes[0]->n_spans; i++)
        rows += step->lanes[0]->spans[i]->n_tokens;
    return rows;
}

void complete_oldest_step(world *w) {
    for (uint32_t stage = 0; stage < w->config.stages; stage++)
        for (uint32_t lane = 0; lane < w->config.lanes; lane++)
            fake_grid_advance(w->grid, stage, lane, w->scheduler);
}

void run_until_idle(world *w) {
    for (int steps = 0; post_step(w), gl_scheduler_steps_in_flight(w->scheduler) > 0; steps++) {
        assert_true(steps < 100000);
        complete_oldest_step(w);
    }
}

gl_engine_status finish_world(world *w) {
    run_until_idle(w);
    gl_engine_status status = gl_scheduler_status(w->scheduler);
    uint64_t cached = 0, generated = 0;
    for (const client *c = w->clients; c < w->clients + w->client_count; c++) {
        assert_int_not_equal(c->finish, GL_UNFINISHED);
        cached += c->cached_tokens;
        generated += c->length - c->asked.prompt_length;
    }
    assert_int_equal(status.cached_tokens, cached);
    assert_int_equal(status.completion_tokens, generated);
    assert_int_equal(status.waiting + status.running + status.used_pages, 0);
    assert_int_equal(status.free_pages + status.cached_pages, w->config.pages * w->config.lanes);
    assert_int_equal(status.free_states + status.cached_states,
                     w->config.state_slots * w->config.lanes);
    assert_true(w->config.prefix_cache ||
                status.cached_pages + status.cached_states + status.cached_tokens == 0);
    gl_scheduler_destroy(w->scheduler);
    fake_grid_destroy(w->grid);
    free(w);
    return status;
}
