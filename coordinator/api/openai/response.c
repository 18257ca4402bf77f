#include "coordinator/api/openai/response.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/memory.h"
#include "coordinator/api/json_text.h"

typedef struct {
    gl_text_buffer *out;
    const gl_served_model *served;
    const gl_api_request *request;
    const gl_api_update *answer;
    size_t echoed; /* of the prompt's token ids, which then come before the answer's */
} choice;

typedef struct {
    int32_t token;
    const float *logprob; /* NULL for a prompt's first token */
    size_t top_count;
    const Gramline__V1__Alternatives *top;
} position;

static size_t count_positions(const choice *c) {
    return c->echoed + c->answer->n_token_ids;
}

static position position_at(const choice *c, size_t index) {
    const gl_api_update *a = c->answer;
    position p = {0};
    if (index < c->echoed) {
        size_t i = index - 1; /* the first wraps round, past every list */
        p = (position){c->request->prompt_ids[index],
                       i < a->n_prompt_logprobs ? &a->prompt_logprobs[i] : NULL,
                       .top = i < a->n_prompt_top_logprobs ? a->prompt_top_logprobs[i] : NULL};
    } else {
        size_t i = index - c->echoed;
        p = (position){a->token_ids[i], i < a->n_logprobs ? &a->logprobs[i] : NULL,
                       .top = i < a->n_top_logprobs ? a->top_logprobs[i] : NULL};
    }
    p.top_count = p.top ? GL_MIN(p.top->n_token_ids, p.top->n_logprobs) : 0;
    return p;
}

/* JSON has no infinity, so OpenAI gives -9999 for a token that cannot occur. */
static void put_logprob(const choice *c, const float *logprob) {
    if (logprob)
        gl_put_float(c->out, isfinite(*logprob) ? *logprob : -9999);
    else
        gl_put(c->out, "null");
}

/* Tokens' names must differ, since they are keys. So a token that is part of a character is spelled
 * as bytes, as OpenAI does, and a token with no text by its id, as vLLM can. */
static void put_token_name(const choice *c, int32_t token) {
    gl_text text = gl_served_model_token(c->served, token);
    size_t valid = 0;
    while (valid < text.size && gl_text_next(text, &valid) >= 0)
        continue;
    if (text.size == 0) {
        gl_put_format(c->out, "\"token_id:%d\"", token);
    } else if (valid == text.size) {
        gl_put_string(c->out, text);
    } else {
        gl_put(c->out, "\"bytes:");
        for (size_t i = 0; i < text.size; i++)
            gl_put_format(c->out, "\\\\x%02x", (uint8_t)text.bytes[i]);
        gl_put(c->out, "\"");
    }
}

static void put_chat_token(const choice *c, int32_t token, const float *logprob) {
    gl_text text = gl_served_model_token(c->served, token);
    gl_put(c->out, "{\"token\": ");
    put_token_name(c, token);
    gl_put(c->out, ", \"logprob\": ");
    put_logprob(c, logprob);
    gl_put(c->out, text.size ? ", \"bytes\": [" : ", \"bytes\": null");
    for (size_t i = 0; i < text.size; i++)
        gl_put_format(c->out, i + 1 < text.size ? "%u, " : "%u]", (uint8_t)text.bytes[i]);
}

static void put_chat_logprobs(const choice *c) {
    gl_put(c->out, "{\"content\": [");
    for (size_t index = 0; index < count_positions(c); index++) {
        position p = position_at(c, index);
        gl_put_separator(c->out, index);
        put_chat_token(c, p.token, p.logprob);
        gl_put(c->out, ", \"top_logprobs\": [");
        for (size_t i = 0; i < p.top_count; i++) {
            gl_put_separator(c->out, i);
            put_chat_token(c, p.top->token_ids[i], &p.top->logprobs[i]);
            gl_put(c->out, "}");
        }
        gl_put(c->out, "]}");
    }
    gl_put(c->out, "], \"refusal\": null}");
}

static void put_entry(const choice *c, size_t index, int32_t token, const float *logprob) {
    gl_put_separator(c->out, index);
    put_token_name(c, token);
    gl_put(c->out, ": ");
    put_logprob(c, logprob);
}

/* The token itself is always among its alternatives. */
static void put_likeliest(const choice *c, position p) {
    bool is_listed = false;
    gl_put(c->out, p.logprob ? "{" : "null");
    if (!p.logprob)
        return;
    for (size_t i = 0; i < p.top_count; i++) {
        put_entry(c, i, p.top->token_ids[i], &p.top->logprobs[i]);
        is_listed = is_listed || p.top->token_ids[i] == p.token;
    }
    if (!is_listed)
        put_entry(c, p.top_count, p.token, p.logprob);
    gl_put(c->out, "}");
}

static size_t count_characters(gl_text text) {
    size_t count = 0;
    for (size_t i = 0; i < text.size; i++)
        count += (text.bytes[i] & 0xC0) != 0x80;
    return count;
}

static void put_completion_logprobs(const choice *c) {
    enum { TOKENS, LOGPROBS, LIKELIEST, OFFSETS };
    static const char *const columns[] = {"tokens", "token_logprobs", "top_logprobs",
                                          "text_offset"};
    for (size_t column = 0, offset = 0; column < GL_COUNT(columns); column++) {
        gl_put_format(c->out, "%s\"%s\": [", column ? "], " : "{", columns[column]);
        for (size_t index = 0; index < count_positions(c); index++) {
            position p = position_at(c, index);
            gl_put_separator(c->out, index);
            if (column == TOKENS) {
                put_token_name(c, p.token);
            } else if (column == LOGPROBS) {
                put_logprob(c, p.logprob);
            } else if (column == LIKELIEST) {
                put_likeliest(c, p);
            } else {
                gl_put_format(c->out, "%zu", offset);
                offset += count_characters(gl_served_model_token(c->served, p.token));
            }
        }
    }
    gl_put(c->out, "]}");
}

static void put_text(const choice *c, bool echo) {
    gl_text_buffer text = {0};
    if (echo && c->request->prompt_set_case)
        gl_text_append(&text, gl_text_of_field(c->request->prompt));
    for (size_t i = 0; i < c->echoed; i++)
        gl_text_append(&text, gl_served_model_token(c->served, c->request->prompt_ids[i]));
    gl_text_append(&text, gl_text_of_field(c->answer->text));
    gl_put_string(c->out, gl_text_of(&text));
    free(text.bytes);
}

static void put_choice(const choice *c, const gl_openai_request *request, uint32_t index) {
    bool is_chat = request->endpoint == GL_OPENAI_CHAT;
    gl_put_format(c->out, "{\"index\": %u, %s", index,
                  is_chat ? "\"message\": {\"role\": \"assistant\", \"content\": " : "\"text\": ");
    put_text(c, request->echo);
    gl_put(c->out, is_chat ? ", \"refusal\": null}, \"logprobs\": " : ", \"logprobs\": ");
    if (!c->request->logprobs_set_case)
        gl_put(c->out, "null");
    else if (is_chat)
        put_chat_logprobs(c);
    else
        put_completion_logprobs(c);
    gl_put(c->out, ", \"finish_reason\": ");
    gl_put_string(c->out, gl_text_of_string(c->answer->finish_reason));
    gl_put(c->out, ", \"token_ids\": ");
    gl_put_integers(c->out, c->answer->token_ids, c->answer->n_token_ids);
    gl_put(c->out, "}");
}

void gl_openai_put_response(gl_text_buffer *out, const gl_openai_request *request,
                            const gl_api_result *results, const gl_served_model *served,
                            uint64_t number) {
    bool is_chat = request->endpoint == GL_OPENAI_CHAT;
    gl_put_format(out, "{\"id\": \"%s-%" PRIu64 "\", \"object\": \"%s\", \"created\": %lld",
                  is_chat ? "chatcmpl" : "cmpl", number,
                  is_chat ? "chat.completion" : "text_completion", (long long)time(NULL));
    gl_put(out, ", \"model\": ");
    gl_put_string(out, gl_text_of_string(request->model ? request->model : served->path));
    gl_put(out, ", \"system_fingerprint\": ");
    gl_put_string(out, gl_text_of_string(served->system_fingerprint));
    gl_put(out, ", \"choices\": [");
    uint64_t prompt_tokens = 0, completion_tokens = 0;
    for (uint32_t i = 0; i < request->request_count; i++) {
        const gl_api_request *asked = request->requests[i];
        choice c = {out, served, asked, results[i].whole, request->echo ? asked->n_prompt_ids : 0};
        gl_put_separator(out, i);
        put_choice(&c, request, i);
        prompt_tokens += i % request->choices_per_prompt ? 0 : c.answer->usage->prompt_tokens;
        completion_tokens += c.answer->usage->completion_tokens;
    }
    gl_put_format(out,
                  "], \"usage\": {\"prompt_tokens\": %" PRIu64 ", \"completion_tokens\": %" PRIu64
                  ", \"total_tokens\": %" PRIu64 "}}",
                  prompt_tokens, completion_tokens, prompt_tokens + completion_tokens);
}

int gl_openai_http_status(const Gramline__V1__Error *error) {
    if (!error)
        return 200;
    if (strcmp(error->code, gl_status_name(GL_INVALID_ARGUMENT)) == 0)
        return 400;
    return gl_transient_status(error->code) == GL_OK ? 500 : 503;
}

void gl_openai_put_error(gl_text_buffer *out, const Gramline__V1__Error *error) {
    gl_put(out, "{\"error\": {\"message\": ");
    gl_put_string(out, gl_text_of_string(error->message));
    gl_put_format(out, ", \"type\": \"%s\", \"param\": null, \"code\": null}}",
                  gl_openai_http_status(error) == 400 ? "invalid_request_error" : "server_error");
}
