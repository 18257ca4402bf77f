/* decoder_protocol.h: what the coordinator and a gramline-decode process say over their socket.
 * The coordinator starts a recording by sending a gl_decoder_request. After that the
 * decoder speaks first. It fetches only the bytes that it needs, so it never holds a whole file. */
#ifndef GL_COORDINATOR_AUDIO_DECODER_PROTOCOL_H
#define GL_COORDINATOR_AUDIO_DECODER_PROTOCOL_H
#include <stdint.h>

#include "base/status.h"
#include "coordinator/audio/samples.h"

/* These are the bytes that a decoder may allocate, and the most samples in one message. */
enum { GL_DECODER_MEMORY = 256 << 20, GL_DECODER_SAMPLES = 16384 };

typedef struct {
    uint64_t bytes;
    double most_seconds;
} gl_decoder_request;

typedef enum {
    GL_DECODER_READY = 1,   /* once, when it has started */
    GL_DECODER_WANTS_BYTES, /* it gets `count` bytes from `offset` in the recording */
    GL_DECODER_HAS_SAMPLES, /* `count` floats follow, and at most GL_DECODER_SAMPLES */
    GL_DECODER_DONE,        /* a gl_decoder_result follows */
} gl_decoder_kind;

typedef struct {
    uint32_t kind, count;
    uint64_t offset;
} gl_decoder_message;

typedef struct {
    gl_audio_times times;
    gl_error error;
} gl_decoder_result;

#endif
