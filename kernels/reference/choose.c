/* choose.c: the choice of experts and of tokens. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/reference/reference.h"

#define FULL_MASS 4294967296.0

static int compare_ids(const void *left, const void *right, void *context) {
    const float *scores = context;
    int32_t a = *(const int32_t *)left, b = *(const int32_t *)right;
    if (!isnan(scores[a]) != !isnan(scores[b]))
        return isnan(scores[a]) ? 1 : -1;
    if (isnan(scores[a]) || scores[a] == scores[b])
        return a - b;
    return scores[a] > scores[b] ? -1 : 1;
}

int32_t *gl_reference_rank(const float *scores, uint32_t count) {
    int32_t *ids = gl_alloc(count, sizeof *ids);
    for (uint32_t i = 0; i < count; i++)
        ids[i] = (int32_t)i;
    qsort_r(ids, count, sizeof *ids, compare_ids, (void *)scores);
    return ids;
}

double gl_reference_log_total(const float *logits, uint32_t count) {
    double largest = -INFINITY, total = 0;
    for (size_t i = 0; i < count; i++)
        largest = fmax(largest, logits[i]);
    for (size_t i = 0; i < count; i++)
        total += exp(logits[i] - largest);
    return largest + log(total);
}

void gl_reference_route(gl_device *device, gl_stream stream, const gl_route_op *op) {
    float *scores = gl_alloc(op->options, sizeof *scores);
    for (size_t r = 0; r < op->rows; r++) {
        const float *logits = op->logits + r * op->options;
        double log_total = gl_reference_log_total(logits, op->options);
        for (size_t i = 0; i < op->options; i++)
            scores[i] = (float)exp(logits[i] - log_total) + (op->bias ? op->bias[i] : 0);
        int32_t *ranked = gl_reference_rank(scores, op->options);
        double chosen = 0;
        for (size_t k = 0; k < op->top_k; k++)
            chosen += exp(logits[ranked[k]] - log_total);
        double scale = op->normalize ? op->scale / chosen : op->scale;
        for (size_t k = 0; k < op->top_k; k++) {
            gl_choice choice = {gl_destination(op, r, ranked[k]),
                                (float)(scale * exp(logits[ranked[k]] - log_total))};
            op->choices[r * op->top_k + k] = op->positions[r] < 0 ? (gl_choice){-1, 0} : choice;
            if (op->loads && op->positions[r] >= 0)
                op->loads[ranked[k]]++;
        }
        free(ranked);
    }
    free(scores);
}

static void penalize(float *logits, const gl_sampling *rule, const gl_seen_token *seen,
                     size_t start, size_t count) {
    for (size_t i = start; i < start + count; i++) {
        float *logit = &logits[seen[i].token];
        *logit = *logit > 0 ? *logit / rule->params.repetition_penalty
                            : *logit * rule->params.repetition_penalty;
        if (seen[i].generated)
            *logit -= rule->params.presence_penalty +
                      (float)seen[i].generated * rule->params.frequency_penalty;
    }
}

/* Zeroes the masses of logits under `least`, and returns the mass that is left. */
static uint64_t keep_from(uint64_t *masses, const float *logits, uint32_t vocab, float least) {
    uint64_t total = 0;
    for (size_t i = 0; i < vocab; i++) {
        if (logits[i] < least)
            masses[i] = 0;
        total += masses[i];
    }
    return total;
}

static int32_t draw(const float *logits, const int32_t *ranked, uint32_t vocab,
                    const gl_sampling *rule) {
    uint64_t *masses = gl_alloc(vocab, sizeof *masses);
    for (size_t i = 0; i < vocab; i++) {
        double share = exp(((double)logits[i] - logits[ranked[0]]) / rule->params.temperature);
        masses[i] = share >= rule->params.min_p ? (uint64_t)(share * FULL_MASS) : 0;
    }
    uint32_t kept = rule->params.top_k ? GL_MIN(rule->params.top_k, vocab) : vocab;
    uint64_t total = keep_from(masses, logits, vocab, logits[ranked[kept - 1]]);

    uint32_t last = 0;
    uint64_t running = masses[ranked[0]];
    while (last + 1 < vocab && (double)running < (double)rule->params.top_p * (double)total)
        running += masses[ranked[++last]];
    total = keep_from(masses, logits, vocab, logits[ranked[last]]);

    uint64_t target = (uint64_t)((unsigned __int128)total * rule->random >> 32);
    uint32_t token = 0;
    running = masses[0];
    while (token + 1 < vocab && running <= target)
        running += masses[++token];
    free(masses);
    return (int32_t)token;
}

static int32_t sample_token(const float *given, const gl_sampling *rule, const gl_sample_op *op) {
    uint32_t vocab = op->vocab;
    float *logits = gl_duplicate(given, vocab, sizeof *logits);
    for (size_t i = rule->bias_start; i < (size_t)rule->bias_start + rule->bias_count; i++)
        logits[op->biases[i].token] += op->biases[i].bias;
    for (size_t i = 0; rule->masked && i < vocab; i++)
        if (!(op->masks[rule->mask_start + i / 32] >> i % 32 & 1))
            logits[i] -= INFINITY;
    penalize(logits, rule, op->seen, rule->seen_start, rule->seen_count);
    penalize(logits, rule, op->seen, rule->own_seen_start, rule->own_seen_count);
    int32_t *ranked = gl_reference_rank(logits, vocab);
    int32_t token = rule->params.temperature == 0 ? ranked[0] : draw(logits, ranked, vocab, rule);
    free(ranked);
    free(logits);
    return token;
}

void gl_reference_sample(gl_device *device, gl_stream stream, const gl_sample_op *op) {
    for (size_t r = 0; r < op->rows; r++) {
        const float *logits = op->logits + r * op->vocab;
        const gl_sampling *rule = &op->sampling[r];
        gl_sample *sample = &op->samples[r];
        double log_total = gl_reference_log_total(logits, op->vocab);
        sample->token =
            rule->forced_token >= 0 ? rule->forced_token : sample_token(logits, rule, op);
        sample->logprob = (float)(logits[sample->token] - log_total);
        int32_t *ranked = gl_reference_rank(logits, op->vocab);
        for (size_t i = 0; i < rule->top_logprobs; i++) {
            sample->top_tokens[i] = ranked[i];
            sample->top_logprobs[i] = (float)(logits[ranked[i]] - log_total);
        }
        free(ranked);
    }
}
