/* frames.c: follows a connection's streams by its HTTP/2 frames (RFC 9113), and the size that
 * gRPC puts before each message. Judging the frames is left to gRPC. */
#include <inttypes.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "base/clock.h"
#include "base/memory.h"
#include "proto/rpc/frames.h"

enum { DATA = 0, HEADERS = 1, RST_STREAM = 3, GOAWAY = 7, CONTINUATION = 9 };
enum { END_STREAM = 1, END_HEADERS = 4, PADDED = 8 };
enum { TYPE = 3, FLAGS = 4, ID = 5 };
enum { MESSAGE_PREFIX_BYTES = 5, KEY_DIGITS = 16 };
/* gRPC ends calls beyond the server's limits far sooner, so only a flood reaches this. */
enum { MOST_STREAMS = 1 << 15 };

/* The gate adds this header to each call. */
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
    const gl_gate_stream *left = a, *right = b;
    return (left->id > right->id) - (left->id < right->id);
}

static int by_key(const void *a, const void *b) {
    const gl_gate_stream *left = a, *right = b;
    return (left->key > right->key) - (left->key < right->key);
}

static gl_gate_stream *find_stream(gl_connection *c, uint32_t id) {
    gl_gate_stream **found = tfind(&(gl_gate_stream){.id = id}, &c->streams_by_id, by_id);
    return found ? *found : NULL;
}

static void end_arrivals(gl_gate_stream *stream) {
    stream->arrivals.ended = true;
    pthread_cond_broadcast(&stream->changed);
}

static void free_if_unused(gl_gate_stream *stream) {
    if (stream->claimed || stream->connection)
        return;
    pthread_cond_destroy(&stream->changed);
    free(stream);
}

static bool open_stream(gl_connection *c, uint32_t id) {
    uint64_t key;
    if (c->stream_count == MOST_STREAMS || getentropy(&key, sizeof key) != 0)
        return false;
    gl_gate_stream *stream = gl_alloc(1, sizeof *stream);
    *stream = (gl_gate_stream){.gate = c->gate,
                               .connection = c,
                               .id = c->last_id = id,
                               .key = c->opening = key | 1,
                               .idle_since = gl_seconds(),
                               .changed = PTHREAD_COND_INITIALIZER};
    LIST_INSERT_HEAD(&c->streams, stream, link);
    c->stream_count++;
    c->gate->new_streams++;
    return tsearch(stream, &c->streams_by_id, by_id) &&
           tsearch(stream, &c->gate->streams_by_key, by_key);
}

static void close_stream(gl_gate_stream *stream) {
    if (!stream)
        return;
    gl_connection *c = stream->connection;
    tdelete(stream, &c->streams_by_id, by_id);
    tdelete(stream, &c->gate->streams_by_key, by_key);
    LIST_REMOVE(stream, link);
    c->stream_count--;
    stream->connection = NULL;
    end_arrivals(stream);
    free_if_unused(stream);
}

void gl_frames_close_streams(gl_connection *c) {
    for (gl_gate_stream *stream = LIST_FIRST(&c->streams), *next; stream; stream = next) {
        next = LIST_NEXT(stream, link);
        close_stream(stream);
    }
}

static void follow_messages(gl_gate_stream *stream, const uint8_t *bytes, size_t size) {
    stream->arrivals.bytes += size;
    stream->connection->bytes += size;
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

static bool begin_client_frame(gl_connection *c) {
    gl_flow *flow = &c->in;
    uint8_t type = flow->header[TYPE];
    if (type == DATA && flow->header[FLAGS] & PADDED) /* gRPC takes no padding either */
        return false;
    if (type == HEADERS && id_of(flow) > c->last_id && !open_stream(c, id_of(flow)))
        return false;
    if (c->opening) /* the block goes on, with the stream's key */
        flow->header[FLAGS] &= ~END_HEADERS;
    put(flow, flow->header, sizeof flow->header);
    return true;
}

static void end_client_frame(gl_connection *c) {
    gl_flow *flow = &c->in;
    uint8_t type = flow->header[TYPE];
    gl_gate_stream *stream = find_stream(c, id_of(flow));
    if (c->opening && !flow->in_headers) {
        /* In HPACK this is a literal that no table keeps, so the client's state is untouched. */
        char field[64];
        int size = snprintf(field, sizeof field, "%c%c%s%c%0*" PRIx64, 0, (int)strlen(KEY_HEADER),
                            KEY_HEADER, KEY_DIGITS, KEY_DIGITS, c->opening);
        put_frame(flow, CONTINUATION, END_HEADERS, c->last_id, field, (uint8_t)size);
        c->opening = 0;
        c->waits = gl_must_wait(c);
    }
    if (type == RST_STREAM)
        close_stream(stream);
    else if (stream && type <= HEADERS && flow->header[FLAGS] & END_STREAM)
        end_arrivals(stream);
    flow->header_size = 0;
    flow->has_begun = true;
}

ssize_t gl_frames_from_client(gl_connection *c, const uint8_t *bytes, size_t size) {
    gl_flow *flow = &c->in;
    const uint8_t *first = bytes;
    while (size > 0 && !c->waits) {
        if (flow->left == 0 && gather_header(flow, &bytes, &size) && !begin_client_frame(c))
            return -1;
        bool in_frame = flow->header_size == GL_FRAME_HEADER_BYTES;
        size_t passing = GL_MIN(size, flow->left);
        gl_gate_stream *stream =
            in_frame && flow->header[TYPE] == DATA ? find_stream(c, id_of(flow)) : NULL;
        if (stream)
            follow_messages(stream, bytes, passing);
        put(flow, bytes, passing);
        bytes += passing;
        size -= passing;
        flow->left -= passing;
        if (in_frame && flow->left == 0)
            end_client_frame(c);
    }
    return bytes - first;
}

static void put_goaway_if_wanted(gl_connection *c) {
    gl_flow *flow = &c->out;
    uint32_t id = c->goaway_wanted;
    if (id >= c->goaway || !flow->has_begun || flow->left > 0 || flow->in_headers)
        return;
    uint8_t no_error[8] = {id >> 24, id >> 16, id >> 8, id};
    put_frame(flow, GOAWAY, 0, 0, no_error, sizeof no_error);
    c->goaway = id;
}

void gl_frames_from_server(gl_connection *c, const uint8_t *bytes, size_t size) {
    gl_flow *flow = &c->out;
    for (put_goaway_if_wanted(c); size > 0; put_goaway_if_wanted(c)) {
        bool is_new = flow->left == 0;
        if (is_new && !gather_header(flow, &bytes, &size))
            break;
        uint8_t type = flow->header[TYPE];
        size_t passing = GL_MIN(size, flow->left);
        /* No GOAWAY may name a later stream than the one before it. */
        if (type != GOAWAY || c->goaway >= GL_LAST_STREAM_ID) {
            put(flow, flow->header, is_new ? sizeof flow->header : 0);
            put(flow, bytes, passing);
        }
        bytes += passing;
        size -= passing;
        flow->left -= passing;
        if (flow->left > 0)
            break;
        if (type == RST_STREAM || (type <= HEADERS && flow->header[FLAGS] & END_STREAM))
            close_stream(find_stream(c, id_of(flow)));
        flow->header_size = 0;
        flow->has_begun = true;
    }
}

/* ---- A call's view of its stream. */

gl_gate_stream *gl_gate_claim(gl_gate *gate, const grpc_metadata_array *headers) {
    char digits[KEY_DIGITS + 1] = "";
    for (const grpc_metadata *h = headers->metadata; h < headers->metadata + headers->count; h++)
        if (grpc_slice_str_cmp(h->key, KEY_HEADER) == 0 &&
            GRPC_SLICE_LENGTH(h->value) == KEY_DIGITS)
            memcpy(digits, GRPC_SLICE_START_PTR(h->value), KEY_DIGITS);
    gl_gate_stream wanted = {.key = strtoull(digits, NULL, 16)};
    pthread_mutex_lock(&gate->lock);
    gl_gate_stream **found = tfind(&wanted, &gate->streams_by_key, by_key);
    gl_gate_stream *stream = found && !(*found)->claimed ? *found : NULL;
    if (stream)
        stream->claimed = true;
    pthread_mutex_unlock(&gate->lock);
    return stream;
}

void gl_gate_release(gl_gate_stream *stream) {
    if (!stream)
        return;
    gl_gate *gate = stream->gate;
    pthread_mutex_lock(&gate->lock);
    stream->claimed = false;
    if (stream->connection)
        close_stream(stream);
    else
        free_if_unused(stream);
    pthread_mutex_unlock(&gate->lock);
}

gl_arrivals gl_gate_await(gl_gate_stream *stream, uint64_t messages, double until) {
    struct timespec limit = gl_rpc_timespec(until);
    pthread_mutex_lock(&stream->gate->lock);
    while (stream->arrivals.messages <= messages && !stream->arrivals.ended &&
           pthread_cond_clockwait(&stream->changed, &stream->gate->lock, CLOCK_MONOTONIC, &limit) ==
               0)
        continue;
    gl_arrivals arrivals = stream->arrivals;
    arrivals.connection_bytes = stream->connection ? stream->connection->bytes : 0;
    pthread_mutex_unlock(&stream->gate->lock);
    return arrivals;
}

void gl_gate_interrupt(gl_gate_stream *stream) {
    pthread_mutex_lock(&stream->gate->lock);
    end_arrivals(stream);
    pthread_mutex_unlock(&stream->gate->lock);
}

bool gl_gate_certificate(gl_gate_stream *stream, gl_shown_credentials *shown) {
    pthread_mutex_lock(&stream->gate->lock);
    gl_connection *c = stream->connection;
    if (c && c->tls && !c->certificate_is_checked) {
        c->has_certificate = gl_credentials_trust(stream->gate->tls, c->tls, &c->shown);
        c->certificate_is_checked = true;
    }
    bool has = c && c->has_certificate;
    if (has)
        *shown = c->shown;
    pthread_mutex_unlock(&stream->gate->lock);
    return has;
}

void gl_gate_admit(gl_gate_stream *stream) {
    pthread_mutex_lock(&stream->gate->lock);
    if (stream->connection)
        stream->connection->admitted = true;
    pthread_mutex_unlock(&stream->gate->lock);
}

void gl_gate_set_idle(gl_gate_stream *stream, bool idle) {
    stream->idle_since = idle ? gl_seconds() : 0;
}

double gl_gate_idle_since(const gl_gate_stream *stream) {
    return stream->idle_since;
}
