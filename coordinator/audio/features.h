/* features.h: an audio file as the normalised log-mel features that a speech model reads. */
#ifndef GL_COORDINATOR_AUDIO_FEATURES_H
#define GL_COORDINATOR_AUDIO_FEATURES_H
#include "coordinator/audio/audio.h"

typedef struct {
    float *values;    /* [frames][bins], for free; NULL with no frames */
    uint32_t frames;  /* one each 10 ms, but none where one alone would have no variance */
    uint64_t samples; /* at GL_SAMPLE_RATE, without the silence at the ends */
    gl_audio_times times;
} gl_features;

typedef struct {
    uint32_t bins; /* a multiple of 8 */
    float preemphasis;
    double most_seconds;
    /* If set, it is asked several times a second, with the size of the features so far. */
    gl_status (*go_on)(void *context, size_t bytes, gl_error *err);
    void *context;
} gl_feature_options;

/* Decodes the file, and keeps the features but no samples. Any thread may call it. On failure *out
 * holds nothing. */
gl_status gl_features_compute(gl_text file, const gl_feature_options *options, gl_features *out,
                              gl_error *err);

#endif
