/* gate_internal.h: what rpc_gate.c, which moves bytes, shares with rpc_frames.c, which reads them.
 * The gate's lock guards all of it. */
#ifndef GL_PROTO_RPC_FRAMES_H
#define GL_PROTO_RPC_FRAMES_H
#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "proto/rpc/gate.h"

enum { GL_FRAME_HEADER_BYTES = 9, GL_PREFACE_BYTES = 24, GL_LAST_STREAM_ID = INT32_MAX };

enum { GL_MOST_NEW_STREAMS = 256 };

/* One direction of a connection. */
typedef struct {
    uint8_t header[GL_FRAME_HEADER_BYTES]; /* of the frame that is passing */
    uint32_t header_size;
    uint32_t left;   /* of its payload, or of the client's preface */
    bool has_begun;  /* a whole frame has passed */
    bool in_headers; /* no other frame may come before the rest of a header block */
    uint8_t *bytes;  /* that have yet to be sent on */
    size_t size, capacity, sent;
} gl_flow;

typedef struct gl_connection {
    gl_gate *gate;
    TAILQ_ENTRY(gl_connection) link;
    int outer; /* the client's socket, or -1 once it is dropped */
    int inner; /* to gRPC, or -1 before the client's first bytes */
    SSL *tls;
    gl_flow in, out;
    double accepted;
    double stalled; /* since when the client has taken none of our bytes, or 0 */
    double evicted; /* when one of its calls last had to make way, or 0 */
    bool admitted;
    bool waits;     /* to go on, after it opened a stream that was one too many for now */
    uint8_t *early; /* the bytes that came after that */
    size_t early_size;

    bool certificate_is_checked, has_certificate;
    gl_shown_credentials shown;

    LIST_HEAD(, gl_gate_stream) streams;
    void *streams_by_id;
    uint32_t stream_count, last_id;
    uint64_t opening;               /* the key of a stream whose headers are passing, or 0 */
    uint64_t bytes;                 /* of messages */
    uint32_t goaway, goaway_wanted; /* last stream ids, or UINT32_MAX for none */
} gl_connection;

struct gl_gate_stream {
    gl_gate *gate;
    gl_connection *connection; /* NULL once it has closed */
    LIST_ENTRY(gl_gate_stream) link;
    uint32_t id;
    uint64_t
        key; /* by which its call finds it; it is random, so that no client can take another's */
    bool claimed;
    _Atomic double idle_since;
    pthread_cond_t changed;
    gl_arrivals arrivals;
    uint32_t prefix_size, size; /* of a message's flag and size, as far as they have come */
    uint32_t missing;           /* of the latest message */
};

struct gl_gate {
    pthread_mutex_t lock;
    pthread_t thread;
    int listener, events, doorbell;
    SSL_CTX *tls;
    grpc_server *core;                       /* NULL once it takes no connections */
    TAILQ_HEAD(, gl_connection) connections; /* from the oldest */
    uint32_t count, most;
    void *streams_by_key;
    _Atomic uint32_t new_streams; /* since the server last caught up */
    const char *limit;
    uint64_t shed; /* connections closed for want of room */
    double next_log;
    double stop_until; /* 0 until it stops */
};

/* Whether a connection that opens a stream must wait before it goes on. Refusals pile up too, if
 * its client does not read them. */
static inline bool gl_must_wait(const gl_connection *connection) {
    return connection->gate->new_streams >= GL_MOST_NEW_STREAMS || connection->stalled > 0;
}

/* Adds the client's next bytes to its flow, up to where it `waits`. Returns how many that was, or
 * -1 if they break the rules that the gate relies on. */
ssize_t gl_frames_from_client(gl_connection *connection, const uint8_t *bytes, size_t size);
/* Adds gRPC's next bytes to its flow, and a GOAWAY that is wanted where one may go. */
void gl_frames_from_server(gl_connection *connection, const uint8_t *bytes, size_t size);
void gl_frames_close_streams(gl_connection *connection);

#endif
