/* sample_cases.c: sampling. Tokens must match exactly, so rows on a knife's edge, where the
 * last bit of an exponential decides, are drawn again. */
#include <math.h>
#include <stdlib.h>

#include "kernels/reference/reference.h"
#include "tests/kernels/cases.h"

enum { MAX_SEEN = 40 };

/* A zero top_p or repetition_penalty stands for 1. */
static const gl_sampling greedy_rules[] = {
    {0},
    {.top_logprobs = GL_MAX_TOP_LOGPROBS},
    {.params.top_k = 5, .params.top_p = 0.5F, .top_logprobs = 1}};
static const gl_sampling drawn_rules[] = {
    {.params.temperature = 1, .params.top_p = 0.9F},
    {.params.temperature = 1},
    {.params.temperature = 0.7F, .params.top_k = 40, .top_logprobs = 3},
    {.params.temperature = 2, .params.min_p = 0.05F},
    {.params.temperature = 1.5F, .params.top_k = 50, .params.top_p = 0.8F, .params.min_p = 0.01F},
    {.params.temperature = 5, .params.top_k = 1},
    {.params.temperature = 3, .params.top_p = 1e-6F},
    {.params.temperature = 1, .params.min_p = 1},
    {.params.temperature = 1e-4F},
    {.params.temperature = 4, .params.top_k = UINT32_MAX},
    {.params.temperature = 50, .params.top_k = 3},
};
static const gl_sampling penalised_rules[] = {
    {.params.repetition_penalty = 1.8F, .top_logprobs = 5},
    {.params.presence_penalty = 2},
    {.params.frequency_penalty = 0.7F},
    {.params.repetition_penalty = 0.6F,
     .params.presence_penalty = -1,
     .params.frequency_penalty = -0.5F},
    {.params.temperature = 1,
     .params.top_k = 8,
     .params.repetition_penalty = 1.3F,
     .params.frequency_penalty = 1},
};
static const gl_sampling biased_rules[] = {
    {.bias_count = 1, .top_logprobs = 3},
    {.bias_count = MAX_SEEN, .seen_count = MAX_SEEN, .params.repetition_penalty = 3},
    {.bias_count = MAX_SEEN, .params.temperature = 1, .params.top_k = 8},
    {.bias_count = 7,
     .seen_count = 9,
     .params.temperature = 2,
     .params.top_p = 0.8F,
     .params.presence_penalty = 1},
    {.seen_count = 9, .params.repetition_penalty = 2},
};
static const gl_sampling drafted_rules[] = {
    {.masked = true, .top_logprobs = 3},
    {.masked = true, .params.temperature = 1, .params.top_k = 8},
    {.own_seen_count = GL_MAX_DRAFTS, .params.repetition_penalty = 3},
    {.seen_count = 9, .own_seen_count = 2, .params.frequency_penalty = 2},
    {.masked = true,
     .bias_count = 7,
     .seen_count = 9,
     .own_seen_count = 3,
     .params.temperature = 2,
     .params.top_p = 0.8F,
     .params.presence_penalty = 1},
    {0},
};
static const gl_sampling forced_rules[] = {
    {.forced_token = 1},
    {.forced_token = 1, .params.repetition_penalty = 2, .top_logprobs = 4},
    {0}};

static const struct {
    const gl_sampling *rules;
    size_t count;
} rule_sets[] = {
    [GREEDY] = {greedy_rules, GL_COUNT(greedy_rules)},
    [DRAWN] = {drawn_rules, GL_COUNT(drawn_rules)},
    [PENALISED] = {penalised_rules, GL_COUNT(penalised_rules)},
    [BIASED] = {biased_rules, GL_COUNT(biased_rules)},
    [DRAFTED] = {drafted_rules, GL_COUNT(drafted_rules)},
    [FORCED] = {forced_rules, GL_COUNT(forced_rules)},
};

static gl_sampling draw_rule(trial *t, const sample_case *c, uint32_t row) {
    size_t count = rule_sets[c->rules].count, turn = row / count;
    gl_sampling rule = rule_sets[c->rules].rules[(row + t->decoy) % count];
    int32_t forced = turn == 0 ? 0 : (int32_t)trial_below(t, c->vocab);
    rule.forced_token = rule.forced_token ? forced : -1;
    rule.random = turn == 1 ? 0 : turn == 2 ? UINT32_MAX : trial_below(t, UINT32_MAX);
    rule.params.top_p = rule.params.top_p > 0 ? rule.params.top_p : 1;
    rule.params.repetition_penalty =
        rule.params.repetition_penalty > 0 ? rule.params.repetition_penalty : 1;
    rule.top_logprobs = GL_MIN(rule.top_logprobs, c->vocab);
    rule.seen_start = rule.bias_start = row * MAX_SEEN;
    rule.own_seen_start = (row + 1) * MAX_SEEN - rule.own_seen_count;
    rule.mask_start = row * GL_CEIL_DIV(c->vocab, 32);
    if (c->rules == PENALISED || c->rules == FORCED)
        rule.seen_count = GL_MIN(MAX_SEEN, c->vocab);
    return rule;
}

/* Tied rows peak at zero, of either sign. Others are in turn mixed, all negative and huge. */
static void draw_logits(trial *t, const sample_case *c, uint32_t row, float *logits) {
    static const float offsets[] = {0, -20, 0, 100};
    for (size_t i = 0; i < c->vocab; i++) {
        float bell = trial_uniform(t, 3);
        bell += trial_uniform(t, 3);
        bell += trial_uniform(t, 3);
        if (c->logits == TIED)
            logits[i] = rintf(fminf(bell - 6, trial_uniform(t, 0.4F)));
        else if (c->logits == MASKED && i % 3 != 1)
            logits[i] = -INFINITY;
        else
            logits[i] = bell + offsets[row % GL_COUNT(offsets)];
    }
}

/* The likeliest tokens are the seen, the biased and the masked ones, so that the sampled token
 * changes. */
static void draw_seen(trial *t, const float *logits, uint32_t vocab, const gl_sampling *rule,
                      gl_seen_token *seen, gl_token_bias *biases, uint32_t *masks) {
    if (rule->seen_count + rule->own_seen_count + rule->bias_count == 0 && !rule->masked)
        return;
    int32_t *ranked = gl_reference_rank(logits, vocab);
    for (size_t i = 0; i < rule->bias_count; i++)
        biases[rule->bias_start + i] =
            (gl_token_bias){ranked[i], i % 3 ? trial_uniform(t, 4) : -INFINITY};
    for (size_t i = 0; i < rule->seen_count; i++)
        seen[rule->seen_start + i] = (gl_seen_token){
            ranked[rule->own_seen_count + rule->seen_count - 1 - i], trial_below(t, 4)};
    for (size_t i = 0; i < rule->own_seen_count; i++)
        seen[rule->own_seen_start + i] = (gl_seen_token){ranked[i], 1 + trial_below(t, 3)};
    if (rule->masked) {
        for (size_t i = 0; i < GL_CEIL_DIV(vocab, 32); i++)
            masks[rule->mask_start + i] = trial_below(t, UINT32_MAX);
        masks[rule->mask_start + ranked[0] / 32] &= ~(1U << ranked[0] % 32);
    }
    free(ranked);
}

static int32_t nudged_token(gl_sample_op op, gl_sampling rule, int direction) {
    if (rule.random != 0 && rule.random != UINT32_MAX)
        rule.random += (uint32_t)(direction * 8192);
    if (rule.params.top_p < 1)
        rule.params.top_p *= 1 + 1e-5F * (float)direction;
    if (rule.params.min_p < 1)
        rule.params.min_p *= 1 - 1e-4F * (float)direction;
    gl_sample sample;
    op.samples = &sample;
    op.sampling = &rule;
    gl_reference_sample(NULL, GL_STREAM_MAIN, &op);
    return sample.token;
}

static bool has_nan(const sample_case *c, size_t row) {
    return c->logits == NOT_NUMBERS && row % 3 != 1;
}

static gl_sampling draw_row(trial *t, const sample_case *c, uint32_t row, float *logits,
                            gl_seen_token *seen, gl_token_bias *biases, uint32_t *masks) {
    gl_sample_op op = {.logits = logits,
                       .seen = seen,
                       .rows = 1,
                       .vocab = c->vocab,
                       .biases = biases,
                       .masks = masks};
    gl_sampling rule;
    do {
        rule = draw_rule(t, c, row);
        draw_logits(t, c, row, logits);
        draw_seen(t, logits, c->vocab, &rule, seen, biases, masks);
    } while (rule.params.temperature > 0 &&
             nudged_token(op, rule, -1) != nudged_token(op, rule, 1));
    for (size_t i = 0; has_nan(c, row) && i < c->vocab; i++)
        if (row % 3 == 0 || i == c->vocab / 2)
            logits[i] = NAN;
    return rule;
}

static void check_nan_row(trial *t, const sample_case *c, const gl_sample *sample,
                          uint32_t top_count) {
    if ((uint32_t)sample->token >= c->vocab || !isnan(sample->logprob))
        trial_fault(t, "NaN logits gave token %d and logprob %g", sample->token, sample->logprob);
    for (size_t i = 0; i < top_count; i++)
        if ((uint32_t)sample->top_tokens[i] >= c->vocab)
            trial_fault(t, "NaN logits gave top token %d", sample->top_tokens[i]);
}

/* Column 0 is the sampled token and the rest are the alternatives. Log-probabilities are recorded
 * less 1, since one near zero is only as precise as the sum of probabilities behind it. */
static void record_samples(trial *t, const sample_case *c, const gl_sampling *rules,
                           const gl_sample *on_device) {
    enum { WIDTH = 1 + GL_MAX_TOP_LOGPROBS };
    const gl_sample *samples = trial_fetch(t, on_device, c->rows * sizeof *samples);
    double *tokens = trial_add_record(t, "token", c->rows, WIDTH, 0);
    double *logprobs = trial_add_record(t, "logprob - 1", c->rows, WIDTH, 1e-5);
    for (size_t r = 0; r < c->rows; r++) {
        if (has_nan(c, r)) {
            check_nan_row(t, c, &samples[r], rules[r].top_logprobs);
            continue;
        }
        for (size_t i = 0; i <= rules[r].top_logprobs; i++) {
            tokens[r * WIDTH + i] = i ? samples[r].top_tokens[i - 1] : samples[r].token;
            logprobs[r * WIDTH + i] =
                (i ? samples[r].top_logprobs[i - 1] : samples[r].logprob) - 1.0;
        }
    }
}

void run_sample(trial *t, const void *parameters) {
    const sample_case *c = parameters;
    size_t count = (size_t)c->rows * c->vocab;
    trial_reserve(t, (gl_work_limits){.rows = c->rows, .sample_rows = c->rows, .vocab = c->vocab});
    float *logits = trial_host(t, count, sizeof *logits);
    gl_sampling *rules = trial_host(t, c->rows, sizeof *rules);
    gl_seen_token *seen = trial_host(t, (size_t)c->rows * MAX_SEEN, sizeof *seen);
    gl_token_bias *biases = trial_host(t, (size_t)c->rows * MAX_SEEN, sizeof *biases);
    size_t mask_words = (size_t)c->rows * GL_CEIL_DIV(c->vocab, 32);
    uint32_t *masks = trial_host(t, mask_words, sizeof *masks);
    for (uint32_t r = 0; r < c->rows; r++)
        rules[r] = draw_row(t, c, r, logits + (size_t)r * c->vocab, seen, biases, masks);
    gl_sample_op whole = {.vocab = c->vocab};
    whole.samples = trial_output(t, NULL, c->rows * sizeof(gl_sample));
    whole.logits = trial_output(t, logits, count * sizeof *logits);
    whole.sampling = trial_input(t, rules, c->rows * sizeof *rules);
    whole.seen = trial_input(t, seen, sizeof *seen * c->rows * MAX_SEEN);
    whole.biases = trial_input(t, biases, sizeof *biases * c->rows * MAX_SEEN);
    whole.masks = trial_input(t, masks, mask_words * sizeof *masks);
    for (trial_piece p = {0}; trial_next(t, c->rows, &p);) {
        gl_sample_op op = whole;
        op.samples += p.first;
        op.logits += (size_t)p.first * c->vocab;
        op.sampling += p.first;
        op.rows = p.rows;
        t->device->sample(t->device, GL_STREAM_MAIN, &op);
    }
    record_samples(t, c, rules, whole.samples);
}

enum { SPAN_ROWS = 1 + GL_MAX_DRAFTS, OUTPUTS = 4 };

/* All back ends share this operation's code, so the case works out the answers itself. Each source
 * has one wrong draft at most, and the right ones after it must not count. */
void run_accept_drafts(trial *t, const void *parameters) {
    const accept_drafts_case *c = parameters;
    size_t earlier = (size_t)c->rows * SPAN_ROWS;
    trial_reserve(t, (gl_work_limits){.rows = c->rows});
    gl_draft_source *sources = trial_host(t, c->rows, sizeof *sources);
    gl_sample *samples = trial_host(t, earlier, sizeof *samples);
    int32_t *tokens = trial_host(t, earlier, sizeof *tokens);
    int32_t *positions = trial_host(t, earlier, sizeof *positions);
    int32_t(*wanted)[OUTPUTS] = trial_host(t, c->rows, sizeof *wanted);
    for (uint32_t r = 0; r < c->rows; r++) {
        int32_t row = (int32_t)(r * SPAN_ROWS), sample = (int32_t)earlier - SPAN_ROWS - row;
        bool padding = r % 5 == 3, given = r % 5 == 4;
        uint32_t drafts = given ? 0 : r % SPAN_ROWS;
        int32_t accepted = (int32_t)(r % 3 ? trial_below(t, drafts + 1) : drafts);
        int32_t start = (int32_t)trial_below(t, 1000);
        for (int32_t i = 0; i < SPAN_ROWS; i++) {
            samples[sample + i].token = (int32_t)trial_below(t, 1000);
            positions[row + i] = start + i;
            bool wrong = i == accepted + 1 && (uint32_t)i <= drafts;
            tokens[row + i] = i ? samples[sample + i - 1].token + wrong : 0;
        }
        sources[r] = (gl_draft_source){padding ? -1 : row, drafts, given ? -1 : sample, 1234,
                                       gl_mix(trial_below(t, 1000))};
        uint32_t position = (uint32_t)(start + accepted) + c->advance;
        int32_t answer[OUTPUTS] = {row + accepted, given ? 1234 : samples[sample + accepted].token,
                                   (int32_t)position,
                                   (int32_t)gl_row_random(sources[r].seed, position + 1)};
        for (size_t i = 0; i < OUTPUTS; i++)
            wanted[r][i] = padding || (i == 3 && !c->sampled) ? -1 : answer[i];
    }
    size_t bytes = c->rows * sizeof(int32_t);
    gl_accept_drafts_op whole = {.advance = c->advance};
    whole.followed = trial_output(t, NULL, bytes);
    whole.tokens = trial_output(t, NULL, bytes);
    whole.positions = trial_output(t, NULL, bytes);
    whole.sampling = trial_output(t, NULL, c->rows * sizeof(gl_sampling));
    whole.sources = trial_input(t, sources, c->rows * sizeof *sources);
    whole.earlier_tokens = trial_input(t, tokens, earlier * sizeof *tokens);
    whole.earlier_positions = trial_input(t, positions, earlier * sizeof *positions);
    whole.samples = trial_input(t, samples, earlier * sizeof *samples);
    for (trial_piece p = {0}; trial_next(t, c->rows, &p);) {
        gl_accept_drafts_op op = whole;
        op.followed += p.first;
        op.tokens += p.first;
        op.positions += p.first;
        op.sampling = c->sampled ? op.sampling + p.first : NULL;
        op.sources += p.first;
        op.rows = p.rows;
        t->device->accept_drafts(t->device, GL_STREAM_MAIN, &op);
    }
    const int32_t *got[] = {trial_fetch(t, whole.followed, bytes),
                            trial_fetch(t, whole.tokens, bytes),
                            trial_fetch(t, whole.positions, bytes)};
    const gl_sampling *sampling = trial_fetch(t, whole.sampling, c->rows * sizeof *sampling);
    double *record = trial_add_record(t, "row, token, position, random", c->rows, OUTPUTS, 0);
    for (uint32_t r = 0; r < c->rows; r++)
        for (size_t i = 0; i < OUTPUTS; i++) {
            int32_t value = i < GL_COUNT(got) ? got[i][r] : (int32_t)sampling[r].random;
            *record++ = value;
            if (value != wanted[r][i] && !t->decoy)
                trial_fault(t, "output %zu of row %u is %d, not %d", i, r, value, wanted[r][i]);
        }
}
