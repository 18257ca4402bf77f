#include "coordinator/api/served_model.h"

#include <stdlib.h>

#include "base/memory.h"
#include "coordinator/api/clip_call.h"

gl_served_model *gl_served_model_describe(const gl_request_rules *rules, bool with_tokens) {
    const gl_engine_info *engine = rules->engine;
    gl_served_model *model = gl_alloc(1, sizeof *model);
    gramline__v1__model_info__init(model);
    model->path = (char *)engine->model->path;
    model->name = (char *)engine->name;
    model->system_fingerprint = (char *)engine->identity->fingerprint;
    model->identity = engine->identity->parts;
    model->architecture = (char *)engine->model->architecture;
    model->version = GL_VERSION;
    model->vocab_size = engine->model->vocab;
    model->max_context = GL_MIN(engine->max_context, engine->kv_tokens);
    model->max_audio_seconds = (float)gl_longest_recording(engine);
    model->has_tokenizer = engine->tokenizer != NULL;
    if (engine->chat)
        model->chat_config = (char *)gl_chat_config(engine->chat);
    model->eos_token_ids = gl_alloc(GL_MAX_END_IDS, sizeof *model->eos_token_ids);
    model->n_eos_token_ids = gl_end_of_text_ids(engine, model->eos_token_ids);
    model->n_adapters = engine->model->loras;
    model->adapters = (char **)engine->model->lora_names;
    model->defaults = (gl_api_request *)&rules->defaults;
    model->n_tokens = with_tokens && engine->tokenizer ? engine->model->vocab : 0;
    model->tokens = gl_alloc(model->n_tokens, sizeof *model->tokens);
    for (size_t id = 0; id < model->n_tokens; id++) {
        gl_text token = gl_tokenizer_token(engine->tokenizer, (int32_t)id);
        model->tokens[id] = (ProtobufCBinaryData){token.size, (uint8_t *)token.bytes};
    }
    return model;
}

void gl_served_model_destroy(gl_served_model *model) {
    free(model->eos_token_ids);
    free(model->tokens);
    free(model);
}

gl_text gl_served_model_token(const gl_served_model *model, int32_t id) {
    if ((size_t)id >= model->n_tokens)
        return (gl_text){0};
    return (gl_text){(const char *)model->tokens[id].data, model->tokens[id].len};
}
