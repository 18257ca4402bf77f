/* rare.h: the forms of WAV and AIFF that libsndfile reads and FFmpeg does not, such as big-endian
 * WAV and G.721. */
#ifndef GL_COORDINATOR_AUDIO_DECODER_RARE_H
#define GL_COORDINATOR_AUDIO_DECODER_RARE_H
#include "coordinator/audio/decoder/part.h"
#include "coordinator/audio/decoder/sound.h"

/* Adds the file's samples to `sound`. `name` is that of its format, for errors. */
gl_status gl_rare_decode(gl_part part, const char *name, gl_sound *sound, gl_error *err);

#endif
