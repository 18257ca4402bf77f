/* speech.h: what a benchmark needs for a speech model. */
#ifndef GL_LAUNCH_BENCH_MEASURE_SPEECH_H
#define GL_LAUNCH_BENCH_MEASURE_SPEECH_H
#include <stdint.h>

#include "proto/inference.h"

/* Gives a request a WAV file of noise whose loudness and pitch change as syllables do.
 * `attention` may be NULL. */
void gl_bench_add_clip(gl_api_request *request, uint64_t samples, const char *attention,
                       uint64_t key);

#endif
