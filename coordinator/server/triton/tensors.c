#include "coordinator/server/triton/tensors.h"

#define BYTES "BYTES", INFERENCE__DATA_TYPE__TYPE_STRING
#define TYPE(name) #name, INFERENCE__DATA_TYPE__TYPE_##name

const gl_triton_tensor gl_triton_inputs[GL_TRITON_INPUTS] = {
    {"text_input", BYTES, 1},
    {"stream", TYPE(BOOL), 1},
    {"sampling_parameters", BYTES, 1},
    {"exclude_input_in_output", TYPE(BOOL), 1},
    {"return_finish_reason", TYPE(BOOL), 1},
    {"return_cumulative_logprob", TYPE(BOOL), 1},
    {"return_logprobs", TYPE(BOOL), 1},
    {"return_num_input_tokens", TYPE(BOOL), 1},
    {"return_num_output_tokens", TYPE(BOOL), 1},
};

const gl_triton_tensor gl_triton_outputs[GL_TRITON_OUTPUTS] = {
    {"text_output", BYTES, -1},
    {"finish_reason", BYTES, -1},
    {"cumulative_logprob", TYPE(FP32), -1},
    {"logprobs", BYTES, -1},
    {"num_input_tokens", TYPE(UINT32), 1},
    {"num_output_tokens", TYPE(UINT32), -1},
};

Inference__Tensor gl_triton_describe(const gl_triton_tensor *tensor) {
    Inference__Tensor message = INFERENCE__TENSOR__INIT;
    message.name = tensor->name;
    message.datatype = tensor->datatype;
    message.n_shape = 1;
    message.shape = (int64_t *)&tensor->size;
    return message;
}
