#include "coordinator/server/http/call.h"

static void interrupt(void *call) {
    gl_call_interrupt(call);
}

gl_http_call gl_http_call_start(gl_http_request *request, const gl_api_batch *batch) {
    gl_call *call = gl_call_create(request->inference.engine, &request->inference.rules, batch, 0);
    gl_gate_on_close(request->site->gate, request->stream, interrupt, call);
    return (gl_http_call){request, call};
}

static gl_status finish(gl_http_call *call, gl_error *err) {
    gl_gate_on_close(call->request->site->gate, call->request->stream, NULL, NULL);
    gl_status status = gl_call_finish(call->call, err);
    call->call = NULL;
    return status;
}

void gl_http_call_cancel(gl_http_call *call) {
    if (call->call)
        finish(call, &(gl_error){0});
}

gl_status gl_http_call_read(gl_http_call *call, gl_api_response **response, gl_error *err) {
    *response = gl_call_read(call->call);
    if (!*response)
        return finish(call, err);
    for (size_t i = 0; i < (*response)->n_updates; i++) {
        const Gramline__V1__Error *error = (*response)->updates[i]->error;
        if (!error)
            continue;
        gl_status status = gl_fail(err, gl_status_named(error->code), "%s", error->message);
        gl_message_free(*response);
        *response = NULL;
        gl_http_call_cancel(call);
        return status;
    }
    return GL_OK;
}
