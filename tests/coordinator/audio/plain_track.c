/* Stands in for FFmpeg in the GPU bundle, which has no room for it. It reads only what the fixtures
 * and `bench` have: 16-bit mono WAV at 16 kHz, with the shortest header. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "coordinator/audio/decoder/link.h"
#include "coordinator/audio/decoder/track.h"
#include "coordinator/audio/wav_header.h"

static void read_samples(const void *source, uint32_t channel, size_t first, size_t count,
                         float *out) {
    (void)source, (void)channel;
    int16_t *samples = gl_alloc(count, sizeof *samples);
    gl_link_fetch(sizeof(gl_wav_header) + first * sizeof *samples, samples,
                  count * sizeof *samples);
    for (size_t i = 0; i < count; i++)
        out[i] = (float)samples[i] / 32768;
    free(samples);
}

gl_status gl_track_decode(uint64_t size, gl_sound *sound, gl_error *err) {
    char found[sizeof(gl_wav_header)] = "";
    gl_link_fetch(0, found, GL_MIN(size, sizeof found));
    gl_wav_header header = gl_wav_header_of(GL_WAV_PCM16, GL_SAMPLE_RATE, 1, size - sizeof found);
    if (size < sizeof found || memcmp(found, &header, sizeof found) != 0)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "the GPU bundle reads only plain 16-bit mono WAV at 16 kHz");
    return gl_sound_add(sound, GL_SAMPLE_RATE, 1, header.data_size / 2, read_samples, NULL, err);
}
