/* speech.h: what a speech model expects of its input. Audio becomes mel frames, one a hop, and
 * GL_SUBSAMPLING of those make a frame, which is a row of the encoder. */
#ifndef GL_MODEL_SPEECH_H
#define GL_MODEL_SPEECH_H
#include <stdbool.h>
#include <stdint.h>

enum { GL_SUBSAMPLING = 8 };

typedef struct {
    uint32_t mel_bins;                      /* 0 in a text model */
    uint32_t sample_rate, fft, window, hop; /* the last three in samples */
    float preemphasis;
    uint32_t filter_reach; /* the frames on each side that a layer's convolution reads */
    int32_t blank;
    /* A TDT head predicts each token's frames. With CTC they are the run that the token repeats
     * for. */
    bool predicts_durations;
} gl_speech_info;

static inline uint32_t gl_frames_of(uint32_t mel_frames) {
    return mel_frames / GL_SUBSAMPLING + (mel_frames % GL_SUBSAMPLING != 0);
}

static inline double gl_frame_seconds(const gl_speech_info *speech) {
    return (double)speech->hop * GL_SUBSAMPLING / speech->sample_rate;
}

#endif
