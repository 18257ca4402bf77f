/* files.h: which files of a folder hold the weights, as transformers chooses them. */
#ifndef GL_MODEL_WEIGHTS_FILES_H
#define GL_MODEL_WEIGHTS_FILES_H
#include "base/json.h"

#define GL_CHECKPOINT_INDEX "model.safetensors.index.json"

/* Adds the files' names to the object `files`, as keys. `name` is a safetensors file or an index of
 * them, and NULL chooses a model's usual one. */
gl_status gl_list_weight_files(const char *folder, const char *name, json_t *files, gl_error *err);

#endif
