/* audio_config.h: the settings with which a speech checkpoint wants its features made. */
#ifndef GL_MODEL_AUDIO_CONFIG_H
#define GL_MODEL_AUDIO_CONFIG_H
#include "base/json.h"
#include "model/speech.h"

/* Reads the folder's processor_config.json or preprocessor_config.json, if any. Only the
 * pre-emphasis may differ from what `speech` has. */
gl_status gl_read_audio_config(const char *folder, gl_speech_info *speech, gl_error *err);

#endif
