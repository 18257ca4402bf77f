/* model_name.h: what the `model` of an OpenAI request chooses. */
#ifndef GL_COORDINATOR_API_OPENAI_MODEL_NAME_H
#define GL_COORDINATOR_API_OPENAI_MODEL_NAME_H
#include "coordinator/api/openai/request.h"
#include "coordinator/api/served_model.h"

/* Gives the request's choices the LoRA adapter that it names. Without adapters, any name will do.
 * With them, a name that is neither theirs nor the model's is refused, or the model would answer in
 * an adapter's place. Returns NULL, or else why it is refused, which the caller frees. That lists
 * every adapter, so it may not fit a gl_error. */
char *gl_openai_choose_model(gl_openai_request *request, const gl_served_model *served);

#endif
