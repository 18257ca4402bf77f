/* tensors.h: the inputs and outputs of the model that Triton's vLLM back end offers. */
#ifndef GL_COORDINATOR_SERVER_TRITON_TENSORS_H
#define GL_COORDINATOR_SERVER_TRITON_TENSORS_H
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

#endif
