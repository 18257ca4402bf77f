#include "launch/batch/input/line.h"

#include <stdlib.h>

#include "base/memory.h"

void gl_batch_line_add(gl_batch_line *line, gl_api_request *request) {
    line->requests = gl_resize(line->requests, line->request_count + 1, sizeof *line->requests);
    line->requests[line->request_count++] = request;
}

void gl_batch_line_drop_requests(gl_batch_line *line) {
    while (line->request_count > 0)
        gl_message_free(line->requests[--line->request_count]);
}

void gl_batch_line_clear(gl_batch_line *line) {
    gl_batch_line_drop_requests(line);
    free(line->requests);
    free(line->id);
    free(line->fault);
    free(line->model);
    *line = (gl_batch_line){0};
}
