#include "coordinator/api/request/logit_rules.h"

#include <assert.h>
#include <stdlib.h>

#include "base/memory.h"
#include "coordinator/api/request/fields.h"
#include "kernels/ops.h"
#include "model/model.h"

static_assert(3 * GL_MAX_STOP_TOKENS + GL_MAX_LOGIT_BIASES + GL_MAX_EOS_IDS < GL_MAX_BIASES,
              "a step has room for all the rules of a request");

/* As in transformers, a checkpoint's lists may name ids that are not in the vocabulary. */
static void add_rule(gl_request *out, uint32_t vocab, gl_logit_rule rule) {
    if ((uint32_t)rule.token >= vocab)
        return;
    out->logit_rules = gl_make_room(out->logit_rules, out->logit_rule_count, sizeof rule);
    out->logit_rules[out->logit_rule_count++] = rule;
}

static void forbid(gl_request *out, uint32_t vocab, const int32_t *ids, size_t count,
                   uint32_t tokens) {
    for (size_t i = 0; i < count && tokens > 0; i++)
        add_rule(out, vocab, (gl_logit_rule){.token = ids[i], .forbidden_for = tokens});
}

static int compare_rules(const void *left, const void *right) {
    const gl_logit_rule *a = left, *b = right;
    return a->token != b->token ? a->token - b->token : (a->bias > b->bias) - (a->bias < b->bias);
}

static gl_status merge_rules(gl_request *out, uint32_t vocab, gl_error *err) {
    gl_logit_rule *rules = out->logit_rules;
    uint32_t count = 0, forbidden = 0;
    qsort(rules, out->logit_rule_count, sizeof *rules, compare_rules);
    for (uint32_t i = 0; i < out->logit_rule_count; i++) {
        if (count == 0 || rules[count - 1].token != rules[i].token) {
            rules[count++] = rules[i];
            continue;
        }
        gl_logit_rule *kept = &rules[count - 1];
        kept->forbidden_for = GL_MAX(kept->forbidden_for, rules[i].forbidden_for);
        if (rules[i].bias != 0)
            kept->bias = rules[i].bias;
    }
    out->logit_rule_count = count;
    for (uint32_t i = 0; i < count; i++)
        forbidden += rules[i].forbidden_for > 0;
    if (forbidden == vocab)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "suppress_tokens, begin_suppress_tokens and min_tokens leave no token to "
                       "start with");
    return GL_OK;
}

/* Returns how many tokens must be generated before an end-of-text token is allowed. */
static uint32_t least_length(const gl_api_request *source, uint32_t prompt_length) {
    if (source->min_tokens_set_case)
        return (uint32_t)source->min_tokens;
    uint32_t whole = source->min_length_set_case ? (uint32_t)source->min_length : 0;
    return whole > prompt_length ? whole - prompt_length : 0;
}

static gl_status check_ids(const gl_api_request *request, uint32_t vocab, gl_error *err) {
    for (size_t i = 0; i < request->n_logit_bias; i++)
        if ((uint32_t)request->logit_bias[i]->key >= vocab)
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "logit_bias has the key %d, but the vocabulary has %u tokens (ids 0 to "
                           "%u)",
                           request->logit_bias[i]->key, vocab, vocab - 1);
    GL_TRY(gl_token_ids_check("suppress_tokens", request->suppress_tokens,
                              request->n_suppress_tokens, vocab, err));
    return gl_token_ids_check("begin_suppress_tokens", request->begin_suppress_tokens,
                              request->n_begin_suppress_tokens, vocab, err);
}

gl_status gl_logit_rules_take(const gl_api_request *request, const gl_api_request *defaults,
                              const int32_t *ends, size_t end_count, uint32_t vocab,
                              gl_request *out, gl_error *err) {
    GL_TRY(check_ids(request, vocab, err));
    /* A request's min_tokens holds back every kind of stop, as in vLLM. A checkpoint's holds back
     * only its end of text, as in transformers, and gives way to a smaller max_tokens. */
    out->min_tokens = request->min_tokens_set_case ? (uint32_t)request->min_tokens : 0;
    if (out->min_tokens > out->max_tokens)
        return gl_fail(err, GL_INVALID_ARGUMENT, "min_tokens is %u, but max_tokens is %u",
                       out->min_tokens, out->max_tokens);
    forbid(out, vocab, request->stop_token_ids, request->n_stop_token_ids, out->min_tokens);
    bool has_least = request->min_tokens_set_case || request->min_length_set_case;
    forbid(out, vocab, ends, end_count,
           least_length(has_least ? request : defaults, out->prompt_length));

    const gl_api_request *from = request->n_suppress_tokens ? request : defaults;
    forbid(out, vocab, from->suppress_tokens, from->n_suppress_tokens, UINT32_MAX);
    from = request->n_begin_suppress_tokens ? request : defaults;
    forbid(out, vocab, from->begin_suppress_tokens, from->n_begin_suppress_tokens, 1);
    from = request->n_logit_bias ? request : defaults;
    for (size_t i = 0; i < from->n_logit_bias; i++)
        add_rule(
            out, vocab,
            (gl_logit_rule){.token = from->logit_bias[i]->key, .bias = from->logit_bias[i]->value});
    return out->logit_rule_count ? merge_rules(out, vocab, err) : GL_OK;
}
