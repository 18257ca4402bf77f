#include "coordinator/api/openai/error.h"

#include <stdio.h>

#include "coordinator/api/json_text.h"
#include "coordinator/api/openai/body_fields.h"
#include "coordinator/api/result.h"

static void put_optional(gl_text_buffer *out, const char *string) {
    if (string)
        gl_put_string(out, gl_text_of_string(string));
    else
        gl_put(out, "null");
}

void gl_openai_put_error_object(gl_text_buffer *out, int http_status, const char *code,
                                const char *message) {
    char first[48];
    snprintf(first, sizeof first, "%.*s", (int)strcspn(message, " [.:"), message);
    gl_put(out, "{\"error\": {\"message\": ");
    gl_put_string(out, gl_text_of_string(message));
    gl_put_format(out, ", \"type\": \"%s\", \"param\": ",
                  http_status >= 500   ? "server_error"
                  : http_status == 429 ? "rate_limit_error"
                                       : "invalid_request_error");
    put_optional(out, gl_openai_is_field(first) ? first : NULL);
    gl_put(out, ", \"code\": ");
    put_optional(out, code);
    gl_put(out, "}}");
}

int gl_openai_http_status(const Gramline__V1__Error *error) {
    if (!error)
        return 200;
    if (strcmp(error->code, gl_status_name(GL_INVALID_ARGUMENT)) == 0)
        return 400;
    return gl_transient_status(error->code) == GL_OK ? 500 : 503;
}

void gl_openai_put_error(gl_text_buffer *out, const Gramline__V1__Error *error) {
    gl_openai_put_error_object(out, gl_openai_http_status(error), NULL, error->message);
}
