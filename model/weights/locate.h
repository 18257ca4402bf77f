/* locate.h: finds a model or a LoRA on this host. */
#ifndef GL_MODEL_WEIGHTS_LOCATE_H
#define GL_MODEL_WEIGHTS_LOCATE_H
#include "base/status.h"

/* Gives the absolute path of `name`, which is a path or else "org/name" in the local Hugging Face
 * cache. Release it with free. */
gl_status gl_locate_model(const char *name, char **path, gl_error *err);

#endif
