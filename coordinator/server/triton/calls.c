/* Each open request has a thread of its own, as each gRPC call does, and is an API call of one. */
#include "coordinator/server/triton/calls.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/memory.h"
#include "coordinator/server/triton/answer.h"

/* A stream that has MAX_OPEN_ON_STREAM requests open, or no memory for another, is not read until
 * one ends. Beyond MAX_OPEN_IN_ALL, requests fail. */
enum { MAX_OPEN_ON_STREAM = 1024, MAX_OPEN_IN_ALL = 8192 };

static gl_quota threads = {.most = MAX_OPEN_IN_ALL};

typedef struct job {
    struct stream *stream;
    gl_triton_request request;
    gl_call *api_call;
    gl_share memory; /* of its message */
    uint32_t ahead;  /* the stream's open requests when it came */
    LIST_ENTRY(job) link;
} job;

typedef struct stream {
    gl_rpc_call *call;
    const gl_inference *inference;
    gl_triton_send *send;
    pthread_mutex_t writing;

    pthread_mutex_t lock; /* guards the members below */
    pthread_cond_t changed;
    LIST_HEAD(, job) running;
    uint32_t open;
    gl_share memory; /* of their threads, each of which counts as a call */
    bool cancelled;
} stream;

static gl_status send_alone(void *context, Inference__ModelInferResponse *response,
                            const char *error, gl_error *err) {
    (void)error; /* it ends the call instead */
    return gl_rpc_write(((stream *)context)->call, &response->base, err);
}

static gl_status send_on_stream(void *context, Inference__ModelInferResponse *response,
                                const char *error, gl_error *err) {
    stream *s = context;
    Inference__ModelStreamInferResponse reply = INFERENCE__MODEL_STREAM_INFER_RESPONSE__INIT;
    reply.infer_response = response;
    if (error)
        reply.error_message = (char *)error;
    pthread_mutex_lock(&s->writing);
    gl_status status = gl_rpc_write(s->call, &reply.base, err);
    pthread_mutex_unlock(&s->writing);
    if (error && status == GL_RESOURCE_EXHAUSTED) /* or its client would wait for ever */
        gl_rpc_cancel(s->call, err);
    return status;
}

static void cancel(void *context) {
    stream *s = context;
    job *j;
    pthread_mutex_lock(&s->lock);
    s->cancelled = true;
    LIST_FOREACH(j, &s->running, link)
    gl_call_interrupt(j->api_call);
    pthread_mutex_unlock(&s->lock);
}

static void open_stream(stream *s, gl_rpc_call *call, const gl_inference *inference,
                        gl_triton_send *send) {
    *s = (stream){.call = call,
                  .inference = inference,
                  .send = send,
                  .memory = {inference->rules.memory, GL_RPC_CALL_BYTES, 0},
                  .writing = PTHREAD_MUTEX_INITIALIZER,
                  .lock = PTHREAD_MUTEX_INITIALIZER,
                  .changed = PTHREAD_COND_INITIALIZER};
    gl_rpc_on_cancel(call, cancel, s);
}

static bool count_threads(stream *s, uint32_t count) {
    uint64_t spare = GL_MAX(s->memory.amount, s->memory.quota->most / 4);
    return gl_share_resize(&s->memory, (uint64_t)count * GL_RPC_CALL_BYTES, spare);
}

/* The first request is part of what the call itself counts, so there is always room for one. */
static void await_room(stream *s) {
    pthread_mutex_lock(&s->lock);
    while (s->open >= MAX_OPEN_ON_STREAM || !count_threads(s, s->open + 1))
        pthread_cond_wait(&s->changed, &s->lock);
    pthread_mutex_unlock(&s->lock);
}

static void close_stream(stream *s) {
    pthread_mutex_lock(&s->lock);
    while (s->open > 0)
        pthread_cond_wait(&s->changed, &s->lock);
    count_threads(s, 0);
    pthread_mutex_unlock(&s->lock);
    gl_rpc_on_cancel(s->call, NULL, NULL);
    pthread_cond_destroy(&s->changed);
    pthread_mutex_destroy(&s->lock);
    pthread_mutex_destroy(&s->writing);
}

/* Creates the job for the message that was read last. */
static job *create_job(stream *s) {
    job *j = gl_alloc(1, sizeof *j);
    j->stream = s;
    j->memory = gl_rpc_keep_message(s->call);
    pthread_mutex_lock(&s->lock);
    j->ahead = s->open++;
    gl_rpc_set_idle(s->call, false);
    pthread_mutex_unlock(&s->lock);
    return j;
}

/* Submitting on the thread that reads keeps a stream's requests in order. */
static gl_status submit(job *j, Inference__ModelInferRequest *message, gl_error *err) {
    stream *s = j->stream;
    GL_TRY(gl_triton_read(s->inference, message, &j->request, err));
    if (j->request.streams && s->send == send_alone)
        return gl_fail(err, GL_INVALID_ARGUMENT, "stream is true, which needs ModelStreamInfer");
    /* Room is left to read another like it, since a message that is refused unread has no id to
     * answer with, and ends the stream. */
    gl_quota *memory = s->inference->rules.memory;
    uint64_t another = gl_share_beyond_allowance(&j->memory, 2 * j->memory.amount);
    if (j->ahead > 0 && another > 0 && gl_quota_left(memory) < another + memory->most / 4)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED, GL_BUSY ": requests fill its --queue-memory");
    j->request.batch.requests_ahead = j->ahead; /* a stream takes turns as one call */
    j->api_call = gl_call_create(s->inference->engine, &s->inference->rules, &j->request.batch,
                                 gl_rpc_call_deadline(s->call));
    pthread_mutex_lock(&s->lock);
    LIST_INSERT_HEAD(&s->running, j, link);
    if (s->cancelled)
        gl_call_interrupt(j->api_call);
    pthread_mutex_unlock(&s->lock);
    gl_call_admit(j->api_call);
    return GL_OK;
}

static gl_status answer(job *j, gl_error *err) {
    return gl_triton_answer(j->stream->inference, &j->request, j->api_call, j->stream->send,
                            j->stream, err);
}

/* Frees the job, and on a stream tells the client if it failed. Returns its final status. */
static gl_status end_job(job *j, gl_status status, gl_error *err) {
    stream *s = j->stream;
    if (j->api_call) {
        gl_error cause;
        pthread_mutex_lock(&s->lock);
        LIST_REMOVE(j, link);
        pthread_mutex_unlock(&s->lock);
        if (gl_call_finish(j->api_call, &cause) != GL_OK && status == GL_CANCELLED)
            status = (*err = cause).status;
    } else {
        gl_engine_count_failures(s->inference->engine, status, 1);
    }
    if (status != GL_OK && s->send == send_on_stream)
        gl_triton_refuse(&j->request, err, s->send, s);
    gl_triton_clear(&j->request);
    gl_share_resize(&j->memory, 0, 0);
    free(j);
    pthread_mutex_lock(&s->lock);
    s->open--;
    count_threads(s, s->open + 1);
    gl_rpc_set_idle(s->call, s->open == 0 && s->send == send_on_stream);
    pthread_cond_signal(&s->changed);
    pthread_mutex_unlock(&s->lock);
    return status;
}

gl_status gl_triton_infer(gl_rpc_call *call, const gl_inference *inference, gl_error *err) {
    void *message;
    GL_TRY(gl_rpc_read_one(call, &inference__model_infer_request__descriptor, &message, err));
    stream s;
    open_stream(&s, call, inference, send_alone);
    job *j = create_job(&s);
    gl_status status = submit(j, message, err);
    status = end_job(j, status == GL_OK ? answer(j, err) : status, err);
    close_stream(&s);
    return status;
}

static void *run_job(void *j) {
    gl_error err;
    end_job(j, answer(j, &err), &err);
    gl_quota_give(&threads, 1);
    return NULL;
}

static gl_status start_thread(job *j, gl_error *err) {
    pthread_t thread;
    if (gl_quota_take(&threads, 1, 0)) {
        if (pthread_create(&thread, NULL, run_job, j) == 0) {
            pthread_detach(thread);
            return GL_OK;
        }
        gl_quota_give(&threads, 1);
    }
    return gl_fail(err, GL_RESOURCE_EXHAUSTED, GL_BUSY ": too many Triton requests are open");
}

gl_status gl_triton_stream_infer(gl_rpc_call *call, const gl_inference *inference, gl_error *err) {
    stream s;
    open_stream(&s, call, inference, send_on_stream);
    gl_status status;
    for (;;) {
        void *message;
        await_room(&s);
        status = gl_rpc_read(call, &inference__model_infer_request__descriptor, &message, err);
        if (status != GL_OK || !message)
            break;
        gl_error fault;
        job *j = create_job(&s);
        if (submit(j, message, &fault) != GL_OK || start_thread(j, &fault) != GL_OK)
            end_job(j, fault.status, &fault);
    }
    close_stream(&s);
    return status;
}
