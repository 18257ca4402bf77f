#include "coordinator/scheduler/sequence.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/ops.h"
#include "model/info.h"

const gl_error gl_nan_error = {GL_INTERNAL,
                               "the model's output is NaN; its weights may be damaged"};

static uint32_t alternatives(int32_t logprobs) {
    return logprobs == GL_NO_LOGPROBS ? 0 : (uint32_t)logprobs;
}

static void count_generated(gl_sequence *sequence, int32_t token) {
    uint32_t at = 0;
    for (uint32_t end = sequence->seen_count; at < end;) {
        uint32_t middle = at + (end - at) / 2;
        if (sequence->seen[middle] < token)
            at = middle + 1;
        else
            end = middle;
    }
    if (at == sequence->seen_count || sequence->seen[at] != token) {
        size_t later = sequence->seen_count++ - at;
        memmove(sequence->seen + at + 1, sequence->seen + at, later * sizeof(int32_t));
        memmove(sequence->seen_generated + at + 1, sequence->seen_generated + at,
                later * sizeof(uint32_t));
        sequence->seen[at] = token;
        sequence->seen_generated[at] = 0;
    }
    sequence->seen_generated[at]++;
}

static int compare_tokens(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

/* Sorts the prompt into `seen` at once. Inserting a long one's tokens one by one would hold up the
 * engine for seconds. */
static void list_prompt_tokens(gl_sequence *sequence) {
    int32_t *seen = memcpy(sequence->seen, sequence->tokens, sequence->length * sizeof *seen);
    qsort(seen, sequence->length, sizeof *seen, compare_tokens);
    for (uint32_t i = 0; i < sequence->length; i++)
        if (i == 0 || seen[i] != seen[i - 1]) {
            sequence->seen_generated[sequence->seen_count] = 0;
            seen[sequence->seen_count++] = seen[i];
        }
}

static void choose_biases(gl_sequence *sequence) {
    const gl_request *request = &sequence->submitted.request;
    uint32_t generated = sequence->length - request->prompt_length;
    sequence->bias_count = 0;
    uint32_t until = request->max_tokens;
    for (uint32_t i = 0; i < request->logit_rule_count; i++) {
        gl_logit_rule rule = request->logit_rules[i];
        sequence->biased_tokens[sequence->bias_count] = rule.token;
        float bias = generated < rule.forbidden_for ? -INFINITY : rule.bias;
        sequence->biases[sequence->bias_count] = bias;
        sequence->bias_count += bias != 0;
        until = generated < rule.forbidden_for ? GL_MIN(until, rule.forbidden_for) : until;
    }
    sequence->biases_until = request->prompt_length + until;
}

/* A scope is a hash with a secret in it, so nobody can look for two whose first bytes agree. */
static gl_prefix empty_prefix(const gl_request *request) {
    uint64_t scope;
    memcpy(&scope, request->cache_scope, sizeof scope);
    return gl_empty_prefix(scope, request->lora);
}

gl_sequence *gl_sequence_create(const gl_submission *submitted, const gl_tokenizer *tokenizer) {
    gl_sequence *sequence = gl_alloc(1, sizeof *sequence);
    sequence->submitted = *submitted;
    gl_request *request = &sequence->submitted.request;
    size_t longest = (size_t)request->prompt_length + request->max_tokens;
    request->prompt = gl_resize(request->prompt, longest, sizeof *request->prompt);
    sequence->tokens = request->prompt;
    sequence->length = request->prompt_length;
    sequence->hold = (gl_cache_hold){.tokens = sequence->tokens,
                                     .prompt_length = request->prompt_length,
                                     .longest = (uint32_t)longest,
                                     .empty_prefix = empty_prefix(request)};
    sequence->text = gl_detokenizer_create(tokenizer, request->stop, request->stop_count);
    gl_detokenizer_show(sequence->text, request->shown_tokens);
    gl_detokenizer_configure(sequence->text, request->keeps_special_tokens, request->keeps_stop,
                             request->min_tokens);
    if (request->logit_rule_count > 0) {
        sequence->biased_tokens = gl_alloc(request->logit_rule_count, sizeof(int32_t));
        sequence->biases = gl_alloc(request->logit_rule_count, sizeof(float));
    }
    choose_biases(sequence);

    const gl_sampling_params *params = &request->sampling;
    if (gl_has_penalty(params)) {
        sequence->seen = gl_resize(NULL, longest, sizeof *sequence->seen);
        sequence->seen_generated = gl_resize(NULL, longest, sizeof *sequence->seen_generated);
        if (params->repetition_penalty != 1)
            list_prompt_tokens(sequence);
    }
    return sequence;
}

void gl_sequence_destroy(gl_sequence *sequence) {
    gl_request_clear(&sequence->submitted.request);
    gl_detokenizer_destroy(sequence->text);
    free(sequence->seen);
    free(sequence->seen_generated);
    free(sequence->biased_tokens);
    free(sequence->biases);
    free(sequence->emissions);
    gl_lookup_drafts_free(&sequence->drafter.lookup);
    free(sequence);
}

/* Returns how many positions have a next token that is the prompt's and is to be scored. */
static uint32_t scored_positions(const gl_sequence *sequence) {
    const gl_request *request = &sequence->submitted.request;
    return request->prompt_logprobs == GL_NO_LOGPROBS ? 0 : request->prompt_length - 1;
}

uint32_t gl_sequence_goal(const gl_sequence *sequence) {
    return sequence->submitted.request.max_tokens ? sequence->length : scored_positions(sequence);
}

uint32_t gl_sequence_reusable(const gl_sequence *sequence) {
    return sequence->reached < scored_positions(sequence) ? sequence->reached
                                                          : gl_sequence_goal(sequence) - 1;
}

static void describe_sampling(const gl_sequence *sequence, gl_sampling_message *sampling) {
    const gl_request *request = &sequence->submitted.request;
    *sampling = (gl_sampling_message)GRAMLINE__CONTROL__SAMPLING__INIT;
    sampling->seed = request->seed;
    sampling->params =
        (ProtobufCBinaryData){sizeof request->sampling, (uint8_t *)&request->sampling};
    sampling->n_seen_tokens = sampling->n_seen_generated = sequence->seen_count;
    sampling->seen_tokens = sequence->seen;
    sampling->seen_generated = sequence->seen_generated;
    sampling->n_biased_tokens = sampling->n_biases = sequence->bias_count;
    sampling->biased_tokens = sequence->biased_tokens;
    sampling->biases = sequence->biases;
    sampling->masked = request->matcher != NULL;
    sampling->top_logprobs = alternatives(request->logprobs);
}

void gl_sequence_view(const gl_sequence *sequence, uint32_t first, uint32_t end, uint32_t history,
                      gl_span_message *span) {
    *span = (gl_span_message)GRAMLINE__CONTROL__SPAN__INIT;
    span->first_position = first;
    span->n_tokens = end - first;
    span->tokens = sequence->tokens + first;
    span->n_history = GL_MIN(history, first);
    span->history = span->tokens - span->n_history;
}

void gl_sequence_next_span(gl_sequence *sequence, uint32_t most, uint32_t history,
                           gl_span_message *span, gl_sampling_message *sampling) {
    const gl_request *request = &sequence->submitted.request;
    uint32_t first = sequence->scheduled;
    uint32_t end = GL_MIN(first + most, gl_sequence_goal(sequence));
    bool scoring = sequence->reached < scored_positions(sequence);
    /* Scored tokens start at their span's first row, so a recomputation stops where the unscored
     * positions begin. */
    if (scoring && first < sequence->reached)
        end = GL_MIN(end, sequence->reached);
    gl_sequence_view(sequence, first, end, history, span);
    if (scoring && first == sequence->reached) {
        span->n_scored_tokens = GL_MIN(end, scored_positions(sequence)) - first;
        span->scored_tokens = sequence->tokens + first + 1;
        span->scored_top_logprobs = alternatives(request->prompt_logprobs);
    }
    gl_cache_place_span(&sequence->hold, span);
    span->lora = request->lora;
    if (end == sequence->length) {
        describe_sampling(sequence, sampling);
        span->sampling = sampling;
    } else {
        span->next_token = (uint32_t)sequence->tokens[end];
    }
    sequence->scheduled = end;
    sequence->reached = GL_MAX(sequence->reached, end);
}

void gl_sequence_following_span(gl_sequence *sequence, uint32_t after, uint32_t drafts,
                                uint32_t history, gl_span_message *span,
                                gl_sampling_message *sampling) {
    static int32_t unknown[GL_MAX(GL_MAX_HISTORY, 1 + GL_MAX_DRAFTS)];
    *span = (gl_span_message)GRAMLINE__CONTROL__SPAN__INIT;
    span->first_position = after;
    span->tokens = span->history = unknown;
    span->n_tokens = 1 + drafts;
    span->n_history = GL_MIN(history, after);
    span->drafts = drafts;
    span->lora = sequence->submitted.request.lora;
    describe_sampling(sequence, span->sampling = sampling);
    gl_cache_place_span(&sequence->hold, span);
}

/* The rows of a span share their biases. After a failure of the workers a sequence goes token by
 * token, so that the next failure shows whether one of its tokens is the cause. */
static uint32_t steady_tokens(const gl_sequence *sequence) {
    return sequence->failures ? 0 : sequence->biases_until - sequence->length;
}

bool gl_sequence_is_steady(const gl_sequence *sequence, uint32_t tokens) {
    return tokens <= steady_tokens(sequence);
}

uint32_t gl_sequence_draft_room(const gl_sequence *sequence, uint32_t ahead) {
    return GL_MAX(steady_tokens(sequence), ahead + 1) - (ahead + 1);
}

void gl_sequence_set_drafts(gl_sequence *sequence, const int32_t *drafts, uint32_t count) {
    memcpy(sequence->tokens + sequence->length, drafts, count * sizeof *drafts);
}

gl_span_request gl_span_request_of(gl_sequence *sequence, const gl_span_message *span) {
    uint32_t scored = (uint32_t)span->n_scored_tokens;
    return (gl_span_request){
        .sequence = sequence,
        .first = span->first_position,
        .end = span->first_position + (uint32_t)span->n_tokens,
        .scored = scored,
        .tops = scored * span->scored_top_logprobs +
                (span->sampling ? gl_sampled_rows(span) * span->sampling->top_logprobs : 0),
        .samples = gl_sampled_rows(span),
        .next_drafts = span->next_drafts,
        .completes = span->sampling || gl_sequence_unscheduled(sequence) == 0};
}

static void report(const gl_sequence *sequence, gl_update update) {
    update.prompt_ids = sequence->tokens;
    update.prompt_tokens = sequence->submitted.request.prompt_length;
    update.completion_tokens = sequence->length - update.prompt_tokens;
    update.cached_tokens = sequence->cached_tokens;
    update.admitted = sequence->admitted;
    gl_reply_parser *parser = sequence->submitted.request.reply;
    gl_reply_piece piece;
    if (parser && (update.generated || update.finish != GL_UNFINISHED)) {
        gl_reply_end end = update.finish == GL_UNFINISHED    ? GL_REPLY_GOES_ON
                           : update.finish == GL_FINISH_STOP ? GL_REPLY_STOPS
                                                             : GL_REPLY_IS_CUT;
        piece = gl_reply_parser_push(parser, update.text, end);
        update.text = piece.text;
        update.reply = &piece;
    }
    if (!update.text.bytes)
        update.text.bytes = "";
    sequence->submitted.on_update(sequence->submitted.context, &update);
}

void gl_sequence_end(gl_sequence *sequence, gl_finish finish, const gl_error *error) {
    sequence->ended = true;
    report(sequence, (gl_update){.text = gl_detokenizer_finish(sequence->text),
                                 .finish = finish,
                                 .error = error});
}

static gl_scored_token read_entry(gl_span_results *results, int32_t logprobs) {
    const gl_step_result *result = results->result;
    gl_scored_token scored = {.token = result->tokens[results->entry],
                              .logprob = result->logprobs[results->entry],
                              .top_count = alternatives(logprobs)};
    if (scored.top_count) {
        scored.top_tokens = result->top_tokens + results->top;
        scored.top_logprobs = result->top_logprobs + results->top;
    }
    results->entry++;
    results->top += scored.top_count;
    return scored;
}

static void report_prompt(const gl_sequence *sequence, uint32_t count, gl_span_results *results) {
    gl_scored_token *scored = gl_alloc(count, sizeof *scored);
    for (uint32_t i = 0; i < count; i++)
        scored[i] = read_entry(results, sequence->submitted.request.prompt_logprobs);
    report(sequence, (gl_update){.prompt = scored, .prompt_count = count});
    free(scored);
}

static bool is_stop_token(const gl_request *request, int32_t token) {
    for (uint32_t i = 0; i < request->stop_token_count; i++)
        if (request->stop_tokens[i] == token)
            return true;
    return false;
}

static void append_sampled_token(gl_sequence *sequence, gl_span_results *results) {
    const gl_request *request = &sequence->submitted.request;
    const gl_error *ending =
        gl_matcher_ending(request->matcher, sequence->length - request->prompt_length);
    if (ending) {
        bool is_complete = ending->status == GL_OK;
        gl_sequence_end(sequence, is_complete ? GL_FINISH_STOP : GL_FINISH_ERROR,
                        is_complete ? NULL : ending);
        return;
    }
    gl_scored_token sampled = read_entry(results, request->logprobs);
    sequence->tokens[sequence->length++] = sampled.token;
    if (sequence->seen)
        count_generated(sequence, sampled.token);
    if (sequence->length == sequence->biases_until)
        choose_biases(sequence);

    gl_update update = {.generated = &sampled};
    bool stop_token = is_stop_token(request, sampled.token);
    if (!stop_token || request->keeps_stop)
        update.text = gl_detokenizer_push(sequence->text, sampled.token);
    report(sequence, update);
    if (stop_token || gl_detokenizer_stopped(sequence->text))
        gl_sequence_end(sequence, GL_FINISH_STOP, NULL);
    else if (sequence->length == request->prompt_length + request->max_tokens)
        gl_sequence_end(sequence, GL_FINISH_LENGTH, NULL);
}

static void prefetch_bytes(const void *from, size_t size) {
    enum { CACHE_LINE = 64 };
    for (size_t at = 0; at < size; at += CACHE_LINE)
        __builtin_prefetch((const char *)from + at);
}

void gl_span_requests_prefetch(const gl_span_request *span_requests, size_t left) {
    enum { NEAR = 4, FAR = 8, MOST_PAGES = 128 };
    if (left > FAR)
        prefetch_bytes(span_requests[FAR].sequence, offsetof(gl_sequence, drafter));
    if (left > NEAR) {
        const gl_sequence *near = span_requests[NEAR].sequence;
        __builtin_prefetch(near->tokens + near->length);
        __builtin_prefetch(near->submitted.context);
        __builtin_prefetch(near->text);
        prefetch_bytes(near->hold.pages,
                       GL_MIN(near->hold.page_count, MOST_PAGES) * sizeof(int32_t));
    }
}

gl_mask_query gl_span_mask_query(const gl_span_request *span_request, uint32_t lane) {
    const gl_sequence *sequence = span_request->sequence;
    const gl_request *request = &sequence->submitted.request;
    return (gl_mask_query){.matcher = sequence->ended ? NULL : request->matcher,
                           .output = sequence->tokens + request->prompt_length,
                           .length = sequence->length - request->prompt_length,
                           .rows = span_request->samples,
                           .stop_tokens = request->stop_tokens,
                           .stop_token_count = request->stop_token_count,
                           .biased_tokens = sequence->biased_tokens,
                           .biases = sequence->biases,
                           .bias_count = sequence->bias_count,
                           .lane = lane};
}

uint32_t gl_span_accepted(const gl_span_request *span_request, gl_span_results results) {
    const gl_sequence *sequence = span_request->sequence;
    uint32_t accepted = 0;
    while (accepted + 1 < span_request->samples &&
           sequence->tokens[sequence->length + accepted] ==
               results.result->tokens[results.entry + accepted])
        accepted++;
    return accepted;
}

/* Ends the sequence unless its next `count` entries are numbers. */
static bool check_entries(gl_sequence *sequence, const gl_span_results *results, uint32_t count) {
    for (uint32_t i = 0; i < count && !sequence->ended; i++)
        if (isnan(results->result->logprobs[results->entry + i]))
            gl_sequence_end(sequence, GL_FINISH_ERROR, &gl_nan_error);
    return !sequence->ended;
}

void gl_sequence_take_results(const gl_span_request *span_request, gl_span_results results,
                              uint32_t kept) {
    gl_sequence *sequence = span_request->sequence;
    if (!check_entries(sequence, &results, span_request->scored + (span_request->samples > 0)))
        return;
    if (span_request->scored)
        report_prompt(sequence, span_request->scored, &results);
    if (span_request->samples)
        for (uint32_t i = 0; i <= kept && check_entries(sequence, &results, 1); i++)
            append_sampled_token(sequence, &results);
    else if (span_request->completes)
        gl_sequence_end(sequence, GL_FINISH_LENGTH, NULL);
}
