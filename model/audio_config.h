/* audio_config.h: the settings with which a speech checkpoint wants its features made. */
#ifndef GL_FRONT_END_H
#define GL_FRONT_END_H
#include "base/json.h"
#include "model/speech.h"

/* Reads the folder's processor_config.json or preprocessor_config.json, if any. Only the
 * pre-emphasis may differ from what `speech` has. */
gl_status gl_read_front_end(const char *folder, gl_speech_info *speech, gl_error *err);

#endif
