/* registry.h: finds the family that can run a config.json. */
#ifndef GL_MODEL_FAMILIES_REGISTRY_H
#define GL_MODEL_FAMILIES_REGISTRY_H
#include "model/family.h"

/* Sets the model's `family` and `info.architecture`, or fails and names what is not supported. */
gl_status gl_choose_family(gl_model *model, const json_t *json, gl_error *err);

#endif
