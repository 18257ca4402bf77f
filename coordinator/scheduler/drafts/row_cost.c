#include "coordinator/scheduler/drafts/row_cost.h"

#include <math.h>

#include "base/memory.h"

/* These err toward slow arithmetic, and so toward few drafts. */
static const double CPU_FLOPS_PER_BYTE = 5, GPU_FLOPS_PER_BYTE = 150;

/* These are on the scale of logarithms. A step that is further than SURPRISE from its estimate has
 * met something other than its load, such as a graph to record. */
static const double SURPRISE = 1, MOST_ERROR = 0.4, MOST_SLOWNESS = 1.5, LEAST_SLOWNESS = -4;
/* The part of an error that is learnt at once. */
static const double LEARNING_RATE = 0.3;

gl_step_weights gl_weigh_steps(const gl_model_costs *costs, bool gpus) {
    const gl_model_info *info = costs->info;
    gl_step_weights weights = {
        .dense = {(double)(costs->embedding.bytes - costs->lookup_bytes), costs->embedding.flops},
        .head = {(double)costs->head.bytes, costs->head.flops},
        .expert_chance = info->experts ? info->experts_per_token / info->experts : 0,
        .flops_per_byte = gpus ? GPU_FLOPS_PER_BYTE : CPU_FLOPS_PER_BYTE};
    for (uint32_t i = 0; i < info->layers; i++) {
        const gl_layer_cost *layer = &costs->layers[i];
        weights.dense.bytes += (double)layer->dense.bytes;
        weights.dense.flops += layer->dense.flops;
        weights.experts.bytes += (double)layer->expert.bytes * info->experts;
        weights.experts.flops += layer->expert.flops * info->experts_per_token;
        weights.key.bytes += (double)(layer->context.kv_bytes - layer->context.index_bytes);
        weights.key.flops += layer->context.key_flops;
        weights.state.bytes += 2 * (double)layer->context.state_bytes;
        weights.state.flops += layer->context.state_flops;
        weights.most_keys = GL_MAX(weights.most_keys, layer->context.most_keys);
    }
    weights.pass = weights.head;
    return weights;
}

void gl_step_load_add(gl_step_load *load, const gl_step_weights *weights, uint32_t first_position,
                      uint32_t rows, uint32_t logits) {
    double most = weights->most_keys ? weights->most_keys : INFINITY;
    load->spans++;
    load->rows += rows;
    load->logits += logits;
    load->keys_read += fmin(first_position + rows, most);
    load->keys_attended += rows * fmin(first_position + (rows + 1) / 2.0, most);
}

typedef struct {
    double time, arithmetic; /* the second is the part of the first that slower arithmetic scales */
    double flop_time;
} estimate;

/* Reading and computing overlap, but not fully where they take about as long. */
static void add_part(estimate *sum, double bytes, double flops) {
    double computing = flops * sum->flop_time, cube = computing * computing * computing;
    double time = cbrt(bytes * bytes * bytes + cube);
    sum->time += time;
    sum->arithmetic += time > 0 ? cube / (time * time) : 0;
}

/* Each lane reads the dense weights, whereas the lanes share the reading of the experts. */
static estimate estimate_step(const gl_row_costs *times, const gl_step_load *load) {
    const gl_step_weights *w = &times->weights;
    estimate sum = {.flop_time = exp(times->slowness) / w->flops_per_byte};
    double lanes = times->lanes, experts_read = 1 - pow(1 - w->expert_chance, load->rows);
    add_part(&sum, lanes * w->dense.bytes, load->rows * w->dense.flops);
    add_part(&sum, load->logits > 0 ? lanes * w->head.bytes : 0, load->logits * w->head.flops);
    add_part(&sum, experts_read * w->experts.bytes, load->rows * w->experts.flops);
    add_part(&sum, load->keys_read * w->key.bytes, load->keys_attended * w->key.flops);
    add_part(&sum, load->spans * w->state.bytes, load->rows * w->state.flops);
    add_part(&sum, load->passes * lanes * w->pass.bytes, load->pass_rows * w->pass.flops);
    return sum;
}

double gl_load_time(const gl_row_costs *times, const gl_step_load *load) {
    return estimate_step(times, load).time;
}

/* An error that steps of every load share is one of scale, which no choice depends on. Only a step
 * with more or less arithmetic than usual tells of the speed of that. */
void gl_row_costs_learn(gl_row_costs *times, const gl_step_load *load, double seconds) {
    estimate expected = estimate_step(times, load);
    if (!(seconds > 0 && expected.time > 0))
        return;
    double error = log(seconds / expected.time) - times->byte_time;
    double share = expected.arithmetic / expected.time, unusual = share - times->usual_share;
    if (fabs(error) > SURPRISE) {
        times->byte_time += error;
        times->usual_share = share;
        return;
    }
    double learnt = LEARNING_RATE * fmax(fmin(error, MOST_ERROR), -MOST_ERROR);
    double slowness = fmax(fmin(times->slowness + learnt * unusual, MOST_SLOWNESS), LEAST_SLOWNESS);
    times->byte_time += learnt - (slowness - times->slowness) * times->usual_share;
    times->slowness = slowness;
    times->usual_share += LEARNING_RATE * unusual;
}
