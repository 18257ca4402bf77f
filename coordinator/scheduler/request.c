#include "coordinator/scheduler/request.h"

#include <stdlib.h>

#include "coordinator/grammar/matcher.h"

void gl_request_clear(gl_request *request) {
    for (uint32_t i = 0; i < request->stop_count; i++)
        free(request->stop[i]);
    free(request->stop);
    free(request->stop_tokens);
    free(request->logit_rules);
    gl_matcher_destroy(request->matcher);
    gl_reply_parser_destroy(request->reply);
    free(request->prompt);
    free(request->clip.features);
    *request = (gl_request){0};
}
