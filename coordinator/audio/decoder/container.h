/* container.h: FFmpeg's demuxers on the link's current file, held to the formats named here. */
#ifndef GL_COORDINATOR_AUDIO_DECODER_CONTAINER_H
#define GL_COORDINATOR_AUDIO_DECODER_CONTAINER_H
#include <libavformat/avformat.h>
#include <stdbool.h>

#include "base/status.h"

typedef struct {
    const char *demuxer, *name;
    bool counts_samples;    /* a length in its header is exact, but for an encoder's padding */
    bool has_whole_packets; /* part of one shows that it was cut */
    bool has_timeline;      /* its sound may start late, or have gaps */
} gl_container_kind;

/* The caller sets the size, and zeroes the rest. */
typedef struct {
    int64_t size, position;
    const gl_container_kind *kind;
    AVIOContext *io;
    AVFormatContext *format;
    AVStream *stream; /* the sound track */
    const AVCodec *codec;
    double promised;        /* its seconds by the header, or 0 */
    int64_t promised_bytes; /* its size by an index, or 0 */
    double origin;          /* the time stamp, in seconds, at which a player starts */
    bool is_rare;           /* FFmpeg would refuse or misread it, so it is for rare.h */
    bool has_header;
    bool is_damaged;     /* the demuxer has passed over something since the header */
    char complaint[160]; /* FFmpeg's latest error message, or empty */
} gl_container;

/* One is open at a time. It must be closed even if this fails. */
gl_status gl_container_open(gl_container *container, gl_error *err);
void gl_container_close(gl_container *container);
/* Says why a call of FFmpeg's gave `code`, when `seconds` had been decoded. */
gl_status gl_container_fail(const gl_container *container, int code, double seconds, gl_error *err);

#endif
