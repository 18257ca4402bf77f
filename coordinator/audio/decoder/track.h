/* track.h: the sound track of a recording. */
#ifndef GL_COORDINATOR_AUDIO_DECODER_TRACK_H
#define GL_COORDINATOR_AUDIO_DECODER_TRACK_H
#include "coordinator/audio/decoder/sound.h"

/* Fetches what it needs of the recording, which has `size` bytes, and adds its samples to `sound`.
 * Files that were joined end to end are read in turn. It fails if any samples are missing. */
gl_status gl_track_decode(uint64_t size, gl_sound *sound, gl_error *err);

#endif
