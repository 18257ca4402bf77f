#include "proto/rpc/frames.h"

#include <inttypes.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "base/clock.h"
#include "base/memory.h"

enum { DATA = 0, HEADERS = 1, RST_STREAM = 3, GOAWAY = 7, CONTINUATION = 9 };
enum { END_STREAM = 1, END_HEADERS = 4, PADDED = 8 };
/* These are offsets in a frame's header, which starts with three bytes of length. */
enum { TYPE = 3, FLAGS = 4, ID = 5 };
enum { PREFACE_BYTES = 24, MESSAGE_PREFIX_BYTES = 5, KEY_DIGITS = 16 };
/* gRPC ends calls beyond the server's limits far sooner, so only a flood reaches this. */
enum { MOST_STREAMS = 1 << 15 };

/* gRPC does not say which stream a call came on, so each gets this header, with its key. */
#define KEY_HEADER "gramline-stream"

static uint32_t big_endian(const uint8_t *bytes, int size) {
    uint32_t value = 0;
    for (int i = 0; i < size; i++)
        value = value << 8 | bytes[i];
    return value;
}

static uint32_t id_of(const gl_flow *flow) {
    return big_endian(flow->header + ID, 4) & GL_LAST_STREAM_ID;
}

static void put(gl_flow *flow, const void *bytes, size_t size) {
    if (flow->size + size > flow->capacity) {
        flow->capacity = GL_MAX(flow->size + size, 2 * flow->capacity);
        flow->bytes = gl_resize(flow->bytes, flow->capacity, 1);
    }
    if (size > 0)
        memcpy(flow->bytes + flow->size, bytes, size);
    flow->size += size;
}

static void put_frame(gl_flow *flow, uint8_t type, uint8_t flags, uint32_t id, const void *payload,
                      uint8_t size) {
    uint8_t header[] = {0, 0, size, type, flags, id >> 24, id >> 16, id >> 8, id};
    put(flow, header, sizeof header);
    put(flow, payload, size);
}

/* ---- Streams. */

static int by_id(const void *a, const void *b) {
    const gl_http2_stream *left = a, *right = b;
    return (left->id > right->id) - (left->id < right->id);
}

static int by_key(const void *a, const void *b) {
    const gl_http2_stream *left = a, *right = b;
    return (left->key > right->key) - (left->key < right->key);
}

static gl_http2_stream *find_stream(gl_http2_session *session, uint32_t id) {
    gl_http2_stream **found = tfind(&(gl_http2_stream){.id = id}, &session->streams_by_id, by_id);
    return found ? *found : NULL;
}

void gl_frames_end_arrivals(gl_http2_stream *stream) {
    stream->arrivals.ended = true;
    pthread_cond_broadcast(&stream->changed);
}

static void free_if_unused(gl_http2_stream *stream) {
    if (stream->claimed || stream->session)
        return;
    pthread_cond_destroy(&stream->changed);
    free(stream);
}

static bool open_stream(gl_http2_session *session, uint32_t id) {
    uint64_t key;
    if (session->stream_count == MOST_STREAMS || getentropy(&key, sizeof key) != 0)
        return false;
    gl_http2_stream *stream = gl_alloc(1, sizeof *stream);
    *stream = (gl_http2_stream){.session = session,
                                .id = session->last_id = id,
                                .key = session->opening = key | 1,
                                .idle_since = gl_seconds(),
                                .changed = PTHREAD_COND_INITIALIZER};
    LIST_INSERT_HEAD(&session->streams, stream, link);
    session->stream_count++;
    session->index->new_streams += !session->is_http1;
    return tsearch(stream, &session->streams_by_id, by_id) &&
           tsearch(stream, &session->index->by_key, by_key);
}

static void close_stream(gl_http2_stream *stream) {
    if (!stream)
        return;
    gl_http2_session *session = stream->session;
    tdelete(stream, &session->streams_by_id, by_id);
    tdelete(stream, &session->index->by_key, by_key);
    LIST_REMOVE(stream, link);
    session->stream_count--;
    stream->session = NULL;
    gl_frames_end_arrivals(stream);
    if (stream->on_close)
        stream->on_close(stream->close_context);
    free_if_unused(stream);
}

void gl_frames_close_streams(gl_http2_session *session) {
    for (gl_http2_stream *stream = LIST_FIRST(&session->streams), *next; stream; stream = next) {
        next = LIST_NEXT(stream, link);
        close_stream(stream);
    }
}

static void follow_messages(gl_http2_stream *stream, const uint8_t *bytes, size_t size) {
    stream->arrivals.bytes += size;
    stream->session->bytes += size;
    for (size_t at = 0; at < size;) {
        if (stream->missing > 0) {
            uint32_t passing = GL_MIN(stream->missing, size - at);
            stream->missing -= passing;
            at += passing;
            continue;
        }
        stream->size = stream->size << 8 | bytes[at++]; /* the flag falls off the top */
        if (++stream->prefix_size < MESSAGE_PREFIX_BYTES)
            continue;
        stream->prefix_size = 0;
        stream->missing = stream->arrivals.size = stream->size;
        stream->arrivals.messages++;
        pthread_cond_broadcast(&stream->changed);
    }
}

/* ---- Frames. */

gl_http2_session gl_frames_start(gl_stream_index *index, bool is_http1) {
    return (gl_http2_session){.index = index,
                              .is_http1 = is_http1,
                              .in.left = PREFACE_BYTES,
                              .goaway = UINT32_MAX,
                              .goaway_wanted = UINT32_MAX};
}

gl_http2_stream *gl_frames_open_http1(gl_http2_session *session) {
    session->in.has_begun = true;
    return open_stream(session, 1) ? LIST_FIRST(&session->streams) : NULL;
}

bool gl_frames_must_pause(const gl_http2_session *session) {
    return session->index->new_streams >= GL_MOST_NEW_STREAMS || session->out.stalled > 0;
}

/* Takes bytes up to the end of a frame's header, and returns whether they complete it. */
static bool gather_header(gl_flow *flow, const uint8_t **bytes, size_t *size) {
    size_t taken = GL_MIN(*size, GL_FRAME_HEADER_BYTES - flow->header_size);
    memcpy(flow->header + flow->header_size, *bytes, taken);
    *bytes += taken;
    *size -= taken;
    flow->header_size += taken;
    if (flow->header_size < GL_FRAME_HEADER_BYTES)
        return false;
    flow->left = big_endian(flow->header, 3);
    if (flow->header[TYPE] == HEADERS || flow->header[TYPE] == CONTINUATION)
        flow->in_headers = !(flow->header[FLAGS] & END_HEADERS);
    return true;
}

static bool begin_client_frame(gl_http2_session *session) {
    gl_flow *flow = &session->in;
    uint8_t type = flow->header[TYPE];
    if (type == DATA && flow->header[FLAGS] & PADDED) /* gRPC takes no padding either */
        return false;
    if (type == HEADERS && id_of(flow) > session->last_id && !open_stream(session, id_of(flow)))
        return false;
    if (session->opening) /* the block goes on, with the stream's key */
        flow->header[FLAGS] &= ~END_HEADERS;
    put(flow, flow->header, sizeof flow->header);
    return true;
}

static void end_client_frame(gl_http2_session *session) {
    gl_flow *flow = &session->in;
    uint8_t type = flow->header[TYPE];
    gl_http2_stream *stream = find_stream(session, id_of(flow));
    if (session->opening && !flow->in_headers) {
        /* In HPACK this is a literal that no table keeps, so the client's state is untouched. */
        char field[64];
        int size = snprintf(field, sizeof field, "%c%c%s%c%0*" PRIx64, 0, (int)strlen(KEY_HEADER),
                            KEY_HEADER, KEY_DIGITS, KEY_DIGITS, session->opening);
        put_frame(flow, CONTINUATION, END_HEADERS, session->last_id, field, (uint8_t)size);
        session->opening = 0;
        session->is_paused = gl_frames_must_pause(session);
    }
    if (type == RST_STREAM)
        close_stream(stream);
    else if (stream && type <= HEADERS && flow->header[FLAGS] & END_STREAM)
        gl_frames_end_arrivals(stream);
    flow->header_size = 0;
    flow->has_begun = true;
}

ssize_t gl_frames_from_client(gl_http2_session *session, const uint8_t *bytes, size_t size) {
    gl_flow *flow = &session->in;
    if (session->is_http1) {
        put(flow, bytes, size);
        return (ssize_t)size;
    }
    const uint8_t *first = bytes;
    while (size > 0 && !session->is_paused) {
        if (flow->left == 0 && gather_header(flow, &bytes, &size) && !begin_client_frame(session))
            return -1;
        bool in_frame = flow->header_size == GL_FRAME_HEADER_BYTES;
        size_t passing = GL_MIN(size, flow->left);
        gl_http2_stream *stream =
            in_frame && flow->header[TYPE] == DATA ? find_stream(session, id_of(flow)) : NULL;
        if (stream)
            follow_messages(stream, bytes, passing);
        put(flow, bytes, passing);
        bytes += passing;
        size -= passing;
        flow->left -= passing;
        if (in_frame && flow->left == 0)
            end_client_frame(session);
    }
    return bytes - first;
}

static void put_goaway_if_wanted(gl_http2_session *session) {
    gl_flow *flow = &session->out;
    uint32_t id = session->goaway_wanted;
    if (id >= session->goaway || !flow->has_begun || flow->left > 0 || flow->in_headers)
        return;
    uint8_t no_error[8] = {id >> 24, id >> 16, id >> 8, id};
    put_frame(flow, GOAWAY, 0, 0, no_error, sizeof no_error);
    session->goaway = id;
}

void gl_frames_from_server(gl_http2_session *session, const uint8_t *bytes, size_t size) {
    gl_flow *flow = &session->out;
    if (session->is_http1) {
        put(flow, bytes, size);
        return;
    }
    for (put_goaway_if_wanted(session); size > 0; put_goaway_if_wanted(session)) {
        bool is_new = flow->left == 0;
        if (is_new && !gather_header(flow, &bytes, &size))
            break;
        uint8_t type = flow->header[TYPE];
        size_t passing = GL_MIN(size, flow->left);
        /* No GOAWAY may name a later stream than the one before it. */
        if (type != GOAWAY || session->goaway >= GL_LAST_STREAM_ID) {
            put(flow, flow->header, is_new ? sizeof flow->header : 0);
            put(flow, bytes, passing);
        }
        bytes += passing;
        size -= passing;
        flow->left -= passing;
        if (flow->left > 0)
            break;
        if (type == RST_STREAM || (type <= HEADERS && flow->header[FLAGS] & END_STREAM))
            close_stream(find_stream(session, id_of(flow)));
        flow->header_size = 0;
        flow->has_begun = true;
    }
}

/* ---- Matching a call with its stream. */

gl_http2_stream *gl_frames_claim(gl_stream_index *index, const grpc_metadata_array *headers) {
    /* A client may send such a header too, but ours comes last. */
    char digits[KEY_DIGITS + 1] = "";
    for (const grpc_metadata *h = headers->metadata; h < headers->metadata + headers->count; h++)
        if (grpc_slice_str_cmp(h->key, KEY_HEADER) == 0 &&
            GRPC_SLICE_LENGTH(h->value) == KEY_DIGITS)
            memcpy(digits, GRPC_SLICE_START_PTR(h->value), KEY_DIGITS);
    return gl_frames_claim_key(index, strtoull(digits, NULL, 16));
}

gl_http2_stream *gl_frames_claim_key(gl_stream_index *index, uint64_t key) {
    gl_http2_stream **found = tfind(&(gl_http2_stream){.key = key}, &index->by_key, by_key);
    if (!found || (*found)->claimed)
        return NULL;
    (*found)->claimed = true;
    return *found;
}

void gl_frames_release(gl_http2_stream *stream) {
    stream->claimed = false;
    if (stream->session)
        close_stream(stream);
    else
        free_if_unused(stream);
}
