#include "launch/batch/part.h"

#include <stdlib.h>

#include "base/memory.h"

/* These are the most bytes that a request's key and length take in a message. */
enum { FRAMING_BYTES = 6 };

static size_t size_of(const gl_api_request *request) {
    return protobuf_c_message_get_packed_size(&request->base) + FRAMING_BYTES;
}

void gl_part_add(gl_part *part, gl_batch_line line) {
    part->lines = gl_make_room(part->lines, part->line_count, sizeof line);
    part->lines[part->line_count++] = line;
    for (uint32_t i = 0; i < line.request_count; i++) {
        uint32_t place = part->request_count++;
        part->requests = gl_make_room(part->requests, place, sizeof *part->requests);
        part->results = gl_make_room(part->results, place, sizeof *part->results);
        part->requests[place] = line.requests[i];
        part->results[place] = (gl_api_result){0};
        part->bytes += size_of(line.requests[i]);
    }
    part->unanswered += line.request_count;
}

void gl_part_destroy(gl_part *part) {
    for (uint32_t i = 0; i < part->line_count; i++)
        gl_batch_line_clear(&part->lines[i]);
    for (uint32_t i = 0; i < part->request_count; i++)
        gl_api_result_clear(&part->results[i]);
    free(part->lines);
    free(part->requests);
    free(part->results);
    free(part->call.requests);
    free(part->asked);
    free(part);
}

static bool is_unanswered(const gl_part *part, uint32_t place) {
    return place >= part->requests_taken && !part->results[place].whole;
}

void gl_part_start_call(gl_part *part, const gl_batch_target *target, uint32_t most,
                        uint32_t ahead) {
    gl_api_batch *call = &part->call;
    if (!part->asked) {
        gramline__v1__generate_request__init(call);
        call->requests = gl_alloc(part->request_count, sizeof *call->requests);
        part->asked = gl_alloc(part->request_count, sizeof *part->asked);
    }
    call->n_requests = 0;
    call->requests_ahead = ahead;
    size_t bytes = 0;
    for (uint32_t place = 0; place < part->request_count && call->n_requests < most; place++) {
        if (!is_unanswered(part, place))
            continue;
        bytes += size_of(part->requests[place]);
        if (bytes > GL_RPC_MAX_MESSAGE_BYTES && call->n_requests > 0)
            break;
        gl_api_result_clear(&part->results[place]);
        part->asked[call->n_requests] = place;
        call->requests[call->n_requests++] = part->requests[place];
    }
    part->transient_error.status = GL_OK;
    part->stream = call->n_requests ? target->start(target, call) : NULL;
}

static void add_update(gl_part *part, const gl_api_update *update, gl_progress *progress) {
    if (update->index >= part->call.n_requests || !is_unanswered(part, part->asked[update->index]))
        return;
    gl_status transient = update->error ? gl_transient_status(update->error->code) : GL_OK;
    if (transient != GL_OK) {
        gl_fail(&part->transient_error, transient, "%s", update->error->message);
        return;
    }
    gl_api_result *result = &part->results[part->asked[update->index]];
    gl_api_result_add(result, update);
    gl_progress_count_tokens(progress, update);
    part->unanswered -= result->whole != NULL;
}

bool gl_part_receive(gl_part *part, const gl_batch_target *target, gl_progress *progress) {
    gl_api_response *response = part->stream ? target->read(part->stream) : NULL;
    if (!response)
        return false;
    for (size_t i = 0; i < response->n_updates; i++)
        add_update(part, response->updates[i], progress);
    gl_message_free(response);
    return true;
}

gl_status gl_part_finish_call(gl_part *part, const gl_batch_target *target, gl_error *err) {
    if (!part->stream)
        return GL_OK;
    gl_status status = target->finish(part->stream, err);
    part->stream = NULL;
    size_t answered = 0;
    while (answered < part->call.n_requests && !is_unanswered(part, part->asked[answered]))
        answered++;
    if (answered == part->call.n_requests)
        return GL_OK;
    if (status != GL_OK)
        return status;
    if (part->transient_error.status == GL_OK)
        return gl_fail(err, GL_INTERNAL, "the call ended without a request's result");
    *err = part->transient_error;
    return err->status;
}

void gl_part_fail(gl_part *part, gl_status status, const char *message) {
    for (uint32_t place = 0; place < part->request_count; place++)
        if (is_unanswered(part, place))
            gl_api_result_fail(&part->results[place], status, message);
    part->unanswered = 0;
}

gl_batch_line *gl_part_take(gl_part *part, gl_api_result **results) {
    if (part->lines_taken == part->line_count)
        return NULL;
    gl_batch_line *line = &part->lines[part->lines_taken];
    for (uint32_t i = 0; i < line->request_count; i++)
        if (is_unanswered(part, part->requests_taken + i))
            return NULL;
    *results = line->request_count ? &part->results[part->requests_taken] : NULL;
    part->lines_taken++;
    part->requests_taken += line->request_count;
    return line;
}
