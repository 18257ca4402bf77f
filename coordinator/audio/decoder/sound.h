/* sound.h: takes a recording's channels at any rate, and sends the coordinator mono samples at
 * GL_SAMPLE_RATE. The result does not depend on how the samples are divided among the calls. */
#ifndef GL_COORDINATOR_AUDIO_DECODER_SOUND_H
#define GL_COORDINATOR_AUDIO_DECODER_SOUND_H
#include <stddef.h>
#include <stdint.h>

#include "base/status.h"
#include "coordinator/audio/samples.h"

enum { GL_MOST_CHANNELS = 512 };

typedef struct gl_sound gl_sound;

/* Writes `count` samples of one channel, from its sample `first`, with a full scale of 1. */
typedef void gl_channel_reader(const void *source, uint32_t channel, size_t first, size_t count,
                               float *out);

/* What counts as silence depends on the recording's peak. Pass 0 for `peak` at first. Most
 * recordings show at once that they are loud enough for it not to matter. Any other sends no
 * samples, and may stop early with an error. gl_sound_restart_peak is then above 0, and the
 * recording must be decoded again with that peak. */
gl_sound *gl_sound_create(double most_seconds, float peak);
float gl_sound_restart_peak(const gl_sound *sound);
void gl_sound_destroy(gl_sound *sound);
/* Fails if the recording would be too long with this many seconds more. */
gl_status gl_sound_expect(const gl_sound *sound, double seconds, gl_error *err);
/* The rate and the channels may change from call to call. With no reader, it adds silence. */
gl_status gl_sound_add(gl_sound *sound, uint32_t rate, uint32_t channels, size_t frames,
                       gl_channel_reader *read, const void *source, gl_error *err);
/* Sends the last samples, without the silence at the end. */
gl_status gl_sound_finish(gl_sound *sound, gl_audio_times *times, gl_error *err);

#endif
