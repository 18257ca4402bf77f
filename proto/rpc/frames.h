/* frames.h: follows the streams of an HTTP/2 connection by its frames (RFC 9113), and each stream's
 * messages by the size that gRPC puts before them. It touches no socket, and leaves judging the
 * frames to gRPC. A connection of HTTP/1 has no frames, and counts as one stream all its life.
 * Threads: the caller holds one lock for all sessions that share an index. */
#ifndef GL_PROTO_RPC_FRAMES_H
#define GL_PROTO_RPC_FRAMES_H
#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>
#include <sys/types.h>

#include "proto/rpc/core.h"

enum { GL_FRAME_HEADER_BYTES = 9, GL_LAST_STREAM_ID = INT32_MAX };
/* No more streams than this are passed to gRPC until the server has caught up with them. */
enum { GL_MOST_NEW_STREAMS = 256 };

/* One direction of a connection. */
typedef struct {
    uint8_t header[GL_FRAME_HEADER_BYTES]; /* of the frame that is passing */
    uint32_t header_size;
    uint32_t left;   /* bytes of that frame's payload, or of the client's preface */
    bool has_begun;  /* a whole frame has passed */
    bool in_headers; /* no other frame may come before the rest of a header block */
    uint8_t *bytes;  /* that have yet to be sent on */
    size_t size, capacity, sent;
    double stalled; /* since when the client has taken none of them, or 0 */
} gl_flow;

/* The open streams of all sessions. */
typedef struct {
    void *by_key;                 /* a tree for tsearch */
    _Atomic uint32_t new_streams; /* opened since the server last caught up */
} gl_stream_index;

/* The HTTP/2 state of one connection. */
typedef struct {
    gl_stream_index *index;
    gl_flow in, out;
    bool is_http1;
    bool is_paused; /* it has opened a stream at a time when gl_frames_must_pause */
    LIST_HEAD(, gl_http2_stream) streams;
    void *streams_by_id; /* a tree for tsearch */
    uint32_t stream_count, last_id;
    uint64_t opening;               /* the key of a stream whose headers are passing, or 0 */
    uint64_t bytes;                 /* of messages, on all its streams */
    uint32_t goaway, goaway_wanted; /* the last stream that each names, or UINT32_MAX for none */
} gl_http2_session;

/* What a client has sent on a stream so far. */
typedef struct {
    uint64_t messages;                /* whose size has come */
    uint32_t size;                    /* of the latest message */
    bool ended;                       /* no more will come */
    uint64_t bytes, connection_bytes; /* of messages on this stream, and on all of its session */
} gl_arrivals;

/* One call's stream. It is freed once it has closed and no call has a claim on it. */
typedef struct gl_http2_stream {
    gl_http2_session *session; /* NULL once the stream has closed */
    LIST_ENTRY(gl_http2_stream) link;
    uint32_t id;
    /* A call finds its stream by this. It is random, so that no client can take another's. */
    uint64_t key;
    bool claimed;
    _Atomic double idle_since; /* in gl_seconds, or 0 if it is not idle; this needs no lock */
    pthread_cond_t changed;    /* is signalled when a message begins, or the arrivals end */
    _Atomic double due; /* when an HTTP/1 connection is dropped, or 0; this needs no lock either */
    void (*on_close)(void *context); /* may be NULL */
    void *close_context;
    gl_arrivals arrivals;
    uint32_t prefix_size, size; /* of a message's flag and size, as far as they have come */
    uint32_t missing;           /* bytes of the latest message */
} gl_http2_stream;

gl_http2_session gl_frames_start(gl_stream_index *index, bool is_http1);
/* Opens the one stream of an HTTP/1 connection. Returns NULL if it cannot. */
gl_http2_stream *gl_frames_open_http1(gl_http2_session *session);
/* Whether a session that opens a stream must pause before it goes on. gRPC would queue new calls
 * with no limit, and so it would the refusals that a client does not read. */
bool gl_frames_must_pause(const gl_http2_session *session);
/* Adds the client's next bytes to `in`, up to where the session pauses. Returns how many that was,
 * or -1 if they break a rule that this file relies on. */
ssize_t gl_frames_from_client(gl_http2_session *session, const uint8_t *bytes, size_t size);
/* Adds gRPC's next bytes to `out`, with a wanted GOAWAY at the first place where one may go. */
void gl_frames_from_server(gl_http2_session *session, const uint8_t *bytes, size_t size);
void gl_frames_close_streams(gl_http2_session *session);

/* The stream of the call that has these headers, or NULL if it has closed or is claimed. */
gl_http2_stream *gl_frames_claim(gl_stream_index *index, const grpc_metadata_array *headers);
gl_http2_stream *gl_frames_claim_key(gl_stream_index *index, uint64_t key);
void gl_frames_release(gl_http2_stream *stream);
void gl_frames_end_arrivals(gl_http2_stream *stream);

#endif
