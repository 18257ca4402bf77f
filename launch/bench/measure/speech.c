#include "launch/bench/measure/speech.h"

#include <string.h>

#include "base/memory.h"
#include "base/random.h"
#include "coordinator/audio/audio.h"
#include "coordinator/audio/wav_header.h"

enum { SYLLABLE_SAMPLES = GL_SAMPLE_RATE / 5 };

static void fill_syllable(int16_t *out, size_t count, uint64_t key) {
    uint64_t shape = gl_random(key, count);
    int32_t loudness = 16 + (int32_t)(shape & 127), period = 60 + (int32_t)(shape >> 8 & 127);
    for (size_t i = 0; i < count; i++) {
        int32_t noise = (int32_t)(gl_random(key, i) & 63) - 32;
        out[i] = (int16_t)(loudness * (noise + (int32_t)i % period - period / 2));
    }
}

void gl_bench_add_clip(gl_api_request *request, uint64_t samples, const char *attention,
                       uint64_t key) {
    size_t bytes = samples * sizeof(int16_t);
    gl_wav_header header = gl_wav_header_of(GL_WAV_PCM16, GL_SAMPLE_RATE, 1, (uint32_t)bytes);
    uint8_t *file = memcpy(gl_alloc(sizeof header + bytes, 1), &header, sizeof header);
    int16_t *sound = (int16_t *)(file + sizeof header);
    for (size_t first = 0; first < samples; first += SYLLABLE_SAMPLES)
        fill_syllable(sound + first, GL_MIN(samples - first, SYLLABLE_SAMPLES),
                      gl_random(key, first));
    request->audio_set_case = GRAMLINE__V1__REQUEST__AUDIO_SET_AUDIO;
    request->audio = (ProtobufCBinaryData){sizeof header + bytes, file};
    if (attention)
        request->attention = gl_format("%s", attention);
}
