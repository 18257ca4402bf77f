#include "coordinator/api/update_pack.h"

#include <stdlib.h>

#include "base/memory.h"
#include "coordinator/api/request/clip_fields.h"
#include "coordinator/api/request/fields.h"
#include "coordinator/api/request/tools.h"
#include "proto/wire.h"

typedef struct {
    ProtobufCBuffer base;
    gl_text_buffer *bytes;
} appender;

static void append(ProtobufCBuffer *buffer, size_t size, const uint8_t *bytes) {
    gl_text_append(((appender *)buffer)->bytes, (gl_text){(const char *)bytes, size});
}

void gl_put_message(gl_text_buffer *out, const ProtobufCMessage *message) {
    protobuf_c_message_pack_to_buffer(message, &(appender){{append}, out}.base);
}

/* Scored tokens as the API's columns. The alternatives point into the tokens. */
typedef struct {
    float *logprobs;
    Gramline__V1__Alternatives *alternatives, **rows;
    size_t logprob_count, row_count;
} columns;

static columns to_columns(const gl_scored_token *tokens, size_t count) {
    if (count == 0)
        return (columns){0};
    columns c = {gl_alloc(count, sizeof *c.logprobs), gl_alloc(count, sizeof *c.alternatives),
                 gl_alloc(count, sizeof(Gramline__V1__Alternatives *)), count,
                 tokens[0].top_count ? count : 0};
    for (size_t i = 0; i < count; i++) {
        c.logprobs[i] = tokens[i].logprob;
        c.rows[i] = &c.alternatives[i];
        gramline__v1__alternatives__init(c.rows[i]);
        c.rows[i]->n_token_ids = c.rows[i]->n_logprobs = tokens[i].top_count;
        c.rows[i]->token_ids = (int32_t *)tokens[i].top_tokens;
        c.rows[i]->logprobs = (float *)tokens[i].top_logprobs;
    }
    return c;
}

static void free_columns(columns c) {
    free(c.logprobs);
    free(c.alternatives);
    free(c.rows);
}

/* Adds the fields that end a request, if this update does. */
static void pack_with_end(gl_api_update message, const gl_update *update, gl_text_buffer *out) {
    Gramline__V1__Usage usage = GRAMLINE__V1__USAGE__INIT;
    Gramline__V1__Error error = GRAMLINE__V1__ERROR__INIT;
    if (update->finish == GL_FINISH_ERROR) {
        error.code = (char *)gl_status_name(update->error->status);
        error.message = (char *)update->error->message;
        message.error = &error;
    } else if (update->finish != GL_UNFINISHED) {
        usage.prompt_tokens = update->prompt_tokens;
        usage.completion_tokens = update->completion_tokens;
        usage.cached_tokens = update->cached_tokens;
        message.usage = &usage;
        usage.reasoning_tokens = update->reply ? update->reply->pushes_of_thoughts : 0;
        if (!*message.finish_reason)
            message.finish_reason = update->finish == GL_FINISH_STOP ? "stop" : "length";
    }
    gl_api_response response = GRAMLINE__V1__GENERATE_RESPONSE__INIT;
    response.n_updates = 1;
    response.updates = &(gl_api_update *){&message};
    gl_put_message(out, &response.base);
}

/* As at OpenAI and in vLLM, a call that `tool_choice` named ends with "stop". */
static void pack_with_reply(gl_api_update message, const gl_api_request *request,
                            const gl_update *update, gl_text_buffer *out) {
    const gl_reply_piece *reply = update->reply;
    message.reasoning_content =
        (ProtobufCBinaryData){reply->thoughts.size, (uint8_t *)reply->thoughts.bytes};
    if (update->finish == GL_FINISH_STOP && reply->calls_so_far > 0 && !gl_tools_names_one(request))
        message.finish_reason = "tool_calls";
    struct {
        gl_api_tool_call call;
        gl_api_function_call function;
    } *parts = gl_alloc(reply->call_count, sizeof *parts);
    message.n_tool_calls = reply->call_count;
    message.tool_calls = gl_alloc(reply->call_count, sizeof(gl_api_tool_call *));
    for (size_t i = 0; i < reply->call_count; i++) {
        const gl_tool_call *found = &reply->calls[i];
        gl_api_tool_call *call = message.tool_calls[i] = &parts[i].call;
        gramline__v1__tool_call__init(call);
        gramline__v1__function_call__init(call->function = &parts[i].function);
        call->index = found->index;
        call->id = (ProtobufCBinaryData){strlen(found->id), (uint8_t *)found->id};
        call->type = "function";
        call->function->name = found->name;
        call->function->arguments =
            (ProtobufCBinaryData){found->arguments.size, (uint8_t *)found->arguments.bytes};
    }
    pack_with_end(message, update, out);
    free(message.tool_calls);
    free(parts);
}

static void pack_transcript(gl_api_update message, const gl_update *update, bool logprobs,
                            gl_text_buffer *out) {
    const gl_transcript *transcript = update->transcript;
    message.n_token_ids = message.n_frames = transcript->count;
    message.token_ids = (int32_t *)transcript->tokens;
    message.frames = (uint32_t *)transcript->frames;
    message.n_logprobs = logprobs ? transcript->count : 0;
    message.logprobs = (float *)transcript->logprobs;
    gl_mask_name attention = gl_name_mask(transcript->mask);
    if (update->finish != GL_UNFINISHED) {
        message.attention = attention.text;
        message.duration = update->seconds;
    }
    Gramline__V1__Word *words = gl_alloc(update->word_count, sizeof *words);
    message.n_words = update->word_count;
    message.words = gl_alloc(message.n_words, sizeof *message.words);
    for (size_t i = 0; i < message.n_words; i++) {
        const gl_word *word = &update->words[i];
        gramline__v1__word__init(message.words[i] = &words[i]);
        words[i].word = gl_alloc(word->text.size + 1, 1);
        memcpy(words[i].word, word->text.bytes, word->text.size);
        words[i].start = word->start;
        words[i].end = word->end;
    }
    pack_with_end(message, update, out);
    for (size_t i = 0; i < message.n_words; i++)
        free(words[i].word);
    free(message.words);
    free(words);
}

/* The most that an update's id and text may have together, for its length to take one byte. */
enum { SHORT_TEXT_BYTES = 96, SHORT_UPDATE_BYTES = 128, PLACE_BYTES = 10 };

/* Nearly every update is one token with a little text, so this writes such an update directly,
 * which is faster than protobuf-c. The numbers are those of the fields in Update. */
static void pack_token(uint32_t index, ProtobufCBinaryData id, const gl_update *update,
                       bool logprob, gl_text_buffer *out) {
    uint8_t bytes[SHORT_UPDATE_BYTES], *body = gl_wire_key(bytes, 1, GL_WIRE_LENGTH) + 1;
    uint8_t *at = gl_wire_number(body, 1, index);
    at = gl_wire_bytes(at, 2, id.data, id.len);
    at = gl_wire_bytes(at, 3, update->text.bytes, update->text.size);
    uint8_t *token = gl_wire_key(at, 4, GL_WIRE_LENGTH) + 1;
    at = gl_wire_varint(token, (uint32_t)update->generated->token);
    token[-1] = (uint8_t)(at - token);
    at = gl_wire_bytes(at, 5, &update->generated->logprob, logprob ? sizeof(float) : 0);
    body[-1] = (uint8_t)(at - body);
    gl_text_append(out, (gl_text){(const char *)bytes, (size_t)(at - bytes)});
}

static ProtobufCBinaryData decimal_digits(uint32_t number, uint8_t digits[PLACE_BYTES]) {
    size_t first = PLACE_BYTES;
    for (; number > 0; number /= 10)
        digits[--first] = (uint8_t)('0' + number % 10);
    return (ProtobufCBinaryData){PLACE_BYTES - first, digits + first};
}

void gl_update_pack(const gl_api_batch *batch, uint32_t index, const gl_update *update,
                    gl_text_buffer *out) {
    const gl_api_request *request = batch->requests[index];
    uint8_t place[PLACE_BYTES];
    ProtobufCBinaryData id = request->id;
    if (id.len == 0 || (update->finish == GL_FINISH_ERROR && !gl_id_is_valid(id)))
        id = decimal_digits(index + 1, place);
    bool has_reply =
        update->reply && (update->reply->thoughts.size + update->reply->call_count > 0);
    if (update->generated && !has_reply && !update->generated->top_count && !update->prompt_count &&
        update->finish == GL_UNFINISHED && id.len + update->text.size <= SHORT_TEXT_BYTES) {
        pack_token(index, id, update, request->logprobs_set_case, out);
        return;
    }

    gl_api_update message = GRAMLINE__V1__UPDATE__INIT;
    message.index = index;
    message.id = id;
    message.text = (ProtobufCBinaryData){update->text.size, (uint8_t *)update->text.bytes};
    if (update->transcript) {
        pack_transcript(message, update, request->logprobs_set_case, out);
        return;
    }
    if (update->generated) {
        message.n_token_ids = 1;
        message.token_ids = (int32_t *)&update->generated->token;
    }

    if (request->return_prompt_token_ids &&
        (update->finish == GL_FINISH_STOP || update->finish == GL_FINISH_LENGTH)) {
        message.n_prompt_token_ids = update->prompt_tokens;
        message.prompt_token_ids = (int32_t *)update->prompt_ids;
    }

    columns generated =
        to_columns(update->generated, request->logprobs_set_case ? message.n_token_ids : 0);
    message.n_logprobs = generated.logprob_count;
    message.logprobs = generated.logprobs;
    message.n_top_logprobs = generated.row_count;
    message.top_logprobs = generated.rows;
    columns prompt = to_columns(update->prompt, update->prompt_count);
    message.n_prompt_logprobs = prompt.logprob_count;
    message.prompt_logprobs = prompt.logprobs;
    message.n_prompt_top_logprobs = prompt.row_count;
    message.prompt_top_logprobs = prompt.rows;

    if (update->reply)
        pack_with_reply(message, request, update, out);
    else
        pack_with_end(message, update, out);
    free_columns(generated);
    free_columns(prompt);
}
