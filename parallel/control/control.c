#include "parallel/control/control.h"

#include <assert.h>
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"

enum { HEADER_BYTES = 4, READ_BYTES = 64 << 10, MAX_JOIN_BYTES = 4096, MAX_BYTES = 1 << 30 };
enum { MAX_OFFER_BYTES = 512 };
/* A worker spins this long for a message, which is enough for the coordinator to turn a result into
 * the next step. */
static const double SPIN_SECONDS = 200e-6;

/* The bytes that count are [start, end). */
typedef struct {
    uint8_t *data;
    size_t start, end, capacity;
} byte_queue;

struct gl_control {
    int socket;
    uint32_t max_bytes;
    byte_queue in, out;
    bool received;
    pthread_mutex_t sending;
};

static uint8_t *make_room(byte_queue *queue, size_t bytes) {
    if (queue->start > 0 && queue->start >= queue->end - queue->start) {
        memmove(queue->data, queue->data + queue->start, queue->end - queue->start);
        queue->end -= queue->start;
        queue->start = 0;
    }
    if (queue->end + bytes > queue->capacity) {
        queue->capacity = 2 * (queue->end + bytes);
        queue->data = gl_resize(queue->data, queue->capacity, 1);
    }
    return queue->data + queue->end;
}

gl_control *gl_control_adopt(int socket) {
    gl_control *link = gl_alloc(1, sizeof *link);
    link->socket = socket;
    link->max_bytes = MAX_JOIN_BYTES;
    pthread_mutex_init(&link->sending, NULL);
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return link;
}

void gl_control_trust(gl_control *link) {
    link->max_bytes = MAX_BYTES;
}

int gl_control_socket(const gl_control *link) {
    return link->socket;
}

void gl_control_close(gl_control *link) {
    if (!link)
        return;
    close(link->socket);
    pthread_mutex_destroy(&link->sending);
    free(link->in.data);
    free(link->out.data);
    free(link);
}

void gl_control_free(void *message) {
    protobuf_c_message_free_unpacked(message, NULL);
}

int gl_control_poll(struct pollfd *fds, size_t count, double spin_seconds, int timeout_ms) {
    for (double until = gl_seconds() + spin_seconds; gl_seconds() < until;) {
        int ready = poll(fds, count, 0);
        if (ready != 0)
            return ready;
    }
    return poll(fds, count, timeout_ms);
}

static gl_status broken(gl_error *err) {
    return gl_fail(err, GL_UNAVAILABLE, "the control link broke: %s", strerror(errno));
}

static gl_status flush(gl_control *link, int flags, gl_error *err) {
    byte_queue *out = &link->out;
    while (out->start < out->end) {
        ssize_t sent =
            send(link->socket, out->data + out->start, out->end - out->start, flags | MSG_NOSIGNAL);
        if (sent >= 0)
            out->start += (size_t)sent;
        else if (errno == EAGAIN)
            break;
        else if (errno != EINTR)
            return broken(err);
    }
    return GL_OK;
}

/* Queues what is left of the parts after their first `sent` bytes. */
static void keep_unsent(byte_queue *out, const struct iovec *parts, size_t count, size_t sent) {
    for (size_t i = 0; i < count; i++) {
        size_t skipped = GL_MIN(sent, parts[i].iov_len), left = parts[i].iov_len - skipped;
        sent -= skipped;
        if (left > 0)
            memcpy(make_room(out, left), (const char *)parts[i].iov_base + skipped, left);
        out->end += left;
    }
}

/* Sends a message after its length, and queues what the socket does not take. Call it with
 * `sending`. */
static gl_status write_frame(gl_control *link, const struct iovec *parts, size_t count, int flags,
                             gl_error *err) {
    assert(count <= GL_CONTROL_MOST_PARTS);
    uint32_t header;
    struct iovec frame[1 + GL_CONTROL_MOST_PARTS] = {{&header, HEADER_BYTES}};
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        frame[1 + i] = parts[i];
        bytes += parts[i].iov_len;
    }
    if (bytes > MAX_BYTES)
        return gl_fail(err, GL_INTERNAL, "a control message of %zu bytes is too long", bytes);
    header = htonl((uint32_t)bytes);
    /* A failure here comes again in the flush, which reports it. */
    ssize_t sent =
        link->out.start < link->out.end
            ? 0
            : sendmsg(link->socket, &(struct msghdr){.msg_iov = frame, .msg_iovlen = 1 + count},
                      flags | MSG_NOSIGNAL);
    keep_unsent(&link->out, frame, 1 + count, sent > 0 ? (size_t)sent : 0);
    return flush(link, flags, err);
}

static gl_status put_frame(gl_control *link, const struct iovec *parts, size_t count, int flags,
                           gl_error *err) {
    pthread_mutex_lock(&link->sending);
    gl_status status = write_frame(link, parts, count, flags, err);
    pthread_mutex_unlock(&link->sending);
    return status;
}

/* Packs the message once: that takes far longer than copying it for each link. */
static gl_status put(gl_control *const *links, uint32_t count, const ProtobufCMessage *message,
                     int flags, uint32_t *failed, gl_error *err) {
    uint8_t *bytes = gl_resize(NULL, protobuf_c_message_get_packed_size(message), 1);
    struct iovec packed = {bytes, protobuf_c_message_pack(message, bytes)};
    gl_status status = GL_OK;
    for (uint32_t i = 0; i < count && status == GL_OK; i++) {
        status = put_frame(links[i], &packed, 1, flags, err);
        *failed = i;
    }
    free(bytes);
    return status;
}

/* Leaves *out NULL unless a whole message has been read. */
static gl_status unpack(gl_control *link, const ProtobufCMessageDescriptor *type,
                        ProtobufCMessage **out, gl_error *err) {
    byte_queue *in = &link->in;
    uint32_t bytes;
    if (in->end - in->start < HEADER_BYTES)
        return GL_OK;
    memcpy(&bytes, in->data + in->start, HEADER_BYTES);
    bytes = ntohl(bytes);
    if (bytes > link->max_bytes)
        return gl_fail(err, GL_DATA_LOSS, "a control message of %u bytes is too long", bytes);
    if (in->end - in->start < HEADER_BYTES + (size_t)bytes)
        return GL_OK;
    *out = protobuf_c_message_unpack(type, NULL, bytes, in->data + in->start + HEADER_BYTES);
    in->start += HEADER_BYTES + (size_t)bytes;
    return *out ? GL_OK : gl_fail(err, GL_DATA_LOSS, "a control message is damaged");
}

static gl_status take(gl_control *link, const ProtobufCMessageDescriptor *type,
                      ProtobufCMessage **out, gl_error *err) {
    for (;;) {
        GL_TRY(unpack(link, type, out, err));
        if (*out)
            return GL_OK;
        ssize_t got =
            recv(link->socket, make_room(&link->in, READ_BYTES), READ_BYTES, MSG_DONTWAIT);
        link->received |= got > 0;
        if (got > 0)
            link->in.end += (size_t)got;
        else if (got == 0)
            return gl_fail(err, GL_UNAVAILABLE, "the control link closed");
        else if (errno == EAGAIN)
            return GL_OK;
        else if (errno != EINTR)
            return broken(err);
    }
}

gl_status gl_control_send(gl_control *link, const gl_from_worker *message, gl_error *err) {
    uint32_t failed;
    return put(&link, 1, &message->base, 0, &failed, err);
}

bool gl_control_send_failure(gl_control *link, const gl_error *failure) {
    Gramline__Control__Failure body = GRAMLINE__CONTROL__FAILURE__INIT;
    body.status = failure->status;
    body.message = (char *)failure->message;
    gl_error unsent;
    return gl_control_send(link, GL_TO_COORDINATOR(FAILURE, failure, &body), &unsent) == GL_OK;
}

gl_status gl_control_try_receive(gl_control *link, gl_to_worker **out, gl_error *err) {
    ProtobufCMessage *message = NULL;
    gl_status status = take(link, &gramline__control__to_worker__descriptor, &message, err);
    *out = (gl_to_worker *)message;
    return status;
}

gl_status gl_control_receive(gl_control *link, int timeout_ms, gl_to_worker **out, gl_error *err) {
    for (;;) {
        GL_TRY(gl_control_try_receive(link, out, err));
        struct pollfd wait = {.fd = link->socket, .events = POLLIN};
        if (*out || gl_control_poll(&wait, 1, SPIN_SECONDS, timeout_ms) == 0)
            return GL_OK;
    }
}

void gl_control_offer(gl_control *link, const gl_from_worker *message) {
    uint8_t bytes[MAX_OFFER_BYTES];
    assert(protobuf_c_message_get_packed_size(&message->base) <= sizeof bytes);
    struct iovec packed = {bytes, protobuf_c_message_pack(&message->base, bytes)};
    gl_error ignored; /* a broken link is also a closed one */
    if (pthread_mutex_trylock(&link->sending) != 0)
        return;
    if (flush(link, MSG_DONTWAIT, &ignored) == GL_OK && link->out.start == link->out.end)
        write_frame(link, &packed, 1, MSG_DONTWAIT, &ignored);
    pthread_mutex_unlock(&link->sending);
}

bool gl_control_await_close(gl_control *link, int timeout_ms) {
    return poll(&(struct pollfd){.fd = link->socket, .events = POLLRDHUP}, 1, timeout_ms) > 0;
}

double gl_control_unanswered_seconds(const gl_control *link) {
    struct tcp_info tcp = {0};
    getsockopt(link->socket, IPPROTO_TCP, TCP_INFO, &tcp, &(socklen_t){sizeof tcp});
    /* Only repeated tries count, since this process may itself have just been woken. */
    return tcp.tcpi_retransmits > 1 || tcp.tcpi_probes > 1 ? 1e-3 * tcp.tcpi_last_ack_recv : 0;
}

gl_status gl_control_post(gl_control *const *links, uint32_t count, const gl_to_worker *message,
                          uint32_t *failed, gl_error *err) {
    return put(links, count, &message->base, MSG_DONTWAIT, failed, err);
}

gl_status gl_control_post_packed(gl_control *link, const struct iovec *parts, size_t count,
                                 gl_error *err) {
    return put_frame(link, parts, count, MSG_DONTWAIT, err);
}

gl_status gl_control_collect(gl_control *link, gl_from_worker **out, gl_error *err) {
    ProtobufCMessage *message = NULL;
    /* Reading comes first, because a worker's Failure says more than a failure to write to it. */
    gl_status status = take(link, &gramline__control__from_worker__descriptor, &message, err);
    *out = (gl_from_worker *)message;
    if (status != GL_OK || message)
        return status;
    pthread_mutex_lock(&link->sending);
    status = flush(link, MSG_DONTWAIT, err);
    pthread_mutex_unlock(&link->sending);
    return status;
}

struct pollfd gl_control_interest(const gl_control *link) {
    bool unsent = link->out.start < link->out.end;
    return (struct pollfd){.fd = link->socket, .events = unsent ? POLLIN | POLLOUT : POLLIN};
}

bool gl_control_has_received(gl_control *link) {
    bool received =
        link->received || poll(&(struct pollfd){.fd = link->socket, .events = POLLIN}, 1, 0) > 0;
    link->received = false;
    return received;
}
