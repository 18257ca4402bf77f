/* A handler blocks in these functions while the queue's thread completes their batches.
 *
 * A read first waits for the gate to see the next message's size, then finds room for it in the
 * server's memory, and only then asks gRPC for it. Until then flow control holds the client back,
 * so a message that is too large is never taken in. Each wait has a deadline that moves while the
 * client makes progress. */
#include "proto/rpc/call.h"

#include <assert.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "proto/rpc/call_internal.h"

/* GL_RPC_CALL_BYTES covers this much of a message, and of a reply. */
enum { SMALL_MESSAGE_BYTES = 64 << 10 };
/* A client that is to send a message must send LEAST_BYTES of it in every SILENT_SECONDS. If its
 * connection carries BUSY_BYTES of other messages meanwhile, it has STALLED_SECONDS instead. That
 * is also how long a client may leave a reply unread. */
enum { SILENT_SECONDS = 10, STALLED_SECONDS = 600, LEAST_BYTES = 10 << 10, BUSY_BYTES = 256 << 10 };
/* A message waits this long for memory, because short calls soon give theirs back. */
static const double ROOM_SECONDS = 1, ROOM_POLL_SECONDS = 0.005;

static void wait_for(sem_t *semaphore) {
    while (sem_wait(semaphore) != 0) /* a signal arrived */
        continue;
}

static void on_performed(void *owner, bool ok) {
    gl_waiter *w = owner;
    w->ok = ok;
    sem_post(&w->done);
}

static void waiter_init(gl_waiter *w) {
    w->tag = (gl_completion){on_performed, w};
    sem_init(&w->done, 0, 0);
}

static bool completes_within(gl_waiter *w, double seconds) {
    struct timespec limit = gl_timespec(gl_seconds() + seconds);
    while (sem_clockwait(&w->done, CLOCK_MONOTONIC, &limit) != 0)
        if (errno != EINTR)
            return false;
    return true;
}

void gl_rpc_cancel(gl_rpc_call *call, const gl_error *cause) {
    grpc_call_cancel_with_status(call->core, (grpc_status_code)cause->status, cause->message, NULL);
}

/* Cancelling is the only way to take back a batch. */
static void give_up(gl_rpc_call *call, gl_waiter *w, const gl_error *cause) {
    gl_rpc_cancel(call, cause);
    wait_for(&w->done);
}

/* Sends the headers with `op`, unless they have gone already. */
static bool perform_send(gl_rpc_call *call, grpc_op op) {
    static const gl_error unread = {GL_UNAVAILABLE, "the client has read nothing for 10 minutes"};
    grpc_op ops[] = {op, {.op = GRPC_OP_SEND_INITIAL_METADATA}};
    size_t count = call->acknowledged ? 1 : 2;
    call->acknowledged = true;
    gl_rpc_start_batch(call->core, ops, count, &call->writer.tag);
    if (!completes_within(&call->writer, SILENT_SECONDS)) {
        gl_rpc_set_idle(call, true);
        if (!completes_within(&call->writer, STALLED_SECONDS - SILENT_SECONDS))
            give_up(call, &call->writer, &unread);
        gl_rpc_set_idle(call, false);
    }
    return call->writer.ok;
}

gl_status gl_rpc_authenticate(gl_call_shared *shared, gl_http2_stream *stream,
                              const grpc_metadata_array *headers,
                              uint8_t caller[GL_RPC_CALLER_BYTES], gl_error *err) {
    struct {
        uint8_t secret[sizeof shared->secret];
        gl_shown_credentials shown;
    } all = {0};
    memcpy(all.secret, shared->secret, sizeof all.secret);
    pthread_mutex_lock(&shared->lock);
    bool has_certificate = gl_gate_certificate(shared->gate, stream, &all.shown);
    gl_status status =
        gl_credentials_check(&shared->credentials, has_certificate, headers, &all.shown, err);
    pthread_mutex_unlock(&shared->lock);
    GL_TRY(status);
    gl_gate_note_authenticated(shared->gate, stream);
    if (!SHA256((const uint8_t *)&all, sizeof all, caller))
        abort(); /* OpenSSL is out of memory */
    return GL_OK;
}

gl_status gl_rpc_call_authenticate(gl_rpc_call *call, gl_error *err) {
    if (call->is_health)
        return GL_OK;
    call->reloads = call->shared->reloads; /* first, so that a reload in between is not missed */
    return gl_rpc_authenticate(call->shared, call->stream, &call->headers, call->caller, err);
}

/* ---- Reading. */

/* Until it is unpacked, a message is there twice. An eighth of the memory is left for the results
 * of calls that are in. */
static gl_status make_room(gl_rpc_call *call, size_t size, double seconds, gl_error *err) {
    uint64_t most = call->shared->memory.most, spare = most / 8, bytes = 2 * (uint64_t)size;
    if (bytes <= call->message.amount)
        return GL_OK;
    if (call->is_health && bytes > SMALL_MESSAGE_BYTES)
        return gl_fail(err, GL_INVALID_ARGUMENT, "the message is too long for a health check");
    if (gl_share_beyond_allowance(&call->message, bytes) > most - spare)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                       "the message takes %.1f MiB or more, and twice that to unpack, but "
                       "--queue-memory is %.1f MiB",
                       (double)size / 0x1p20, (double)most / 0x1p20);
    for (double until = 0; !gl_share_resize(&call->message, bytes, spare);) {
        until = until > 0 ? until : gl_seconds() + seconds;
        if (call->over || gl_seconds() >= until)
            return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                           GL_BUSY ": open calls leave no room in --queue-memory for %.1f MiB more",
                           (double)bytes / 0x1p20);
        gl_sleep(ROOM_POLL_SECONDS);
    }
    return GL_OK;
}

typedef struct {
    gl_rpc_call *call;
    gl_error *err;
    gl_status status;
    size_t size; /* of the message, as far as it has grown */
} unpacking;

static bool may_take(void *context, gl_rpc_growth step, size_t bytes) {
    unpacking *u = context;
    uint64_t most = u->call->shared->max_message;
    u->size = bytes;
    if (step == GL_RPC_INFLATING && bytes > most)
        u->status = gl_fail(u->err, GL_RESOURCE_EXHAUSTED,
                            "the message is larger than max once it is decompressed: "
                            "--max-message is %" PRIu64,
                            most);
    if (u->status == GL_OK)
        u->status = make_room(u->call, bytes, 0, u->err);
    return u->status == GL_OK;
}

/* What had come of an awaited message at the last check, and when enough of it last came. */
typedef struct {
    gl_arrivals seen;
    double moved;
} progress;

/* Call it after each SILENT_SECONDS of waiting. A client that keeps sending is not idle. */
static gl_status check_progress(gl_rpc_call *call, progress *p, gl_error *err) {
    gl_arrivals now = gl_gate_await(call->shared->gate, call->stream, 0, 0);
    bool has_moved = now.bytes - p->seen.bytes >= LEAST_BYTES;
    bool is_crowded = now.connection_bytes - p->seen.connection_bytes >= BUSY_BYTES;
    *p = (progress){now, has_moved ? gl_seconds() : p->moved};
    if (has_moved || (is_crowded && gl_seconds() - p->moved < STALLED_SECONDS))
        return GL_OK;
    return gl_fail(err, GL_DEADLINE_EXCEEDED, "the client sent %s in %d s",
                   now.messages > call->messages ? "too little of its message" : "no message",
                   SILENT_SECONDS);
}

/* Waits until the next message's size is known, and finds room for it. Until gRPC is asked for a
 * message, flow control holds the client to its first 64 KiB. */
static gl_status await_message(gl_rpc_call *call, bool is_due, progress *p, gl_error *err) {
    gl_arrivals now;
    for (;;) {
        now = gl_gate_await(call->shared->gate, call->stream, call->messages,
                            gl_seconds() + SILENT_SECONDS);
        if (now.messages > call->messages || now.ended)
            break;
        if (is_due)
            GL_TRY(check_progress(call, p, err));
    }
    if (call->reloads != call->shared->reloads)
        GL_TRY(gl_rpc_call_authenticate(call, err));
    *p = (progress){now, gl_seconds()};
    if (now.messages != call->messages + 1) /* if a later one has begun, this one is in already */
        return GL_OK;
    if (now.size > call->shared->max_message)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                       "the message is larger than max: it has %u bytes, and --max-message is "
                       "%" PRIu64,
                       now.size, call->shared->max_message);
    return make_room(call, now.size, ROOM_SECONDS, err);
}

static gl_status receive(gl_rpc_call *call, progress *p, grpc_byte_buffer **buffer, gl_error *err) {
    gl_rpc_start_batch(call->core,
                       &(grpc_op){.op = GRPC_OP_RECV_MESSAGE, .data.recv_message = {buffer}}, 1,
                       &call->reader.tag);
    for (int seconds = 1; !completes_within(&call->reader, 1); seconds++) {
        if (gl_gate_await(call->shared->gate, call->stream, 0, 0).bytes - p->seen.bytes >=
            LEAST_BYTES)
            gl_rpc_set_idle(call, false);
        if (seconds % SILENT_SECONDS == 0 && check_progress(call, p, err) != GL_OK) {
            give_up(call, &call->reader, err);
            if (*buffer)
                grpc_byte_buffer_destroy(*buffer);
            return err->status;
        }
    }
    return GL_OK;
}

static gl_status read_message(gl_rpc_call *call, const ProtobufCMessageDescriptor *type,
                              bool is_due, void **message, gl_error *err) {
    grpc_byte_buffer *buffer = NULL;
    progress p = {gl_gate_await(call->shared->gate, call->stream, 0, 0), gl_seconds()};
    *message = NULL;
    gl_share_resize(&call->message, 0, 0);
    GL_TRY(await_message(call, is_due, &p, err));
    GL_TRY(receive(call, &p, &buffer, err));
    if (!buffer)
        return GL_OK;
    call->messages++;
    gl_rpc_set_idle(call, false);
    unpacking u = {call, err, make_room(call, grpc_byte_buffer_length(buffer), 0, err), 0};
    if (u.status == GL_OK)
        *message = gl_rpc_unpack(buffer, type, may_take, &u);
    else
        grpc_byte_buffer_destroy(buffer);
    gl_share_resize(&call->message, *message ? u.size : 0, 0);
    gl_rpc_trim_memory(&call->shared->memory);
    if (*message)
        return GL_OK;
    GL_TRY(u.status);
    return gl_fail(err, GL_INVALID_ARGUMENT,
                   "the message is not a %s, or grows by over %d MiB when unpacked", type->name,
                   GL_RPC_MAX_GROWTH_BYTES >> 20);
}

gl_status gl_rpc_read(gl_rpc_call *call, const ProtobufCMessageDescriptor *type, void **message,
                      gl_error *err) {
    return read_message(call, type, false, message, err);
}

gl_status gl_rpc_read_one(gl_rpc_call *call, const ProtobufCMessageDescriptor *type, void **message,
                          gl_error *err) {
    GL_TRY(read_message(call, type, true, message, err));
    return *message ? GL_OK : gl_fail(err, GL_INVALID_ARGUMENT, "the call has no %s", type->name);
}

gl_status gl_rpc_skip_one(gl_rpc_call *call, const ProtobufCMessageDescriptor *type,
                          gl_error *err) {
    void *message;
    gl_status status = gl_rpc_read_one(call, type, &message, err);
    gl_message_free(message);
    return status;
}

gl_share gl_rpc_keep_message(gl_rpc_call *call) {
    gl_share kept = call->message;
    call->message.amount = 0;
    return kept;
}

/* ---- Writing. */

void gl_rpc_acknowledge(gl_rpc_call *call) {
    assert(!call->acknowledged);
    call->acknowledged = true;
    perform_send(call, (grpc_op){.op = GRPC_OP_SEND_INITIAL_METADATA});
}

static gl_status send_buffer(gl_rpc_call *call, grpc_byte_buffer *buffer, gl_error *err) {
    bool sent = perform_send(
        call, (grpc_op){.op = GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = buffer});
    grpc_byte_buffer_destroy(buffer);
    gl_rpc_trim_memory(&call->shared->memory);
    return sent ? GL_OK : gl_fail(err, GL_CANCELLED, "the call was cancelled");
}

gl_status gl_rpc_write(gl_rpc_call *call, const ProtobufCMessage *message, gl_error *err) {
    /* Until the client has read it, there is the packed copy and the handler's own, which has
     * pointers too. */
    gl_share share = {&call->shared->memory, SMALL_MESSAGE_BYTES, 0};
    uint64_t bytes = 3 * (uint64_t)protobuf_c_message_get_packed_size(message);
    uint64_t most = share.quota->most;
    if (!gl_share_resize(&share, bytes, 0))
        return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                       "%sthere is no room in --queue-memory for a reply that takes %.1f MiB",
                       bytes < most ? GL_BUSY ": " : "", (double)bytes / 0x1p20);
    gl_status status = send_buffer(call, gl_rpc_pack(message), err);
    gl_share_resize(&share, 0, 0);
    return status;
}

gl_status gl_rpc_write_packed(gl_rpc_call *call, const char *bytes, size_t size, gl_error *err) {
    grpc_slice slice = grpc_slice_from_copied_buffer(bytes, size);
    grpc_byte_buffer *buffer = grpc_raw_byte_buffer_create(&slice, 1);
    grpc_slice_unref(slice);
    return send_buffer(call, buffer, err);
}

/* ---- The call itself. */

void gl_rpc_set_idle(gl_rpc_call *call, bool idle) {
    call->stream->idle_since = idle ? gl_seconds() : 0;
}

void gl_rpc_caller(const gl_rpc_call *call, uint8_t caller[GL_RPC_CALLER_BYTES]) {
    memcpy(caller, call->caller, sizeof call->caller);
}

void gl_rpc_turn_away(gl_rpc_call *call) {
    gl_gate_turn_away(call->shared->gate, call->stream);
}

double gl_rpc_call_deadline(const gl_rpc_call *call) {
    gpr_timespec left = gpr_convert_clock_type(call->details.deadline, GPR_TIMESPAN);
    return left.tv_sec == INT64_MAX ? 0 : gl_seconds() + gpr_timespec_to_micros(left) / 1e6;
}

bool gl_rpc_is_over(const gl_rpc_call *call) {
    return call->over;
}

void gl_rpc_on_cancel(gl_rpc_call *call, void (*notify)(void *context), void *context) {
    pthread_mutex_lock(&call->shared->lock);
    call->notify = notify;
    call->notify_context = context;
    if (notify && call->over)
        notify(context);
    pthread_mutex_unlock(&call->shared->lock);
}

/* While its handler runs, a call can close only by being cancelled. */
static void on_closed(void *owner, bool ok) {
    (void)ok;
    gl_rpc_call *call = owner;
    pthread_mutex_lock(&call->shared->lock);
    call->over = true;
    if (call->notify)
        call->notify(call->notify_context);
    pthread_mutex_unlock(&call->shared->lock);
    gl_gate_interrupt(call->shared->gate, call->stream);
    sem_post(&call->wake_closed);
}

void gl_rpc_call_init(gl_rpc_call *call, gl_call_shared *shared) {
    *call = (gl_rpc_call){.shared = shared};
    call->message = (gl_share){&shared->memory, SMALL_MESSAGE_BYTES, 0};
    call->closed = (gl_completion){on_closed, call};
    waiter_init(&call->reader);
    waiter_init(&call->writer);
    sem_init(&call->wake_closed, 0, 0);
    grpc_call_details_init(&call->details);
    grpc_metadata_array_init(&call->headers);
}

void gl_rpc_call_destroy(gl_rpc_call *call) {
    if (call->core)
        grpc_call_unref(call->core);
    gl_gate_release(call->shared->gate, call->stream);
    grpc_call_details_destroy(&call->details);
    grpc_metadata_array_destroy(&call->headers);
    sem_destroy(&call->reader.done);
    sem_destroy(&call->writer.done);
    sem_destroy(&call->wake_closed);
}

void gl_rpc_call_begin(gl_rpc_call *call) {
    grpc_op watch = {.op = GRPC_OP_RECV_CLOSE_ON_SERVER,
                     .data.recv_close_on_server = {&call->cancelled}};
    gl_rpc_start_batch(call->core, &watch, 1, &call->closed);
}

void gl_rpc_call_end(gl_rpc_call *call, gl_status status, const gl_error *err) {
    gl_share_resize(&call->message, 0, 0);
    grpc_slice details = grpc_slice_from_copied_string(status == GL_OK ? "" : err->message);
    perform_send(call, (grpc_op){.op = GRPC_OP_SEND_STATUS_FROM_SERVER,
                                 .data.send_status_from_server = {
                                     .status = (grpc_status_code)status,
                                     .status_details = &details,
                                 }});
    grpc_slice_unref(details);
    wait_for(&call->wake_closed);
}
