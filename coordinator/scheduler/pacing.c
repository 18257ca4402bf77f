#include "coordinator/scheduler/pacing.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"

/* This much arithmetic takes as long as reading one byte. */
static const double CPU_FLOPS_PER_BYTE = 10, GPU_FLOPS_PER_BYTE = 200;

/* A step reads most weights however small it is, so a hurried chunk is at least this part of the
 * largest step. */
static const double SMALLEST_CHUNK_RATIO = 4;
/* Prompts of mean cost fill a step to its limit of tokens, with this much to spare. */
static const double FULL_STEP_SLACK = 1.125;

/* A chunk of this part of the largest step takes about as long as a step that only decodes. */
static const double LONE_CHUNK_RATIO = 16;

/* These were tuned with the simulator. A lane's backlog lasts BACKLOG_STEPS, or less while few
 * sequences would suffer from a long step. The pace falls slowly, so that a burst ends as fast as
 * it began. */
static const double BACKLOG_STEPS = 16, STEPS_PER_DECODER = 0.5, SLOWEST_PACE = 64,
                    PACE_KEPT = 0.99;

gl_attention_weights gl_weigh_attention(const gl_model_costs *costs, bool gpus) {
    gl_attention_weights weights = {0};
    double token = 0, bytes = 0;
    for (uint32_t i = 0; i < costs->info->layers; i++) {
        const gl_layer_cost *layer = &costs->layers[i];
        token += layer->dense.flops + layer->context.state_flops +
                 layer->expert.flops * costs->info->experts_per_token;
        weights.key += layer->context.key_flops;
        weights.most_keys = GL_MAX(weights.most_keys, layer->context.most_keys);
        bytes += (double)(layer->context.kv_bytes - layer->context.index_bytes);
    }
    weights.key /= token;
    weights.read =
        fmax(weights.key, bytes * (gpus ? GPU_FLOPS_PER_BYTE : CPU_FLOPS_PER_BYTE) / token);
    return weights;
}

static double keys_at(const gl_attention_weights *weights, double position) {
    return weights->most_keys && position > weights->most_keys ? weights->most_keys : position;
}

double gl_decode_cost(const gl_attention_weights *weights, uint32_t position) {
    return 1 + weights->read * keys_at(weights, position);
}

double gl_chunk_cost(const gl_attention_weights *weights, uint32_t first, uint32_t tokens) {
    return tokens * (1 + weights->key * keys_at(weights, first + tokens / 2.0));
}

uint32_t gl_chunk_within(const gl_attention_weights *weights, uint32_t first, uint32_t most,
                         double cost) {
    uint32_t least = 1;
    while (least < most) {
        uint32_t middle = most - (most - least) / 2;
        if (gl_chunk_cost(weights, first, middle) <= cost)
            least = middle;
        else
            most = middle - 1;
    }
    return least;
}

/* With nobody decoding, a prompt is cut only so as to fill the pipeline. */
static double hurried_pace(const gl_demand *demand) {
    return fmax(ceil(demand->fullest_cost / demand->stages),
                demand->max_batch_tokens / SMALLEST_CHUNK_RATIO);
}

/* While some are decoding, a backlog is kept on purpose, so that every lane has prompts for every
 * step. */
static double steady_pace(const gl_demand *demand) {
    double steps = fmin(demand->decoding * STEPS_PER_DECODER, BACKLOG_STEPS * demand->lanes);
    return fmax(demand->backlog_cost / steps, SLOWEST_PACE);
}

static int compare_costs(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

double gl_median_cost(double *costs, uint32_t count) {
    qsort(costs, count, sizeof *costs, compare_costs);
    return costs[(count - 1) / 2];
}

/* All lanes wait for the fullest. So while some are decoding, a step is long only if most lanes
 * have prompts to fill it with, and a long prompt in one lane goes in small chunks. */
static double shared_pace(const gl_demand *demand) {
    return fmax(demand->median_cost,
                fmax(demand->max_batch_tokens / LONE_CHUNK_RATIO, SLOWEST_PACE));
}

double gl_step_level(const gl_demand *demand, double *pace) {
    if (demand->stages * demand->lanes == 1 || demand->backlog_tokens == 0) {
        *pace = 0;
        return INFINITY;
    }
    double full = demand->max_batch_tokens * demand->backlog_cost / demand->backlog_tokens;
    double most = full * FULL_STEP_SLACK, hurried = fmin(hurried_pace(demand), most);
    double steady = demand->decoding ? fmax(steady_pace(demand), *pace * PACE_KEPT) : INFINITY;
    if (demand->decoding && demand->lanes > 1)
        steady = fmin(steady, shared_pace(demand));
    *pace = fmin(steady, hurried);
    return fmin(demand->decode_cost / demand->lanes + *pace, most);
}

bool gl_wants_spare_step(const gl_demand *demand) {
    return demand->decoding == 0 &&
           demand->backlog_tokens >= (double)demand->max_batch_tokens * demand->lanes;
}
