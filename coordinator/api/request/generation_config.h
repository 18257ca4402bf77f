/* generation_config.h: the defaults that a checkpoint sets for its requests. */
#ifndef GL_COORDINATOR_API_REQUEST_GENERATION_CONFIG_H
#define GL_COORDINATOR_API_REQUEST_GENERATION_CONFIG_H
#include "base/status.h"
#include "proto/inference.h"

/* Reads the generation_config.json in a model's folder, or else its config.json, as transformers
 * does. A key that would change the output is applied, or refused by name. *defaults then has
 * max_tokens or max_length, and each field that is `always_in_defaults` (fields.h). On failure it
 * holds nothing. */
gl_status gl_request_defaults_load(const char *folder, gl_api_request *defaults, gl_error *err);
/* Frees their lists, which copies of the struct share. Accepts a zeroed struct. */
void gl_request_defaults_clear(gl_api_request *defaults);

#endif
