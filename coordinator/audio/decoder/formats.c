#include "coordinator/audio/decoder/formats.h"

#include <libavutil/avstring.h>

#include "base/memory.h"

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
    {"aac", "AAC", .has_whole_packets = true, .is_stream = true},
    {"mov", "MP4", .has_whole_packets = true, .has_timeline = true},
    {"matroska", "WebM or Matroska", .has_whole_packets = true, .has_timeline = true},
    {"avi", "AVI", .has_whole_packets = true, .has_timeline = true},
    {"asf", "Windows Media", .has_whole_packets = true, .has_timeline = true},
    {"flv", "FLV", .has_whole_packets = true, .has_timeline = true},
    {"mpegts", "MPEG-TS", .has_timeline = true, .is_stream = true},
    {"mpeg", "MPEG-PS", .has_timeline = true, .is_stream = true},
};

const char GL_AUDIO_DECODERS[] =
    "pcm_u8,pcm_s8,pcm_s16le,pcm_s16be,pcm_s24le,pcm_s24be,pcm_s32le,pcm_s32be,pcm_f32le,pcm_f32be,"
    "pcm_f64le,pcm_f64be,pcm_alaw,pcm_mulaw,pcm_bluray,pcm_dvd,adpcm_ima_wav,adpcm_ima_qt,adpcm_ms,"
    "g722,g726,g726le,gsm,gsm_ms,flac,alac,mp1float,mp2float,mp3float,aac,aac_latm,opus,"
    "vorbis,speex,amrnb,amrwb,ac3,eac3,dca,truehd,wmav1,wmav2,wmapro,wmavoice,wmalossless";

const gl_container_kind *gl_container_kind_of(const AVInputFormat *demuxer) {
    for (size_t i = 0; demuxer && i < GL_COUNT(KINDS); i++)
        if (av_match_name(KINDS[i].demuxer, demuxer->name))
            return &KINDS[i];
    return NULL;
}

const AVCodec *gl_audio_decoder_of(enum AVCodecID id) {
    void *place = NULL;
    for (const AVCodec *codec; (codec = av_codec_iterate(&place));)
        if (codec->id == id && av_codec_is_decoder(codec) &&
            av_match_name(codec->name, GL_AUDIO_DECODERS))
            return codec;
    return NULL;
}
