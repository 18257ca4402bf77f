/* served_model.h: what a client may know of the model that answers it. GetModelInfo sends this
 * description, and a batch that runs in this process reads the same one. */
#ifndef GL_COORDINATOR_API_SERVED_MODEL_H
#define GL_COORDINATOR_API_SERVED_MODEL_H
#include "coordinator/api/request/check.h"

typedef Gramline__V1__ModelInfo gl_served_model;

/* The description points into `rules` and its engine, so it lasts only as long as they do. The
 * vocabulary is large, so it is left out unless `with_tokens` is set. */
gl_served_model *gl_served_model_describe(const gl_request_rules *rules, bool with_tokens);
/* Frees what gl_served_model_describe returned. A description that was unpacked from the wire is
 * for gl_message_free instead. */
void gl_served_model_destroy(gl_served_model *model);

/* The bytes that a token adds to text. They are empty for a special token, and for any token if the
 * description has no vocabulary. */
gl_text gl_served_model_token(const gl_served_model *model, int32_t id);

#endif
