#include "coordinator/api/call.h"

#include <assert.h>
#include <openssl/sha.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "coordinator/api/clip_call.h"
#include "coordinator/api/outbox.h"
#include "coordinator/api/request_memory.h"

/* So much of a batch's requests is part of what the call itself counts. */
enum { ALLOWANCE_BYTES = 32 << 10 };
/* A batch with no request in the queue waits so long for memory, which others soon give back. */
static const double ROOM_SECONDS = 1, ROOM_POLL_SECONDS = 0.005;

/* A request that is taken back from the engine before its first update is UNSENT again once the
 * engine has let go of it, and its client never knows. */
typedef enum { UNSENT, QUEUED, STARTED, WITHDRAWN, ENDED } standing;

typedef struct {
    gl_call *generation;
    _Atomic uint64_t number; /* the engine's; 0 until it has given one */
    standing standing;       /* under the lock */
    uint64_t bytes;          /* its part of the batch's memory; under the lock */
    gl_clip clip;
} ticket;

struct gl_call {
    gl_engine *engine;
    const gl_request_rules *rules;
    const gl_api_batch *batch;
    double deadline;
    ticket *tickets;
    uint32_t delivered; /* requests whose end has been read */
    atomic_bool interrupted;
    gl_clip_flow clips;

    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t changed;
    gl_outbox outbox;
    gl_share memory;        /* of the tickets, and of the requests in the engine */
    double short_since;     /* when it last ran out of memory with none there, or 0 */
    uint32_t next, reached; /* no ticket before the first is UNSENT, and all from the second are */
    uint32_t open;          /* tickets that hold a place in the queue */
    gl_follow_up waking;    /* the reader is woken once a step, not once a token */
    bool waking_is_due;
    gl_error fault;
};

static void wake_reader(void *context) {
    gl_call *g = context;
    pthread_mutex_lock(&g->lock);
    g->waking_is_due = false;
    pthread_cond_signal(&g->changed);
    pthread_mutex_unlock(&g->lock);
}

gl_call *gl_call_create(gl_engine *engine, const gl_request_rules *rules, const gl_api_batch *batch,
                        double deadline) {
    gl_call *g = gl_alloc(1, sizeof *g);
    *g = (gl_call){.engine = engine,
                   .rules = rules,
                   .batch = batch,
                   .deadline = deadline,
                   .tickets = gl_alloc(batch->n_requests, sizeof *g->tickets),
                   .clips = {engine, deadline, &g->interrupted},
                   .outbox = gl_outbox_create(rules->memory),
                   .memory = {rules->memory, ALLOWANCE_BYTES, 0},
                   .waking = {wake_reader, g},
                   .lock = PTHREAD_MUTEX_INITIALIZER,
                   .changed = PTHREAD_COND_INITIALIZER};
    if (!gl_share_resize(&g->memory, batch->n_requests * sizeof *g->tickets, 0)) {
        gl_fail(&g->fault, GL_RESOURCE_EXHAUSTED,
                GL_BUSY ": it has no room in --queue-memory for %zu requests", batch->n_requests);
        g->interrupted = true;
    }
    return g;
}

/* Takes back the requests that have got no further than `furthest`. */
static void withdraw(gl_call *g, standing furthest) {
    for (ticket *t = g->tickets; t < g->tickets + g->reached; t++)
        if (t->standing != UNSENT && t->standing <= furthest && t->number != 0) {
            t->standing = WITHDRAWN;
            gl_engine_cancel(g->engine, t->number);
        }
}

static void abandon(gl_call *g) {
    g->interrupted = true;
    withdraw(g, STARTED);
    gl_outbox_clear(&g->outbox);
}

/* The engine never waits for a reader. One that falls behind keeps just the requests that have
 * started, and loses those too only if the server has no memory for their results. */
static void post(gl_call *g, ticket *t, const gl_update *update) {
    bool was_full = gl_outbox_is_full(&g->outbox);
    t->standing = update->finish == GL_UNFINISHED ? STARTED : ENDED;
    if (update->finish == GL_FINISH_ERROR)
        gl_engine_count_failures(g->engine, update->error->status, 1);
    if (g->interrupted)
        return;
    if (!gl_outbox_add(&g->outbox, g->batch, (uint32_t)(t - g->tickets), update)) {
        gl_fail(&g->fault, GL_RESOURCE_EXHAUSTED,
                GL_BUSY ": it has no room in --queue-memory beyond this call's %.1f MiB of unread "
                        "results",
                (double)g->outbox.unread / 0x1p20);
        abandon(g);
    } else if (!was_full && gl_outbox_is_full(&g->outbox)) {
        withdraw(g, QUEUED);
    }
}

static void recount(gl_call *g, ticket *t, uint64_t bytes) {
    gl_share_force(&g->memory, g->memory.amount - t->bytes + bytes);
    t->bytes = bytes;
}

static void on_update(void *context, const gl_update *update) {
    ticket *t = context;
    gl_call *g = t->generation;
    pthread_mutex_lock(&g->lock);
    if (update->finish != GL_UNFINISHED) {
        gl_quota_give(g->rules->queue, 1);
        recount(g, t, 0);
        g->open--;
    }
    if (t->standing != WITHDRAWN) {
        post(g, t, update);
    } else if (update->finish != GL_UNFINISHED) {
        t->standing = UNSENT;
        t->number = 0;
        g->next = GL_MIN(g->next, (uint32_t)(t - g->tickets));
    }
    gl_status status = update->finish == GL_FINISH_ERROR ? update->error->status : GL_OK;
    if (status == GL_UNAVAILABLE || status == GL_DEADLINE_EXCEEDED)
        g->fault = *update->error;
    if (!g->waking_is_due)
        g->waking_is_due = gl_engine_follow_up(g->engine, &g->waking);
    if (!g->waking_is_due)
        pthread_cond_signal(&g->changed);
    pthread_mutex_unlock(&g->lock);
}

static void on_engine_update(void *context, const gl_update *update) {
    gl_clip_pass_update(&((ticket *)context)->clip, update, on_update, context);
}

static bool is_bulk(const gl_call *g) {
    return g->batch->n_requests + g->batch->requests_ahead > GL_SMALL_CALL_REQUESTS;
}

/* A full queue refuses a new call. A call that is in can always keep one request there, and large
 * ones leave half of the queue for others. */
static bool take_place(gl_call *g) {
    gl_quota *queue = g->rules->queue;
    if (g->open > 0)
        return gl_quota_take(queue, 1, queue && is_bulk(g) ? queue->most / 2 : 0);
    if (g->reached > 0) {
        gl_quota_force(queue, 1);
    } else if (!gl_quota_take(queue, 1, 0)) {
        gl_fail(&g->fault, GL_RESOURCE_EXHAUSTED,
                GL_BUSY ": %u requests are waiting or running (--max-queue)",
                (uint32_t)queue->most);
        g->interrupted = true;
    }
    return !g->interrupted;
}

/* Takes what checking and running the next request could need. A batch's further requests leave as
 * much as it has, so large batches stop first. They enter as its earlier ones end. */
static bool take_memory(gl_call *g) {
    const gl_quota *memory = g->rules->memory;
    ticket *t = &g->tickets[g->next];
    if (!memory)
        return true;
    uint64_t bytes = gl_request_most_bytes(g->rules, g->batch->requests[g->next]);
    bytes = GL_MIN(bytes, memory->most / 4);
    uint64_t spare = g->open > 0 ? GL_MAX(g->memory.amount, memory->most / 8) : 0;
    if (gl_share_resize(&g->memory, g->memory.amount + bytes, spare)) {
        t->bytes = bytes;
        g->short_since = 0;
        return true;
    }
    if (g->open > 0 || g->outbox.first)
        return false;
    if (g->short_since == 0)
        g->short_since = gl_seconds();
    if (gl_seconds() - g->short_since > ROOM_SECONDS) {
        gl_fail(&g->fault, GL_RESOURCE_EXHAUSTED,
                GL_BUSY ": open calls leave no room in --queue-memory for a request");
        g->interrupted = true;
    }
    return false;
}

static bool take_room(gl_call *g) {
    if (!take_memory(g))
        return false;
    if (take_place(g))
        return true;
    recount(g, &g->tickets[g->next], 0);
    return false;
}

/* The next request to submit, or NULL if there is none for now. */
static ticket *take_ticket(gl_call *g, gl_request_share *share) {
    ticket *t = NULL;
    pthread_mutex_lock(&g->lock);
    while (g->next < g->reached && g->tickets[g->next].standing != UNSENT)
        g->next++;
    if (g->next < GL_MIN(g->batch->n_requests, g->delivered + GL_CALL_WINDOW) && !g->interrupted &&
        !gl_outbox_is_full(&g->outbox) && gl_clip_flow_wants_more(&g->clips) && take_room(g)) {
        uint64_t elsewhere = g->delivered == 0 ? g->batch->requests_ahead : 0;
        *share = (gl_request_share){.ahead = elsewhere + g->open++, .bulk = is_bulk(g)};
        t = &g->tickets[g->next++];
        t->generation = g;
        t->standing = QUEUED;
        g->reached = GL_MAX(g->reached, g->next);
    }
    pthread_mutex_unlock(&g->lock);
    return t;
}

static void choose_cache_scope(const gl_request_rules *rules, ProtobufCBinaryData salt,
                               gl_request *request) {
    static_assert(sizeof request->cache_scope == SHA256_DIGEST_LENGTH, "it holds a whole hash");
    uint8_t both[2][SHA256_DIGEST_LENGTH];
    memcpy(request->cache_scope, rules->caller, sizeof request->cache_scope);
    memcpy(both[0], rules->caller, sizeof both[0]);
    if (salt.len > 0 && !(SHA256(salt.data, salt.len, both[1]) &&
                          SHA256((const uint8_t *)both, sizeof both, request->cache_scope)))
        abort(); /* OpenSSL is out of memory */
}

/* No work starts on a request that the engine would refuse. */
static gl_status prepare(gl_call *g, ticket *t, gl_request *request, gl_error *err) {
    const gl_api_request *asked = g->batch->requests[t - g->tickets];
    GL_TRY(gl_engine_health(g->engine, err));
    if (g->deadline > 0 && gl_seconds() > g->deadline)
        return gl_fail(err, GL_DEADLINE_EXCEEDED, "the deadline has passed");
    gl_request_rules rules = *g->rules;
    rules.cancelled = &g->interrupted;
    GL_TRY(gl_request_check(&rules, asked, request, err));
    choose_cache_scope(g->rules, asked->cache_salt, request);
    pthread_mutex_lock(&g->lock);
    recount(g, t, gl_request_bytes(request));
    pthread_mutex_unlock(&g->lock);
    return gl_clip_decode(&g->clips, asked, &t->clip, request, err);
}

void gl_call_admit(gl_call *g) {
    gl_request_share share;
    for (ticket *t; (t = take_ticket(g, &share));) {
        gl_request request;
        gl_error err;
        if (prepare(g, t, &request, &err) == GL_OK) {
            request.share = share;
            t->number = gl_engine_submit(g->engine, &request, g->deadline, on_engine_update, t);
        } else {
            on_update(t, &(gl_update){.finish = GL_FINISH_ERROR, .error = &err});
        }
    }
}

gl_text_buffer gl_call_read_packed(gl_call *g) {
    gl_text_buffer packed = {0};
    pthread_mutex_lock(&g->lock);
    gl_outbox_sent(&g->outbox);
    pthread_mutex_unlock(&g->lock);
    while (!packed.bytes && !g->interrupted && g->delivered < g->batch->n_requests) {
        if (g->short_since > 0)
            gl_sleep(ROOM_POLL_SECONDS);
        gl_call_admit(g);
        pthread_mutex_lock(&g->lock);
        while (!g->outbox.first && g->open > 0 && !g->interrupted)
            pthread_cond_wait(&g->changed, &g->lock);
        if (!g->interrupted)
            packed = gl_outbox_take(&g->outbox, &g->delivered);
        pthread_mutex_unlock(&g->lock);
    }
    return packed;
}

gl_api_response *gl_call_read(gl_call *g) {
    gl_text_buffer packed = gl_call_read_packed(g);
    if (!packed.bytes)
        return NULL;
    gl_api_response *response =
        gramline__v1__generate_response__unpack(NULL, packed.size, (const uint8_t *)packed.bytes);
    assert(response);
    free(packed.bytes);
    return response;
}

void gl_call_interrupt(gl_call *g) {
    pthread_mutex_lock(&g->lock);
    g->interrupted = true;
    pthread_cond_signal(&g->changed);
    pthread_mutex_unlock(&g->lock);
}

gl_status gl_call_finish(gl_call *g, gl_error *err) {
    pthread_mutex_lock(&g->lock);
    abandon(g);
    while (g->open > 0 || g->waking_is_due)
        pthread_cond_wait(&g->changed, &g->lock);
    pthread_mutex_unlock(&g->lock);

    gl_outbox_sent(&g->outbox);
    gl_share_force(&g->memory, 0);
    *err = g->fault;
    if (err->status == GL_OK && g->delivered < g->batch->n_requests)
        gl_fail(err, GL_CANCELLED, "the batch was cancelled");
    size_t unfinished = g->batch->n_requests;
    for (const ticket *t = g->tickets; t < g->tickets + g->reached; t++)
        unfinished -= t->standing == ENDED;
    gl_engine_count_failures(g->engine, err->status, unfinished);
    pthread_cond_destroy(&g->changed);
    pthread_mutex_destroy(&g->lock);
    free(g->tickets);
    free(g);
    return err->status;
}
