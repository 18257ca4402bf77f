/* samples.h: what a decoder makes of a recording. */
#ifndef GL_COORDINATOR_AUDIO_SAMPLES_H
#define GL_COORDINATOR_AUDIO_SAMPLES_H

/* Speech models take mono samples at GL_SAMPLE_RATE. A file's rate may be any between the others.
 */
enum { GL_SAMPLE_RATE = 16000, GL_LEAST_AUDIO_RATE = 1000, GL_MOST_AUDIO_RATE = 768000 };

typedef struct {
    double seconds; /* of the whole recording */
    double lead;    /* the seconds of silence that were left out before the first sample */
} gl_audio_times;

#endif
