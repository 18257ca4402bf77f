/* clip_fields.h: the fields of a request for a speech model, apart from what its audio holds. */
#ifndef GL_COORDINATOR_API_REQUEST_CLIP_FIELDS_H
#define GL_COORDINATOR_API_REQUEST_CLIP_FIELDS_H
#include "base/status.h"
#include "coordinator/scheduler/request.h"
#include "proto/inference.h"

typedef struct {
    char text[32];
} gl_mask_name;

/* Spells a mask as the field `attention` does, such as "local:128,128". */
gl_mask_name gl_name_mask(gl_key_mask mask);
/* Returns whether `text` is such a name. */
bool gl_parse_mask(const char *text, gl_key_mask *mask);

/* Refuses the fields that are for text, and fills all of `out` but its features. */
gl_status gl_clip_fields_take(const gl_api_request *request, gl_clip_request *out, gl_error *err);

#endif
