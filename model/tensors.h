/* tensors.h: lists the tensors that a model's config calls for, and checks a checkpoint for
 * them. */
#ifndef GL_MODEL_TENSORS_H
#define GL_MODEL_TENSORS_H
#include "model/family.h"

/* Visits each tensor that a checkpoint of the model must have, once, until `visit` fails. The draft
 * layer's are not among them. */
gl_status gl_model_list_tensors(const gl_model *model, gl_visit_tensor_fn *visit, void *context,
                                gl_error *err);
/* Does the same for the draft layer's, as `draft_source` has them. */
gl_status gl_list_draft_tensors(const gl_model *model, gl_visit_tensor_fn *visit, void *context,
                                gl_error *err);

/* Runs the family's `load_stage` for the whole model, with a loader that has no device. */
gl_status gl_model_count_whole(const gl_model *model, gl_loader *loader, gl_error *err);
/* Returns whether a tensor of this name has no part in the results, and so may be skipped. */
bool gl_is_extra_tensor(const gl_family *family, const char *name);
/* Fails if a tensor is missing, unknown or of the wrong shape. It also sets `needs_f32_weights`. */
gl_status gl_check_tensors(gl_model *model, gl_error *err);
/* Fails if a tensor of the draft layer is missing, of the wrong shape or a scale that is not
 * finite. Their types have no say in how the trunk is held, which would change its results. */
gl_status gl_check_draft_tensors(const gl_model *model, gl_error *err);

#endif
