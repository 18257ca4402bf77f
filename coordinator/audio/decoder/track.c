/* FFmpeg is designed to play on past damage. Here a file fails instead, whenever words could be
 * lost. */
#include "coordinator/audio/decoder/track.h"

#include <libavcodec/avcodec.h>

#include "base/memory.h"
#include "base/vector_clones.h"
#include "coordinator/audio/decoder/container.h"
#include "coordinator/audio/decoder/rare.h"

/* Time stamps, and the lengths that lossy encoders give, are no more exact than this. */
static const double SLACK_SECONDS = 0.125;
/* A length may include this many samples that an encoder added: MP3's delay and padding, or the
 * rest of another codec's last packet. */
enum { MP3_PADDING = 2304, LAST_PACKET = 4096 };
/* A broadcast's clock that jumps by more seconds than this has been set anew. */
enum { LONGEST_BROADCAST_GAP = 10 };
/* Up to this many bytes among MP3 frames may be a tag, or a glitch of a broadcast. */
enum { MOST_MP3_JUNK = 1024 };
/* An AMR frame as short as this marks a pause, which FFmpeg's decoders do not read. */
enum { AMR_PAUSE_BYTES = 7, AMR_FRAMES_PER_SECOND = 50 };
/* A program that cannot seek back to its header may write it once more at the end. */
enum { LEAST_FILE_BYTES = 64 };

typedef struct {
    gl_container file;
    gl_sound *sound;
    AVCodecContext *decoder;
    AVPacket *packet;
    AVFrame *frame;
    double seconds; /* given to `sound` */
    int64_t bytes;  /* of all packets */
    int fault;      /* of the packets since the last good one, or 0 */
    int64_t junk;   /* their bytes */
} track;

/* Mono and stereo have loops of their own, since a constant stride vectorises. */
#define CONVERT(type, zero, scale)                                                                 \
    do {                                                                                           \
        const type *in = (const type *)plane + first;                                              \
        for (size_t i = 0; stride == 1 && i < count; i++)                                          \
            out[i] = ((float)in[i] - (zero)) * (scale);                                            \
        for (size_t i = 0; stride == 2 && i < count; i++)                                          \
            out[i] = ((float)in[2 * i] - (zero)) * (scale);                                        \
        for (size_t i = 0; stride > 2 && i < count; i++)                                           \
            out[i] = ((float)in[stride * i] - (zero)) * (scale);                                   \
    } while (0)

GL_WIDEST_VECTORS static void convert(enum AVSampleFormat format, const void *restrict plane,
                                      size_t first, size_t stride, size_t count,
                                      float *restrict out) {
    if (format == AV_SAMPLE_FMT_U8)
        CONVERT(uint8_t, 128, 0x1p-7F);
    else if (format == AV_SAMPLE_FMT_S16)
        CONVERT(int16_t, 0, 0x1p-15F);
    else if (format == AV_SAMPLE_FMT_S32)
        CONVERT(int32_t, 0, 0x1p-31F);
    else if (format == AV_SAMPLE_FMT_FLT)
        CONVERT(float, 0, 1);
    else
        CONVERT(double, 0, 1);
}

static void read_channel(const void *source, uint32_t channel, size_t first, size_t count,
                         float *out) {
    const AVFrame *frame = source;
    enum AVSampleFormat format = av_get_packed_sample_fmt(frame->format);
    size_t channels = (size_t)frame->ch_layout.nb_channels;
    if (av_sample_fmt_is_planar(frame->format))
        convert(format, frame->extended_data[channel], first, 1, count, out);
    else
        convert(format, frame->data[0], first * channels + channel, channels, count, out);
}

/* With no frame, it adds silence. */
static gl_status add(track *t, const AVFrame *frame, int rate, int channels, size_t count,
                     gl_error *err) {
    GL_TRY(gl_sound_add(t->sound, (uint32_t)rate, (uint32_t)channels, count,
                        frame ? read_channel : NULL, frame, err));
    /* A header's length may include padding, so only the samples can show that a file just fits. */
    double left = t->file.promised - (double)count / rate;
    if (t->seconds == 0 && gl_sound_expect(t->sound, left - 1, err) != GL_OK)
        return gl_sound_expect(t->sound, left, err);
    t->seconds += (double)count / rate;
    return GL_OK;
}

/* Gaps become silence, so that subtitles keep time with the picture. */
static gl_status add_frame(track *t, gl_error *err) {
    const AVFrame *frame = t->frame;
    int rate = frame->sample_rate, channels = frame->ch_layout.nb_channels;
    if (t->file.kind->has_timeline && frame->pts != AV_NOPTS_VALUE) {
        double time = (double)frame->pts * av_q2d(t->file.stream->time_base) - t->file.origin;
        double gap = time - t->seconds;
        const AVFormatContext *format = t->file.format;
        bool was_reset = gap < -SLACK_SECONDS || (gap > LONGEST_BROADCAST_GAP &&
                                                  (format->iformat->flags & AVFMT_TS_DISCONT));
        if (was_reset || (t->seconds == 0 && format->nb_streams == 1))
            t->file.origin += gap;
        else if (gap > SLACK_SECONDS)
            GL_TRY(add(t, NULL, rate, channels, (size_t)fmin(gap * rate, 0x1p50), err));
    }
    return add(t, frame, rate, channels, (size_t)frame->nb_samples, err);
}

static bool is_mp3(const track *t) {
    return strcmp(t->file.kind->demuxer, "mp3") == 0 || t->decoder->codec_id == AV_CODEC_ID_MP3;
}

static bool has_all_promised(const track *t) {
    const AVCodecContext *decoder = t->decoder;
    bool is_exact = decoder->codec_id == AV_CODEC_ID_FLAC ||
                    av_get_exact_bits_per_sample(decoder->codec_id) >= 8;
    double rate = GL_MAX(decoder->sample_rate, 1);
    double slack =
        is_exact ? 0.5 / rate : fmax(SLACK_SECONDS + MP3_PADDING / rate, LAST_PACKET / rate);
    return t->seconds + slack >= t->file.promised;
}

/* Bad packets are damage if sound follows them. At the end they may be tags. */
static gl_status check_skipped(track *t, gl_error *err) {
    bool is_past_end = t->file.promised > 0 && has_all_promised(t);
    double most_junk = fmax(MOST_MP3_JUNK, SLACK_SECONDS * (double)t->decoder->bit_rate / CHAR_BIT);
    if (t->fault && !(is_mp3(t) && ((double)t->junk <= most_junk || is_past_end)))
        return gl_container_fail(&t->file, t->fault, t->seconds, err);
    t->fault = 0;
    t->junk = 0;
    return GL_OK;
}

/* A NULL packet marks the end, and brings out what the decoder still holds. */
static gl_status decode_packet(track *t, const AVPacket *packet, gl_error *err) {
    AVCodecContext *decoder = t->decoder;
    bool is_amr =
        decoder->codec_id == AV_CODEC_ID_AMR_NB || decoder->codec_id == AV_CODEC_ID_AMR_WB;
    if (packet && is_amr && packet->size <= AMR_PAUSE_BYTES)
        return add(t, NULL, decoder->sample_rate, 1, decoder->sample_rate / AMR_FRAMES_PER_SECOND,
                   err);
    /* The MP3 decoder skips zeros without a word. */
    for (int i = 0; packet && i < packet->size && packet->data[i] == 0 && is_mp3(t); i++) {
        t->fault = AVERROR_INVALIDDATA;
        t->junk++;
    }
    int code = avcodec_send_packet(decoder, packet);
    while (code >= 0 && (code = avcodec_receive_frame(decoder, t->frame)) >= 0) {
        GL_TRY(check_skipped(t, err));
        GL_TRY(add_frame(t, err));
    }
    if (code != AVERROR(EAGAIN) && code != AVERROR_EOF) {
        t->fault = code;
        t->junk += packet ? packet->size : 0;
    } else if (packet) {
        gl_container_note_decoded(&t->file, packet);
    }
    return GL_OK;
}

static gl_status check_end(const track *t, gl_error *err) {
    const gl_container *file = &t->file;
    if (!has_all_promised(t))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "the %s file is cut short or damaged: it has %.2f s of the %.2f s in its "
                       "header",
                       file->kind->name, t->seconds, file->promised);
    if (t->bytes + MOST_MP3_JUNK < file->promised_bytes)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "the %s file lacks sound that its index lists: it is damaged, or refers to "
                       "another file",
                       file->kind->name);
    /* These formats may end in a tag, or in part of a frame where a stream was stopped. */
    bool may_trail = t->seconds > 0 && !file->kind->has_whole_packets &&
                     (file->promised > 0 || t->junk <= MOST_MP3_JUNK || is_mp3(t));
    return t->fault && !may_trail ? gl_container_fail(file, t->fault, t->seconds, err) : GL_OK;
}

static int open_decoder(track *t) {
    AVCodecContext *decoder = t->decoder = avcodec_alloc_context3(t->file.codec);
    t->packet = av_packet_alloc();
    t->frame = av_frame_alloc();
    if (!decoder || !t->packet || !t->frame)
        return AVERROR(ENOMEM);
    int code = avcodec_parameters_to_context(decoder, t->file.stream->codecpar);
    decoder->pkt_timebase = t->file.stream->time_base;
    decoder->thread_count = 1;
    /* Lossy encoders bend their formats' rules, and some write wrong checksums. */
    if (avcodec_descriptor_get(decoder->codec_id)->props & AV_CODEC_PROP_LOSSLESS)
        decoder->err_recognition = AV_EF_CRCCHECK | AV_EF_EXPLODE;
    return code < 0 ? code : avcodec_open2(decoder, t->file.codec, NULL);
}

static gl_status decode(track *t, gl_part rest, gl_error *err) {
    gl_container *file = &t->file;
    GL_TRY(gl_container_open(file, rest, err));
    if (file->is_rare)
        return gl_rare_decode(file->part, file->kind->name, t->sound, err);
    int code = open_decoder(t);
    while (code >= 0 && (code = av_read_frame(file->format, t->packet)) >= 0 && !file->is_damaged) {
        if (t->packet->stream_index == file->stream->index && t->packet->size > 0) {
            t->bytes += t->packet->size;
            GL_TRY(decode_packet(t, t->packet, err));
        }
        av_packet_unref(t->packet);
    }
    if (code != AVERROR_EOF || file->is_damaged || !avcodec_is_open(t->decoder))
        return gl_container_fail(file, code < 0 ? code : AVERROR_INVALIDDATA, t->seconds, err);
    GL_TRY(decode_packet(t, NULL, err));
    GL_TRY(gl_container_check_leftover(file, err));
    return check_end(t, err);
}

/* Decodes the first file in `rest`, and leaves the others there. */
static gl_status decode_next(gl_part *rest, gl_sound *sound, gl_error *err) {
    track t = {.sound = sound};
    gl_status status = decode(&t, *rest, err);
    av_frame_free(&t.frame);
    av_packet_free(&t.packet);
    avcodec_free_context(&t.decoder);
    gl_container_close(&t.file);
    *rest =
        gl_part_skip_tags((gl_part){rest->start + t.file.part.size, rest->size - t.file.part.size});
    return status;
}

gl_status gl_track_decode(uint64_t size, gl_sound *sound, gl_error *err) {
    gl_part whole = {0, (int64_t)size}, rest = gl_part_skip_tags(whole);
    rest = rest.size > 0 ? rest : whole; /* tags alone are for FFmpeg to refuse */
    GL_TRY(decode_next(&rest, sound, err));
    for (int number = 2; rest.size >= LEAST_FILE_BYTES; number++)
        if (decode_next(&rest, sound, err) != GL_OK)
            return gl_fail_within(err, "joined file %d", number);
    return GL_OK;
}
