/* formats.h: the containers and codecs that FFmpeg is allowed to read. */
#ifndef GL_COORDINATOR_AUDIO_DECODER_FORMATS_H
#define GL_COORDINATOR_AUDIO_DECODER_FORMATS_H
#include <libavcodec/avcodec.h>
#include <libavformat/avformat.h>
#include <stdbool.h>

typedef struct {
    const char *demuxer, *name;
    bool counts_samples;    /* a length in its header is exact, but for an encoder's padding */
    bool has_whole_packets; /* part of one shows that it was cut */
    bool has_timeline;      /* its sound may start late, or have gaps */
    bool is_stream;         /* it has no header, and a tag within it starts no new file */
} gl_container_kind;

/* FFmpeg's names of the decoders, with commas between them. */
extern const char GL_AUDIO_DECODERS[];

/* Each returns NULL for one that is not allowed. `demuxer` may be NULL. */
const gl_container_kind *gl_container_kind_of(const AVInputFormat *demuxer);
const AVCodec *gl_audio_decoder_of(enum AVCodecID id);

#endif
