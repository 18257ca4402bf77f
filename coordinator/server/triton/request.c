#include "coordinator/server/triton/request.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/json.h"
#include "base/memory.h"
#include "coordinator/api/request/fields.h"
#include "coordinator/api/request/json.h"
#include "coordinator/api/request_memory.h"

enum { MAX_PARAMETER_BYTES = 1 << 20 };
/* Parsed JSON takes up to JSON_GROWTH times the bytes of its text, as "[{},{}]" does. The memory
 * that is counted for the request's thread covers ALLOWANCE_BYTES of that. */
enum { JSON_GROWTH = 100, ALLOWANCE_BYTES = 32 << 10 };

typedef struct {
    bool given, truth;
    gl_text text;
} input;

static size_t find_tensor(const gl_triton_tensor *tensors, size_t count, const char *name) {
    size_t i = 0;
    while (i < count && strcmp(tensors[i].name, name) != 0)
        i++;
    return i;
}

/* Returns whether there is exactly one element. */
static bool read_element(const Inference__Tensor *tensor, const ProtobufCBinaryData *raw,
                         bool is_bool, input *out) {
    const Inference__InferTensorContents *typed = tensor->contents;
    uint32_t size;
    if (raw && is_bool && raw->len == 1) {
        out->truth = raw->data[0];
    } else if (raw && !is_bool && raw->len >= sizeof size) {
        memcpy(&size, raw->data, sizeof size);
        out->text = (gl_text){(const char *)raw->data + sizeof size, size};
        return size == raw->len - sizeof size;
    } else if (!raw && typed && is_bool && typed->n_bool_contents == 1) {
        out->truth = typed->bool_contents[0];
    } else if (!raw && typed && !is_bool && typed->n_bytes_contents == 1) {
        out->text =
            (gl_text){(const char *)typed->bytes_contents->data, typed->bytes_contents->len};
    } else {
        return false;
    }
    return true;
}

static gl_status read_inputs(const Inference__ModelInferRequest *message,
                             input inputs[GL_TRITON_INPUTS], gl_error *err) {
    size_t raw_count = message->n_raw_input_contents;
    if (raw_count > 0 && raw_count != message->n_inputs)
        return gl_fail(err, GL_INVALID_ARGUMENT, "there are %zu inputs, but raw contents for %zu",
                       message->n_inputs, raw_count);
    for (size_t i = 0; i < message->n_inputs; i++) {
        const Inference__Tensor *tensor = message->inputs[i];
        size_t at = find_tensor(gl_triton_inputs, GL_TRITON_INPUTS, tensor->name);
        if (at == GL_TRITON_INPUTS || inputs[at].given)
            return gl_fail(err, GL_INVALID_ARGUMENT, "the input \"%s\" is %s", tensor->name,
                           at == GL_TRITON_INPUTS ? "unknown" : "given twice");
        const gl_triton_tensor *expected = &gl_triton_inputs[at];
        if (strcmp(tensor->datatype, expected->datatype) != 0 ||
            !read_element(tensor, raw_count ? &message->raw_input_contents[i] : NULL,
                          expected->type == INFERENCE__DATA_TYPE__TYPE_BOOL, &inputs[at]))
            return gl_fail(err, GL_INVALID_ARGUMENT, "the input %s must be one element of type %s",
                           expected->name, expected->datatype);
        inputs[at].given = true;
    }
    if (!inputs[GL_TEXT_INPUT].given)
        return gl_fail(err, GL_INVALID_ARGUMENT, "the input text_input is missing");
    if (inputs[GL_TEXT_INPUT].text.size > GL_MAX_PROMPT_BYTES)
        return gl_fail(err, GL_INVALID_ARGUMENT, "text_input has over %d bytes",
                       GL_MAX_PROMPT_BYTES);
    return GL_OK;
}

/* A request that lists no outputs gets all that are turned on. */
static gl_status choose_outputs(const input inputs[GL_TRITON_INPUTS], gl_triton_request *out,
                                gl_error *err) {
    bool listed[GL_TRITON_OUTPUTS] = {0};
    for (size_t i = 0; i < out->message->n_outputs; i++) {
        const char *name = out->message->outputs[i]->name;
        size_t at = find_tensor(gl_triton_outputs, GL_TRITON_OUTPUTS, name);
        if (at == GL_TRITON_OUTPUTS)
            return gl_fail(err, GL_INVALID_ARGUMENT, "the output \"%s\" is unknown", name);
        listed[at] = true;
    }
    for (size_t i = 0; i < GL_TRITON_OUTPUTS; i++)
        out->gives[i] = (listed[i] || out->message->n_outputs == 0) &&
                        (i == GL_TEXT_OUTPUT || inputs[GL_FIRST_SWITCH + i - 1].truth);
    out->streams = inputs[GL_STREAM].truth;
    out->echoes_prompt =
        !(inputs[GL_EXCLUDE_INPUT].given ? inputs[GL_EXCLUDE_INPUT].truth : out->streams);
    if (out->streams && out->echoes_prompt)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "exclude_input_in_output cannot be false when stream is true");
    return GL_OK;
}

/* Returns NULL for a value that JSON cannot hold. */
static json_t *parameter_to_json(const Inference__InferParameter *parameter) {
    switch (parameter ? (int)parameter->parameter_choice_case : 0) {
    case INFERENCE__INFER_PARAMETER__PARAMETER_CHOICE_BOOL_PARAM:
        return json_boolean(parameter->bool_param);
    case INFERENCE__INFER_PARAMETER__PARAMETER_CHOICE_INT64_PARAM:
    case INFERENCE__INFER_PARAMETER__PARAMETER_CHOICE_UINT64_PARAM:
        return json_integer(parameter->int64_param);
    case INFERENCE__INFER_PARAMETER__PARAMETER_CHOICE_DOUBLE_PARAM:
        return json_real(parameter->double_param);
    case INFERENCE__INFER_PARAMETER__PARAMETER_CHOICE_STRING_PARAM:
        return json_string(parameter->string_param);
    default:
        return json_null();
    }
}

static gl_status gather_parameters(const Inference__ModelInferRequest *message, input sampling,
                                   json_t **out, gl_error *err) {
    if (sampling.text.size > MAX_PARAMETER_BYTES)
        return gl_fail(err, GL_INVALID_ARGUMENT, "sampling_parameters has over %d bytes",
                       MAX_PARAMETER_BYTES);
    if (sampling.text.size > 0) {
        if (gl_request_parse_json(sampling.text, out, err) == GL_OK)
            return GL_OK;
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "sampling_parameters must be a JSON object, such as {\"max_tokens\": 16}");
    }
    *out = json_object();
    for (size_t i = 0; i < message->n_parameters; i++)
        if (json_object_set_new(*out, message->parameters[i]->key,
                                parameter_to_json(message->parameters[i]->value)) != 0)
            return gl_fail(err, GL_INVALID_ARGUMENT, "the parameter \"%s\" has no valid value",
                           message->parameters[i]->key);
    /* Triton handles these itself, and never passes them to its back end. */
    json_object_del(*out, "triton_enable_empty_final_response");
    json_object_del(*out, "priority");
    json_object_del(*out, "timeout");
    return GL_OK;
}

/* genai-perf and Triton's own examples write numbers as strings, such as "128". */
static json_t *unquoted(json_t *value) {
    const char *text = json_string_value(value);
    if (text && (strcasecmp(text, "true") == 0 || strcasecmp(text, "false") == 0))
        return json_boolean(strcasecmp(text, "true") == 0);
    json_t *parsed = text ? json_loads(text, JSON_DECODE_ANY, NULL) : NULL;
    return parsed ? parsed : json_incref(value);
}

/* vLLM has these parameters, and only their default values are supported. */
static gl_status check_neutral(const char *name, const json_t *value, gl_error *err) {
    static const struct {
        const char *name;
        int neutral;
    } rows[] = {
        {"n", 1}, {"best_of", 1}, {"use_beam_search", 0}, {"include_stop_str_in_output", 0}};
    for (size_t i = 0; i < GL_COUNT(rows); i++) {
        if (strcmp(name, rows[i].name) != 0)
            continue;
        if ((json_is_number(value) || json_is_boolean(value)) &&
            json_number_value(value) + json_is_true(value) == rows[i].neutral)
            return GL_OK;
        return gl_fail(err, GL_INVALID_ARGUMENT, "the sampling parameter %s may only be %d", name,
                       rows[i].neutral);
    }
    return gl_fail(err, GL_INVALID_ARGUMENT, "the sampling parameter \"%s\" is not supported",
                   name);
}

/* Text such as a stop string "128" must stay text. */
static bool takes_text(const char *name) {
    const gl_field *field = gl_field_find(strcmp(name, "lora_name") == 0 ? "adapter" : name);
    return field && gl_field_descriptor(field)->type == PROTOBUF_C_TYPE_BYTES;
}

static gl_status translate(json_t *parameters, json_t *fields, gl_error *err) {
    const char *name;
    json_t *value;
    json_object_foreach(parameters, name, value) {
        if (!takes_text(name))
            json_object_set_new(parameters, name, unquoted(value));
    }
    /* This is how benchmarks ask for an output of fixed length. */
    if (gl_json_field(parameters, "min_tokens") &&
        json_equal(json_object_get(parameters, "min_tokens"),
                   json_object_get(parameters, "max_tokens"))) {
        json_object_del(parameters, "min_tokens");
        json_object_set_new(parameters, "ignore_eos", json_true());
    }
    json_object_foreach(parameters, name, value) {
        if (json_is_null(value))
            continue;
        const gl_field *field = gl_field_find(name);
        if (strcmp(name, "lora_name") == 0)
            json_object_set(fields, "adapter", value);
        else if (field && field->in_vllm)
            json_object_set(fields, name, value);
        else
            GL_TRY(check_neutral(name, value, err));
    }
    return GL_OK;
}

static gl_status make_request(const gl_model_info *model, const input inputs[GL_TRITON_INPUTS],
                              gl_triton_request *out, gl_error *err) {
    json_t *parameters = NULL, *fields = json_object();
    for (uint32_t i = 0; i < model->loras; i++)
        if (strcmp(model->lora_names[i], out->message->model_name) == 0)
            json_object_set_new(fields, "adapter", json_string(model->lora_names[i]));
    gl_status status =
        gather_parameters(out->message, inputs[GL_SAMPLING_PARAMETERS], &parameters, err);
    if (status == GL_OK)
        status = translate(parameters, fields, err);
    if (!gl_json_field(fields, "logprobs") &&
        (out->gives[GL_LOGPROBS] || out->gives[GL_CUMULATIVE_LOGPROB]))
        json_object_set_new(fields, "logprobs", json_integer(0));
    if (status == GL_OK)
        status = gl_request_from_json(fields, &out->request, err);
    json_decref(parameters);
    json_decref(fields);
    return status;
}

static gl_status make_room_to_parse(gl_quota *memory, input sampling, gl_triton_request *out,
                                    gl_error *err) {
    uint64_t size = GL_MIN(sampling.text.size, MAX_PARAMETER_BYTES);
    for (size_t i = 0; i < out->message->n_parameters; i++)
        size += protobuf_c_message_get_packed_size(&out->message->parameters[i]->base);
    out->memory = (gl_share){memory, ALLOWANCE_BYTES, 0};
    if (gl_share_resize(&out->memory, JSON_GROWTH * size, 0))
        return GL_OK;
    return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                   "%sthere is no room in --queue-memory to parse the sampling parameters",
                   JSON_GROWTH * size < memory->most / 2 ? GL_BUSY ": " : "");
}

gl_status gl_triton_read(const gl_inference *inference, Inference__ModelInferRequest *message,
                         gl_triton_request *out, gl_error *err) {
    *out = (gl_triton_request){.message = message, .batch = GRAMLINE__V1__GENERATE_REQUEST__INIT};
    out->batch.n_requests = 1;
    out->batch.requests = &out->request;
    input inputs[GL_TRITON_INPUTS] = {0};
    GL_TRY(read_inputs(message, inputs, err));
    GL_TRY(choose_outputs(inputs, out, err));
    GL_TRY(make_room_to_parse(inference->rules.memory, inputs[GL_SAMPLING_PARAMETERS], out, err));
    GL_TRY(make_request(inference->rules.engine->model, inputs, out, err));
    size_t kept = 2 * protobuf_c_message_get_packed_size(&out->request->base);
    gl_share_resize(&out->memory, GL_MIN(kept, out->memory.amount), 0);
    gl_text prompt = inputs[GL_TEXT_INPUT].text;
    out->request->prompt_set_case = GRAMLINE__V1__REQUEST__PROMPT_SET_PROMPT;
    out->request->prompt = (ProtobufCBinaryData){prompt.size, (uint8_t *)prompt.bytes};
    /* Every response may carry this count, and the engine gives it only with the last. */
    if (out->streams && out->gives[GL_NUM_INPUT_TOKENS]) {
        gl_request checked;
        uint64_t bytes = out->memory.amount;
        uint64_t scratch = gl_request_most_bytes(&inference->rules, out->request);
        if (!gl_share_resize(&out->memory, bytes + GL_MIN(scratch, out->memory.quota->most / 4), 0))
            return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                           GL_BUSY ": requests fill its --queue-memory");
        GL_TRY(gl_request_check(&inference->rules, out->request, &checked, err));
        out->prompt_tokens = checked.prompt_length;
        gl_request_clear(&checked);
        gl_share_resize(&out->memory, bytes, 0);
    }
    return GL_OK;
}

void gl_triton_clear(gl_triton_request *request) {
    if (request->request)
        request->request->prompt = (ProtobufCBinaryData){0};
    gl_message_free(request->message);
    gl_message_free(request->request);
    gl_share_resize(&request->memory, 0, 0);
}
