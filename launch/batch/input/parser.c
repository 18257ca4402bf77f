#include "launch/batch/input/parser.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "coordinator/api/openai/request.h"
#include "coordinator/api/request/json.h"
#include "launch/batch/checksum_file.h"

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
    gl_batch_line_add(line, request);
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
    bool is_openai = gl_openai_recognise(object);
    line->format = is_openai ? GL_FORMAT_COMPLETION : GL_FORMAT_NATIVE;
    take_id(object, is_openai ? "custom_id" : "id", line);
    gl_status status =
        is_openai ? gl_openai_read(object, line, err) : read_native(object, line, err);
    json_decref(object);
    return status;
}

typedef struct {
    ProtobufCBuffer base;
    uint32_t sum;
} summer;

static void add_to_sum(ProtobufCBuffer *buffer, size_t size, const uint8_t *bytes) {
    summer *s = (summer *)buffer;
    s->sum = gl_checksum(s->sum, (gl_text){(const char *)bytes, size});
}

static uint32_t sum_up(const gl_batch_line *line) {
    summer s = {{add_to_sum}, line->format * 2 + line->echo};
    for (uint32_t i = 0; i < line->request_count; i++)
        protobuf_c_message_pack_to_buffer(&line->requests[i]->base, &s.base);
    return line->model ? gl_checksum(s.sum, gl_text_of_string(line->model)) : s.sum;
}

gl_batch_line gl_batch_parse(const gl_record *record, gl_line_format usual) {
    gl_batch_line line = {.number = record->line, .format = usual};
    gl_error fault;
    if (parse(record, &line, &fault) != GL_OK) {
        gl_batch_line_drop_requests(&line);
        if (record->kind == GL_RECORD_ITEM)
            gl_fail_within(&fault, "item %" PRIu64, record->number);
        line.fault = gl_format("line %" PRIu64 ": %s", record->line, fault.message);
    }
    if (!line.id)
        line.id = gl_format("\"%" PRIu64 "\"", record->number);
    line.checksum = sum_up(&line);
    return line;
}
