#include "coordinator/api/request/check.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/json.h"
#include "base/memory.h"
#include "coordinator/api/request/clip_fields.h"
#include "coordinator/api/request/fields.h"
#include "coordinator/api/request/logit_rules.h"
#include "coordinator/api/request/reply.h"
#include "coordinator/text/chat_template.h"

/* Tokenising goes this far past the limit, so that a near miss is told its length. */
enum { COUNTED_EXCESS = 4096 };

/* A lower temperature is greedy, as in vLLM. Dividing by it could overflow, and would pick the same
 * token. */
static const float LEAST_TEMPERATURE = 1e-5F;

static const char *prompt_field(const gl_api_request *request) {
    return request->n_messages > 0    ? "messages"
           : request->prompt_set_case ? "prompt"
                                      : "prompt_ids";
}

/* The most tokens that a request may have, and the limit that says so. */
typedef struct {
    uint32_t tokens;
    const char *name;
} length_limit;

static length_limit limit_of(const gl_engine_info *engine) {
    uint32_t most = GL_MIN(engine->max_context, engine->kv_tokens);
    return (length_limit){most, most == engine->max_context ? "context (--max-context)"
                                                            : "KV cache (--kv-tokens)"};
}

/* A text's last tokens are known only when all of it has been tokenised. */
static size_t most_ids(const gl_engine_info *engine, const gl_api_request *request) {
    return (request->truncate_prompt_tokens_set_case ? GL_MAX_PROMPT_BYTES : 0) +
           (size_t)limit_of(engine).tokens + COUNTED_EXCESS;
}

/* How many of a prompt's last tokens are kept. */
static size_t kept_length(const gl_engine_info *engine, const gl_api_request *request,
                          size_t length) {
    if (!request->truncate_prompt_tokens_set_case)
        return length;
    int64_t room =
        (int64_t)limit_of(engine).tokens - (request->max_tokens_set_case ? request->max_tokens : 1);
    int64_t most = request->truncate_prompt_tokens < 0 ? room : request->truncate_prompt_tokens;
    return GL_MIN(length, (size_t)GL_MAX(most, 1));
}

static void keep_ids(const int32_t *ids, size_t count, size_t kept, gl_request *out) {
    out->prompt_length = (uint32_t)kept;
    out->prompt = kept ? gl_duplicate(ids + count - kept, kept, sizeof *ids) : NULL;
}

static gl_status refuse_length(const gl_api_request *request, length_limit limit, bool is_exact,
                               size_t tokens, gl_error *err) {
    return gl_fail(err, GL_INVALID_ARGUMENT,
                   "%s has %s%zu tokens, but the %s holds %u, prompt and completion together",
                   prompt_field(request), is_exact ? "" : "over ", tokens, limit.name,
                   limit.tokens);
}

static void trace_spans(const gl_api_request *request, const int32_t *offsets, size_t count,
                        char origin, gl_text_buffer *origins) {
    if (count > 0 && origins->size == 0)
        gl_text_append_copies(origins, GL_FROM_TEMPLATE, request->prompt.len);
    for (size_t i = 0; i < count && origins->size > 0; i += 2)
        memset(origins->bytes + offsets[i], origin, offsets[i + 1] - offsets[i]);
}

/* By default a conversation gets no leading tokens, since its template writes its own. */
static gl_status tokenize(const gl_request_rules *rules, const gl_api_request *request, size_t most,
                          gl_reply_plan *reply, gl_traced_text *traced, gl_int_list *ids,
                          gl_error *err) {
    const gl_tokenizer *tokenizer = rules->engine->tokenizer;
    gl_text text = {(const char *)request->prompt.data, request->prompt.len};
    if (request->n_messages > 0) {
        const gl_chat *chat = rules->engine->chat;
        gl_chat_tools tools = {reply->tools.list, reply->tools.callable};
        GL_TRY(gl_chat_render(chat, request, tools, limit_of(rules->engine).tokens, traced, err));
        reply->thinking = gl_thinking_after(gl_chat_reply_syntax(chat).thoughts, traced);
        text = gl_text_of(&traced->text);
    }
    trace_spans(request, request->assistant_spans, request->n_assistant_spans, GL_FROM_ASSISTANT,
                &traced->origins);
    trace_spans(request, request->user_spans, request->n_user_spans, GL_FROM_USER,
                &traced->origins);
    if (text.size == 0)
        return GL_OK;
    if (text.size > GL_MAX_PROMPT_BYTES)
        return gl_fail(err, GL_INVALID_ARGUMENT, "the text is over %d bytes", GL_MAX_PROMPT_BYTES);
    bool adds = request->add_special_tokens_set_case ? request->add_special_tokens
                                                     : request->n_messages == 0;
    gl_encode_options options = {most, adds, traced->origins.bytes,
                                 gl_chat_token_guards(rules->engine->chat), rules->cancelled};
    return gl_tokenizer_encode(tokenizer, text, options, ids, err);
}

static gl_status take_text(const gl_request_rules *rules, const gl_api_request *request,
                           gl_reply_plan *reply, gl_request *out, gl_error *err) {
    length_limit limit = limit_of(rules->engine);
    size_t most = most_ids(rules->engine, request);
    gl_traced_text traced = {0};
    gl_int_list ids = {0};
    gl_status status = tokenize(rules, request, most, reply, &traced, &ids, err);
    gl_traced_text_clear(&traced);
    keep_ids(ids.items, ids.count, kept_length(rules->engine, request, ids.count), out);
    free(ids.items);
    if (status == GL_RESOURCE_EXHAUSTED)
        return refuse_length(request, limit, false, most, err);
    return status == GL_OK ? GL_OK : gl_fail_within(err, "%s", prompt_field(request));
}

gl_status gl_request_tokenize(const gl_request_rules *rules, const gl_api_request *request,
                              gl_int_list *ids, gl_error *err) {
    GL_TRY(gl_fields_check(request, err));
    gl_traced_text traced = {0};
    gl_reply_plan reply = {0};
    gl_status status = gl_tools_read(request, &reply.tools, err);
    if (status == GL_OK && tokenize(rules, request, INT32_MAX, &reply, &traced, ids, err) != GL_OK)
        status = gl_fail_within(err, "%s", prompt_field(request));
    gl_traced_text_clear(&traced);
    gl_tools_clear(&reply.tools);
    return status;
}

static gl_status take_prompt(const gl_request_rules *rules, const gl_api_request *request,
                             gl_reply_plan *reply, gl_request *out, gl_error *err) {
    const gl_engine_info *engine = rules->engine;
    bool is_text = request->prompt_set_case || request->n_messages > 0;
    if (request->n_messages > 0 && (request->prompt_set_case || request->n_prompt_ids > 0))
        return gl_fail(err, GL_INVALID_ARGUMENT, "give messages or %s, but not both",
                       request->prompt_set_case ? "prompt" : "prompt_ids");
    if (is_text && request->n_prompt_ids > 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "give prompt or prompt_ids, but not both");
    if (is_text && !engine->tokenizer)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "%s needs a tokenizer.json, which this model lacks; give prompt_ids",
                       prompt_field(request));
    if (request->truncate_prompt_tokens_set_case && request->truncate_prompt_tokens == 0)
        return gl_field_refuse("truncate_prompt_tokens", "truncate_prompt_tokens", "0", err);
    size_t kept = kept_length(engine, request, request->n_prompt_ids);
    if (kept > limit_of(engine).tokens)
        return refuse_length(request, limit_of(engine), true, kept, err);
    if (is_text)
        GL_TRY(take_text(rules, request, reply, out, err));
    else
        keep_ids(request->prompt_ids, request->n_prompt_ids, kept, out);
    if (out->prompt_length == 0)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "the prompt is empty or missing: give prompt, prompt_ids or messages, with "
                       "at least one token");
    return gl_token_ids_check(is_text ? "the tokenised prompt" : "prompt_ids", out->prompt,
                              out->prompt_length, engine->model->vocab, err);
}

static gl_status take_default_length(const gl_request_rules *rules, const gl_api_request *request,
                                     uint32_t room, gl_request *out, gl_error *err) {
    const gl_api_request *source = request->max_length_set_case ? request : &rules->defaults;
    int64_t wanted = source->max_length_set_case ? (int64_t)source->max_length - out->prompt_length
                                                 : source->max_tokens;
    if (request->fill_context && source != request)
        wanted = room;
    else if (source->max_length_set_case && wanted <= 0)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "%s has %u tokens, but %s is %d, prompt and completion together; give "
                       "max_tokens",
                       prompt_field(request), out->prompt_length,
                       source == request ? "max_length" : "the model's max_length",
                       source->max_length);
    if (request->min_tokens_set_case)
        wanted = GL_MAX(wanted, request->min_tokens);
    out->max_tokens = (uint32_t)GL_MIN(wanted, room);
    return GL_OK;
}

/* The default length shrinks to the room that is left. A length that was asked for must fit. */
static gl_status take_length(const gl_request_rules *rules, const gl_api_request *request,
                             gl_request *out, gl_error *err) {
    length_limit limit = limit_of(rules->engine);
    if (out->prompt_length + !request->max_tokens_set_case > limit.tokens)
        return refuse_length(request, limit, true, out->prompt_length, err);
    uint32_t room = limit.tokens - out->prompt_length;
    if (!request->max_tokens_set_case)
        return take_default_length(rules, request, room, out, err);
    out->max_tokens = (uint32_t)request->max_tokens;
    if (out->max_tokens > room)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "max_tokens is %u, but must be from 0 to %u: the %s holds %u tokens, and "
                       "the prompt has %u",
                       out->max_tokens, room, limit.name, limit.tokens, out->prompt_length);
    return GL_OK;
}

size_t gl_end_of_text_ids(const gl_engine_info *engine, int32_t ids[GL_MAX_END_IDS]) {
    const gl_model_info *model = engine->model;
    int32_t named = engine->tokenizer ? gl_tokenizer_eos(engine->tokenizer) : -1;
    bool is_new = (uint32_t)named < model->vocab;
    size_t count = 0;
    for (; count < model->eos_count; count++) {
        ids[count] = model->eos_ids[count];
        is_new &= ids[count] != named;
    }
    ids[count] = named;
    return count + is_new;
}

static gl_status take_stops(const gl_request_rules *rules, const gl_api_request *request,
                            gl_request *out, gl_error *err) {
    uint32_t vocab = rules->engine->model->vocab;
    GL_TRY(gl_token_ids_check("stop_token_ids", request->stop_token_ids, request->n_stop_token_ids,
                              vocab, err));
    const gl_api_request *source = request->n_stop > 0 ? request : &rules->defaults;
    if (source->n_stop > 0 && !rules->engine->tokenizer)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "%s needs a tokenizer.json, which this model lacks%s",
                       source == request ? "stop" : "the model's stop_strings",
                       source == request ? "; give stop_token_ids" : "");
    int32_t ends[GL_MAX_END_IDS];
    size_t end_count = gl_end_of_text_ids(rules->engine, ends);
    out->stop_tokens = gl_alloc(request->n_stop_token_ids + end_count, sizeof(int32_t));
    for (size_t i = 0; i < request->n_stop_token_ids; i++)
        out->stop_tokens[out->stop_token_count++] = request->stop_token_ids[i];
    for (size_t i = 0; i < end_count && !request->ignore_eos; i++)
        out->stop_tokens[out->stop_token_count++] = ends[i];
    out->stop = gl_alloc(source->n_stop, sizeof *out->stop);
    for (size_t i = 0; i < source->n_stop; i++)
        out->stop[out->stop_count++] =
            gl_format("%.*s", (int)source->stop[i].len, (const char *)source->stop[i].data);
    return gl_logit_rules_take(request, &rules->defaults, ends, end_count, vocab, out, err);
}

static gl_status take_alternatives(const char *name, bool is_set, int32_t count, uint32_t vocab,
                                   int32_t *out, gl_error *err) {
    *out = is_set ? count : GL_NO_LOGPROBS;
    if (is_set && (uint32_t)count > vocab)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "%s is %d, but must be from 0 to %u, the size of the vocabulary", name,
                       count, vocab);
    return GL_OK;
}

static gl_status take_lora(const gl_model_info *model, ProtobufCBinaryData name, uint32_t *out,
                           gl_error *err) {
    for (uint32_t i = 0; name.len > 0 && i < model->loras; i++)
        if (strlen(model->lora_names[i]) == name.len &&
            memcmp(model->lora_names[i], name.data, name.len) == 0)
            *out = i + 1;
    if (name.len == 0 || *out != 0)
        return GL_OK;
    json_t *asked = json_stringn((const char *)name.data, name.len), *known = json_array();
    for (uint32_t i = 0; i < model->loras; i++)
        json_array_append_new(known, json_string(model->lora_names[i]));
    char *shown = json_dumps(asked, JSON_ENCODE_ANY), *choices = json_dumps(known, 0);
    gl_fail(err, GL_INVALID_ARGUMENT, "adapter is %s, but --lora loaded %s", shown,
            model->loras ? choices : "none");
    free(shown);
    free(choices);
    json_decref(asked);
    json_decref(known);
    return GL_INVALID_ARGUMENT;
}

static gl_sampling_params choose_sampling(const gl_request_rules *rules,
                                          const gl_api_request *request) {
    gl_sampling_params params = gl_fields_sampling(request, &rules->defaults);
    if (params.temperature < LEAST_TEMPERATURE)
        params.temperature = 0;
    if (params.top_k >= rules->engine->model->vocab) /* a request's -1 has wrapped round */
        params.top_k = 0;
    return params;
}

static gl_status take_request(const gl_request_rules *rules, const gl_api_request *request,
                              gl_reply_plan *reply, gl_request *out, gl_error *err) {
    uint32_t vocab = rules->engine->model->vocab;
    GL_TRY(gl_fields_check(request, err));
    if (gl_is_speech_model(rules->engine->model))
        return gl_clip_fields_take(request, &out->clip, err);
    if (request->audio_set_case || *request->attention)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "%s needs a speech model, but this is a text model",
                       request->audio_set_case ? "audio" : "attention");
    GL_TRY(take_alternatives("logprobs", request->logprobs_set_case, request->logprobs, vocab,
                             &out->logprobs, err));
    GL_TRY(take_alternatives("prompt_logprobs", request->prompt_logprobs_set_case,
                             request->prompt_logprobs, vocab, &out->prompt_logprobs, err));
    GL_TRY(take_lora(rules->engine->model, request->adapter, &out->lora, err));
    GL_TRY(gl_tools_read(request, &reply->tools, err));
    GL_TRY(take_prompt(rules, request, reply, out, err));
    GL_TRY(take_length(rules, request, out, err));
    GL_TRY(take_stops(rules, request, out, err));
    out->keeps_special_tokens =
        request->skip_special_tokens_set_case && !request->skip_special_tokens;
    out->keeps_stop = request->include_stop_str_in_output;
    out->sampling = choose_sampling(rules, request);
    if (request->seed_set_case)
        out->seed = (uint64_t)request->seed;
    else if (getentropy(&out->seed, sizeof out->seed) != 0)
        return gl_fail(err, GL_INTERNAL, "cannot choose a seed: %s", strerror(errno));
    return gl_reply_take(rules, request, reply, out, err);
}

gl_status gl_request_check(const gl_request_rules *rules, const gl_api_request *request,
                           gl_request *out, gl_error *err) {
    *out = (gl_request){0};
    gl_reply_plan reply = {0};
    gl_status status = take_request(rules, request, &reply, out, err);
    gl_tools_clear(&reply.tools);
    if (status != GL_OK)
        gl_request_clear(out);
    return status;
}

/* The factors allow for the text's origins and its normal form, and for the JSON tree of the
 * template's variables. */
size_t gl_request_scratch(const gl_request_rules *rules, const gl_api_request *request) {
    enum { PER_TEXT_BYTE = 4, PER_JSON_BYTE = 48, PER_MESSAGE = 512, RENDERED_COPIES = 16 };
    size_t json = request->chat_template_kwargs.len + request->tools.len + request->tool_choice.len;
    size_t rendered = 0;
    for (size_t i = 0; i < request->n_messages; i++) {
        const gl_api_message *message = request->messages[i];
        rendered +=
            PER_MESSAGE + (message->content.len + message->reasoning_content.len) * RENDERED_COPIES;
        for (size_t k = 0; k < message->n_tool_calls; k++)
            json += protobuf_c_message_get_packed_size(&message->tool_calls[k]->base);
    }
    rendered += json * RENDERED_COPIES;
    size_t scratch =
        GL_MIN(rendered, gl_chat_work_limit(limit_of(rules->engine).tokens)) + json * PER_JSON_BYTE;
    /* A schema is there both as it came and as it is rewritten. */
    scratch += (request->response_format.len + request->structured_outputs.len) * 2 * PER_JSON_BYTE;
    gl_text prompt = {(const char *)request->prompt.data,
                      request->prompt_set_case ? request->prompt.len : 0};
    const gl_tokenizer *tokenizer = rules->engine->tokenizer;
    if (tokenizer &&
        !gl_tokenizer_must_have_over(tokenizer, prompt, most_ids(rules->engine, request)))
        scratch += prompt.size * PER_TEXT_BYTE;
    if (request->truncate_prompt_tokens_set_case) /* each byte may be a token, in a growing list */
        scratch += prompt.size * 2 * sizeof(int32_t);
    return scratch;
}
