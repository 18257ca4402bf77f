#include "launch/batch/input/parser.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"
#include "coordinator/api/request/json.h"
#include "coordinator/api/request/unknown_field.h"
#include "launch/batch/input/checksum.h"

/* In OpenAI's Batch API, a line has these fields around the body of a request. */
static const char *const envelope[] = {"custom_id", "method", "url", "body"};

/* Results are matched by position, so the id stays here, where a number can remain a number.
 * Data frames write 4.0 for 4. */
static void take_id(json_t *object, const char *key, gl_batch_line *line) {
    json_t *id = json_object_get(object, key);
    double real = json_real_value(id);
    if (json_is_real(id) && real == floor(real) && fabs(real) <= 0x1p53)
        line->id = gl_format("%" PRId64, (int64_t)real);
    else if (json_is_string(id) || json_is_number(id))
        line->id = json_dumps(id, JSON_ENCODE_ANY);
    if (line->id)
        json_object_del(object, key);
}

static gl_status parse_object(const gl_record *record, json_t **object, gl_error *err) {
    if (record->kind == GL_RECORD_MISSING_END)
        return gl_fail(err, GL_INVALID_ARGUMENT, "the file ends before its array does");
    if (record->text.size > GL_MAX_LINE_BYTES)
        return gl_fail(err, GL_INVALID_ARGUMENT, "longer than the limit of %d bytes",
                       GL_MAX_LINE_BYTES);
    gl_status status = gl_request_parse_json(record->text, object, err);
    if (status == GL_OK || record->kind == GL_RECORD_LINE)
        return status;
    json_error_t fault;
    json_t *value = json_loadb(record->text.bytes, record->text.size,
                               JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &fault);
    if (!value)
        return gl_fail(err, status, "not valid JSON on line %" PRIu64 " (%s)",
                       record->line + fault.line - 1, fault.text);
    json_decref(value);
    return gl_fail(err, status, "not a JSON object, such as {\"prompt\": \"Hello\"}");
}

static gl_status read_native(json_t *object, gl_batch_line *line, gl_error *err) {
    gl_api_request *request;
    GL_TRY(gl_request_from_json(object, &request, err));
    line->requests = gl_duplicate(&request, 1, sizeof *line->requests);
    line->request_count = 1;
    return GL_OK;
}

/* A data frame that holds both formats gives each line the other's fields too, as null. So this
 * drops those of the envelope that are null. */
static bool recognise_openai(json_t *object) {
    for (size_t i = 0; i < GL_COUNT(envelope); i++)
        if (json_is_null(json_object_get(object, envelope[i])))
            json_object_del(object, envelope[i]);
    return json_object_get(object, "custom_id") || json_is_object(json_object_get(object, "body"));
}

static gl_status check_envelope(json_t *object, gl_error *err) {
    if (!json_is_object(json_object_get(object, "body")))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "a line in OpenAI's format needs custom_id, url and an object as its body");
    const char *name;
    json_t *value;
    json_object_foreach(object, name, value) {
        bool is_known = json_is_null(value);
        for (size_t i = 0; i < GL_COUNT(envelope); i++)
            is_known |= strcmp(name, envelope[i]) == 0;
        if (!is_known)
            return gl_refuse_unknown_field(name, NULL, envelope, GL_COUNT(envelope), err);
    }
    if (gl_json_field(object, "custom_id")) /* take_id has removed a good one */
        return gl_fail(err, GL_INVALID_ARGUMENT, "custom_id must be a string");
    value = gl_json_field(object, "method");
    if (value && !(json_is_string(value) && strcasecmp(json_string_value(value), "POST") == 0))
        return gl_fail(err, GL_INVALID_ARGUMENT, "method must be POST");
    return GL_OK;
}

static gl_status read_openai(json_t *object, gl_batch_line *line, gl_error *err) {
    gl_openai_endpoint endpoint;
    GL_TRY(check_envelope(object, err));
    GL_TRY(
        gl_openai_find_endpoint(json_string_value(json_object_get(object, "url")), &endpoint, err));
    line->format = endpoint == GL_OPENAI_COMPLETION ? GL_FORMAT_COMPLETION : GL_FORMAT_CHAT;
    GL_TRY(gl_openai_request_read(json_object_get(object, "body"), endpoint, &line->openai, err));
    line->requests = line->openai.requests;
    line->request_count = line->openai.request_count;
    return GL_OK;
}

static gl_status parse(const gl_record *record, gl_batch_line *line, gl_error *err) {
    static const char custom_id[] = "\"custom_id\"";
    json_t *object = NULL;
    if (parse_object(record, &object, err) != GL_OK) {
        gl_text text = record->text;
        if (text.size && memmem(text.bytes, text.size, custom_id, strlen(custom_id)))
            line->format = GL_FORMAT_COMPLETION;
        return err->status;
    }
    bool is_openai = recognise_openai(object);
    line->format = is_openai ? GL_FORMAT_COMPLETION : GL_FORMAT_NATIVE;
    take_id(object, is_openai ? "custom_id" : "id", line);
    gl_status status = is_openai ? read_openai(object, line, err) : read_native(object, line, err);
    json_decref(object);
    return status;
}

typedef struct {
    ProtobufCBuffer base;
    uint32_t sum;
} checksum_buffer;

static void add_to_sum(ProtobufCBuffer *buffer, size_t size, const uint8_t *bytes) {
    checksum_buffer *s = (checksum_buffer *)buffer;
    s->sum = gl_checksum(s->sum, (gl_text){(const char *)bytes, size});
}

/* It sums the packed requests and not their JSON, so that spaces and the order of keys do not
 * count. */
static uint32_t checksum_of(const gl_batch_line *line) {
    checksum_buffer s = {{add_to_sum}, line->format * 2 + line->openai.echo};
    for (uint32_t i = 0; i < line->request_count; i++) {
        gl_api_request asked = *line->requests[i];
        /* The translation of an OpenAI line adds these, and the line itself does not ask them. */
        if (line->format != GL_FORMAT_NATIVE) {
            asked.return_prompt_token_ids = false;
            if (asked.separate_reasoning)
                asked.separate_reasoning_set_case = 0;
        }
        protobuf_c_message_pack_to_buffer(&asked.base, &s.base);
    }
    const char *model = line->openai.model;
    return model ? gl_checksum(s.sum, gl_text_of_string(model)) : s.sum;
}

gl_batch_line gl_batch_parse(const gl_record *record, gl_line_format usual) {
    gl_batch_line line = {.number = record->line, .format = usual};
    gl_error fault;
    if (parse(record, &line, &fault) != GL_OK) {
        if (record->kind == GL_RECORD_ITEM)
            gl_fail_within(&fault, "item %" PRIu64, record->number);
        gl_batch_line_break(&line, fault.message);
    }
    if (!line.id)
        line.id = gl_format("\"%" PRIu64 "\"", record->number);
    line.checksum = checksum_of(&line);
    return line;
}
