/* model.h: opens a model of any family. This is all that the coordinator and the planner see. */
#ifndef GL_MODEL_MODEL_H
#define GL_MODEL_MODEL_H
#include "model/info.h"

/* Opens `name`, which is a checkpoint folder, or "org/name" in the local Hugging Face cache. It
 * checks every tensor's name, shape and type, so a bad checkpoint fails before a worker starts.
 * With `random_weights` only config.json is read, and `name` may be that file. On failure *out is
 * NULL. */
gl_status gl_model_open(const char *name, const gl_model_options *options, gl_model **out,
                        gl_error *err);
/* Accepts NULL. */
void gl_model_close(gl_model *model);
const gl_model_info *gl_model_describe(const gl_model *model);
/* Returns the same model as it is without its draft layer, for when that does not fit. The result
 * belongs to `model`. */
const gl_model *gl_model_without_draft_layer(const gl_model *model);

#endif
