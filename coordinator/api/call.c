/* What happens to a call, in order.
 *
 * 1. Admission. gl_call_admit goes through the batch in order. For each request it takes memory and
 * a place in the server's queue, checks and tokenises it, and submits it to the engine. It runs on
 * the caller's thread, so that a long prompt never holds up a step. It stops at the window, or when
 * a quota or the outbox is full, so that a large batch cannot crowd others out. A request that
 * fails its checks gets an error of its own, and the rest go on.
 *
 * 2. Updates. The engine's thread calls on_update, which packs each update into the outbox and
 * returns, because the engine must never wait for a client. If the outbox fills up, the requests
 * that have not started are taken back, to be submitted again later.
 *
 * 3. Reading. gl_call_read_packed admits more requests, waits for the outbox, and takes one
 * response from it. So the reader's pace is what lets further requests in.
 *
 * 4. The end. gl_call_finish cancels what is left, and waits until the engine has ended every
 * request, since the engine holds pointers into the call until then. */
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

/* The memory that the server counts for any call covers this many bytes of its requests. */
enum { ALLOWANCE_BYTES = 32 << 10 };
/* A call that has no request in the queue waits this long for memory before it fails, since other
 * calls usually give some back soon. */
static const double ROOM_SECONDS = 1, ROOM_POLL_SECONDS = 0.005;

/* A request that is taken back from the engine before its first update is UNSENT again once the
 * engine has let go of it, and its client never knows. */
typedef enum { UNSENT, QUEUED, STARTED, WITHDRAWN, ENDED } request_state;

/* What the call knows of one of its requests. */
typedef struct {
    gl_call *call;
    _Atomic uint64_t number; /* the engine's; 0 until it has given one */
    request_state state;     /* under the lock */
    uint64_t bytes;          /* its part of the batch's memory; under the lock */
    gl_clip clip;
} request_entry;

struct gl_call {
    gl_engine *engine;
    const gl_request_rules *rules;
    const gl_api_batch *batch;
    double deadline;
    request_entry *entries;
    uint32_t delivered; /* requests whose end has been read */
    atomic_bool interrupted;
    gl_clip_flow clips;

    pthread_mutex_t lock; /* guards the members below */
    pthread_cond_t changed;
    gl_outbox outbox;
    gl_share memory;            /* of the entries, and of the requests in the engine */
    double out_of_memory_since; /* 0 unless it waits for memory with nothing open */
    uint32_t next;              /* no entry before this one is UNSENT */
    uint32_t reached;           /* every entry from this one on is UNSENT */
    uint32_t open;              /* requests that hold a place in the queue */
    gl_follow_up waking;        /* the reader is woken once a step, not once a token */
    bool waking_is_due;
    gl_error fault;
};

static void wake_reader(void *context) {
    gl_call *call = context;
    pthread_mutex_lock(&call->lock);
    call->waking_is_due = false;
    pthread_cond_signal(&call->changed);
    pthread_mutex_unlock(&call->lock);
}

gl_call *gl_call_create(gl_engine *engine, const gl_request_rules *rules, const gl_api_batch *batch,
                        double deadline) {
    gl_call *call = gl_alloc(1, sizeof *call);
    *call = (gl_call){.engine = engine,
                      .rules = rules,
                      .batch = batch,
                      .deadline = deadline,
                      .entries = gl_alloc(batch->n_requests, sizeof *call->entries),
                      .clips = {engine, deadline, &call->interrupted},
                      .outbox = gl_outbox_create(rules->memory),
                      .memory = {rules->memory, ALLOWANCE_BYTES, 0},
                      .waking = {wake_reader, call},
                      .lock = PTHREAD_MUTEX_INITIALIZER,
                      .changed = PTHREAD_COND_INITIALIZER};
    if (!gl_share_resize(&call->memory, batch->n_requests * sizeof *call->entries, 0)) {
        gl_fail(&call->fault, GL_RESOURCE_EXHAUSTED,
                GL_BUSY ": it has no room in --queue-memory for %zu requests", batch->n_requests);
        call->interrupted = true;
    }
    return call;
}

/* Takes back the requests that have got no further than `furthest`. */
static void withdraw(gl_call *call, request_state furthest) {
    for (request_entry *entry = call->entries; entry < call->entries + call->reached; entry++)
        if (entry->state != UNSENT && entry->state <= furthest && entry->number != 0) {
            entry->state = WITHDRAWN;
            gl_engine_cancel(call->engine, entry->number);
        }
}

static void abandon(gl_call *call) {
    call->interrupted = true;
    withdraw(call, STARTED);
    gl_outbox_clear(&call->outbox);
}

/* The engine never waits for a reader. One that falls behind keeps just the requests that have
 * started, and loses those too only if the server has no memory for their results. */
static void post_update(gl_call *call, request_entry *entry, const gl_update *update) {
    bool was_full = gl_outbox_is_full(&call->outbox);
    entry->state = update->finish == GL_UNFINISHED ? STARTED : ENDED;
    if (update->finish == GL_FINISH_ERROR)
        gl_engine_count_failures(call->engine, update->error->status, 1);
    if (call->interrupted)
        return;
    if (!gl_outbox_add(&call->outbox, call->batch, (uint32_t)(entry - call->entries), update)) {
        gl_fail(&call->fault, GL_RESOURCE_EXHAUSTED,
                GL_BUSY ": it has no room in --queue-memory beyond this call's %.1f MiB of unread "
                        "results",
                (double)call->outbox.unread / 0x1p20);
        abandon(call);
    } else if (!was_full && gl_outbox_is_full(&call->outbox)) {
        withdraw(call, QUEUED);
    }
}

static void recount(gl_call *call, request_entry *entry, uint64_t bytes) {
    gl_share_force(&call->memory, call->memory.amount - entry->bytes + bytes);
    entry->bytes = bytes;
}

static void on_update(void *context, const gl_update *update) {
    request_entry *entry = context;
    gl_call *call = entry->call;
    pthread_mutex_lock(&call->lock);
    if (update->finish != GL_UNFINISHED) {
        gl_quota_give(call->rules->queue, 1);
        recount(call, entry, 0);
        call->open--;
    }
    if (entry->state != WITHDRAWN) {
        post_update(call, entry, update);
    } else if (update->finish != GL_UNFINISHED) {
        entry->state = UNSENT;
        entry->number = 0;
        call->next = GL_MIN(call->next, (uint32_t)(entry - call->entries));
    }
    gl_status status = update->finish == GL_FINISH_ERROR ? update->error->status : GL_OK;
    if (status == GL_UNAVAILABLE || status == GL_DEADLINE_EXCEEDED)
        call->fault = *update->error;
    if (!call->waking_is_due)
        call->waking_is_due = gl_engine_follow_up(call->engine, &call->waking);
    if (!call->waking_is_due)
        pthread_cond_signal(&call->changed);
    pthread_mutex_unlock(&call->lock);
}

static void on_engine_update(void *context, const gl_update *update) {
    gl_clip_pass_update(&((request_entry *)context)->clip, update, on_update, context);
}

/* A bulk call leaves half of the queue to others. One that continues a batch counts its earlier
 * calls too. */
static bool is_bulk(const gl_call *call) {
    return call->batch->n_requests + call->batch->requests_ahead > GL_SMALL_CALL_REQUESTS;
}

/* A full queue refuses a new call. A call that has been admitted can always keep one request there,
 * so that it never starves. */
static bool take_place(gl_call *call) {
    gl_quota *queue = call->rules->queue;
    if (call->open > 0)
        return gl_quota_take(queue, 1, queue && is_bulk(call) ? queue->most / 2 : 0);
    if (call->reached > 0) {
        gl_quota_force(queue, 1);
    } else if (!gl_quota_take(queue, 1, 0)) {
        gl_fail(&call->fault, GL_RESOURCE_EXHAUSTED,
                GL_BUSY ": %u requests are waiting or running (--max-queue)",
                (uint32_t)queue->most);
        call->interrupted = true;
    }
    return !call->interrupted;
}

/* Takes the memory that checking and running the next request could need. A call that has requests
 * open must leave as much free as it holds, so the largest calls stop first. Their further requests
 * enter as the earlier ones end. */
static bool take_memory(gl_call *call) {
    const gl_quota *memory = call->rules->memory;
    request_entry *entry = &call->entries[call->next];
    if (!memory)
        return true;
    uint64_t bytes = gl_request_most_bytes(call->rules, call->batch->requests[call->next]);
    bytes = GL_MIN(bytes, memory->most / 4);
    uint64_t spare = call->open > 0 ? GL_MAX(call->memory.amount, memory->most / 8) : 0;
    if (gl_share_resize(&call->memory, call->memory.amount + bytes, spare)) {
        entry->bytes = bytes;
        call->out_of_memory_since = 0;
        return true;
    }
    if (call->open > 0 || call->outbox.first)
        return false;
    if (call->out_of_memory_since == 0)
        call->out_of_memory_since = gl_seconds();
    if (gl_seconds() - call->out_of_memory_since > ROOM_SECONDS) {
        gl_fail(&call->fault, GL_RESOURCE_EXHAUSTED,
                GL_BUSY ": open calls leave no room in --queue-memory for a request");
        call->interrupted = true;
    }
    return false;
}

static bool take_room(gl_call *call) {
    if (!take_memory(call))
        return false;
    if (take_place(call))
        return true;
    recount(call, &call->entries[call->next], 0);
    return false;
}

/* Returns the next request to submit, or NULL if there is none or no room for it yet. */
static request_entry *take_next_entry(gl_call *call, gl_request_share *share) {
    request_entry *entry = NULL;
    pthread_mutex_lock(&call->lock);
    while (call->next < call->reached && call->entries[call->next].state != UNSENT)
        call->next++;
    if (call->next < GL_MIN(call->batch->n_requests, call->delivered + GL_CALL_WINDOW) &&
        !call->interrupted && !gl_outbox_is_full(&call->outbox) &&
        gl_clip_flow_wants_more(&call->clips) && take_room(call)) {
        uint64_t elsewhere = call->delivered == 0 ? call->batch->requests_ahead : 0;
        *share = (gl_request_share){.ahead = elsewhere + call->open++, .bulk = is_bulk(call)};
        entry = &call->entries[call->next++];
        entry->call = call;
        entry->state = QUEUED;
        call->reached = GL_MAX(call->reached, call->next);
    }
    pthread_mutex_unlock(&call->lock);
    return entry;
}

/* Requests share cached prefixes only if they have the same credentials and the same salt. */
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

/* Checks and tokenises a request, and decodes its audio. It looks at the engine and the deadline
 * first, so that no such work is spent on a request that the engine would refuse. */
static gl_status prepare(gl_call *call, request_entry *entry, gl_request *request, gl_error *err) {
    const gl_api_request *asked = call->batch->requests[entry - call->entries];
    GL_TRY(gl_engine_health(call->engine, err));
    if (call->deadline > 0 && gl_seconds() > call->deadline)
        return gl_fail(err, GL_DEADLINE_EXCEEDED, "the deadline has passed");
    gl_request_rules rules = *call->rules;
    rules.cancelled = &call->interrupted;
    GL_TRY(gl_request_check(&rules, asked, request, err));
    choose_cache_scope(call->rules, asked->cache_salt, request);
    pthread_mutex_lock(&call->lock);
    recount(call, entry, gl_request_bytes(request));
    pthread_mutex_unlock(&call->lock);
    return gl_clip_decode(&call->clips, asked, &entry->clip, request, err);
}

void gl_call_admit(gl_call *call) {
    gl_request_share share;
    for (request_entry *entry; (entry = take_next_entry(call, &share));) {
        gl_request request;
        gl_error err;
        if (prepare(call, entry, &request, &err) == GL_OK) {
            request.share = share;
            entry->number =
                gl_engine_submit(call->engine, &request, call->deadline, on_engine_update, entry);
        } else {
            on_update(entry, &(gl_update){.finish = GL_FINISH_ERROR, .error = &err});
        }
    }
}

gl_text_buffer gl_call_read_packed(gl_call *call) {
    gl_text_buffer packed = {0};
    pthread_mutex_lock(&call->lock);
    gl_outbox_sent(&call->outbox);
    pthread_mutex_unlock(&call->lock);
    while (!packed.bytes && !call->interrupted && call->delivered < call->batch->n_requests) {
        if (call->out_of_memory_since > 0)
            gl_sleep(ROOM_POLL_SECONDS);
        gl_call_admit(call);
        pthread_mutex_lock(&call->lock);
        while (!call->outbox.first && call->open > 0 && !call->interrupted)
            pthread_cond_wait(&call->changed, &call->lock);
        if (!call->interrupted)
            packed = gl_outbox_take(&call->outbox, &call->delivered);
        pthread_mutex_unlock(&call->lock);
    }
    return packed;
}

gl_api_response *gl_call_read(gl_call *call) {
    gl_text_buffer packed = gl_call_read_packed(call);
    if (!packed.bytes)
        return NULL;
    gl_api_response *response =
        gramline__v1__generate_response__unpack(NULL, packed.size, (const uint8_t *)packed.bytes);
    assert(response);
    free(packed.bytes);
    return response;
}

void gl_call_interrupt(gl_call *call) {
    pthread_mutex_lock(&call->lock);
    call->interrupted = true;
    pthread_cond_signal(&call->changed);
    pthread_mutex_unlock(&call->lock);
}

gl_status gl_call_finish(gl_call *call, gl_error *err) {
    pthread_mutex_lock(&call->lock);
    abandon(call);
    while (call->open > 0 || call->waking_is_due)
        pthread_cond_wait(&call->changed, &call->lock);
    pthread_mutex_unlock(&call->lock);

    gl_outbox_sent(&call->outbox);
    gl_share_force(&call->memory, 0);
    *err = call->fault;
    if (err->status == GL_OK && call->delivered < call->batch->n_requests)
        gl_fail(err, GL_CANCELLED, "the batch was cancelled");
    size_t unfinished = call->batch->n_requests;
    for (const request_entry *entry = call->entries; entry < call->entries + call->reached; entry++)
        unfinished -= entry->state == ENDED;
    gl_engine_count_failures(call->engine, err->status, unfinished);
    pthread_cond_destroy(&call->changed);
    pthread_mutex_destroy(&call->lock);
    free(call->entries);
    free(call);
    return err->status;
}
