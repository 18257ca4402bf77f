/* step_cost.c: what a step reads and computes, operation by operation. */
#include <math.h>
#include <stdlib.h>

#include "kernels/ops_speech.h"
#include "model/cost/costs.h"

static void add(gl_step_cost *cost, gl_cost_kind kind, double bytes, double flops) {
    cost->operations[kind].bytes += bytes;
    cost->operations[kind].flops += flops;
    cost->bytes += bytes;
    cost->flops += flops;
}

/* Counts `rows` rows going through a part of the model. */
static void add_part(gl_step_cost *cost, gl_cost_kind kind, double bytes, double rows,
                     gl_part_cost part) {
    add(cost, kind, bytes, rows * part.flops);
    cost->operations[kind].fp8_flops += rows * part.fp8_flops;
    cost->fp8_flops += rows * part.fp8_flops;
}

/* Counts the keys that a sequence's first `tokens` tokens attend to, if none sees more than
 * `most`. */
static double keys_seen(double tokens, double most) {
    double rising = fmin(tokens, most);
    return rising * (rising + 1) / 2 + (tokens - rising) * rising;
}

static void add_context(gl_step_cost *cost, const gl_context_cost *context, gl_span_shape span) {
    double sequences = span.sequences, end = (double)span.cached + span.tokens;
    double most = context->most_keys ? context->most_keys : end;
    double attended = keys_seen(end, most) - keys_seen(span.cached, most);
    double scored = keys_seen(end, end) - keys_seen(span.cached, end);
    double read = fmin(end, attended) * (double)(context->kv_bytes - context->index_bytes) +
                  end * (double)context->index_bytes;
    add(cost, GL_COST_ATTENTION, sequences * read,
        sequences * (attended * context->key_flops + scored * context->index_flops));
    /* A state is read and written. */
    add(cost, GL_COST_STATE, sequences * 2 * (double)(context->state_bytes - context->rewind_bytes),
        sequences * span.tokens * context->state_flops);
}

gl_step_cost gl_context_step_cost(const gl_context_cost *context, gl_span_shape span) {
    gl_step_cost cost = {0};
    add_context(&cost, context, span);
    return cost;
}

static void add_ends(gl_step_cost *cost, const gl_model_costs *costs, const gl_step_share *share,
                     double rows, double logits) {
    const gl_model_info *info = costs->info;
    double row_bytes =
        (double)costs->lookup_bytes / info->vocab + (double)(info->tables * costs->table_row_bytes);
    if (share->first_layer == 0 && rows > 0)
        add_part(cost, GL_COST_EMBEDDING,
                 (double)(costs->embedding.bytes - costs->lookup_bytes) + rows * row_bytes, rows,
                 costs->embedding);
    if (share->end_layer == info->layers && logits > 0)
        add_part(cost, GL_COST_HEAD, (double)costs->head.bytes, logits, costs->head);
}

gl_step_cost gl_share_cost(const gl_model_costs *costs, const gl_step_share *share) {
    const gl_model_info *info = costs->info;
    double rows = 0, logits = 0;
    for (size_t i = 0; i < share->span_count; i++) {
        rows += (double)share->spans[i].sequences * share->spans[i].tokens;
        logits += (double)share->spans[i].sequences * share->spans[i].logits;
    }
    double chance = info->experts ? info->experts_per_token / info->experts : 0;
    double experts_read = share->experts * (1 - pow(1 - chance, rows + share->other_rows));
    double expert_rows = share->experts * chance * (rows + share->other_rows);

    gl_step_cost cost = {0};
    add_ends(&cost, costs, share, rows, logits);
    for (uint32_t i = share->first_layer; i < share->end_layer; i++) {
        const gl_layer_cost *layer = &costs->layers[i];
        if (rows > 0)
            add_part(&cost, GL_COST_DENSE, (double)layer->dense.bytes, rows, layer->dense);
        add_part(&cost, GL_COST_EXPERTS, experts_read * (double)layer->expert.bytes, expert_rows,
                 layer->expert);
        for (size_t j = 0; j < share->span_count; j++)
            add_context(&cost, &layer->context, share->spans[j]);
    }
    return cost;
}

double gl_clip_layer_flops(const gl_layer_cost *layer, uint32_t frames, gl_key_mask mask) {
    gl_key_window window = gl_window_of((gl_clip_span){.rows = frames, .mask = mask});
    double keys = 0;
    for (uint32_t frame = 0; frame < frames; frame++)
        keys += gl_end_key(window, frame, frames) - gl_first_key(window, frame);
    return frames * layer->dense.flops + keys * layer->context.key_flops;
}

double gl_clip_flops(const gl_model_costs *costs, uint32_t frames, gl_key_mask mask) {
    double flops = frames * costs->embedding.flops;
    for (uint32_t i = 0; i < costs->info->layers; i++)
        flops += gl_clip_layer_flops(&costs->layers[i], frames, mask);
    return flops;
}

double gl_equivalent_flops(gl_effort effort, gl_effort rates) {
    double saving = rates.fp8_flops > rates.flops ? 1 - rates.flops / rates.fp8_flops : 0;
    return effort.flops - saving * effort.fp8_flops;
}

double gl_step_limit_seconds(const gl_step_cost *cost, gl_effort rates) {
    double seconds = 0;
    for (gl_cost_kind kind = 0; kind < GL_COST_KINDS; kind++)
        seconds += fmax(cost->operations[kind].bytes / rates.bytes,
                        gl_equivalent_flops(cost->operations[kind], rates) / rates.flops);
    return seconds;
}
