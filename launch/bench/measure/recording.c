#include "launch/bench/measure/recording.h"

#include <stdlib.h>

#include "base/memory.h"

gl_recording gl_recording_create(uint32_t requests, gl_grid grid) {
    return (gl_recording){.requests = gl_alloc(requests, sizeof(gl_request_record)),
                          .request_count = requests,
                          .grid = grid,
                          .workers = gl_alloc(gl_grid_workers(grid), sizeof(gl_worker_record))};
}

void gl_recording_free(gl_recording *recording) {
    for (uint32_t rank = 0; rank < gl_grid_workers(recording->grid); rank++)
        free(recording->workers[rank].steps);
    free(recording->workers);
    free(recording->tokens);
    free(recording->requests);
    *recording = (gl_recording){0};
}

void gl_record_sent(gl_recording *recording, uint32_t request, double time) {
    recording->requests[request].sent = time;
}

void gl_record_tokens(gl_recording *recording, uint32_t request, uint32_t count, double time) {
    gl_request_record *record = &recording->requests[request];
    if (count == 0)
        return;
    uint32_t later = count;
    if (record->tokens.output == 0) {
        record->first_token = record->last_token = time;
        later--;
    }
    for (uint32_t i = 0; i < later; i++) {
        recording->tokens =
            gl_make_room(recording->tokens, recording->token_count, sizeof *recording->tokens);
        recording->tokens[recording->token_count++] =
            (gl_token_record){time, (float)(time - record->last_token), request};
        record->last_token = time;
    }
    record->tokens.output += count;
}

void gl_record_transcript(gl_recording *recording, uint32_t request, uint32_t tokens, double time) {
    gl_request_record *record = &recording->requests[request];
    record->tokens.output += tokens;
    record->first_token = record->last_token = time;
}

void gl_record_end(gl_recording *recording, uint32_t request, uint32_t prompt_tokens,
                   uint32_t cached_tokens, const gl_error *failure, double time) {
    gl_request_record *record = &recording->requests[request];
    record->tokens.prompt = prompt_tokens;
    record->tokens.cached = cached_tokens;
    record->status = failure ? failure->status : GL_OK;
    record->ended = time;
    if (record->tokens.output == 0)
        record->first_token = record->last_token = time;
    recording->ended++;
    if (failure && recording->failed++ == 0) {
        recording->first_failure = *failure;
        gl_fail_within(&recording->first_failure, "request %u", request + 1);
    }
}

void gl_record_step(gl_recording *recording, uint32_t rank, const gl_step_time *step) {
    gl_worker_record *worker = &recording->workers[rank];
    worker->steps = gl_make_room(worker->steps, worker->count, sizeof *worker->steps);
    worker->steps[worker->count++] = *step;
}
