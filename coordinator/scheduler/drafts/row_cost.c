#include "coordinator/scheduler/drafts/row_cost.h"

#include <math.h>

#include "base/memory.h"

/* These err toward slow arithmetic, and so toward few drafts. */
static const double CPU_FLOPS_PER_BYTE = 5, GPU_FLOPS_PER_BYTE = 150;

/* The guesses at the speed of arithmetic go from 32 times that to a sixth of it. */
enum { LEAST_SLOWNESS = -16 };
static const double GUESS_RATIO = 1.242;
/* The guesses at the overhead, in readings of the dense weights and the head. */
static const double OVERHEADS[GL_OVERHEAD_GUESSES] = {0, 1, 4};
/* Like steps differ in time by about this part. */
static const double NOISE = 0.1;
/* The misfit that a guess starts with grows with the square of its slowness, and with its overhead.
 */
static const double SLOWNESS_DOUBT = 0.1, OVERHEAD_DOUBT = 1.5;
/* What is left of a misfit after one more step that tells guesses apart. */
static const double MISFIT_KEPT = 0.98;

/* Trying all guesses takes some microseconds. So after the first few trials there is one for each
 * TRIAL_SECONDS of steps at most, which only a tiny model notices. */
static const double TRIAL_SECONDS = 0.005, FIRST_TRIALS = 50;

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
    weights.dense.bytes += (double)costs->draft_fill.bytes;
    weights.dense.flops += costs->draft_fill.flops;
    const gl_layer_cost *draft = &costs->draft;
    weights.pass = weights.head;
    if (costs->head_copy_bytes > 0)
        weights.pass.bytes = (double)costs->head_copy_bytes;
    weights.pass.bytes +=
        (double)draft->dense.bytes + info->experts_per_token * (double)draft->expert.bytes;
    weights.pass.flops += draft->dense.flops + info->experts_per_token * draft->expert.flops;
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

/* Reading and computing overlap, but not fully where they take about as long. The sixth power
 * fits the times of 1 to 8 rows on a CPU. */
static double part_time(double reading, double computing) {
    return cbrt(hypot(reading * reading * reading, computing * computing * computing));
}

/* Each lane reads the dense weights, whereas the lanes share the reading of the experts. */
static double estimate(const gl_row_costs *costs, const gl_step_load *load, int32_t slowness) {
    const gl_step_weights *w = &costs->weights;
    double flop = pow(GUESS_RATIO, slowness) / w->flops_per_byte, lanes = costs->lanes;
    double experts_read = 1 - pow(1 - w->expert_chance, load->rows);
    return part_time(lanes * w->dense.bytes, flop * load->rows * w->dense.flops) +
           part_time(load->logits > 0 ? lanes * w->head.bytes : 0,
                     flop * load->logits * w->head.flops) +
           part_time(experts_read * w->experts.bytes, flop * load->rows * w->experts.flops) +
           part_time(load->keys_read * w->key.bytes, flop * load->keys_attended * w->key.flops) +
           part_time(load->spans * w->state.bytes, flop * load->rows * w->state.flops) +
           part_time(load->passes * lanes * w->pass.bytes, flop * load->pass_rows * w->pass.flops);
}

double gl_load_time(const gl_row_costs *costs, const gl_step_load *load) {
    return costs->overhead + estimate(costs, load, costs->slowness);
}

/* A guess is judged by how well it explains the change from one step to the next, so neither the
 * device's own speed nor a busy spell on it matters. A misfit grows only with the logarithm of an
 * error, since some steps meet more than their load, such as a graph to record. */
static void try_guesses(gl_row_costs *costs, const gl_step_load *load, double seconds) {
    double reading = costs->lanes * (costs->weights.dense.bytes + costs->weights.head.bytes);
    double change = seconds / costs->last_seconds, least = INFINITY;
    for (int32_t i = 0, slowness = LEAST_SLOWNESS; i < GL_SPEED_GUESSES; i++, slowness++) {
        double before = estimate(costs, &costs->last_load, slowness);
        double after = estimate(costs, load, slowness);
        for (int32_t j = 0; j < GL_OVERHEAD_GUESSES; j++) {
            double overhead = OVERHEADS[j] * reading, *misfit = &costs->misfits[i][j];
            double error = log(change * (before + overhead) / (after + overhead)) / NOISE;
            *misfit = MISFIT_KEPT * *misfit + log1p(error * error);
            double doubt = SLOWNESS_DOUBT * slowness * slowness + OVERHEAD_DOUBT * OVERHEADS[j];
            if (*misfit + doubt < least) {
                least = *misfit + doubt;
                costs->slowness = slowness;
                costs->overhead = overhead;
            }
        }
    }
}

/* Only two unlike steps tell guesses apart. The very first step is slow for reasons of its own. */
void gl_row_costs_learn(gl_row_costs *costs, const gl_step_load *load, double seconds) {
    if (!(seconds > 0))
        return;
    const gl_step_load *last = &costs->last_load;
    bool unlike =
        load->passes != last->passes || fabs(load->rows - last->rows) > NOISE * last->rows;
    costs->debt = fmax(costs->debt - seconds, 0);
    if (costs->steps++ >= 2 && unlike && costs->debt < FIRST_TRIALS * TRIAL_SECONDS) {
        costs->debt += TRIAL_SECONDS;
        try_guesses(costs, load, seconds);
    }
    costs->last_load = *load;
    costs->last_seconds = seconds;
}
