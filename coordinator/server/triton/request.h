/* request.h: turns Triton's tensors, and vLLM's sampling parameters, into a batch of one. */
#ifndef GL_COORDINATOR_SERVER_TRITON_REQUEST_H
#define GL_COORDINATOR_SERVER_TRITON_REQUEST_H
#include "coordinator/server/service.h"
#include "coordinator/server/triton/tensors.h"

typedef struct {
    Inference__ModelInferRequest *message;
    gl_api_request *request; /* its prompt points into `message` */
    gl_api_batch batch;
    bool streams, echoes_prompt, gives[GL_TRITON_OUTPUTS];
    uint32_t prompt_tokens;
    gl_share memory; /* of the parsed parameters */
} gl_triton_request;

/* Takes over `message`. Clear *out after a failure too, and do not move it. */
gl_status gl_triton_read(const gl_inference *inference, Inference__ModelInferRequest *message,
                         gl_triton_request *out, gl_error *err);
void gl_triton_clear(gl_triton_request *request);

#endif
