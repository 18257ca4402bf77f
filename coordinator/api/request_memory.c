#include "coordinator/api/request_memory.h"

#include <string.h>

#include "base/memory.h"

enum {
    /* This covers the sequence, its detokenizer and its submission. */
    FIXED_BYTES = 1024,
    /* A stop string is held twice, with a table for matching it. */
    STOP_BYTES = 10,
    STOP_FIXED_BYTES = 128,
};

/* With penalties, each token has a place among the distinct ones and a count too. */
static uint64_t token_bytes(uint64_t tokens, bool has_penalties) {
    return tokens * sizeof(int32_t) * (has_penalties ? 3 : 1);
}

uint64_t gl_request_most_bytes(const gl_request_rules *rules, const gl_api_request *request) {
    uint64_t context = rules->engine->kv_tokens;
    uint64_t size = protobuf_c_message_get_packed_size(&request->base) -
                    (request->audio_set_case ? request->audio.len : 0);
    uint64_t completion = request->max_tokens_set_case ? (uint64_t)request->max_tokens
                          : request->fill_context      ? context
                                                       : (uint64_t)rules->defaults.max_tokens;
    uint64_t tokens = GL_MIN(size + GL_MIN(completion, context), context);
    /* Ids are copied before they are counted. */
    return FIXED_BYTES + token_bytes(tokens, true) + token_bytes(request->n_prompt_ids, false) +
           gl_request_scratch(rules, request);
}

uint64_t gl_request_bytes(const gl_request *request) {
    const gl_sampling_params *sampling = &request->sampling;
    bool has_penalties = sampling->repetition_penalty != 1 || sampling->presence_penalty != 0 ||
                         sampling->frequency_penalty != 0;
    uint64_t bytes = FIXED_BYTES + token_bytes(request->stop_token_count, false) +
                     token_bytes(request->prompt_length + request->max_tokens, has_penalties);
    bytes += gl_reply_parser_bytes(request->reply);
    bytes += (uint64_t)request->logit_rule_count * 2 * sizeof(gl_logit_rule);
    for (uint32_t i = 0; i < request->stop_count; i++)
        bytes += STOP_FIXED_BYTES + STOP_BYTES * strlen(request->stop[i]);
    return bytes;
}
