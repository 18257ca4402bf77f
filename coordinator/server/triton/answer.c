#include "coordinator/server/triton/answer.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

/* The memory that is counted for the request's thread covers this many bytes of a response. */
enum { ALLOWANCE_BYTES = 32 << 10 };
/* What an unpacked update takes, with a token's alternatives. */
enum { UPDATE_BYTES = 640 };

/* What the next response will say. `text`, `logprobs` and `tokens` start again after each
 * response. */
typedef struct {
    gl_text_buffer text;
    gl_text_buffer logprobs; /* the items of a JSON list, which take far less as text */
    uint32_t tokens, prompt_tokens;
    double cumulative_logprob;
    char finish_reason[16];
    bool gives_logprobs;
    size_t updates; /* that are unpacked */
    gl_share memory;
} pending_response;

static json_t *score(const gl_tokenizer *tokenizer, int32_t id, float logprob, size_t rank) {
    gl_text bytes = gl_tokenizer_token(tokenizer, id);
    json_t *text = json_stringn(bytes.bytes, bytes.size);
    return json_pack("{so? so? so}", "logprob", json_real(logprob), "rank",
                     rank ? json_integer((json_int_t)rank) : NULL, "decoded_token",
                     text ? text : json_string("\uFFFD"));
}

/* The sampled token comes first. Its rank is known only if it is among the alternatives. */
static json_t *scores_at(const gl_tokenizer *tokenizer, const gl_api_update *update, size_t at) {
    const Gramline__V1__Alternatives *top =
        update->n_top_logprobs ? update->top_logprobs[at] : NULL;
    json_t *scores = json_object();
    for (size_t rank = 0; rank <= (top ? top->n_token_ids : 0); rank++) {
        int32_t id = rank ? top->token_ids[rank - 1] : update->token_ids[at];
        char key[16];
        snprintf(key, sizeof key, "%d", id);
        json_object_set_new(
            scores, key,
            score(tokenizer, id, rank ? top->logprobs[rank - 1] : update->logprobs[at], rank));
    }
    return scores;
}

static void add_scores(gl_text_buffer *items, json_t *scores) {
    char *json = json_dumps(scores, JSON_REAL_PRECISION(9));
    gl_text_append(items, gl_text_of_string(items->size > 0 ? ", " : ""));
    gl_text_append(items, gl_text_of_string(json));
    free(json);
    json_decref(scores);
}

static gl_status add_update(const gl_tokenizer *tokenizer, const gl_api_update *update,
                            pending_response *pending, gl_error *err) {
    if (update->error)
        return gl_fail(err, gl_status_named(update->error->code), "%s", update->error->message);
    gl_text_append(&pending->text, (gl_text){(const char *)update->text.data, update->text.len});
    pending->tokens += update->n_token_ids;
    for (size_t i = 0; i < update->n_logprobs; i++) {
        pending->cumulative_logprob += update->logprobs[i];
        if (pending->gives_logprobs)
            add_scores(&pending->logprobs, scores_at(tokenizer, update, i));
    }
    uint64_t bytes =
        pending->text.capacity + pending->logprobs.capacity + pending->updates * UPDATE_BYTES;
    if (!gl_share_resize(&pending->memory, bytes, bytes / 2))
        return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                       GL_BUSY ": it has no room in --queue-memory for a response of %.1f MiB",
                       (double)bytes / 0x1p20);
    snprintf(pending->finish_reason, sizeof pending->finish_reason, "%s", update->finish_reason);
    if (update->usage)
        pending->prompt_tokens = update->usage->prompt_tokens;
    return GL_OK;
}

static void put_word(gl_text_buffer *out, const void *word) {
    gl_text_append(out, (gl_text){word, sizeof(uint32_t)});
}

static void put_element(gl_text_buffer *out, gl_text text) {
    put_word(out, &(uint32_t){(uint32_t)text.size});
    gl_text_append(out, text);
}

static ProtobufCBinaryData contents_of(const pending_response *pending, size_t output) {
    gl_text_buffer out = {0};
    if (output == GL_TEXT_OUTPUT) {
        put_element(&out, gl_text_of(&pending->text));
    } else if (output == GL_FINISH_REASON) {
        const char *reason = *pending->finish_reason ? pending->finish_reason : "None";
        put_element(&out, gl_text_of_string(reason));
    } else if (output == GL_LOGPROBS) {
        put_word(&out, &(uint32_t){(uint32_t)(pending->logprobs.size + strlen("[]"))});
        gl_text_append(&out, gl_text_of_string("["));
        gl_text_append(&out, gl_text_of(&pending->logprobs));
        gl_text_append(&out, gl_text_of_string("]"));
    } else if (output == GL_CUMULATIVE_LOGPROB) {
        put_word(&out, &(float){(float)pending->cumulative_logprob});
    } else {
        put_word(&out, output == GL_NUM_INPUT_TOKENS ? &pending->prompt_tokens : &pending->tokens);
    }
    return (ProtobufCBinaryData){out.size, (uint8_t *)out.bytes};
}

/* With `pending` NULL, the response has no outputs and is the last. */
static gl_status respond(const gl_triton_request *request, const pending_response *pending,
                         const char *error, gl_triton_send *send, void *context, gl_error *err) {
    /* Triton's C++ client takes a response without this flag for the last. */
    Inference__InferParameter is_last = INFERENCE__INFER_PARAMETER__INIT;
    is_last.parameter_choice_case = INFERENCE__INFER_PARAMETER__PARAMETER_CHOICE_BOOL_PARAM;
    is_last.bool_param = !pending || *pending->finish_reason;
    Inference__ModelInferResponse__ParametersEntry flag =
        INFERENCE__MODEL_INFER_RESPONSE__PARAMETERS_ENTRY__INIT;
    flag.key = "triton_final_response";
    flag.value = &is_last;

    Inference__Tensor tensors[GL_TRITON_OUTPUTS], *rows[GL_TRITON_OUTPUTS];
    ProtobufCBinaryData contents[GL_TRITON_OUTPUTS];
    size_t count = 0;
    int64_t one = 1;
    for (size_t i = 0; pending && i < GL_TRITON_OUTPUTS; i++)
        if (request->gives[i]) {
            tensors[count] = gl_triton_describe(&gl_triton_outputs[i]);
            tensors[count].shape = &one;
            rows[count] = &tensors[count];
            contents[count++] = contents_of(pending, i);
        }

    Inference__ModelInferResponse response = INFERENCE__MODEL_INFER_RESPONSE__INIT;
    response.model_name = request->message->model_name;
    response.model_version = "1";
    response.id = request->message->id;
    response.n_parameters = 1;
    response.parameters = &(Inference__ModelInferResponse__ParametersEntry *){&flag};
    response.n_outputs = response.n_raw_output_contents = count;
    response.outputs = rows;
    response.raw_output_contents = contents;
    gl_status status = send(context, &response, error, err);
    for (size_t i = 0; i < count; i++)
        free(contents[i].data);
    return status;
}

gl_status gl_triton_answer(const gl_inference *inference, const gl_triton_request *request,
                           gl_call *api_call, gl_triton_send *send, void *context, gl_error *err) {
    pending_response pending = {.gives_logprobs = request->gives[GL_LOGPROBS],
                                .memory = {inference->rules.memory, ALLOWANCE_BYTES, 0},
                                .prompt_tokens = request->prompt_tokens};
    ProtobufCBinaryData prompt = request->request->prompt;
    if (request->echoes_prompt)
        gl_text_append(&pending.text, (gl_text){(const char *)prompt.data, prompt.len});
    gl_status status = GL_OK;
    while (status == GL_OK && !*pending.finish_reason) {
        gl_api_response *batch = gl_call_read(api_call);
        if (!batch)
            status = gl_fail(err, GL_CANCELLED, "the call was cancelled");
        pending.updates = batch ? batch->n_updates : 0;
        for (size_t i = 0; batch && i < batch->n_updates && status == GL_OK; i++) {
            status =
                add_update(inference->rules.engine->tokenizer, batch->updates[i], &pending, err);
            /* Benchmarks time tokens by responses, so none goes without text if it can wait. */
            const gl_api_update *next = i + 1 < batch->n_updates ? batch->updates[i + 1] : NULL;
            bool waits = !request->streams || pending.text.size == 0 ||
                         (next && !next->n_token_ids && next->usage);
            if (status == GL_OK && (*pending.finish_reason || !waits)) {
                status = respond(request, &pending, NULL, send, context, err);
                pending.text.size = pending.logprobs.size = pending.tokens = 0;
            }
        }
        gl_message_free(batch);
    }
    free(pending.text.bytes);
    free(pending.logprobs.bytes);
    gl_share_resize(&pending.memory, 0, 0);
    return status;
}

void gl_triton_refuse(const gl_triton_request *request, const gl_error *cause, gl_triton_send *send,
                      void *context) {
    gl_error unused;
    respond(request, NULL, cause->message, send, context, &unused);
}
