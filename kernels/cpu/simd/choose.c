/* choose.c: the choice of experts and of tokens. A task is a row. */
#include "kernels/cpu/simd/rows.h"

#define FULL_MASS 0x1p32F

/* Each thread has two arrays of `count` words. */
static size_t two_arrays(size_t count) {
    return 2 * GL_ROUND_UP(count * WORD, GL_CACHE_LINE);
}

static void *thread_array(const gl_job *job, uint32_t thread, size_t which) {
    return thread_arena(job, thread).base + which * job->thread_bytes / 2;
}

static float rank_of(float score) {
    return isnan(score) ? -INFINITY : score;
}

/* Finds the ids of the k best scores: best first, and the lower id on a tie. 0 < k <= count. */
static void find_best(int32_t *ids, size_t k, const float *scores, size_t count) {
    size_t held = 0;
    float least = -INFINITY;
    for (size_t at = 0; at < count; at += LANES) {
        if (held == k && !vec_any(vec_read_or(scores, GL_F32, at, count, -INFINITY) > least))
            continue;
        for (size_t id = at; id < GL_MIN(at + LANES, count); id++) {
            if (held == k && !(scores[id] > least))
                continue;
            size_t place = held < k ? held++ : k - 1;
            for (; place && scores[id] > rank_of(scores[ids[place - 1]]); place--)
                ids[place] = ids[place - 1];
            ids[place] = (int32_t)id;
            least = rank_of(scores[ids[held - 1]]);
        }
    }
}

/* Finds the single best id. Only the stretch that has the best score is searched for it. */
static int32_t best_id(const float *scores, size_t count) {
    enum { CHAINS = 4, STRETCH = 32 * LANES };
    size_t best_start = 0;
    float best = -INFINITY;
    for (size_t start = 0; start < count; start += STRETCH) {
        vec most[CHAINS] = {vec_of(best), vec_of(best), vec_of(best), vec_of(best)};
        if (start + STRETCH <= count) {
#pragma GCC unroll 32
            for (size_t v = 0; v < STRETCH / LANES; v++)
                most[v % CHAINS] = vec_max(vec_load(scores + start + v * LANES), most[v % CHAINS]);
        } else {
            for (size_t i = start; i < count; i += LANES)
                most[0] = vec_max(vec_read_or(scores, GL_F32, i, count, best), most[0]);
        }
        vec all = vec_max(vec_max(most[0], most[1]), vec_max(most[2], most[3]));
        if (vec_any(all > best)) {
            best = vec_largest(all);
            best_start = start;
        }
    }
    int32_t id = 0;
    find_best(&id, 1, scores + best_start, GL_MIN(STRETCH, count - best_start));
    return (int32_t)best_start + id;
}

/* Returns the sum of exp(logit - largest). A few vectors at a time are added in f32. */
static double total_share(const float *logits, size_t count, float largest) {
    enum { GROUP = 4 * LANES };
    vec_f64 sums = {0};
    size_t i = 0;
    for (; i + GROUP <= count; i += GROUP) {
        vec shares = vec_of(0);
#pragma GCC unroll 4
        for (size_t at = 0; at < GROUP; at += LANES)
            shares += vec_exp2((vec_load(logits + i + at) - largest) * (float)M_LOG2E);
        sums = f64_add(sums, f64_of(shares));
    }
    for (; i < count; i += LANES) {
        vec below = vec_read_or(logits, GL_F32, i, count, -INFINITY) - largest;
        sums = f64_add(sums, f64_of(vec_exp2(below * (float)M_LOG2E)));
    }
    return f64_sum(sums);
}

gl_best_token GL_PATH(find_best_token)(const float *logits, size_t count) {
    int32_t best = best_id(logits, count);
    return (gl_best_token){best, (float)-log(total_share(logits, count, logits[best]))};
}

static void route_row(void *context, size_t row, uint32_t thread) {
    const gl_route_op *op = ((const gl_job *)context)->op;
    gl_choice *choices = op->choices + row * op->top_k;
    if (op->positions[row] < 0) {
        for (size_t k = 0; k < op->top_k; k++)
            choices[k] = (gl_choice){-1, 0};
        return;
    }
    size_t count = op->options;
    const float *logits = op->logits + row * count;
    float *scores = thread_array(context, thread, 0);
    int32_t *ids = thread_array(context, thread, 1);
    float largest = logits[best_id(logits, count)];
    float total = (float)total_share(logits, count, largest);
    for (size_t i = 0; i < count; i += LANES)
        vec_store(scores + i, vec_exp(vec_read(logits, GL_F32, i, count) - largest) / total +
                                  (op->bias ? vec_read(op->bias, GL_F32, i, count) : vec_of(0)));
    find_best(ids, op->top_k, scores, count);
    float chosen = 0;
    for (size_t k = 0; k < op->top_k; k++) {
        choices[k] = (gl_choice){ids[k], expf(logits[ids[k]] - largest)};
        chosen += choices[k].weight;
    }
    for (size_t k = 0; k < op->top_k; k++)
        choices[k].weight = op->scale * (choices[k].weight / (op->normalize ? chosen : total));
}

size_t GL_PATH(route_scratch)(const gl_cpu *cpu, const gl_work_limits *limits) {
    return gl_pool_threads(cpu->pool) * two_arrays(limits->route_options);
}

void GL_PATH(route)(gl_device *device, gl_stream stream, const gl_route_op *op) {
    run_job(device, op->top_k ? op->rows : 0, route_row, op, two_arrays(op->options));
    for (size_t row = 0; row < op->rows && (op->loads || op->destinations); row++)
        for (size_t k = 0; k < op->top_k && op->positions[row] >= 0; k++) {
            int32_t *option = &op->choices[row * op->top_k + k].expert;
            if (op->loads)
                op->loads[*option]++;
            *option = gl_destination(op, row, *option);
        }
}

/* These are the penalised logits and their masses, padded to whole vectors with tokens that have
 * none. Masses are whole numbers, so their sums in f64 are exact in any order. */
typedef struct {
    float *logits, *masses;
    size_t count;
} distribution;

/* Returns the mass of the tokens whose logits are `least` or more. */
static double mass_from(const distribution *tokens, float least) {
    vec_f64 sums = {0};
    for (size_t i = 0; i < tokens->count; i += LANES) {
        vec_i32 kept = vec_load(tokens->logits + i) >= least;
        sums = f64_add(sums, f64_of(vec_select(kept, vec_load(tokens->masses + i), vec_of(0))));
    }
    return f64_sum(sums);
}

/* These number the floats in order, with both zeros as 0. */
static int64_t number_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    int64_t sign = -(int64_t)(bits >> 31);
    return ((bits & INT32_MAX) ^ sign) - sign;
}

static float float_numbered(int64_t number) {
    uint32_t bits = number < 0 ? 0x80000000U | (uint32_t)-number : (uint32_t)number;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Adds each token that is numbered from `low` to `high` to its bucket. */
static void fill_buckets(double *buckets, const distribution *tokens, int64_t low, int64_t high,
                         int shift, bool by_mass) {
    float least = float_numbered(low), most = float_numbered(high);
    for (size_t at = 0; at < tokens->count; at += LANES) {
        vec logits = vec_load(tokens->logits + at);
        if (!vec_any((logits >= least) & (logits <= most)))
            continue;
        for (size_t id = at; id < at + LANES; id++) {
            uint64_t above = (uint64_t)(number_of(tokens->logits[id]) - low);
            if (above <= (uint64_t)(high - low))
                buckets[above >> shift] += by_mass ? tokens->masses[id] : 1;
        }
    }
}

/* Returns the highest logit, not under `least`, from which the tokens have a mass or a count of
 * `needed`. Three ever finer histograms find it without a sort. */
static float find_cut(const distribution *tokens, float least, double needed, bool by_mass) {
    enum { BITS = 11 };
    int64_t low = number_of(least), high = number_of(INFINITY);
    for (int shift = 2 * BITS; shift >= 0; shift -= BITS) {
        double buckets[1 << BITS] = {0};
        fill_buckets(buckets, tokens, low, high, shift, by_mass);
        int64_t bucket = (high - low) >> shift;
        for (; bucket && buckets[bucket] < needed; bucket--)
            needed -= buckets[bucket];
        low += bucket << shift;
        high = GL_MIN(high, low + ((int64_t)1 << shift) - 1);
    }
    return float_numbered(low);
}

static void fill_masses(const distribution *tokens, const gl_sampling *rule, float largest) {
    for (size_t i = 0; i < tokens->count; i += LANES) {
        vec share = vec_exp((vec_load(tokens->logits + i) - largest) / rule->params.temperature);
        vec mass = vec_select(share >= rule->params.min_p, share * FULL_MASS, vec_of(0));
        /* Floats from 2^23 up are whole already. */
        vec_i32 small = mass < 0x1p23F;
        vec_i32 whole = __builtin_convertvector(vec_select(small, mass, vec_of(0)), vec_i32);
        vec_store(tokens->masses + i, vec_select(small, __builtin_convertvector(whole, vec), mass));
    }
}

/* Returns `best` if no token has any mass, which happens only with logits that are not finite. */
static int32_t draw(const distribution *tokens, const gl_sampling *rule, size_t vocab,
                    int32_t best) {
    fill_masses(tokens, rule, tokens->logits[best]);
    float least = -INFINITY;
    if (rule->params.top_k && rule->params.top_k < vocab)
        least = find_cut(tokens, least, rule->params.top_k, false);
    if (rule->params.top_p < 1) {
        double needed = (double)rule->params.top_p * mass_from(tokens, least);
        least = find_cut(tokens, least, fmax(needed, 1), true);
    }
    uint64_t total = (uint64_t)mass_from(tokens, least);
    uint64_t target = (total >> 32) * rule->random + ((total & UINT32_MAX) * rule->random >> 32);

    /* Whole stretches are skipped first, then the tokens of the one that has the sampled token. */
    enum { STRETCH = 256 };
    double left = (double)target;
    size_t id = 0;
    for (; id + STRETCH < tokens->count; id += STRETCH) {
        distribution stretch = {tokens->logits + id, tokens->masses + id, STRETCH};
        double mass = mass_from(&stretch, least);
        if (mass > left)
            break;
        left -= mass;
    }
    for (; id < vocab; id++) {
        left -= tokens->logits[id] >= least ? tokens->masses[id] : 0;
        if (left < 0)
            return (int32_t)id;
    }
    return best;
}

static void apply_mask(const distribution *tokens, const uint32_t *mask) {
    vec_u32 bits;
    for (uint32_t lane = 0; lane < LANES; lane++)
        bits[lane] = 1U << lane;
    for (size_t i = 0; i < tokens->count; i += LANES) {
        vec logits = vec_load(tokens->logits + i);
        vec_i32 allowed = (bits & mask[i / 32] >> i % 32) != 0;
        vec_store(tokens->logits + i, vec_select(allowed, logits, logits - INFINITY));
    }
}

static void penalize(float *logits, const gl_sampling_params *params, const gl_seen_token *seen,
                     size_t start, size_t count) {
    for (size_t i = start; i < start + count; i++) {
        float *logit = &logits[seen[i].token];
        *logit =
            *logit > 0 ? *logit / params->repetition_penalty : *logit * params->repetition_penalty;
        if (seen[i].generated)
            *logit -=
                params->presence_penalty + (float)seen[i].generated * params->frequency_penalty;
    }
}

/* Follows the steps at gl_sampling. `best` is the best token before biases and penalties. */
static int32_t sample_token(const gl_sample_op *op, const gl_sampling *rule, const float *given,
                            int32_t best, const distribution *tokens) {
    bool changed = rule->seen_count || rule->own_seen_count || rule->bias_count || rule->masked;
    if (rule->params.temperature == 0 && !changed)
        return best;
    for (size_t i = 0; i < tokens->count; i += LANES)
        vec_store(tokens->logits + i, vec_read_or(given, GL_F32, i, op->vocab, -INFINITY));
    for (size_t i = 0; i < rule->bias_count; i++) {
        gl_token_bias biased = op->biases[rule->bias_start + i];
        tokens->logits[biased.token] += biased.bias;
    }
    if (rule->masked)
        apply_mask(tokens, op->masks + rule->mask_start);
    penalize(tokens->logits, &rule->params, op->seen, rule->seen_start, rule->seen_count);
    penalize(tokens->logits, &rule->params, op->seen, rule->own_seen_start, rule->own_seen_count);
    if (changed)
        best = best_id(tokens->logits, op->vocab);
    return rule->params.temperature == 0 ? best : draw(tokens, rule, op->vocab, best);
}

static void sample_row(void *context, size_t row, uint32_t thread) {
    const gl_sample_op *op = ((const gl_job *)context)->op;
    const gl_sampling *rule = &op->sampling[row];
    const float *logits = op->logits + row * op->vocab;
    gl_sample *sample = &op->samples[row];
    distribution tokens = {thread_array(context, thread, 0), thread_array(context, thread, 1),
                           GL_ROUND_UP((size_t)op->vocab, LANES)};
    int32_t best = best_id(logits, op->vocab);
    sample->token = rule->forced_token >= 0 ? rule->forced_token
                                            : sample_token(op, rule, logits, best, &tokens);

    float largest = logits[best];
    double log_total = largest + log(total_share(logits, op->vocab, largest));
    sample->logprob = (float)(logits[sample->token] - log_total);
    if (rule->top_logprobs)
        find_best(sample->top_tokens, rule->top_logprobs, logits, op->vocab);
    for (size_t i = 0; i < rule->top_logprobs; i++)
        sample->top_logprobs[i] = (float)(logits[sample->top_tokens[i]] - log_total);
}

size_t GL_PATH(sample_scratch)(const gl_cpu *cpu, const gl_work_limits *limits) {
    return gl_pool_threads(cpu->pool) * two_arrays(limits->vocab);
}

void GL_PATH(sample)(gl_device *device, gl_stream stream, const gl_sample_op *op) {
    run_job(device, op->rows, sample_row, op, two_arrays(op->vocab));
}
