#include "coordinator/audio/decoder/container.h"

#include <errno.h>
#include <libavutil/avstring.h>
#include <libavutil/opt.h>

#include "base/memory.h"
#include "coordinator/audio/decoder_protocol.h"

enum { BUFFER_BYTES = 1 << 16, MOST_STREAMS = 256 };
enum {
    CHUNK_HEADER = 8,
    OGG_HEADER = 27,
    LEAST_SURPLUS = 4096,
    WAV_NMS_ADPCM = 0x38,
    WAV_G721 = 0x40
};
/* Programs that write to a pipe give a size of 0, or one from about here up. */
enum { LEAST_UNKNOWN_SIZE = 0x7F000000 };

/* FFmpeg's log callback has no context of ours, so it finds the open container here. */
static gl_container *current;

/* FFmpeg's log is the only place where it names a cause, or says that it has skipped damage. */
static void note_log_message(void *source, int level, const char *format, va_list arguments) {
    bool is_cut = current && current->kind && current->kind->has_whole_packets &&
                  av_strstart(format, "Packet corrupt", NULL);
    if (!current || current->is_damaged || (level > AV_LOG_ERROR && !is_cut))
        return;
    vsnprintf(current->log_message, sizeof current->log_message, format, arguments);
    current->log_message[strcspn(current->log_message, "\n")] = '\0';
    current->is_damaged = current->has_header && source == current->format;
}

gl_status gl_container_fail(const gl_container *c, int code, double seconds, gl_error *err) {
    if (code == AVERROR(ENOMEM))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "the %s file needs more than the %d MiB of memory that a decoder has",
                       c->kind->name, GL_DECODER_MEMORY >> 20);
    char meaning[AV_ERROR_MAX_STRING_SIZE];
    const char *cause = *c->log_message                                   ? c->log_message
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
    int64_t count = GL_MIN(most, c->part.size - c->position);
    if (count <= 0)
        return AVERROR_EOF;
    gl_part_read(c->part, c->position, out, (int)count);
    c->position += count;
    return (int)count;
}

/* FFmpeg turns other kinds of seek into these two. */
static int64_t seek(void *context, int64_t offset, int whence) {
    gl_container *c = context;
    if (whence == AVSEEK_SIZE)
        return c->part.size;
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
    c->kind = score >= 0 ? gl_container_kind_of(demuxer) : NULL;
    if (!c->kind)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "this is a file of %s format; the formats that can be read are WAV, FLAC, "
                       "Ogg, MP3, AIFF, M4A, MP4, WebM and others that hold their own sound",
                       score > AVPROBE_SCORE_RETRY ? demuxer->name : "unknown");
    c->format->pb = c->io;
    c->format->io_open = refuse_to_open;
    c->format->max_streams = MOST_STREAMS;
    av_opt_set(c->format, "protocol_whitelist", "", 0);
    av_opt_set(c->format, "codec_whitelist", GL_AUDIO_DECODERS, 0);
    if (!c->kind->has_timeline) /* or it would search plain samples for other codecs */
        c->format->max_probe_packets = 1;
    errno = 0;
    int code = avformat_open_input(&c->format, "", demuxer, NULL);
    if (errno == ENOMEM) /* a demuxer may go on with an empty index */
        code = AVERROR(ENOMEM);
    c->known_end = code < 0 ? 1 : GL_MAX(avio_tell(c->io), 1);
    c->has_header = true; /* what it could read past so far is tags and pictures */
    if (code >= 0 && c->kind->has_timeline &&
        (c->format->nb_streams != 1 || (c->format->ctx_flags & AVFMTCTX_NOHEADER))) {
        code = avformat_find_stream_info(c->format, NULL);
        if (c->format->start_time != AV_NOPTS_VALUE)
            c->origin = (double)c->format->start_time / AV_TIME_BASE;
    }
    return code < 0 ? gl_container_fail(c, code, 0, err) : GL_OK;
}

/* As a player does, it takes the default track, or else the first. */
static gl_status choose_track(gl_container *c, gl_error *err) {
    int best = 0;
    for (unsigned i = 0; i < c->format->nb_streams; i++) {
        AVStream *stream = c->format->streams[i];
        stream->discard = AVDISCARD_ALL;
        if (stream->codecpar->codec_type != AVMEDIA_TYPE_AUDIO)
            continue;
        c->audio_tracks++;
        const AVCodec *codec = gl_audio_decoder_of(stream->codecpar->codec_id);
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
                   c->kind->name, c->part.size, needed);
}

static gl_status joined_to(const gl_container *c, const AVInputFormat *other, gl_error *err) {
    return gl_fail(err, GL_INVALID_ARGUMENT,
                   "the %s file is joined to one of %s format; send them apart", c->kind->name,
                   other->name);
}

/* FFmpeg reads as much of a WAV file as both the header and the file have, and says nothing. */
static gl_status check_wav(gl_container *c, gl_error *err) {
    unsigned tag = c->stream->codecpar->codec_tag;
    bool is_big_endian = gl_part_has(c->part, 0, "RIFX"), is_rf64 = gl_part_has(c->part, 0, "RF64");
    c->is_rare = is_big_endian || tag == WAV_NMS_ADPCM || tag == WAV_G721;
    int64_t start = c->known_end, size = gl_part_number(c->part, start - 4, is_big_endian);
    bool is_unknown = is_rf64 ? c->promised == 0 : size == 0 || size >= LEAST_UNKNOWN_SIZE;
    /* Writers disagree about how compressed samples are counted. */
    if (is_unknown || !av_strstart(c->codec->name, "pcm_", NULL))
        c->promised = 0;
    av_opt_set_int(c->format->priv_data, "ignore_length", is_unknown, 0);
    if (is_unknown || is_rf64)
        return GL_OK;
    /* Some writers count the header in. */
    if (start + size > c->part.size + GL_MIN(start, size / 2))
        return cut_short(c, start + size, err);
    int64_t end = GL_MAX(start + size, CHUNK_HEADER + gl_part_number(c->part, 4, is_big_endian));
    c->known_end = end > c->part.size ? start + size : end;
    if (c->part.size - end <= LEAST_SURPLUS)
        return GL_OK;
    /* A recorder that was stopped abruptly leaves samples past those that its header counts. */
    if (gl_part_has(c->part, end, "ID3") || gl_part_has(c->part, end, "APETAGEX"))
        return GL_OK;
    av_opt_set_int(c->format->priv_data, "ignore_length", 1, 0);
    const AVInputFormat *other = gl_part_probe(c->part, end, GL_PROBE_SURE);
    return other ? joined_to(c, other, err) : GL_OK;
}

/* This is for AIFF, and for the big-endian WAV files that FFmpeg cannot open. */
static gl_status check_form(gl_container *c, gl_error *err) {
    int64_t size = gl_part_number(c->part, 4, true);
    if (size >= LEAST_UNKNOWN_SIZE) {
        c->promised = 0;
        return GL_OK;
    }
    c->known_end = CHUNK_HEADER + size;
    return size > c->part.size ? cut_short(c, c->known_end, err) : GL_OK;
}

/* FFmpeg reads on into a second MP4 file, and takes a damaged box among fragments for the end. A
 * size of 1 means that one of 64 bits follows, whose high half is 0 in a file that fits a message.
 */
static gl_status check_boxes(gl_container *c, gl_error *err) {
    bool has_fragments = false;
    for (int64_t at = 0, size; (c->known_end = GL_MAX(at, 1)) < c->part.size; at += size) {
        bool is_next_file = at > 0 && gl_part_has(c->part, at + 4, "ftyp");
        has_fragments |= gl_part_has(c->part, at + 4, "moof");
        size = gl_part_number(c->part, at, true);
        size = size == 1 ? gl_part_number(c->part, at + 12, true) : size;
        if (is_next_file || size < CHUNK_HEADER || size > c->part.size - at)
            return has_fragments
                       ? gl_fail(err, GL_INVALID_ARGUMENT,
                                 "the MP4 file is cut short or damaged at byte %" PRId64, at)
                       : GL_OK;
    }
    return GL_OK;
}

/* FFmpeg takes half a page for the proper end. A packet's position is that of its page. */
static gl_status check_last_pages(gl_container *c, gl_error *err) {
    int64_t at = c->last_packet;
    uint8_t page[OGG_HEADER + UINT8_MAX];
    while (gl_part_read(c->part, at, page, sizeof page), memcmp(page, "OggS", 4) == 0) {
        at += OGG_HEADER;
        for (int i = 0; i < page[OGG_HEADER - 1]; i++)
            at += 1 + page[OGG_HEADER + i];
    }
    c->known_end = at;
    return at > c->part.size ? cut_short(c, at, err) : GL_OK;
}

/* FFmpeg says nothing of packets that lie past the end of the file, in another file, or in a
 * damaged chunk of an AVI file. */
static gl_status check_index(gl_container *c, gl_error *err) {
    int64_t needed = is(c, "avi") ? gl_part_number(c->part, 4, false) : 0;
    needed = needed < LEAST_UNKNOWN_SIZE ? needed : 0;
    for (int i = 0; i < avformat_index_get_entries_count(c->stream); i++) {
        const AVIndexEntry *entry = avformat_index_get_entry(c->stream, i);
        c->promised_bytes += entry->size;
        needed = GL_MAX(needed, av_sat_add64(entry->pos, entry->size));
    }
    return needed > c->part.size ? cut_short(c, needed, err) : GL_OK;
}

static gl_status open_part(gl_container *c, gl_part part, gl_error *err) {
    *c = (gl_container){.part = part};
    current = c;
    av_log_set_callback(note_log_message);
    c->io = avio_alloc_context(av_malloc(BUFFER_BYTES), BUFFER_BYTES, 0, c, read_bytes, NULL, seek);
    c->format = avformat_alloc_context();
    gl_status status = open_demuxer(c, err);
    if (status == GL_OK)
        status = choose_track(c, err);
    if (!c->kind)
        return status;
    if (is(c, "mov"))
        GL_TRY(check_boxes(c, err));
    bool is_aiff = is(c, "aiff");
    c->is_rare = status == GL_OK ? is_aiff && c->codec->id == AV_CODEC_ID_GSM
                                 : is_aiff || gl_part_has(part, 0, "RIFX");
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

/* The search starts after the header, which may hold another file or its signature. */
gl_status gl_container_open(gl_container *c, gl_part rest, gl_error *err) {
    gl_status status = open_part(c, rest, err);
    int64_t next = c->kind ? gl_part_find_next(rest, c->known_end, c->kind) : rest.size;
    if (next == rest.size)
        return status;
    gl_container_close(c);
    return open_part(c, (gl_part){rest.start, next}, err);
}

/* A joined file that has no signature is known by its frames, which go on to the very end. The
 * frames of a second sound track would look the same, so such a file is not judged. */
gl_status gl_container_check_leftover(gl_container *c, gl_error *err) {
    if (is(c, "ogg"))
        GL_TRY(check_last_pages(c, err));
    int64_t from = GL_MAX(c->known_end, c->part.size - GL_PROBE_BYTES);
    if (from >= c->part.size || c->audio_tracks > 1)
        return GL_OK;
    const AVInputFormat *other = gl_part_probe(c->part, from, AVPROBE_SCORE_RETRY);
    const gl_container_kind *kind = gl_container_kind_of(other);
    return kind && kind != c->kind ? joined_to(c, other, err) : GL_OK;
}

/* In a film, a packet's size leaves out the framing around it, or the rest of its block. */
void gl_container_note_decoded(gl_container *c, const AVPacket *packet) {
    c->last_packet = GL_MAX(c->last_packet, packet->pos);
    int64_t end = c->kind->has_timeline ? avio_tell(c->io) : c->last_packet + packet->size;
    c->known_end = GL_MAX(c->known_end, end);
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
