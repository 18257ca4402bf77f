/* audio.h: the bytes of an audio or video file, as mono samples at the rate that speech models
 * take. FFmpeg reads them in a pool of other processes, since only a process can be held to a limit
 * of memory, be stopped at any moment, and crash alone. Threads: any. */
#ifndef GL_COORDINATOR_AUDIO_AUDIO_H
#define GL_COORDINATOR_AUDIO_AUDIO_H
#include "base/status.h"
#include "base/text.h"
#include "coordinator/audio/samples.h"

/* Gets the samples in order, a block at a time, with a full scale of 1. While there are none it is
 * called with a count of 0 several times a second, so that it can stop the work by failing. */
typedef gl_status gl_sample_sink(void *context, const float *samples, size_t count, gl_error *err);

/* Fails, with the cause, if this installation cannot decode audio. */
gl_status gl_audio_check(gl_error *err);
/* Mixes the channels, leaves out digital silence at both ends, and resamples. No bytes at all count
 * as an empty clip. It waits while all the decoders are busy. */
gl_status gl_audio_decode(gl_text file, double most_seconds, gl_sample_sink *sink, void *context,
                          gl_audio_times *times, gl_error *err);

#endif
