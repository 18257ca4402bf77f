/* triton.c: lists the service's methods, and has those that describe the server and its model. */
#include "coordinator/server/triton/triton.h"

#include "coordinator/server/triton/calls.h"
#include "coordinator/server/triton/tensors.h"

/* Replies to a request whose fields do not matter. */
static gl_status answer(gl_rpc_call *call, const ProtobufCMessageDescriptor *type,
                        const ProtobufCMessage *reply, gl_error *err) {
    GL_TRY(gl_rpc_skip_one(call, type, err));
    return gl_rpc_write(call, reply, err);
}

static gl_status server_live(gl_rpc_call *call, const gl_inference *inference, gl_error *err) {
    (void)inference;
    Inference__ServerLiveResponse reply = INFERENCE__SERVER_LIVE_RESPONSE__INIT;
    reply.live = true;
    return answer(call, &inference__server_live_request__descriptor, &reply.base, err);
}

/* This agrees with gRPC's health service, so it is false while the workers restart. */
static bool is_ready(const gl_inference *inference) {
    return inference && gl_engine_get_phase(inference->engine) == GL_ENGINE_SERVING;
}

static gl_status server_ready(gl_rpc_call *call, const gl_inference *inference, gl_error *err) {
    Inference__ServerReadyResponse reply = INFERENCE__SERVER_READY_RESPONSE__INIT;
    reply.ready = is_ready(inference);
    return answer(call, &inference__server_ready_request__descriptor, &reply.base, err);
}

static gl_status model_ready(gl_rpc_call *call, const gl_inference *inference, gl_error *err) {
    Inference__ModelReadyResponse reply = INFERENCE__MODEL_READY_RESPONSE__INIT;
    reply.ready = is_ready(inference);
    return answer(call, &inference__model_ready_request__descriptor, &reply.base, err);
}

static gl_status server_metadata(gl_rpc_call *call, const gl_inference *inference, gl_error *err) {
    (void)inference;
    Inference__ServerMetadataResponse reply = INFERENCE__SERVER_METADATA_RESPONSE__INIT;
    reply.name = "gramline";
    reply.version = GL_VERSION;
    return answer(call, &inference__server_metadata_request__descriptor, &reply.base, err);
}

static gl_status model_metadata(gl_rpc_call *call, const gl_inference *inference, gl_error *err) {
    (void)inference;
    void *request;
    GL_TRY(gl_rpc_read_one(call, &inference__model_metadata_request__descriptor, &request, err));
    Inference__Tensor tensors[GL_TRITON_INPUTS + GL_TRITON_OUTPUTS];
    Inference__Tensor *rows[GL_TRITON_INPUTS + GL_TRITON_OUTPUTS];
    for (size_t i = 0; i < GL_TRITON_INPUTS + GL_TRITON_OUTPUTS; i++) {
        tensors[i] = gl_triton_describe(
            i < GL_TRITON_INPUTS ? &gl_triton_inputs[i] : &gl_triton_outputs[i - GL_TRITON_INPUTS]);
        rows[i] = &tensors[i];
    }
    Inference__ModelMetadataResponse reply = INFERENCE__MODEL_METADATA_RESPONSE__INIT;
    reply.name = ((Inference__ModelMetadataRequest *)request)->name;
    reply.n_versions = 1;
    reply.versions = (char *[]){"1"};
    reply.platform = "gramline";
    reply.n_inputs = GL_TRITON_INPUTS;
    reply.inputs = rows;
    reply.n_outputs = GL_TRITON_OUTPUTS;
    reply.outputs = rows + GL_TRITON_INPUTS;
    gl_status status = gl_rpc_write(call, &reply.base, err);
    gl_message_free(request);
    return status;
}

static gl_status model_config(gl_rpc_call *call, const gl_inference *inference, gl_error *err) {
    (void)inference;
    void *request;
    GL_TRY(gl_rpc_read_one(call, &inference__model_config_request__descriptor, &request, err));
    Inference__ModelInput inputs[GL_TRITON_INPUTS], *input_rows[GL_TRITON_INPUTS];
    for (size_t i = 0; i < GL_TRITON_INPUTS; i++) {
        inference__model_input__init(input_rows[i] = &inputs[i]);
        inputs[i].name = gl_triton_inputs[i].name;
        inputs[i].data_type = gl_triton_inputs[i].type;
        inputs[i].n_dims = 1;
        inputs[i].dims = (int64_t *)&gl_triton_inputs[i].size;
        inputs[i].optional = i != GL_TEXT_INPUT;
    }
    Inference__ModelOutput outputs[GL_TRITON_OUTPUTS], *output_rows[GL_TRITON_OUTPUTS];
    for (size_t i = 0; i < GL_TRITON_OUTPUTS; i++) {
        inference__model_output__init(output_rows[i] = &outputs[i]);
        outputs[i].name = gl_triton_outputs[i].name;
        outputs[i].data_type = gl_triton_outputs[i].type;
        outputs[i].n_dims = 1;
        outputs[i].dims = (int64_t *)&gl_triton_outputs[i].size;
    }
    Inference__ModelTransactionPolicy policy = INFERENCE__MODEL_TRANSACTION_POLICY__INIT;
    policy.decoupled = true;
    Inference__ModelConfig config = INFERENCE__MODEL_CONFIG__INIT;
    config.name = ((Inference__ModelConfigRequest *)request)->name;
    config.n_input = GL_TRITON_INPUTS;
    config.input = input_rows;
    config.n_output = GL_TRITON_OUTPUTS;
    config.output = output_rows;
    config.backend = "gramline";
    config.model_transaction_policy = &policy;
    Inference__ModelConfigResponse reply = INFERENCE__MODEL_CONFIG_RESPONSE__INIT;
    reply.config = &config;
    gl_status status = gl_rpc_write(call, &reply.base, err);
    gl_message_free(request);
    return status;
}

static const gl_method methods[] = {
    {"ServerLive", .handle = server_live, .when_not_ready = true},
    {"ServerReady", .handle = server_ready, .when_not_ready = true},
    {"ServerMetadata", .handle = server_metadata, .when_not_ready = true},
    {"ModelReady", .handle = model_ready, .when_not_ready = true},
    {"ModelMetadata", .handle = model_metadata},
    {"ModelConfig", .handle = model_config},
    {"ModelInfer", .handle = gl_triton_infer},
    {"ModelStreamInfer", .handle = gl_triton_stream_infer},
    {0},
};

const gl_service gl_triton_service = {"inference.GRPCInferenceService", methods};
