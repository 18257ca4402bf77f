#include "launch/bench/measure/client.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "coordinator/api/request/clip_fields.h"
#include "launch/job/signals.h"

enum { CALL_STACK_BYTES = 512 << 10 };
/* How often a wait for the next arrival looks for a signal. */
static const double LONGEST_WAIT_SECONDS = 0.2;

typedef struct call call;

typedef struct {
    gl_rpc_client *client;
    const gl_workload *workload;
    double began;

    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t changed;
    gl_recording *recording;
    gl_error failure;
    uint32_t open_calls;
    call *ended_calls; /* whose threads are yet to be joined */
} sender;

/* Requests that are due together share a call, as they would in a batch. */
struct call {
    sender *owner;
    uint32_t first, count, ended;
    pthread_t thread;
    call *next;
};

static gl_status record_update(call *self, const gl_api_update *update, double now, gl_error *err) {
    if (update->index >= self->count)
        return gl_fail(err, GL_INTERNAL, "the server answered a request that was not sent");
    gl_recording *recording = self->owner->recording;
    uint32_t request = self->first + update->index;
    if (update->n_frames > 0)
        gl_record_transcript(recording, request, (uint32_t)update->n_token_ids, now);
    else
        gl_record_tokens(recording, request, (uint32_t)update->n_token_ids, now);
    if (gl_parse_mask(update->attention, &recording->requests[request].mask))
        recording->requests[request].audio_seconds = update->duration;
    if (!update->error && !update->usage)
        return GL_OK;
    gl_error failure;
    if (update->error) {
        gl_fail(&failure, GL_INTERNAL, "%s", update->error->message);
        gl_record_end(recording, request, 0, 0, &failure, now);
    } else {
        gl_record_end(recording, request, update->usage->prompt_tokens,
                      update->usage->cached_tokens, NULL, now);
    }
    self->ended++;
    pthread_cond_signal(&self->owner->changed);
    return GL_OK;
}

static gl_status make_call(call *self, gl_error *err) {
    sender *owner = self->owner;
    gl_api_batch batch = GRAMLINE__V1__GENERATE_REQUEST__INIT;
    batch.requests = owner->workload->list.requests + self->first;
    batch.n_requests = self->count;
    gl_rpc_stream *stream = gl_rpc_stream_start(owner->client, GL_GENERATE, &batch.base, 0);
    gl_status status = GL_OK;
    gl_api_response *response;
    while (status == GL_OK &&
           (response = gl_rpc_stream_read(stream, &gramline__v1__generate_response__descriptor))) {
        pthread_mutex_lock(&owner->lock);
        double now = gl_seconds() - owner->began;
        for (size_t i = 0; i < response->n_updates && status == GL_OK; i++)
            status = record_update(self, response->updates[i], now, err);
        pthread_mutex_unlock(&owner->lock);
        gl_message_free(response);
    }
    gl_error cancelled;
    gl_status finished = gl_rpc_stream_finish(stream, status == GL_OK ? err : &cancelled);
    GL_TRY(status);
    GL_TRY(finished);
    if (self->ended != self->count)
        return gl_fail(err, GL_INTERNAL, "the server ended %u of a call's %u requests", self->ended,
                       self->count);
    return GL_OK;
}

static void *run_call(void *context) {
    call *self = context;
    sender *owner = self->owner;
    gl_error err;
    gl_status status = make_call(self, &err);
    pthread_mutex_lock(&owner->lock);
    if (status != GL_OK && owner->failure.status == GL_OK)
        owner->failure = err;
    self->next = owner->ended_calls;
    owner->ended_calls = self;
    pthread_cond_signal(&owner->changed);
    pthread_mutex_unlock(&owner->lock);
    return NULL;
}

static void start_call(sender *self, uint32_t first, uint32_t count) {
    call *fresh = gl_alloc(1, sizeof *fresh);
    *fresh = (call){.owner = self, .first = first, .count = count};
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, CALL_STACK_BYTES);
    if (pthread_create(&fresh->thread, &attributes, run_call, fresh) == 0) {
        self->open_calls++;
    } else {
        gl_fail(&self->failure, GL_RESOURCE_EXHAUSTED, "no thread is left for call %u at once",
                self->open_calls + 1);
        free(fresh);
    }
    pthread_attr_destroy(&attributes);
}

static void join_ended_calls(sender *self) {
    while (self->ended_calls) {
        call *ended = self->ended_calls;
        self->ended_calls = ended->next;
        pthread_join(ended->thread, NULL);
        free(ended);
        self->open_calls--;
    }
}

/* Starts one call with what is due, if anything is. Returns when the next request is due. */
static double send_due(sender *self, uint32_t *sent) {
    const gl_request_list *list = &self->workload->list;
    double now = gl_seconds() - self->began, due = INFINITY;
    uint32_t first = *sent;
    for (size_t bytes = 0; *sent < list->count; ++*sent) {
        due = gl_workload_due(self->workload, *sent, self->recording->ended, now);
        if (due > now)
            break;
        bytes += protobuf_c_message_get_packed_size(&list->requests[*sent]->base);
        if (*sent > first && bytes > GL_RPC_MAX_MESSAGE_BYTES / 2)
            break;
        gl_record_sent(self->recording, *sent, due);
    }
    if (*sent > first)
        start_call(self, first, *sent - first);
    return *sent < list->count ? due : INFINITY;
}

static void await_change(sender *self, double due) {
    double until = fmin(self->began + due, gl_seconds() + LONGEST_WAIT_SECONDS);
    struct timespec deadline = {(time_t)until, (long)(1e9 * (until - floor(until)))};
    pthread_cond_clockwait(&self->changed, &self->lock, CLOCK_MONOTONIC, &deadline);
}

gl_status gl_bench_send(gl_rpc_client *client, const gl_workload *workload, gl_recording *recording,
                        double *began, gl_error *err) {
    sender self = {.client = client,
                   .workload = workload,
                   .began = gl_seconds(),
                   .lock = PTHREAD_MUTEX_INITIALIZER,
                   .changed = PTHREAD_COND_INITIALIZER,
                   .recording = recording};
    *began = self.began;
    pthread_mutex_lock(&self.lock);
    for (uint32_t sent = 0;; join_ended_calls(&self)) {
        if (gl_signals_caught())
            gl_fail(&self.failure, GL_CANCELLED, "interrupted");
        double due = self.failure.status == GL_OK ? send_due(&self, &sent) : INFINITY;
        if (self.open_calls == 0 && (sent == workload->list.count || self.failure.status != GL_OK))
            break;
        if (self.failure.status != GL_OK) /* on every turn, for calls that have only just begun */
            gl_rpc_client_cancel_calls(client);
        await_change(&self, due);
    }
    pthread_mutex_unlock(&self.lock);
    if (self.failure.status != GL_OK)
        *err = self.failure;
    return self.failure.status;
}
