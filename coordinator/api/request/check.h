/* check.h: turns what a client sent into a request that the engine can trust. */
#ifndef GL_COORDINATOR_API_REQUEST_CHECK_H
#define GL_COORDINATOR_API_REQUEST_CHECK_H
#include "coordinator/api/request/rules.h"

enum { GL_MAX_END_IDS = GL_MAX_EOS_IDS + 1 };

/* The ids that end a text: those of the model's configs, and the tokenizer's. Returns how many. */
size_t gl_end_of_text_ids(const gl_engine_info *engine, int32_t ids[GL_MAX_END_IDS]);
/* Any thread may call it. On failure the message names the field, and *out holds nothing. */
gl_status gl_request_check(const gl_request_rules *rules, const gl_api_request *request,
                           gl_request *out, gl_error *err);
/* Gives the ids of a request's `prompt` or `messages`, however many the context holds. The model
 * must have a tokenizer. The caller frees ids->items, which starts zeroed. */
gl_status gl_request_tokenize(const gl_request_rules *rules, const gl_api_request *request,
                              gl_int_list *ids, gl_error *err);
/* An estimate of the bytes that the check takes while it runs. */
size_t gl_request_scratch(const gl_request_rules *rules, const gl_api_request *request);

#endif
