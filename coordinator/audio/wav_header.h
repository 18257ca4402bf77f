/* wav_header.h: the header that turns bare samples into a WAV file. */
#ifndef GL_COORDINATOR_AUDIO_WAV_HEADER_H
#define GL_COORDINATOR_AUDIO_WAV_HEADER_H
#include <assert.h>
#include <stdint.h>

typedef enum { GL_WAV_PCM16 = 1, GL_WAV_ALAW = 6, GL_WAV_MULAW = 7 } gl_wav_coding;

typedef struct {
    char riff[4];
    uint32_t riff_size;
    char wave_and_format[8];
    uint32_t format_size;
    uint16_t coding, channels;
    uint32_t rate, bytes_per_second;
    uint16_t frame_bytes, bits;
    char data[4];
    uint32_t data_size;
} gl_wav_header;

static_assert(sizeof(gl_wav_header) == 44 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
              "the header is written as it lies in memory");

static inline gl_wav_header gl_wav_header_of(gl_wav_coding coding, uint32_t rate, uint16_t channels,
                                             uint32_t bytes) {
    uint16_t width = coding == GL_WAV_PCM16 ? 2 : 1;
    return (gl_wav_header){.riff = "RIFF",
                           .riff_size = bytes + sizeof(gl_wav_header) - 8,
                           .wave_and_format = "WAVEfmt ",
                           .format_size = 16,
                           .coding = coding,
                           .channels = channels,
                           .rate = rate,
                           .bytes_per_second = rate * channels * width,
                           .frame_bytes = channels * width,
                           .bits = 8 * width,
                           .data = "data",
                           .data_size = bytes};
}

#endif
