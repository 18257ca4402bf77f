/* locate.h: finds a model or a LoRA on this host. */
#ifndef GL_MODEL_WEIGHTS_LOCATE_H
#define GL_MODEL_WEIGHTS_LOCATE_H
#include "base/status.h"

/* Gives the absolute path of `name`, which is a path or else "org/name" in the local Hugging Face
 * cache. Release it with free. */
gl_status gl_locate_model(const char *name, char **path, gl_error *err);

/* ---- Places in the Hugging Face cache. Each result is for free. */

/* Returns the folder of the repository `name`. `within` is "", or ".locks/" for its locks. */
char *gl_hub_folder(const char *name, const char *within);
/* Returns the commit of the main branch in such a folder, or NULL. */
char *gl_hub_main_commit(const char *repository);
char *gl_hub_token_file(void);

#endif
