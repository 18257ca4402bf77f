#include "coordinator/audio/decoder/container.h"

#include <errno.h>
#include <libavcodec/avcodec.h>
#include <libavutil/avstring.h>
#include <libavutil/intreadwrite.h>
#include <libavutil/opt.h>

#include "base/memory.h"
#include "coordinator/audio/decoder/link.h"

/* Playlists and other formats that name further files are not among these. */
static const gl_container_kind KINDS[] = {
    {"wav", "WAV", .counts_samples = true},
    {"aiff", "AIFF", .counts_samples = true},
    {"caf", "CAF", .counts_samples = true},
    {"flac", "FLAC", .counts_samples = true},
    {"mp3", "MP3", .counts_samples = true},
    {.demuxer = "ogg", "Ogg"},
    {"ac3", "AC-3", .has_whole_packets = true},
    {"eac3", "E-AC-3", .has_whole_packets = true},
    {"amr", "AMR", .has_whole_packets = true},
    {"aac", "AAC", .has_whole_packets = true},
    {"mov", "MP4", .has_whole_packets = true, .has_timeline = true},
    {"matroska", "WebM or Matroska", .has_whole_packets = true, .has_timeline = true},
    {"avi", "AVI", .has_whole_packets = true, .has_timeline = true},
    {"asf", "Windows Media", .has_whole_packets = true, .has_timeline = true},
    {"flv", "FLV", .has_whole_packets = true, .has_timeline = true},
    {"mpegts", "MPEG-TS", .has_timeline = true},
    {"mpeg", "MPEG-PS", .has_timeline = true},
};

static const char DECODERS[] =
    "pcm_u8,pcm_s8,pcm_s16le,pcm_s16be,pcm_s24le,pcm_s24be,pcm_s32le,pcm_s32be,pcm_f32le,pcm_f32be,"
    "pcm_f64le,pcm_f64be,pcm_alaw,pcm_mulaw,pcm_bluray,pcm_dvd,adpcm_ima_wav,adpcm_ima_qt,adpcm_ms,"
    "g722,g726,g726le,gsm,gsm_ms,flac,alac,mp1float,mp2float,mp3float,aac,aac_latm,opus,"
    "vorbis,speex,amrnb,amrwb,ac3,eac3,dca,truehd,wmav1,wmav2,wmapro,wmavoice,wmalossless";

enum { BUFFER_BYTES = 1 << 16, MOST_STREAMS = 256, PROBE_BYTES = 16384 };
enum { CHUNK_HEADER = 8, LEAST_SURPLUS = 4096, WAV_NMS_ADPCM = 0x38, WAV_G721 = 0x40 };
/* Programs that write to a pipe give a size of 0, or one from about here up. */
enum { LEAST_UNKNOWN_SIZE = 0x7F000000 };

static gl_container *current;

/* FFmpeg's log is the only place where it names a cause, or says that it has skipped damage. */
static void note_complaint(void *source, int level, const char *format, va_list arguments) {
    bool is_cut = current && current->kind && current->kind->has_whole_packets &&
                  av_strstart(format, "Packet corrupt", NULL);
    if (!current || current->is_damaged || (level > AV_LOG_ERROR && !is_cut))
        return;
    vsnprintf(current->complaint, sizeof current->complaint, format, arguments);
    current->complaint[strcspn(current->complaint, "\n")] = '\0';
    current->is_damaged = current->has_header && source == current->format;
}

gl_status gl_container_fail(const gl_container *c, int code, double seconds, gl_error *err) {
    if (code == AVERROR(ENOMEM))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "the %s file needs more than the %d MiB of memory that a decoder has",
                       c->kind->name, GL_DECODER_MEMORY >> 20);
    char meaning[AV_ERROR_MAX_STRING_SIZE];
    const char *cause = *c->complaint                                     ? c->complaint
                        : av_strerror(code, meaning, sizeof meaning) == 0 ? meaning
                                                                          : "invalid data";
    if (seconds == 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "the %s file cannot be read: %s", c->kind->name,
                       cause);
    return gl_fail(err, GL_INVALID_ARGUMENT, "the %s file is cut short or damaged after %.2f s: %s",
                   c->kind->name, seconds, cause);
}

static int read_bytes(void *context, uint8_t *out, int most) {
    gl_container *c = context;
    int64_t count = GL_MIN(most, c->size - c->position);
    if (count <= 0)
        return AVERROR_EOF;
    gl_link_fetch((uint64_t)c->position, out, (uint32_t)count);
    c->position += count;
    return (int)count;
}

/* FFmpeg turns other kinds of seek into these two. */
static int64_t seek(void *context, int64_t offset, int whence) {
    gl_container *c = context;
    if (whence == AVSEEK_SIZE)
        return c->size;
    return whence == SEEK_SET && offset >= 0 ? c->position = offset : AVERROR(EINVAL);
}

static int refuse_to_open(AVFormatContext *format, AVIOContext **io, const char *url, int flags,
                          AVDictionary **options) {
    (void)format, (void)io, (void)url, (void)flags, (void)options;
    return AVERROR(EPERM);
}

static gl_status open_demuxer(gl_container *c, gl_error *err) {
    const AVInputFormat *demuxer = NULL;
    int score = av_probe_input_buffer2(c->io, &demuxer, "", NULL, 0, 0);
    for (size_t i = 0; score >= 0 && i < GL_COUNT(KINDS); i++)
        if (av_match_name(KINDS[i].demuxer, demuxer->name))
            c->kind = &KINDS[i];
    if (!c->kind)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "this is a file of %s format; the formats that can be read are WAV, FLAC, "
                       "Ogg, MP3, AIFF, M4A, MP4, WebM and others that hold their own sound",
                       score > AVPROBE_SCORE_RETRY ? demuxer->name : "unknown");
    c->format->pb = c->io;
    c->format->io_open = refuse_to_open;
    c->format->max_streams = MOST_STREAMS;
    av_opt_set(c->format, "protocol_whitelist", "", 0);
    av_opt_set(c->format, "codec_whitelist", DECODERS, 0);
    if (!c->kind->has_timeline) /* or it would search plain samples for other codecs */
        c->format->max_probe_packets = 1;
    errno = 0;
    int code = avformat_open_input(&c->format, "", demuxer, NULL);
    if (errno == ENOMEM) /* a demuxer may go on with an empty index */
        code = AVERROR(ENOMEM);
    c->has_header = true; /* what it could read past so far is tags and pictures */
    if (code >= 0 && c->kind->has_timeline &&
        (c->format->nb_streams != 1 || (c->format->ctx_flags & AVFMTCTX_NOHEADER))) {
        code = avformat_find_stream_info(c->format, NULL);
        if (c->format->start_time != AV_NOPTS_VALUE)
            c->origin = (double)c->format->start_time / AV_TIME_BASE;
    }
    return code < 0 ? gl_container_fail(c, code, 0, err) : GL_OK;
}

static const AVCodec *find_codec(enum AVCodecID id) {
    void *place = NULL;
    for (const AVCodec *codec; (codec = av_codec_iterate(&place));)
        if (codec->id == id && av_codec_is_decoder(codec) && av_match_name(codec->name, DECODERS))
            return codec;
    return NULL;
}

/* As a player does, it takes the default track, or else the first. */
static gl_status choose_track(gl_container *c, gl_error *err) {
    int best = 0;
    for (unsigned i = 0; i < c->format->nb_streams; i++) {
        AVStream *stream = c->format->streams[i];
        stream->discard = AVDISCARD_ALL;
        if (stream->codecpar->codec_type != AVMEDIA_TYPE_AUDIO)
            continue;
        const AVCodec *codec = find_codec(stream->codecpar->codec_id);
        int rank = !codec ? 1 : stream->disposition & AV_DISPOSITION_DEFAULT ? 3 : 2;
        if (rank > best) {
            best = rank;
            c->stream = stream;
            c->codec = codec;
        }
    }
    if (!c->stream)
        return gl_fail(err, GL_INVALID_ARGUMENT, "the %s file has no audio track", c->kind->name);
    if (!c->codec)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "the %s file's audio has a codec that cannot be read: %s (tag 0x%X)",
                       c->kind->name, avcodec_get_name(c->stream->codecpar->codec_id),
                       c->stream->codecpar->codec_tag);
    c->stream->discard = AVDISCARD_DEFAULT;
    return GL_OK;
}

static bool is(const gl_container *c, const char *demuxer) {
    return strcmp(c->kind->demuxer, demuxer) == 0;
}

static gl_status cut_short(const gl_container *c, int64_t needed, gl_error *err) {
    return gl_fail(err, GL_INVALID_ARGUMENT,
                   "the %s file is cut short: it has %" PRId64
                   " bytes, but its header needs %" PRId64,
                   c->kind->name, c->size, needed);
}

/* A recorder that was stopped abruptly leaves samples past those that its header counts. */
static gl_status read_surplus(gl_container *c, int64_t from, gl_error *err) {
    unsigned char bytes[PROBE_BYTES + AVPROBE_PADDING_SIZE] = {0};
    AVProbeData probe = {"", bytes, (int)GL_MIN(c->size - from, PROBE_BYTES), NULL};
    gl_link_fetch((uint64_t)from, bytes, (uint32_t)probe.buf_size);
    const AVInputFormat *other = av_probe_input_format2(&probe, 1, &(int){AVPROBE_SCORE_EXTENSION});
    if (other)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "the WAV file is joined to one of %s format; send them apart", other->name);
    if (memcmp(bytes, "ID3", 3) != 0 && memcmp(bytes, "APETAGEX", 8) != 0)
        av_opt_set_int(c->format->priv_data, "ignore_length", 1, 0);
    return GL_OK;
}

static int64_t size_at(int64_t offset, bool is_big_endian) {
    uint8_t bytes[4];
    gl_link_fetch((uint64_t)offset, bytes, sizeof bytes);
    return is_big_endian ? AV_RB32(bytes) : AV_RL32(bytes);
}

/* FFmpeg reads as much of a WAV file as both the header and the file have, and says nothing. */
static gl_status check_wav(gl_container *c, gl_error *err) {
    char mark[4];
    gl_link_fetch(0, mark, sizeof mark);
    unsigned tag = c->stream->codecpar->codec_tag;
    bool is_big_endian = mark[3] == 'X', is_rf64 = mark[3] == '4';
    c->is_rare = is_big_endian || tag == WAV_NMS_ADPCM || tag == WAV_G721;
    int64_t start = avio_tell(c->io), size = size_at(start - 4, is_big_endian);
    bool is_unknown = is_rf64 ? c->promised == 0 : size == 0 || size >= LEAST_UNKNOWN_SIZE;
    /* Writers disagree about how compressed samples are counted. */
    if (is_unknown || !av_strstart(c->codec->name, "pcm_", NULL))
        c->promised = 0;
    av_opt_set_int(c->format->priv_data, "ignore_length", is_unknown, 0);
    if (is_unknown || is_rf64)
        return GL_OK;
    if (start + size > c->size + GL_MIN(start, size / 2)) /* some writers count the header in */
        return cut_short(c, start + size, err);
    int64_t riff_end = CHUNK_HEADER + size_at(4, is_big_endian),
            end = GL_MAX(start + size, riff_end);
    return c->size - end > LEAST_SURPLUS ? read_surplus(c, end, err) : GL_OK;
}

/* This is for AIFF, and for the big-endian WAV files that FFmpeg cannot open. */
static gl_status check_form(gl_container *c, gl_error *err) {
    int64_t size = size_at(4, true);
    if (size >= LEAST_UNKNOWN_SIZE)
        c->promised = 0;
    return size < LEAST_UNKNOWN_SIZE && size > c->size ? cut_short(c, CHUNK_HEADER + size, err)
                                                       : GL_OK;
}

/* FFmpeg says nothing of packets that lie past the end of the file, in another file, or in a
 * damaged chunk of an AVI file. */
static gl_status check_index(gl_container *c, gl_error *err) {
    int64_t needed = is(c, "avi") && size_at(4, false) < LEAST_UNKNOWN_SIZE ? size_at(4, false) : 0;
    for (int i = 0; i < avformat_index_get_entries_count(c->stream); i++) {
        const AVIndexEntry *entry = avformat_index_get_entry(c->stream, i);
        c->promised_bytes += entry->size;
        needed = GL_MAX(needed, av_sat_add64(entry->pos, entry->size));
    }
    return needed > c->size ? cut_short(c, needed, err) : GL_OK;
}

gl_status gl_container_open(gl_container *c, gl_error *err) {
    current = c;
    av_log_set_callback(note_complaint);
    c->io = avio_alloc_context(av_malloc(BUFFER_BYTES), BUFFER_BYTES, 0, c, read_bytes, NULL, seek);
    c->format = avformat_alloc_context();
    gl_status status = open_demuxer(c, err);
    if (status == GL_OK)
        status = choose_track(c, err);
    if (!c->kind)
        return status;
    bool is_aiff = is(c, "aiff");
    c->is_rare = status == GL_OK
                     ? is_aiff && c->codec->id == AV_CODEC_ID_GSM
                     : is_aiff || (is(c, "wav") && size_at(0, true) == MKBETAG('R', 'I', 'F', 'X'));
    if (c->is_rare)
        return check_form(c, err);
    GL_TRY(status);
    int64_t length =
        is(c, "caf") && c->stream->duration <= 0 ? c->stream->nb_frames : c->stream->duration;
    if (c->kind->counts_samples && length > 0)
        c->promised = (double)length * av_q2d(c->stream->time_base);
    if (is(c, "mov") || is(c, "avi"))
        return check_index(c, err);
    return is_aiff ? check_form(c, err) : is(c, "wav") ? check_wav(c, err) : GL_OK;
}

void gl_container_close(gl_container *c) {
    if (c->format && !c->format->iformat)
        avformat_free_context(c->format);
    else
        avformat_close_input(&c->format);
    av_freep(&c->io->buffer);
    avio_context_free(&c->io);
    current = NULL;
}
