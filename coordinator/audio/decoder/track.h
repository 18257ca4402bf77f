/* track.h: the sound track of one file. */
#ifndef GL_COORDINATOR_AUDIO_DECODER_TRACK_H
#define GL_COORDINATOR_AUDIO_DECODER_TRACK_H
#include "coordinator/audio/decoder/sound.h"

/* Fetches what it needs of the link's current file, which has `size` bytes, and adds its samples to
 * `sound`. It fails if any are missing. */
gl_status gl_track_decode(uint64_t size, gl_sound *sound, gl_error *err);

#endif
