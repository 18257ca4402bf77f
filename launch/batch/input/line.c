#include "launch/batch/input/line.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/memory.h"

static void drop_requests(gl_batch_line *line) {
    if (line->format != GL_FORMAT_NATIVE) {
        gl_openai_request_drop_choices(&line->openai);
    } else if (line->requests) {
        gl_message_free(line->requests[0]);
        free(line->requests);
    }
    line->requests = NULL;
    line->request_count = 0;
}

void gl_batch_line_break(gl_batch_line *line, const char *cause) {
    drop_requests(line);
    line->fault = gl_format("line %" PRIu64 ": %s", line->number, cause);
}

void gl_batch_line_clear(gl_batch_line *line) {
    drop_requests(line);
    gl_openai_request_clear(&line->openai);
    free(line->id);
    free(line->fault);
    *line = (gl_batch_line){0};
}
