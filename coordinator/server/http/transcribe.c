#include "coordinator/server/http/transcribe.h"

#include <assert.h>
#include <math.h>
#include <microhttpd.h>
#include <stdlib.h>
#include <strings.h>

#include "coordinator/api/json_text.h"
#include "coordinator/api/result.h"
#include "coordinator/api/subtitles.h"
#include "coordinator/server/http/call.h"

enum { PARSER_BYTES = 64 << 10, MOST_FIELD_BYTES = 16 << 10 };

/* None after ATTENTION can change the transcript: a model finds the language by itself, hears a
 * recording whole, and decodes greedily. Words and segments are both always given. */
enum { AUDIO, MODEL, FORMAT, STREAM, PROMPT, TEMPERATURE, ATTENTION };
static const char *const FIELDS[] = {"file",
                                     "model",
                                     "response_format",
                                     "stream",
                                     "prompt",
                                     "temperature",
                                     "attention",
                                     "language",
                                     "timestamp_granularities[]",
                                     "timestamp_granularities",
                                     "chunking_strategy",
                                     "seed",
                                     "user"};

typedef enum { JSON, VERBOSE_JSON, TEXT, SRT, VTT, EVENTS } format;
static const char *const FORMATS[] = {"json", "verbose_json", "text", "srt", "vtt"};

typedef struct {
    gl_text_buffer values[GL_COUNT(FIELDS)];
    gl_error fault;
} form;

static size_t find(const char *name, const char *const *names, size_t count) {
    size_t i = 0;
    while (i < count && strcmp(name, names[i]) != 0)
        i++;
    return i;
}

static const char *value_of(const form *f, size_t field) {
    return f->values[field].size > 0 ? f->values[field].bytes : "";
}

static gl_status add_to_field(form *f, const char *name, gl_text piece, bool is_first) {
    size_t field = find(name, FIELDS, GL_COUNT(FIELDS));
    if (field == GL_COUNT(FIELDS))
        return gl_fail(&f->fault, GL_INVALID_ARGUMENT, "%.100s is not supported in a transcription",
                       name);
    gl_text_buffer *value = &f->values[field];
    if (is_first && value->size > 0 && field <= ATTENTION)
        return gl_fail(&f->fault, GL_INVALID_ARGUMENT, "%s is given twice", name);
    if (field != AUDIO && value->size + piece.size > MOST_FIELD_BYTES)
        return gl_fail(&f->fault, GL_INVALID_ARGUMENT, "%s is over %d bytes", name,
                       MOST_FIELD_BYTES);
    gl_text_append(value, piece);
    return GL_OK;
}

static enum MHD_Result take_piece(void *f, enum MHD_ValueKind kind, const char *name,
                                  const char *file_name, const char *type, const char *encoding,
                                  const char *bytes, uint64_t offset, size_t size) {
    (void)kind, (void)file_name, (void)type, (void)encoding;
    return name && add_to_field(f, name, (gl_text){bytes, size}, offset == 0) == GL_OK ? MHD_YES
                                                                                       : MHD_NO;
}

static gl_status read_form(gl_http_request *request, form *f, gl_error *err) {
    struct MHD_PostProcessor *parser =
        MHD_create_post_processor(request->connection, PARSER_BYTES, take_piece, f);
    bool is_whole =
        parser && MHD_post_process(parser, request->body.bytes, request->body.size) == MHD_YES;
    is_whole = MHD_destroy_post_processor(parser) == MHD_YES && is_whole;
    free(request->body.bytes);
    request->body = (gl_text_buffer){0};
    if (f->fault.status != GL_OK)
        return (*err = f->fault).status;
    if (!is_whole)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "the body is not a whole multipart form, with each part's name in quotes");
    if (f->values[AUDIO].size == 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "file is missing or empty");
    return gl_http_reserve(request, f->values[AUDIO].size, err);
}

static gl_status choose_format(const form *f, format *out, gl_error *err) {
    const char *name = value_of(f, FORMAT), *stream = value_of(f, STREAM);
    size_t found = *name ? find(name, FORMATS, GL_COUNT(FORMATS)) : JSON;
    if (found == GL_COUNT(FORMATS))
        return gl_fail(
            err, GL_INVALID_ARGUMENT,
            "response_format is \"%.100s\", but must be json, verbose_json, text, srt or vtt",
            name);
    *out = (format)found;
    if (!*stream || strcasecmp(stream, "false") == 0)
        return GL_OK;
    if (strcasecmp(stream, "true") != 0 || (*out != JSON && *out != TEXT))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "stream must be false, or true with a response_format of json or text");
    *out = EVENTS;
    return GL_OK;
}

static gl_status check_fields(gl_http_request *request, const form *f, gl_error *err) {
    gl_openai_model model;
    if (f->values[MODEL].size > 0)
        GL_TRY(gl_http_find_model(request, gl_text_of(&f->values[MODEL]), &model, err));
    if (f->values[PROMPT].size > 0)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "prompt is not supported, since the model reads no text");
    char *end;
    if (strtod(value_of(f, TEMPERATURE), &end) != 0 || *end)
        return gl_fail(err, GL_INVALID_ARGUMENT, "temperature must be 0, since decoding is greedy");
    return GL_OK;
}

static gl_status run(gl_http_request *request, const form *f, gl_api_result *result,
                     gl_error *err) {
    gl_api_request clip = GRAMLINE__V1__REQUEST__INIT, *clips = &clip;
    clip.audio_set_case = GRAMLINE__V1__REQUEST__AUDIO_SET_AUDIO;
    clip.audio = (ProtobufCBinaryData){f->values[AUDIO].size, (uint8_t *)f->values[AUDIO].bytes};
    clip.attention = (char *)value_of(f, ATTENTION);
    gl_api_batch batch = GRAMLINE__V1__GENERATE_REQUEST__INIT;
    batch.n_requests = 1;
    batch.requests = &clips;
    for (gl_http_call call = gl_http_call_start(request, &batch);;) {
        gl_api_response *response;
        GL_TRY(gl_http_call_read(&call, &response, err));
        if (!response)
            return GL_OK;
        for (size_t i = 0; i < response->n_updates; i++)
            gl_api_result_add(result, response->updates[i]);
        gl_message_free(response);
    }
}

static void put_times(gl_text_buffer *out, float start, float end) {
    gl_put(out, ", \"start\": ");
    gl_put_float(out, start);
    gl_put(out, ", \"end\": ");
    gl_put_float(out, end);
    gl_put(out, "}");
}

/* A segment has the words of one subtitle. As in Whisper, its text starts with a space. */
static void put_segments(gl_text_buffer *out, const gl_api_update *whole) {
    for (size_t first = 0, id = 0, count; first < whole->n_words; first += count, id++) {
        Gramline__V1__Word *const *words = whole->words + first;
        count = gl_words_in_cue(words, whole->n_words - first);
        gl_text_buffer text = {0};
        for (size_t i = 0; i < count; i++) {
            gl_put(&text, " ");
            gl_put(&text, words[i]->word);
        }
        gl_put_separator(out, id);
        gl_put_format(out, "{\"id\": %zu, \"text\": ", id);
        gl_put_string(out, gl_text_of(&text));
        put_times(out, words[0]->start, words[count - 1]->end);
        free(text.bytes);
    }
}

static void put_details(gl_text_buffer *out, const gl_api_update *whole) {
    gl_put(out, ", \"task\": \"transcribe\", \"language\": \"\", \"duration\": ");
    gl_put_float(out, whole->duration);
    gl_put(out, ", \"words\": [");
    for (size_t i = 0; i < whole->n_words; i++) {
        gl_put_separator(out, i);
        gl_put(out, "{\"word\": ");
        gl_put_string(out, gl_text_of_string(whole->words[i]->word));
        put_times(out, whole->words[i]->start, whole->words[i]->end);
    }
    gl_put(out, "], \"segments\": [");
    put_segments(out, whole);
    gl_put(out, "]");
}

static void put_transcript(gl_http_request *request, const gl_api_update *whole, format as) {
    gl_text_buffer *out = &request->reply;
    gl_text text = gl_text_of_field(whole->text);
    if (as == SRT || as == VTT) {
        request->type = as == VTT ? "text/vtt; charset=utf-8" : GL_HTTP_TEXT;
        gl_put_subtitles(out, whole, as == VTT);
    } else if (as == TEXT) {
        request->type = GL_HTTP_TEXT;
        gl_text_append(out, text);
        gl_put(out, "\n");
    } else if (as == EVENTS) {
        request->type = GL_HTTP_EVENTS;
        gl_put(out, "data: {\"type\": \"transcript.text.delta\", \"delta\": ");
        gl_put_string(out, text);
        gl_put(out, "}\n\ndata: {\"type\": \"transcript.text.done\", \"text\": ");
        gl_put_string(out, text);
        gl_put(out, "}\n\ndata: [DONE]\n\n");
    } else {
        gl_put(out, "{\"text\": ");
        gl_put_string(out, text);
        if (as == VERBOSE_JSON)
            put_details(out, whole);
        gl_put_format(out, ", \"usage\": {\"type\": \"duration\", \"seconds\": %.0f}}",
                      ceil((double)whole->duration));
    }
}

static gl_status transcribe(gl_http_request *request, form *f, gl_api_result *result,
                            gl_error *err) {
    format as = JSON;
    GL_TRY(read_form(request, f, err));
    GL_TRY(check_fields(request, f, err));
    GL_TRY(choose_format(f, &as, err));
    GL_TRY(run(request, f, result, err));
    assert(result->whole);
    put_transcript(request, result->whole, as);
    return GL_OK;
}

gl_status gl_http_transcribe(gl_http_request *request, gl_error *err) {
    form f = {0};
    gl_api_result result = {0};
    gl_status status = transcribe(request, &f, &result, err);
    gl_api_result_clear(&result);
    for (size_t i = 0; i < GL_COUNT(f.values); i++)
        free(f.values[i].bytes);
    return status;
}
