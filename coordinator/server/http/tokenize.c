#include "coordinator/server/http/tokenize.h"

#include <stdlib.h>

#include "base/json.h"
#include "coordinator/api/json_text.h"
#include "coordinator/text/detokenizer.h"

/* A byte of text may become a token, which takes this much as an id and in the reply. */
enum { BYTES_PER_TOKEN = 32 };

/* Both requests start alike. *body is for json_decref, even after a failure. */
static gl_status read_body(gl_http_request *request, json_t **body, gl_error *err) {
    gl_openai_model model;
    GL_TRY(gl_http_read_json(request, body, err));
    GL_TRY(gl_http_choose_model(request, *body, &model, err));
    json_object_del(*body, "model");
    const gl_engine_info *engine = request->inference.rules.engine;
    if (!engine->tokenizer || gl_is_speech_model(engine->model))
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s needs a text model with a tokenizer.json",
                       request->path);
    return GL_OK;
}

/* A byte-level vocabulary spells each byte as a printable character. */
static int32_t spell_byte(uint8_t byte) {
    return byte <= ' '                    ? 0x100 + byte
           : byte >= 0x7F && byte <= 0xA0 ? 0x121 + byte - 0x7F
           : byte == 0xAD                 ? 0x143
                                          : byte;
}

/* Writes each token as tokenizer.json spells it. */
static void put_spellings(gl_text_buffer *out, const gl_engine_info *engine, gl_int_list ids) {
    const gl_added_token_info *added;
    size_t added_count = gl_tokenizer_added_tokens(engine->tokenizer, &added);
    gl_text_buffer spelling = {0};
    for (size_t i = 0; i < ids.count; i++) {
        size_t found = 0;
        while (found < added_count && added[found].id != ids.items[i])
            found++;
        gl_text bytes = gl_tokenizer_token(engine->tokenizer, ids.items[i]);
        spelling.size = 0;
        for (size_t at = 0; at < bytes.size; at++)
            gl_text_append_character(&spelling, spell_byte((uint8_t)bytes.bytes[at]));
        gl_put_separator(out, i);
        gl_put_string(out, found < added_count ? added[found].text : gl_text_of(&spelling));
    }
    free(spelling.bytes);
}

static void set_flag(void *flag) {
    *(atomic_bool *)flag = true;
}

static gl_status put_tokens(gl_http_request *request, const gl_api_request *asked, bool spells,
                            gl_error *err) {
    gl_request_rules rules = request->inference.rules;
    uint64_t size = protobuf_c_message_get_packed_size(&asked->base);
    GL_TRY(gl_http_reserve(
        request,
        request->memory.amount + gl_request_scratch(&rules, asked) + BYTES_PER_TOKEN * size, err));
    atomic_bool client_has_gone = false;
    rules.cancelled = &client_has_gone;
    gl_int_list ids = {0};
    gl_gate_on_close(request->site->gate, request->stream, set_flag, &client_has_gone);
    gl_status status = gl_request_tokenize(&rules, asked, &ids, err);
    gl_gate_on_close(request->site->gate, request->stream, NULL, NULL);
    GL_TRY(status);
    gl_text_buffer *out = &request->reply;
    gl_put_format(out, "{\"count\": %zu, \"max_model_len\": %u, \"tokens\": ", ids.count,
                  gl_http_max_context(request));
    gl_put_integers(out, ids.items, ids.count);
    gl_put(out, spells ? ", \"token_strs\": [" : ", \"token_strs\": null}");
    if (spells) {
        put_spellings(out, rules.engine, ids);
        gl_put(out, "]}");
    }
    free(ids.items);
    return GL_OK;
}

static gl_status tokenize(gl_http_request *request, json_t *body, gl_error *err) {
    bool spells = false, is_chat = gl_json_field(body, "messages");
    GL_TRY(gl_json_optional_flag(body, "return_token_strs", &spells, err));
    json_object_del(body, "return_token_strs");
    if (is_chat ? gl_json_field(body, "prompt") != NULL
                : !json_is_string(gl_json_field(body, "prompt")))
        return gl_fail(err, GL_INVALID_ARGUMENT, "give either messages, or prompt as a string");
    if (gl_json_field(body, "n"))
        return gl_fail(err, GL_INVALID_ARGUMENT, "n does not apply to %s", request->path);
    gl_openai_request read;
    gl_status status =
        gl_openai_request_read(body, is_chat ? GL_OPENAI_CHAT : GL_OPENAI_COMPLETION, &read, err);
    if (status == GL_OK)
        status = put_tokens(request, read.requests[0], spells, err);
    gl_openai_request_clear(&read);
    return status;
}

static gl_status decode(gl_http_request *request, const json_t *ids, gl_detokenizer *detokenizer,
                        gl_text_buffer *text, gl_error *err) {
    enum { TEXT_COPIES = 8 }; /* a byte may take six in the reply */
    uint32_t vocab = request->inference.rules.engine->model->vocab;
    uint64_t held = request->memory.amount;
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const json_t *id = json_array_get(ids, i);
        if (!json_is_integer(id) || (uint64_t)json_integer_value(id) >= vocab)
            return gl_fail(err, GL_INVALID_ARGUMENT, "tokens[%zu] must be an integer from 0 to %u",
                           i, vocab - 1);
        gl_text_append(text, gl_detokenizer_push(detokenizer, (int32_t)json_integer_value(id)));
        GL_TRY(gl_http_reserve(request, held + TEXT_COPIES * text->size, err));
    }
    gl_text_append(text, gl_detokenizer_finish(detokenizer));
    return GL_OK;
}

static gl_status detokenize(gl_http_request *request, json_t *body, gl_error *err) {
    const char *name;
    const json_t *value, *ids = json_object_get(body, "tokens");
    json_object_foreach(body, name, value) {
        if (value != ids && !json_is_null(value))
            return gl_fail(err, GL_INVALID_ARGUMENT, "%.100s does not apply to %s", name,
                           request->path);
    }
    if (!json_is_array(ids))
        return gl_fail(err, GL_INVALID_ARGUMENT, "tokens must be a list of token ids");
    gl_detokenizer *detokenizer =
        gl_detokenizer_create(request->inference.rules.engine->tokenizer, NULL, 0);
    gl_detokenizer_configure(detokenizer, true, false, 0);
    gl_text_buffer text = {0};
    gl_status status = decode(request, ids, detokenizer, &text, err);
    if (status == GL_OK) {
        gl_put(&request->reply, "{\"prompt\": ");
        gl_put_string(&request->reply, gl_text_of(&text));
        gl_put(&request->reply, "}");
    }
    free(text.bytes);
    gl_detokenizer_destroy(detokenizer);
    return status;
}

gl_status gl_http_tokenize(gl_http_request *request, gl_error *err) {
    json_t *body = NULL;
    gl_status status = read_body(request, &body, err);
    if (status == GL_OK)
        status = tokenize(request, body, err);
    json_decref(body);
    return status;
}

gl_status gl_http_detokenize(gl_http_request *request, gl_error *err) {
    json_t *body = NULL;
    gl_status status = read_body(request, &body, err);
    if (status == GL_OK)
        status = detokenize(request, body, err);
    json_decref(body);
    return status;
}
