/* rare.h: the forms of WAV and AIFF that libsndfile reads and FFmpeg does not, such as big-endian
 * WAV and G.721. */
#ifndef GL_COORDINATOR_AUDIO_DECODER_RARE_H
#define GL_COORDINATOR_AUDIO_DECODER_RARE_H
#include "coordinator/audio/decoder/sound.h"

/* As gl_track_decode. `name` is that of the format. */
gl_status gl_rare_decode(int64_t size, const char *name, gl_sound *sound, gl_error *err);

#endif
