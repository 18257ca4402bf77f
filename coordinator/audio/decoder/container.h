/* container.h: FFmpeg's demuxer on one file, and the checks for loss that FFmpeg does not make. */
#ifndef GL_COORDINATOR_AUDIO_DECODER_CONTAINER_H
#define GL_COORDINATOR_AUDIO_DECODER_CONTAINER_H
#include "base/status.h"
#include "coordinator/audio/decoder/part.h"

typedef struct {
    gl_part part;
    int64_t position;
    int64_t known_end; /* the bytes before this belong to the file, by its header or its packets */
    int64_t last_packet; /* where the latest one that was decoded starts */
    const gl_container_kind *kind;
    AVIOContext *io;
    AVFormatContext *format;
    AVStream *stream; /* the sound track */
    const AVCodec *codec;
    unsigned audio_tracks;
    double promised;        /* its seconds by the header, or 0 */
    int64_t promised_bytes; /* its size by an index, or 0 */
    double origin;          /* the time stamp, in seconds, at which a player starts */
    bool is_rare;           /* FFmpeg would refuse or misread it, so libsndfile reads it */
    bool has_header;        /* FFmpeg has read the header, so any later error is about the sound */
    bool is_damaged;        /* the demuxer has passed over something since the header */
    char log_message[160];  /* FFmpeg's latest error message, or empty */
} gl_container;

/* Opens the first file in `rest`, whose extent is then in `part`. One is open at a time. It must be
 * closed even if this fails. */
gl_status gl_container_open(gl_container *container, gl_part rest, gl_error *err);
/* Call it for each packet that decodes without an error. */
void gl_container_note_decoded(gl_container *container, const AVPacket *packet);
/* Call it after the last packet. It fails if what follows `known_end` is sound that was not read.
 */
gl_status gl_container_check_leftover(gl_container *container, gl_error *err);
void gl_container_close(gl_container *container);
/* Says why a call of FFmpeg's gave `code`, when `seconds` had been decoded. */
gl_status gl_container_fail(const gl_container *container, int code, double seconds, gl_error *err);

#endif
