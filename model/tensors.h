/* tensors.h: whether a checkpoint holds the tensors that its config calls for. */
#ifndef GL_MODEL_TENSORS_H
#define GL_MODEL_TENSORS_H
#include "model/family.h"

/* Finds a tensor, and fails unless it has the right shape and kind of type. */
gl_status gl_find_tensor(const gl_checkpoint *checkpoint, const gl_tensor *tensor,
                         const gl_stored_tensor **out, gl_error *err);
/* Checks an I64 vector, and reads it. */
gl_status gl_read_integers(const gl_checkpoint *checkpoint, const gl_tensor *tensor, int64_t *out,
                           gl_error *err);
/* Whether a tensor of this name has no part in the results. */
bool gl_is_extra_tensor(const gl_family *family, const char *name);
/* Checks them all, and notes in the model how they are stored. */
gl_status gl_check_tensors(gl_model *model, gl_error *err);

#endif
