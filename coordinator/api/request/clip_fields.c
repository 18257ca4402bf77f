#include "coordinator/api/request/clip_fields.h"

#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "coordinator/api/request/fields.h"

static const char *const KINDS[] = {
    [GL_MASK_FULL] = "full", [GL_MASK_LOCAL] = "local", [GL_MASK_CHUNKED] = "chunked"};

gl_mask_name gl_name_mask(gl_key_mask mask) {
    gl_mask_name name = {"full"};
    if (mask.kind != GL_MASK_FULL)
        snprintf(name.text, sizeof name.text, "%s:%u,%u", KINDS[mask.kind], mask.left, mask.right);
    return name;
}

/* Steps over `before` and then a number below 2^31. */
static bool read_count(const char **text, char before, uint32_t *count) {
    if (*(*text)++ != before)
        return false;
    const char *first = *text;
    uint64_t number = 0;
    for (; **text >= '0' && **text <= '9' && number <= INT32_MAX; ++*text)
        number = 10 * number + (uint64_t)(**text - '0');
    *count = (uint32_t)number;
    return *text > first && number <= INT32_MAX;
}

bool gl_parse_mask(const char *text, gl_key_mask *mask) {
    for (size_t kind = 0; kind < GL_COUNT(KINDS); kind++) {
        if (strncmp(text, KINDS[kind], strlen(KINDS[kind])) != 0)
            continue;
        *mask = (gl_key_mask){.kind = (gl_mask_kind)kind};
        text += strlen(KINDS[kind]);
        return (kind == GL_MASK_FULL ||
                (read_count(&text, ':', &mask->left) && read_count(&text, ',', &mask->right))) &&
               !*text;
    }
    return false;
}

static gl_status refuse_mask(const char *text, gl_error *err) {
    char shown[48];
    snprintf(shown, sizeof shown, "\"%.40s\"", text);
    for (char *c = shown; *c; c++)
        *c = *c >= ' ' && *c <= '~' ? *c : '?';
    return gl_field_refuse("attention", "attention", shown, err);
}

/* Decoding is greedy, so a temperature of 0 or a seed is harmless. */
static const char *find_text_field(const gl_api_request *r) {
    const struct {
        const char *name;
        bool is_set;
    } fields[] = {
        {"max_tokens", r->max_tokens_set_case},
        {"fill_context", r->fill_context},
        {"ignore_eos", r->ignore_eos},
        {"stop", r->n_stop > 0},
        {"stop_token_ids", r->n_stop_token_ids > 0},
        {"min_tokens", r->min_tokens_set_case},
        {"min_length", r->min_length_set_case},
        {"max_length", r->max_length_set_case},
        {"skip_special_tokens: false", r->skip_special_tokens_set_case && !r->skip_special_tokens},
        {"logit_bias", r->n_logit_bias > 0},
        {"suppress_tokens", r->n_suppress_tokens > 0},
        {"begin_suppress_tokens", r->n_begin_suppress_tokens > 0},
        {"a temperature above 0", r->temperature_set_case && r->temperature > 0},
        {"top_p", r->top_p_set_case},
        {"top_k", r->top_k_set_case},
        {"min_p", r->min_p_set_case},
        {"repetition_penalty", r->repetition_penalty_set_case},
        {"presence_penalty", r->presence_penalty_set_case},
        {"frequency_penalty", r->frequency_penalty_set_case},
        {"logprobs above 0", r->logprobs_set_case && r->logprobs > 0},
        {"prompt_logprobs", r->prompt_logprobs_set_case},
        {"adapter", r->adapter.len > 0},
    };
    for (size_t i = 0; i < GL_COUNT(fields); i++)
        if (fields[i].is_set)
            return fields[i].name;
    return NULL;
}

gl_status gl_clip_fields_take(const gl_api_request *request, gl_clip_request *out, gl_error *err) {
    const char *text = request->prompt_set_case ? "prompt"
                       : request->n_prompt_ids  ? "prompt_ids"
                       : request->n_messages    ? "messages"
                                                : NULL;
    if (text)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "%s needs a text model, but this is a speech model; give audio alone", text);
    if (!request->audio_set_case)
        return gl_fail(err, GL_INVALID_ARGUMENT, "audio is missing, and this is a speech model");
    const char *misplaced = find_text_field(request);
    if (misplaced)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "%s does not apply to audio, which takes only id, attention and logprobs: 0",
                       misplaced);
    out->has_mask = *request->attention;
    if (out->has_mask && !gl_parse_mask(request->attention, &out->mask))
        return refuse_mask(request->attention, err);
    return GL_OK;
}
