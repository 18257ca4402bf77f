#include "coordinator/api/openai/choice.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "coordinator/api/json_text.h"

typedef struct {
    gl_text_buffer *out;
    const gl_served_model *served;
    const gl_openai_request *body;
    const gl_api_request *request;
    const gl_api_update *answer;
    const int32_t *prompt;
    size_t echoed; /* of the prompt's token ids, which then come before the answer's */
    size_t *text_offset;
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
        p = (position){c->prompt[index], i < a->n_prompt_logprobs ? &a->prompt_logprobs[i] : NULL,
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
    if (text.size == 0 || c->body->names_tokens_by_id) {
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
    for (size_t column = 0; column < GL_COUNT(columns); column++) {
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
                gl_put_format(c->out, "%zu", *c->text_offset);
                *c->text_offset += count_characters(gl_served_model_token(c->served, p.token));
            }
        }
    }
    gl_put(c->out, "]}");
}

static void put_text(const choice *c, bool echo) {
    if (!echo) {
        gl_put_string(c->out, gl_text_of_field(c->answer->text));
        return;
    }
    gl_text_buffer text = {0};
    if (c->request->prompt_set_case)
        gl_text_append(&text, gl_text_of_field(c->request->prompt));
    for (size_t i = 0; i < c->request->n_prompt_ids; i++)
        gl_text_append(&text, gl_served_model_token(c->served, c->request->prompt_ids[i]));
    gl_text_append(&text, gl_text_of_field(c->answer->text));
    gl_put_string(c->out, gl_text_of(&text));
    free(text.bytes);
}

/* In a stream each call has its index, by which clients join a call's pieces. */
static void put_tool_calls(const choice *c, bool is_whole) {
    for (size_t i = 0; i < c->answer->n_tool_calls; i++) {
        const gl_api_tool_call *call = c->answer->tool_calls[i];
        gl_put(c->out, i ? ", {" : ", \"tool_calls\": [{");
        if (!is_whole)
            gl_put_format(c->out, "\"index\": %u, ", call->index);
        gl_put(c->out, "\"id\": ");
        gl_put_string(c->out, gl_text_of_field(call->id));
        gl_put(c->out, ", \"type\": \"function\", \"function\": {\"name\": ");
        gl_put_string(c->out, gl_text_of_string(call->function->name));
        gl_put(c->out, ", \"arguments\": ");
        gl_put_string(c->out, gl_text_of_field(call->function->arguments));
        gl_put(c->out, i + 1 < c->answer->n_tool_calls ? "}}" : "}}]");
    }
}

/* vLLM calls the thoughts `reasoning`, and other servers `reasoning_content`, so both are sent. */
static void put_message(const choice *c, bool is_whole, bool is_first) {
    const gl_api_update *a = c->answer;
    bool has_thoughts = a->reasoning_content.len > 0 && c->body->includes_reasoning;
    gl_put(c->out, is_whole ? "\"message\": {" : "\"delta\": {");
    gl_put(c->out, is_first ? "\"role\": \"assistant\", \"content\": " : "\"content\": ");
    if (a->text.len == 0 && (a->n_tool_calls > 0 || (has_thoughts && !is_whole)))
        gl_put(c->out, "null");
    else
        put_text(c, false);
    for (int i = 0; has_thoughts && i < 2; i++) {
        gl_put(c->out, i ? ", \"reasoning\": " : ", \"reasoning_content\": ");
        gl_put_string(c->out, gl_text_of_field(a->reasoning_content));
    }
    put_tool_calls(c, is_whole);
    gl_put(c->out, is_whole ? ", \"refusal\": null}" : "}");
}

/* A token that is not among the alternatives has no known rank, and gives 0 for that. */
static void put_ranked(const choice *c, size_t index, int32_t token, const float *logprob,
                       size_t rank) {
    gl_put_separator(c->out, index);
    gl_put_format(c->out, "\"%d\": {\"logprob\": ", token);
    put_logprob(c, logprob);
    gl_put_format(c->out, rank ? ", \"rank\": %zu" : ", \"rank\": null", rank);
    gl_put(c->out, ", \"decoded_token\": ");
    put_token_name(c, token);
    gl_put(c->out, "}");
}

static void put_prompt_logprobs(const choice *c) {
    gl_put(c->out, ", \"prompt_logprobs\": [null");
    for (size_t index = 1; index < c->echoed; index++) {
        position p = position_at(c, index);
        size_t rank = 0, written = 1;
        for (size_t i = 0; i < p.top_count; i++)
            rank = p.top->token_ids[i] == p.token ? i + 1 : rank;
        gl_put(c->out, ", {");
        put_ranked(c, 0, p.token, p.logprob, rank);
        for (size_t i = 0; i < p.top_count; i++)
            if (i + 1 != rank)
                put_ranked(c, written++, p.top->token_ids[i], &p.top->logprobs[i], i + 1);
        gl_put(c->out, "}");
    }
    gl_put(c->out, "]");
}

void gl_openai_put_prompt(gl_text_buffer *out, const gl_openai_request *request,
                          const gl_served_model *served, const gl_api_update *answer) {
    if (request->lists_prompt_logprobs)
        put_prompt_logprobs(&(choice){out, served, request, .answer = answer,
                                      .prompt = answer->prompt_token_ids,
                                      .echoed = answer->n_prompt_token_ids});
    if (request->returns_token_ids) {
        gl_put(out, ", \"prompt_token_ids\": ");
        gl_put_integers(out, answer->prompt_token_ids, answer->n_prompt_token_ids);
    }
}

void gl_openai_put_choice(gl_text_buffer *out, const gl_openai_request *request,
                          const gl_served_model *served, uint32_t index,
                          const gl_api_update *answer, gl_openai_progress *progress) {
    gl_openai_progress fresh = {0};
    bool is_whole = !progress, is_chat = request->endpoint == GL_OPENAI_CHAT;
    progress = is_whole ? &fresh : progress;
    bool echo = request->echo && !progress->has_begun;
    const gl_api_request *asked = request->requests[index];
    choice c = {out, served, request, asked, answer, .text_offset = &progress->text_offset};
    if (echo) {
        c.prompt = asked->prompt_set_case ? answer->prompt_token_ids : asked->prompt_ids;
        c.echoed = asked->prompt_set_case ? answer->n_prompt_token_ids : asked->n_prompt_ids;
    }
    if (index == 0) /* nearly every chunk's is, and this spares it a printf */
        gl_put(out, "{\"index\": 0, ");
    else
        gl_put_format(out, "{\"index\": %u, ", index);
    if (is_chat) {
        put_message(&c, is_whole, !progress->has_begun);
    } else {
        gl_put(out, "\"text\": ");
        put_text(&c, echo);
    }
    progress->has_begun = true;
    gl_put(out, ", \"logprobs\": ");
    if (!asked->logprobs_set_case)
        gl_put(out, "null");
    else if (is_chat)
        put_chat_logprobs(&c);
    else
        put_completion_logprobs(&c);
    gl_put(out, ", \"finish_reason\": ");
    if (*answer->finish_reason)
        gl_put_string(out, gl_text_of_string(answer->finish_reason));
    else
        gl_put(out, "null");
    if (is_whole || request->returns_token_ids) {
        gl_put(out, ", \"token_ids\": ");
        gl_put_integers(out, answer->token_ids, answer->n_token_ids);
    }
    if (is_whole && !is_chat)
        gl_openai_put_prompt(out, request, served, answer);
    gl_put(out, "}");
}
