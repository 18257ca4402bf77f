/* parts.h: a Triton request on its way: request.c reads it, and answer.c runs it as a batch of one.
 */
#ifndef GL_COORDINATOR_SERVER_TRITON_PARTS_H
#define GL_COORDINATOR_SERVER_TRITON_PARTS_H
#include "coordinator/api/call.h"
#include "coordinator/server/service.h"
#include "proto/triton.pb-c.h"

/* Every output but the first has an input, "return_" and its name, that turns it on. */
enum {
    GL_TEXT_OUTPUT,
    GL_FINISH_REASON,
    GL_CUMULATIVE_LOGPROB,
    GL_LOGPROBS,
    GL_NUM_INPUT_TOKENS,
    GL_NUM_OUTPUT_TOKENS,
    GL_TRITON_OUTPUTS
};
enum {
    GL_TEXT_INPUT,
    GL_STREAM,
    GL_SAMPLING_PARAMETERS,
    GL_EXCLUDE_INPUT,
    GL_FIRST_SWITCH,
    GL_TRITON_INPUTS = GL_FIRST_SWITCH + GL_TRITON_OUTPUTS - 1
};

typedef struct {
    char *name, *datatype;
    Inference__DataType type;
    int64_t size; /* -1 for any */
} gl_triton_tensor;

extern const gl_triton_tensor gl_triton_inputs[GL_TRITON_INPUTS];
extern const gl_triton_tensor gl_triton_outputs[GL_TRITON_OUTPUTS];
/* The message points into `tensor`. */
Inference__Tensor gl_triton_describe(const gl_triton_tensor *tensor);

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

/* `error` is NULL, or the message of a request that failed. */
typedef gl_status gl_triton_send(void *context, Inference__ModelInferResponse *response,
                                 const char *error, gl_error *err);
/* Sends the responses to a request as its generation makes them. If that fails, or the request
 * does, no final response has gone out. GL_CANCELLED leaves the cause to gl_call_finish. */
gl_status gl_triton_answer(const gl_inference *inference, const gl_triton_request *request,
                           gl_call *generation, gl_triton_send *send, void *context, gl_error *err);
/* Sends a final response with no outputs. */
void gl_triton_refuse(const gl_triton_request *request, const gl_error *cause, gl_triton_send *send,
                      void *context);

/* calls.c */
gl_status gl_triton_infer(gl_rpc_call *call, const gl_inference *inference, gl_error *err);
gl_status gl_triton_stream_infer(gl_rpc_call *call, const gl_inference *inference, gl_error *err);

#endif
