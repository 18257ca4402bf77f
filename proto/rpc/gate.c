/* The gate's thread waits for every socket at once, and each round of its loop does three things.
 *
 * First it moves the bytes of each connection that is ready, both ways, until a socket would block
 * or the connection has had its turns. It reads no more from one side until the other has taken the
 * last, so a connection holds at most one buffer in each direction, and a slow reader slows its
 * writer. gRPC learns of a connection only with its first bytes after TLS, so that one that stays
 * silent costs a single descriptor. The same goes for the HTTP/1 server.
 * Then it accepts one connection a port, so that a flood of new ones cannot starve those that are
 * open. At the limit it evicts an anonymous or idle one for it. Last, once a second or when one has
 * closed, it sweeps: it drops connections that are past a deadline, and frees those that have
 * closed. That comes last because the round's events point to connections. Other threads may drop a
 * connection, but only the sweep frees one. */
#include "proto/rpc/gate.h"

#include <errno.h>
#include <grpc/grpc_posix.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"

enum { BUFFER_BYTES = 64 << 10, TURNS = 16, EVENTS = 64, TICK_MS = 1000, STOPPING_TICK_MS = 10 };
enum { HANDSHAKE_SECONDS = 10, STALL_SECONDS = 90, STOP_SECONDS = 1, LOG_SECONDS = 60 };
enum { EVICTION_SECONDS = 1, UNREAD_SECONDS = 10, LINGER_SECONDS = 10 };
/* HTTP/1 has no pings, so TCP's probes find a client whose host has gone. */
enum { PROBE_SECONDS = 30, PROBES = 2 };
/* What a read or a write gives, if not a count of bytes. */
enum { BLOCKED = 0, ENDED = -1 };

typedef struct connection {
    gl_http2_session http2; /* comes first, so that a stream's session leads to its connection */
    gl_gate *gate;
    TAILQ_ENTRY(connection) link;
    int outer; /* the client's socket, or -1 once it is dropped */
    int inner; /* to the server, or -1 before the client's first bytes and after its own last */
    SSL *tls;
    double accepted;
    double evicted;       /* when one of its calls was last evicted, or 0 */
    double lingers_until; /* 0 until the HTTP/1 server has closed its end */
    bool authenticated;
    uint8_t *unparsed; /* the client's bytes that came after the session paused */
    size_t unparsed_size;

    bool certificate_is_checked, has_certificate;
    gl_shown_credentials shown;
} connection;

struct gl_gate {
    pthread_mutex_t lock; /* for all of the gate, its connections and their streams */
    pthread_t thread;
    int listener, http1_listener, events, wakeup;
    gl_gate_handover *hand_over;
    void *http1_server;
    bool http1_goes_first;
    SSL_CTX *tls;
    grpc_server *core;                    /* NULL once it takes no connections */
    TAILQ_HEAD(, connection) connections; /* from the oldest */
    uint32_t count, most;
    gl_stream_index streams;
    const char *limit;
    uint64_t shed; /* connections closed for want of room */
    double next_log;
    double stop_until; /* 0 until it stops */
};

/* NULL once the stream has closed. */
static connection *connection_of(const gl_http2_stream *stream) {
    return (connection *)stream->session;
}

/* An event's owner is a connection, the gate for its listeners, or NULL for `wakeup`. */
static bool watch(gl_gate *gate, int operation, int file, void *owner) {
    uint32_t events = EPOLLIN | EPOLLET | (owner == gate || !owner ? 0 : EPOLLOUT);
    return epoll_ctl(gate->events, operation, file, &(struct epoll_event){events, {owner}}) == 0;
}

/* A child that is being started may have the socket too, and epoll would go on watching it. */
static void close_watched(gl_gate *gate, int *file) {
    if (*file < 0)
        return;
    epoll_ctl(gate->events, EPOLL_CTL_DEL, *file, NULL);
    close(*file);
    *file = -1;
}

static void clear(gl_flow *flow) {
    free(flow->bytes);
    flow->bytes = NULL;
    flow->size = flow->capacity = flow->sent = 0;
}

/* Ends a connection for its client. It still counts until gRPC has closed its end too. */
static void drop(connection *c) {
    SSL_free(c->tls);
    c->tls = NULL;
    close_watched(c->gate, &c->outer);
    gl_frames_close_streams(&c->http2);
    free(c->unparsed);
    c->unparsed = NULL;
    clear(&c->http2.in);
    clear(&c->http2.out);
    if (c->inner >= 0) {
        shutdown(c->inner, SHUT_WR);
        watch(c->gate, EPOLL_CTL_MOD, c->inner, c);
    }
}

/* A stall that begins before an evicted call has ended keeps that call's thread, so it is not
 * waited out. A client with credentials still gets a moment, since it may only be on a slow link.
 */
static void drop_if_stalled(connection *c) {
    if (c->outer < 0 || c->http2.out.stalled == 0)
        return;
    bool blocks_eviction = c->http2.out.stalled < c->evicted + EVICTION_SECONDS;
    double allowed = !blocks_eviction ? STALL_SECONDS : c->authenticated ? EVICTION_SECONDS : 0;
    if (gl_seconds() >= c->http2.out.stalled + allowed)
        drop(c);
}

/* ---- Moving bytes. */

static ssize_t outcome(ssize_t result) {
    return result > 0 ? result : result < 0 && errno == EAGAIN ? BLOCKED : ENDED;
}

static ssize_t tls_outcome(SSL *tls, int result) {
    int fault = SSL_get_error(tls, result);
    ERR_clear_error();
    bool waits = fault == SSL_ERROR_WANT_READ || fault == SSL_ERROR_WANT_WRITE;
    return result > 0 ? result : waits ? BLOCKED : ENDED;
}

static ssize_t receive(int file, SSL *tls, uint8_t *buffer) {
    return tls ? tls_outcome(tls, SSL_read(tls, buffer, BUFFER_BYTES))
               : outcome(recv(file, buffer, BUFFER_BYTES, 0));
}

static ssize_t forward(gl_flow *flow, int file, SSL *tls) {
    const uint8_t *rest = flow->bytes + flow->sent;
    size_t size = flow->size - flow->sent;
    ssize_t sent = tls ? tls_outcome(tls, SSL_write(tls, rest, (int)size))
                       : outcome(send(file, rest, size, MSG_NOSIGNAL));
    flow->sent += GL_MAX(sent, 0);
    if (flow->sent == flow->size || sent == ENDED)
        clear(flow);
    return sent;
}

static void log_shedding(gl_gate *gate, const char *cause) {
    gate->shed++;
    if (gl_seconds() < gate->next_log)
        return;
    gate->next_log = gl_seconds() + LOG_SECONDS;
    gl_log("too many connections: %u are open (%s); closing idle or new ones, %" PRIu64 " so far",
           gate->count, cause, gate->shed);
}

static bool hand_to_http1(connection *c, int socket) {
    gl_http2_stream *stream = gl_frames_open_http1(&c->http2);
    if (!stream) {
        close(socket);
        return false;
    }
    stream->due = c->accepted + HANDSHAKE_SECONDS;
    c->gate->hand_over(c->gate->http1_server, socket, stream->key);
    return true;
}

static bool connect_to_server(connection *c) {
    gl_gate *gate = c->gate;
    int pair[2];
    if (!gate->core)
        return false;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, pair) != 0) {
        log_shedding(gate, strerror(errno));
        return false;
    }
    if (!watch(gate, EPOLL_CTL_ADD, pair[0], c)) {
        close(pair[0]);
        close(pair[1]);
        return false;
    }
    c->inner = pair[0];
    if (c->http2.is_http1)
        return hand_to_http1(c, pair[1]);
    grpc_server_credentials *none = grpc_insecure_server_credentials_create();
    grpc_server_add_channel_from_fd(gate->core, pair[1], none);
    grpc_server_credentials_release(none);
    return true;
}

/* The kernel reports an emptied socket just before its count is back at 0. */
static bool grpc_has_unread_bytes(const connection *c) {
    int unread = 0;
    return ioctl(c->inner, TIOCOUTQ, &unread) == 0 && unread > 1;
}

/* A paused session goes on only when gRPC has read all that came before. */
static ssize_t read_client(connection *c, uint8_t *buffer) {
    c->http2.is_paused =
        c->http2.is_paused && (gl_frames_must_pause(&c->http2) || grpc_has_unread_bytes(c));
    if (c->http2.is_paused)
        return BLOCKED;
    if (!c->unparsed)
        return receive(c->outer, c->tls, buffer);
    memcpy(buffer, c->unparsed, c->unparsed_size);
    free(c->unparsed);
    c->unparsed = NULL;
    return (ssize_t)c->unparsed_size;
}

/* An HTTP/1 server may refuse a request whose body is still coming. Closing the socket then would
 * reset it before the client has read why, so the rest is read and thrown away for a while. */
static void linger(connection *c) {
    c->lingers_until = gl_seconds() + LINGER_SECONDS;
    gl_frames_close_streams(&c->http2);
    clear(&c->http2.in);
    if (c->tls) {
        SSL_shutdown(c->tls);
        ERR_clear_error();
    }
    shutdown(c->outer, SHUT_WR);
    watch(c->gate, EPOLL_CTL_MOD, c->outer, c);
}

/* This and the next two return whether there may be more to move. */
static bool discard_inward(connection *c, uint8_t *buffer) {
    ssize_t size = receive(c->outer, NULL, buffer);
    if (size == ENDED)
        drop(c);
    return size > 0;
}

static bool move_inward(connection *c, uint8_t *buffer) {
    if (c->outer < 0)
        return false;
    if (c->lingers_until > 0)
        return discard_inward(c, buffer);
    if (c->http2.in.size == 0) {
        ssize_t size = read_client(c, buffer);
        if (size == BLOCKED)
            return false;
        bool is_open = size != ENDED && (c->inner >= 0 || connect_to_server(c));
        ssize_t taken = is_open ? gl_frames_from_client(&c->http2, buffer, (size_t)size) : -1;
        if (taken < 0) {
            drop(c);
            return false;
        }
        c->unparsed_size = (size_t)(size - taken);
        c->unparsed = taken < size ? gl_duplicate(buffer + taken, c->unparsed_size, 1) : NULL;
    }
    /* If the server has closed its end, its last bytes must still reach the client. */
    return c->http2.in.size == 0 || forward(&c->http2.in, c->inner, NULL) != BLOCKED;
}

static bool move_outward(connection *c, uint8_t *buffer) {
    if (c->inner < 0)
        return false;
    if (c->http2.out.size == 0) {
        ssize_t size = receive(c->inner, NULL, buffer);
        if (size == ENDED) {
            close_watched(c->gate, &c->inner);
            if (c->http2.is_http1 && c->outer >= 0)
                linger(c);
            else
                drop(c);
        } else if (c->outer >= 0) {
            gl_frames_from_server(&c->http2, buffer, (size_t)size);
        }
        if (c->http2.out.size == 0)
            return size > 0;
    }
    ssize_t sent = forward(&c->http2.out, c->outer, c->tls);
    c->http2.out.stalled = sent != BLOCKED            ? 0
                           : c->http2.out.stalled > 0 ? c->http2.out.stalled
                                                      : gl_seconds();
    if (sent == ENDED)
        drop(c);
    drop_if_stalled(c);
    return sent != BLOCKED;
}

static void move(connection *c, uint8_t *buffer) {
    bool inward = true, outward = true;
    for (int turn = 0; turn < TURNS && (inward || outward); turn++) {
        inward = (inward || c->http2.is_paused) && move_inward(c, buffer);
        outward = outward && move_outward(c, buffer);
    }
    if (!inward && !outward)
        return;
    /* Others get their turn first. Watching a socket anew reports it again. */
    watch(c->gate, EPOLL_CTL_MOD, c->outer, c);
    watch(c->gate, EPOLL_CTL_MOD, c->inner, c);
}

/* ---- Accepting and evicting connections. */

/* An HTTP/1 server cannot see whether its bytes have been taken, so that is judged here. */
static bool is_idle(const connection *c) {
    if (c->http2.is_http1 && c->http2.out.stalled > 0)
        return gl_seconds() > c->http2.out.stalled + UNREAD_SECONDS;
    for (gl_http2_stream *s = LIST_FIRST(&c->http2.streams); s; s = LIST_NEXT(s, link))
        if (s->idle_since == 0)
            return false;
    return true;
}

/* Anonymous connections, which have shown no credentials yet, keep a quarter of the places. So a
 * flood evicts mostly itself, and a new client still has the time to make a call. */
static connection *choose_victim(gl_gate *gate) {
    connection *anonymous = NULL, *idle = NULL;
    uint32_t anonymous_count = 0;
    for (connection *c = TAILQ_FIRST(&gate->connections); c; c = TAILQ_NEXT(c, link)) {
        if (c->outer >= 0 && !c->authenticated && anonymous_count++ == 0)
            anonymous = c;
        if (anonymous_count > gate->most / 4)
            return anonymous;
        if (c->outer >= 0 && c->authenticated && !idle && is_idle(c))
            idle = c;
    }
    return idle ? idle : anonymous;
}

static void free_if_closed(connection *c) {
    if (c->outer >= 0 || c->inner >= 0)
        return;
    TAILQ_REMOVE(&c->gate->connections, c, link);
    c->gate->count--;
    free(c);
}

static void set_option(int socket, int level, int name, int value) {
    setsockopt(socket, level, name, &value, sizeof value);
}

static void add_connection(gl_gate *gate, int socket, bool is_http1) {
    set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
    connection *c = gl_alloc(1, sizeof *c);
    *c = (connection){.gate = gate,
                      .outer = socket,
                      .inner = -1,
                      .tls = gate->tls ? SSL_new(gate->tls) : NULL,
                      .http2 = gl_frames_start(&gate->streams, is_http1),
                      .accepted = gl_seconds()};
    TAILQ_INSERT_TAIL(&gate->connections, c, link);
    gate->count++;
    if (c->tls)
        gl_credentials_accept(c->tls, is_http1);
    if ((gate->tls && (!c->tls || !SSL_set_fd(c->tls, socket))) ||
        !watch(gate, EPOLL_CTL_ADD, socket, c))
        drop(c);
}

/* Accepts one connection, and returns whether it did. One beyond the limit gets in while the
 * evicted one closes, and the rest wait for that. */
static bool accept_one(gl_gate *gate, int listener) {
    if (listener < 0 || gate->count > gate->most)
        return false;
    int socket = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (socket < 0 && errno != EAGAIN && errno != ECONNABORTED)
        log_shedding(gate, strerror(errno));
    if (socket < 0)
        return false;
    if (gate->count == gate->most) {
        log_shedding(gate, gate->limit);
        connection *victim = choose_victim(gate);
        if (!victim) {
            close(socket);
            return true;
        }
        drop(victim);
    }
    add_connection(gate, socket, listener == gate->http1_listener);
    return true;
}

/* The ports take turns to go first, since at the limit only one connection gets in a round. */
static bool accept_on_each_port(gl_gate *gate) {
    int ports[] = {gate->listener, gate->http1_listener};
    gate->http1_goes_first = !gate->http1_goes_first;
    bool accepted = accept_one(gate, ports[gate->http1_goes_first]);
    return accept_one(gate, ports[!gate->http1_goes_first]) || accepted;
}

/* When the connection is dropped unless it gets further, or 0 for never. */
static double due_time(const connection *c) {
    if (!c->http2.in.has_begun)
        return c->accepted + HANDSHAKE_SECONDS;
    const gl_http2_stream *stream = LIST_FIRST(&c->http2.streams);
    return stream ? stream->due : c->lingers_until;
}

/* Frees the connections that have closed, so no event may be left that names one. */
static void sweep(gl_gate *gate) {
    double now = gl_seconds();
    for (connection *c = TAILQ_FIRST(&gate->connections), *next; c; c = next) {
        next = TAILQ_NEXT(c, link);
        double due = due_time(c);
        if (c->outer >= 0 && ((due > 0 && now > due) || (c->inner < 0 && !gate->core)))
            drop(c);
        drop_if_stalled(c);
        if (gate->stop_until > 0 && now > gate->stop_until) {
            close_watched(gate, &c->inner);
            drop(c);
        }
        free_if_closed(c);
    }
}

static void *run(void *context) {
    gl_gate *gate = context;
    sigset_t broken_pipe; /* OpenSSL's writes would raise it */
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, NULL);
    uint8_t *buffer = gl_alloc(BUFFER_BYTES, 1);
    struct epoll_event events[EVENTS];
    double next_sweep = 0;
    bool has_backlog = false;
    for (int wait_ms = 0; wait_ms >= 0;) {
        int count = epoll_wait(gate->events, events, EVENTS, wait_ms);
        bool closed = false;
        for (int i = 0; i < count; i++) {
            connection *c = events[i].data.ptr;
            has_backlog |= events[i].data.ptr == gate;
            if (!c || events[i].data.ptr == gate)
                continue;
            pthread_mutex_lock(&gate->lock);
            move(c, buffer);
            closed |= c->outer < 0 && c->inner < 0;
            pthread_mutex_unlock(&gate->lock);
        }
        pthread_mutex_lock(&gate->lock);
        bool is_due = gl_seconds() >= next_sweep;
        bool accepted = (has_backlog || is_due) && accept_on_each_port(gate);
        bool is_over_limit = gate->count > gate->most;
        has_backlog = accepted || is_over_limit;
        if (closed || is_due || is_over_limit || gate->stop_until > 0) {
            sweep(gate);
            next_sweep = is_due ? gl_seconds() + TICK_MS / 1e3 : next_sweep;
        }
        bool may_accept = has_backlog && gate->count <= gate->most;
        wait_ms = gate->stop_until == 0 ? (may_accept ? 0 : TICK_MS)
                  : gate->count > 0     ? STOPPING_TICK_MS
                                        : -1;
        pthread_mutex_unlock(&gate->lock);
    }
    free(buffer);
    return NULL;
}

/* ---- The calls of other threads. */

static void free_gate(gl_gate *gate) {
    close_watched(gate, &gate->listener);
    close_watched(gate, &gate->wakeup);
    if (gate->events >= 0)
        close(gate->events);
    SSL_CTX_free(gate->tls);
    pthread_mutex_destroy(&gate->lock);
    free(gate);
}

gl_status gl_gate_start(int listener, SSL_CTX *tls, grpc_server *core, uint32_t most_connections,
                        const char *limit, gl_gate **out, gl_error *err) {
    gl_gate *gate = gl_alloc(1, sizeof *gate);
    *gate = (gl_gate){.lock = PTHREAD_MUTEX_INITIALIZER,
                      .listener = listener,
                      .http1_listener = -1,
                      .events = epoll_create1(EPOLL_CLOEXEC),
                      .wakeup = eventfd(0, EFD_CLOEXEC),
                      .tls = tls,
                      .core = core,
                      .most = most_connections,
                      .limit = limit};
    TAILQ_INIT(&gate->connections);
    *out = NULL;
    if (!watch(gate, EPOLL_CTL_ADD, listener, gate) ||
        !watch(gate, EPOLL_CTL_ADD, gate->wakeup, NULL) ||
        pthread_create(&gate->thread, NULL, run, gate) != 0) {
        free_gate(gate);
        return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                       "the system has no thread or file descriptor left for the server");
    }
    *out = gate;
    return GL_OK;
}

void gl_gate_change_tls(gl_gate *gate, SSL_CTX *tls) {
    pthread_mutex_lock(&gate->lock);
    SSL_CTX_free(gate->tls);
    gate->tls = tls;
    for (connection *c = TAILQ_FIRST(&gate->connections); c; c = TAILQ_NEXT(c, link))
        c->certificate_is_checked = false;
    pthread_mutex_unlock(&gate->lock);
}

bool gl_gate_is_ahead(const gl_gate *gate) {
    return gate->streams.new_streams >= GL_MOST_NEW_STREAMS / 2;
}

void gl_gate_note_caught_up(gl_gate *gate) {
    pthread_mutex_lock(&gate->lock);
    if (atomic_exchange(&gate->streams.new_streams, 0) >= GL_MOST_NEW_STREAMS)
        for (connection *c = TAILQ_FIRST(&gate->connections); c; c = TAILQ_NEXT(c, link))
            if (c->http2.is_paused && c->outer >= 0)
                watch(gate, EPOLL_CTL_MOD, c->outer, c);
    pthread_mutex_unlock(&gate->lock);
}

static void want_goaway(connection *c, uint32_t last_id) {
    if (c->outer < 0 || c->http2.is_http1 || last_id >= c->http2.goaway_wanted)
        return;
    c->http2.goaway_wanted = last_id;
    gl_frames_from_server(&c->http2, NULL, 0);
    watch(c->gate, EPOLL_CTL_MOD, c->outer, c);
}

static void send_goaway_to_all(gl_gate *gate) {
    for (connection *c = TAILQ_FIRST(&gate->connections); c; c = TAILQ_NEXT(c, link))
        want_goaway(c, GL_LAST_STREAM_ID);
}

void gl_gate_send_goaway(gl_gate *gate) {
    pthread_mutex_lock(&gate->lock);
    send_goaway_to_all(gate);
    pthread_mutex_unlock(&gate->lock);
}

void gl_gate_turn_away(gl_gate *gate, gl_http2_stream *stream) {
    pthread_mutex_lock(&gate->lock);
    if (gate->listener >= 0) {
        /* Closing the port would reset those that wait there, and fail their calls. */
        while (gate->count < gate->most && accept_one(gate, gate->listener))
            continue;
        close_watched(gate, &gate->listener);
        send_goaway_to_all(gate);
        gl_log("new requests still arrive; closed the port, so that they go elsewhere");
    }
    /* A client numbers its streams 1, 3, 5 and so on, and the GOAWAY names the one before this. */
    if (stream->session)
        want_goaway(connection_of(stream), stream->id > 2 ? stream->id - 2 : 0);
    pthread_mutex_unlock(&gate->lock);
}

void gl_gate_close(gl_gate *gate) {
    pthread_mutex_lock(&gate->lock);
    close_watched(gate, &gate->listener);
    close_watched(gate, &gate->http1_listener);
    gate->core = NULL;
    pthread_mutex_unlock(&gate->lock);
}

void gl_gate_stop(gl_gate *gate) {
    if (!gate)
        return;
    gl_gate_close(gate);
    pthread_mutex_lock(&gate->lock);
    gate->stop_until = gl_seconds() + STOP_SECONDS;
    pthread_mutex_unlock(&gate->lock);
    eventfd_write(gate->wakeup, 1);
    pthread_join(gate->thread, NULL);
    free_gate(gate);
}

/* ---- A call's view of its stream. */

gl_http2_stream *gl_gate_claim(gl_gate *gate, const grpc_metadata_array *headers) {
    pthread_mutex_lock(&gate->lock);
    gl_http2_stream *stream = gl_frames_claim(&gate->streams, headers);
    pthread_mutex_unlock(&gate->lock);
    return stream;
}

void gl_gate_release(gl_gate *gate, gl_http2_stream *stream) {
    if (!stream)
        return;
    pthread_mutex_lock(&gate->lock);
    gl_frames_release(stream);
    pthread_mutex_unlock(&gate->lock);
}

gl_arrivals gl_gate_await(gl_gate *gate, gl_http2_stream *stream, uint64_t messages, double until) {
    struct timespec limit = gl_timespec(until);
    pthread_mutex_lock(&gate->lock);
    while (stream->arrivals.messages <= messages && !stream->arrivals.ended &&
           pthread_cond_clockwait(&stream->changed, &gate->lock, CLOCK_MONOTONIC, &limit) == 0)
        continue;
    gl_arrivals arrivals = stream->arrivals;
    arrivals.connection_bytes = stream->session ? stream->session->bytes : 0;
    pthread_mutex_unlock(&gate->lock);
    return arrivals;
}

void gl_gate_interrupt(gl_gate *gate, gl_http2_stream *stream) {
    pthread_mutex_lock(&gate->lock);
    gl_frames_end_arrivals(stream);
    pthread_mutex_unlock(&gate->lock);
}

bool gl_gate_certificate(gl_gate *gate, gl_http2_stream *stream, gl_shown_credentials *shown) {
    pthread_mutex_lock(&gate->lock);
    connection *c = connection_of(stream);
    if (c && c->tls && !c->certificate_is_checked) {
        c->has_certificate = gl_credentials_trust(gate->tls, c->tls, &c->shown);
        c->certificate_is_checked = true;
    }
    bool has = c && c->has_certificate;
    if (has)
        *shown = c->shown;
    pthread_mutex_unlock(&gate->lock);
    return has;
}

void gl_gate_note_authenticated(gl_gate *gate, gl_http2_stream *stream) {
    pthread_mutex_lock(&gate->lock);
    connection *c = connection_of(stream);
    if (c)
        c->authenticated = true;
    pthread_mutex_unlock(&gate->lock);
}

void gl_gate_note_evicted(gl_gate *gate, gl_http2_stream *stream) {
    pthread_mutex_lock(&gate->lock);
    connection *c = connection_of(stream);
    if (c) {
        c->evicted = gl_seconds();
        drop_if_stalled(c);
    }
    pthread_mutex_unlock(&gate->lock);
}

/* ---- HTTP/1. */

gl_status gl_gate_open_http1(gl_gate *gate, int listener, gl_gate_handover *hand_over,
                             void *context, gl_error *err) {
    /* Connections inherit these. */
    set_option(listener, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(listener, IPPROTO_TCP, TCP_KEEPIDLE, PROBE_SECONDS);
    set_option(listener, IPPROTO_TCP, TCP_KEEPINTVL, PROBE_SECONDS);
    set_option(listener, IPPROTO_TCP, TCP_KEEPCNT, PROBES);
    gl_status status = GL_OK;
    pthread_mutex_lock(&gate->lock);
    gate->http1_listener = listener;
    gate->hand_over = hand_over;
    gate->http1_server = context;
    if (!watch(gate, EPOLL_CTL_ADD, listener, gate)) {
        status = gl_fail(err, GL_RESOURCE_EXHAUSTED, "cannot watch the port: %s", strerror(errno));
        close_watched(gate, &gate->http1_listener);
    }
    pthread_mutex_unlock(&gate->lock);
    return status;
}

gl_http2_stream *gl_gate_claim_key(gl_gate *gate, uint64_t key) {
    pthread_mutex_lock(&gate->lock);
    gl_http2_stream *stream = gl_frames_claim_key(&gate->streams, key);
    pthread_mutex_unlock(&gate->lock);
    return stream;
}

void gl_gate_on_close(gl_gate *gate, gl_http2_stream *stream, void (*notify)(void *context),
                      void *context) {
    pthread_mutex_lock(&gate->lock);
    stream->on_close = notify;
    stream->close_context = context;
    if (notify && !stream->session)
        notify(context);
    pthread_mutex_unlock(&gate->lock);
}
