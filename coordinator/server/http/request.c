#include "coordinator/server/http/request.h"

#include <microhttpd.h>
#include <stdlib.h>
#include <strings.h>

#include "base/clock.h"
#include "base/json.h"
#include "coordinator/api/request/json.h"

/* Short requests soon give their memory back, so others wait this long for it. */
static const double ROOM_SECONDS = 1, ROOM_POLL_SECONDS = 0.005;
/* A parsed body takes this much for each comma, colon and opening bracket, and for each byte. */
enum { BYTES_PER_MARK = 128, TEXT_COPIES = 3 };

const char *gl_http_header(const gl_http_request *request, const char *name) {
    return MHD_lookup_connection_value(request->connection, MHD_HEADER_KIND, name);
}

bool gl_http_has_type(const gl_http_request *request, const char *type) {
    const char *given = gl_http_header(request, MHD_HTTP_HEADER_CONTENT_TYPE);
    return given && strcspn(given, "; \t") == strlen(type) &&
           strncasecmp(given, type, strlen(type)) == 0;
}

unsigned gl_http_status(const gl_http_request *request, const gl_error *err) {
    if (request->status)
        return request->status;
    switch (err->status) {
    case GL_INVALID_ARGUMENT:
    case GL_FAILED_PRECONDITION:
    case GL_UNIMPLEMENTED:
        return MHD_HTTP_BAD_REQUEST;
    case GL_UNAUTHENTICATED:
        return MHD_HTTP_UNAUTHORIZED;
    case GL_NOT_FOUND:
        return MHD_HTTP_NOT_FOUND;
    case GL_RESOURCE_EXHAUSTED:
        return MHD_HTTP_TOO_MANY_REQUESTS;
    case GL_UNAVAILABLE:
        return MHD_HTTP_SERVICE_UNAVAILABLE;
    default:
        return MHD_HTTP_INTERNAL_SERVER_ERROR;
    }
}

/* An eighth of the memory is left for the results of calls that are in. */
gl_status gl_http_reserve(gl_http_request *request, uint64_t bytes, gl_error *err) {
    uint64_t most = request->memory.quota->most, spare = most / 8;
    if (gl_share_beyond_allowance(&request->memory, bytes) > most - spare) {
        request->status = MHD_HTTP_CONTENT_TOO_LARGE;
        return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                       "the request takes %.1f MiB or more, but --queue-memory is %.1f MiB",
                       (double)bytes / 0x1p20, (double)most / 0x1p20);
    }
    for (double until = 0; !gl_share_resize(&request->memory, bytes, spare);) {
        until = until > 0 ? until : gl_seconds() + ROOM_SECONDS;
        if (gl_seconds() >= until)
            return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                           GL_BUSY ": open calls leave no room in --queue-memory for %.1f MiB",
                           (double)bytes / 0x1p20);
        gl_sleep(ROOM_POLL_SECONDS);
    }
    return GL_OK;
}

static size_t count_marks(gl_text text) {
    size_t count = 0;
    for (const char *c = text.bytes; c < text.bytes + text.size; c++)
        count += *c == ',' || *c == ':' || *c == '[' || *c == '{';
    return count;
}

gl_status gl_http_read_json(gl_http_request *request, json_t **object, gl_error *err) {
    if (request->body.size == 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "the body is empty, but must be a JSON object");
    gl_text text = gl_text_of(&request->body);
    GL_TRY(gl_http_reserve(request, TEXT_COPIES * text.size + BYTES_PER_MARK * count_marks(text),
                           err));
    gl_status status = gl_request_parse_json(text, object, err);
    free(request->body.bytes);
    request->body = (gl_text_buffer){0};
    return status == GL_OK ? GL_OK : gl_fail_within(err, "the body");
}

static const char *find_name(gl_text name, const char *const *names, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (strlen(names[i]) == name.size && memcmp(names[i], name.bytes, name.size) == 0)
            return names[i];
    return NULL;
}

gl_status gl_http_find_model(gl_http_request *request, gl_text name, gl_openai_model *model,
                             gl_error *err) {
    const gl_http_options *options = &request->site->options;
    const gl_served_model *served = request->site->served;
    model->served = served;
    model->adapter = find_name(name, (const char *const *)served->adapters, served->n_adapters);
    model->name =
        model->adapter ? model->adapter : find_name(name, options->names, options->name_count);
    if (model->name)
        return GL_OK;
    request->code = "model_not_found";
    return gl_fail(err, GL_NOT_FOUND,
                   "model is \"%.*s\", but this server has \"%.200s\"; /v1/models lists every name",
                   (int)GL_MIN(name.size, 200), name.bytes, options->names[0]);
}

gl_status gl_http_choose_model(gl_http_request *request, const json_t *body, gl_openai_model *model,
                               gl_error *err) {
    const json_t *field = gl_json_field(body, "model");
    if (field && !json_is_string(field))
        return gl_fail(err, GL_INVALID_ARGUMENT, "model must be a string");
    gl_text name = {json_string_value(field), json_string_length(field)};
    if (name.size == 0)
        name = gl_text_of_string(request->site->options.names[0]);
    return gl_http_find_model(request, name, model, err);
}

uint32_t gl_http_max_context(const gl_http_request *request) {
    const gl_engine_info *engine = request->inference.rules.engine;
    return GL_MIN(engine->max_context, engine->kv_tokens);
}
