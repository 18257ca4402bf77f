#include "model/cost/step_time.h"

#include <math.h>

#include "base/memory.h"
#include "kernels/sample_parts.h"
#include "model/blocks/head.h"
#include "model/cost/constants.h"
#include "model/pass.h"

enum { MOST_FUSED_ROWS = 4 };

const char *gl_time_part_name(gl_time_part part) {
    static const char *const NAMES[GL_TIME_PARTS] = {
        "dense",   "attention", "experts",   "launches", "head", "drafts",
        "gathers", "exchange",  "hand_over", "tables",   "host"};
    return NAMES[part];
}

/* What the lanes of a stage have in common in one step. */
typedef struct {
    const gl_timed_grid *on;
    const gl_rates *rates;
    const gl_model_info *info;
    double rows;                      /* of all lanes */
    uint32_t padded_rows;             /* of every lane, or 0 */
    double experts_read, expert_rows; /* by the busiest worker, in a layer */
    gl_exchange_cost exchange;        /* of a layer */
} stage_load;

/* This is a lane's time so far, and the bytes of its gathers. */
typedef struct {
    gl_grid_place place;
    double parts[GL_TIME_PARTS];
    gl_wire_bytes gathered;
} lane_cost;

/* A decode span samples every row: its newest token, and any drafts. */
static bool decodes(gl_span_shape span) {
    return span.tokens == 1 || (span.logits == span.tokens && span.tokens <= 1 + GL_MAX_DRAFTS);
}

static double rows_of(const gl_lane_shape *lane) {
    double rows = 0;
    for (uint32_t i = 0; i < lane->span_count; i++)
        rows += (double)lane->spans[i].sequences * lane->spans[i].tokens;
    return rows;
}

/* Returns the mean of the largest of `draws` binomial numbers. */
static double mean_of_largest(uint32_t trials, double chance, uint32_t draws) {
    if (draws == 1 || chance <= 0 || chance >= 1)
        return trials * chance;
    double log_mass = trials * log1p(-chance), log_odds = log(chance / (1 - chance));
    double at_most = 0, mean = 0;
    for (uint32_t k = 0; k < trials && at_most < 1 - 1e-9; k++) {
        at_most += exp(log_mass);
        mean += 1 - pow(at_most, draws);
        log_mass += log_odds + log((double)(trials - k) / (k + 1));
    }
    return mean;
}

/* Every lane waits for the worker that reads the most experts. Its rows are those of that many
 * experts, or if more, the mean and as many deviations as the largest of so many has. */
static void find_busiest(stage_load *load) {
    uint32_t workers = gl_stage_workers(load->on->grid);
    uint32_t held = GL_CEIL_DIV(load->info->experts, workers);
    double chance = load->info->experts_per_token / load->info->experts;
    double read = 1 - pow(1 - chance, load->rows), mean_rows = held * chance * load->rows;
    if (read <= 0)
        return;
    load->experts_read = mean_of_largest(held, read, workers);
    load->expert_rows = fmax(load->experts_read * chance * load->rows / read,
                             mean_rows + sqrt(2 * log(workers) * mean_rows));
}

static stage_load find_load(const gl_timed_grid *on, const gl_stage_step *step, bool experts) {
    stage_load load = {.on = on, .rates = on->rates, .info = on->costs->info};
    uint32_t lane_rows[GL_MAX_STAGE_WORKERS] = {0}, most_rows = 0;
    bool decode = true;
    for (uint32_t i = 0; i < step->shapes; i++) {
        const gl_lane_shape *lane = &step->lanes[i];
        uint32_t rows = (uint32_t)rows_of(lane);
        for (uint32_t copy = 0; copy < step->copies; copy++)
            lane_rows[i * step->copies + copy] = rows;
        load.rows += (double)rows * step->copies;
        most_rows = GL_MAX(most_rows, rows);
        for (uint32_t j = 0; j < lane->span_count; j++)
            decode &= decodes(lane->spans[j]);
    }
    if (decode && on->graphs && on->rates->device.gpu)
        load.padded_rows = gl_bucket_of(most_rows);
    if (experts) {
        find_busiest(&load);
        load.exchange = gl_cost_of_exchange(on, step->stage, lane_rows, load.padded_rows);
    }
    return load;
}

/* Returns the time of `rows` rows going through `reads` copies of a part's matrices. */
static double product_seconds(const gl_rate_curve *curves, gl_part_cost part, double reads,
                              double rows) {
    if (rows <= 0)
        return 0;
    gl_product_kind kind = part.fp8_flops > 0 ? GL_FP8_INPUTS : GL_QUANTIZED;
    return gl_curve_seconds(&curves[kind], reads * (double)part.quantized_bytes,
                            rows * part.quantized_flops) +
           gl_curve_seconds(&curves[GL_UNQUANTIZED],
                            reads * (double)(part.bytes - part.quantized_bytes),
                            rows * (part.flops - part.quantized_flops));
}

static double context_seconds(const gl_rates *rates, const gl_layer_cost *layer,
                              gl_span_shape span) {
    gl_context_cost context = layer->context;
    const gl_rate_curve *curve = decodes(span) ? &rates->gqa : &rates->prompt;
    bool absorbed = layer->absorbed_flops > 0 && span.tokens < rates->expanded_rows;
    if (absorbed) {
        context.key_flops = layer->absorbed_flops;
        curve = &rates->latent;
    }
    gl_step_cost cost = gl_context_step_cost(&context, span);
    gl_effort attention = cost.operations[GL_COST_ATTENTION],
              state = cost.operations[GL_COST_STATE];
    /* A prompt's chunk rebuilds the keys and values of the tokens before it. */
    if (!absorbed && rates->expanded_rows > 0)
        attention.flops += (double)span.sequences * span.cached * layer->expansion_flops;
    bool row_by_row = absorbed ? !rates->shares_pages : rates->device.gpu && curve == &rates->gqa;
    return gl_curve_seconds(curve, attention.bytes * (row_by_row ? span.tokens : 1),
                            attention.flops) +
           gl_curve_seconds(&rates->state, state.bytes, state.flops) +
           span.sequences * rates->sequence_seconds;
}

/* Counts their bytes, and returns their time. */
static double gather(const stage_load *load, lane_cost *lane, double count, double bytes) {
    gl_link_cost cost = gl_cost_of_gathers(load->on, lane->place, count, bytes);
    gl_add_wire_bytes(&lane->gathered, cost.bytes, 1);
    return cost.seconds;
}

/* An all-reduce sends what a gather of every worker's partials would. In slices, it sends what a
 * gather of one worker's would, and then gathers the totals. */
static void add_gathers(const stage_load *load, lane_cost *lane, gl_part_cost part, double passes,
                        double rows) {
    uint32_t workers = load->on->grid.tp_size;
    gl_dtype act = load->rates->device.dtype;
    bool at_once = gl_reduces_at_once((uint32_t)rows, workers, act);
    size_t value_bytes =
        at_once ? workers * gl_dtype_size(act) : gl_dtype_size(act) + sizeof(float);
    lane->parts[GL_TIME_GATHERS] +=
        gather(load, lane, passes * (part.gathers + part.reduces * (at_once ? 1 : 2)),
               rows * (part.gathered_bytes + part.reduced_values * (double)value_bytes));
}

/* A GPU launches a kernel to round the inputs of each product that takes them in FP8. */
static double rounding_seconds(const gl_rates *rates, gl_part_cost part, double products) {
    return rates->device.gpu && part.fp8_flops > 0 ? products * rates->launch_seconds : 0;
}

static double fused_launches(const stage_load *load, const gl_layer_cost *layer, double rows) {
    bool fused =
        load->rates->fuses && rows <= MOST_FUSED_ROWS && gl_stage_workers(load->on->grid) == 1;
    return fused ? layer->schedule.fused : 0;
}

static double fixed_seconds(const stage_load *load, const gl_layer_cost *layer, double rows) {
    const gl_rates *rates = load->rates;
    const gl_layer_schedule *schedule = &layer->schedule;
    double launches =
        schedule->products + schedule->small_kernels - fused_launches(load, layer, rows);
    double small_bytes = schedule->small_kernels * GL_SMALL_KERNEL_ROWS * rows *
                         load->info->stream_width * sizeof(float);
    /* Other attention than the latent kind is a kernel and the merge of its parts. */
    double attention =
        layer->absorbed_flops > 0 ? rates->latent_seconds : 2 * rates->launch_seconds;
    return launches * rates->launch_seconds + schedule->attentions * attention +
           rounding_seconds(rates, layer->dense, schedule->products) +
           (rates->small_rate > 0 ? small_bytes / rates->small_rate : 0);
}

/* The experts have a stream of their own, on which a layer routes, sends, computes, sends back,
 * combines and gathers. The main stream meanwhile runs what the family queued beside them. The two
 * share one GPU's bandwidth, so overlap hides waits and fixed times, but no work. The main stream
 * ends after its own time and the experts' work. It runs alone until the rows arrive, and what it
 * has left then slows the experts to half their speed. Only while it waits for a gather does it
 * leave them the GPU, and that part of the wait then costs nothing. */
static void add_experts(const stage_load *load, const gl_layer_cost *layer, double rows,
                        lane_cost *lane) {
    const gl_rates *rates = load->rates;
    const gl_layer_schedule *schedule = &layer->schedule;
    double *parts = lane->parts, tp_size = load->on->grid.tp_size;
    double work =
        product_seconds(rates->experts, layer->expert, load->experts_read, load->expert_rows);
    double dense_share =
        schedule->beside_part + 2 * schedule->beside_weights / tp_size / layer->dense.flops;
    double beside_work = fmin(dense_share, 1) * parts[GL_TIME_DENSE] +
                         schedule->beside_part * parts[GL_TIME_ATTENTION];
    double beside =
        beside_work + schedule->beside_part * (parts[GL_TIME_LAUNCHES] + parts[GL_TIME_GATHERS]);
    /* The router's product is one launch, and the combining kernel another. */
    double routing = rows > 0 ? rates->route_seconds + rates->launch_seconds : 0;
    double fixed = routing + rates->experts_seconds + (rows > 0 ? rates->launch_seconds : 0) +
                   rounding_seconds(rates, layer->expert, 2);
    double out = load->exchange.out_seconds;
    double back = load->exchange.back_seconds +
                  gather(load, lane, 1, rows * load->info->width * sizeof(float));
    double left = fmax(beside - routing - out, 0);
    double shared = left > 0 ? fmin(work, left) * beside_work / beside : 0;
    double waits = rates->device.gpu ? schedule->beside_part * parts[GL_TIME_GATHERS] : 0;
    double filled = left > 0 ? fmin(work, left) * waits / beside : 0;
    double hidden = beside - shared - filled;
    if (!rates->device.gpu) { /* one pool of threads runs both streams */
        parts[GL_TIME_LAUNCHES] += fixed;
        fixed = 0;
        hidden = beside;
    }
    double exposed = fmax(out + back - fmax(hidden - fixed, 0), 0);
    /* NCCL runs its kernels in the order of the calls, so the way back follows the last gather. */
    if (rates->device.gpu && tp_size > 1 && rates->store_reach == GL_STORES_NOWHERE)
        exposed = fmax(exposed, back);
    parts[GL_TIME_EXPERTS] = work;
    parts[GL_TIME_GATHERS] -= filled;
    parts[GL_TIME_LAUNCHES] += fmax(fixed - hidden, 0);
    parts[GL_TIME_EXCHANGE] = exposed;
}

static lane_cost time_layer(const stage_load *load, const gl_layer_cost *layer,
                            const gl_lane_shape *shape, gl_grid_place place, double rows) {
    lane_cost lane = {.place = place};
    if (rows > 0) {
        lane.parts[GL_TIME_DENSE] = product_seconds(load->rates->dense, layer->dense, 1, rows);
        lane.parts[GL_TIME_LAUNCHES] = fixed_seconds(load, layer, rows);
        add_gathers(load, &lane, layer->dense, 1, rows);
    }
    for (uint32_t i = 0; i < shape->span_count; i++)
        lane.parts[GL_TIME_ATTENTION] += context_seconds(load->rates, layer, shape->spans[i]);
    if (layer->expert.bytes > 0)
        add_experts(load, layer, rows, &lane);
    return lane;
}

static void add_embedding(const stage_load *load, double rows, lane_cost *lane) {
    gl_part_cost projection = load->on->costs->embedding;
    projection.bytes -= load->on->costs->lookup_bytes;
    lane->parts[GL_TIME_HEAD] += product_seconds(load->rates->head, projection, 1, rows);
    lane->parts[GL_TIME_LAUNCHES] += load->rates->launch_seconds * (projection.flops > 0 ? 3 : 1);
    add_gathers(load, lane, projection, 1, rows);
}

/* The first launch is counted with the head's. With top-p, the three kernels that share a row each
 * read all of it. */
static double sample_seconds(const gl_rates *rates, double rows, uint32_t vocab) {
    if (rates->shared_sample_rate == 0 || rows == 0 || !gl_samples_in_parts((size_t)rows, vocab))
        return ceil(rows / rates->sampled_at_once) * vocab * rates->logit_seconds;
    return (GL_SHARED_SAMPLE_LAUNCHES - 1) *
           (rates->launch_seconds + rows * vocab * sizeof(float) / rates->shared_sample_rate);
}

static void add_head(const stage_load *load, gl_part_cost head, double logits, lane_cost *lane) {
    const gl_rates *rates = load->rates;
    double passes = ceil(logits / GL_MAX_LOGIT_ROWS);
    lane->parts[GL_TIME_HEAD] += product_seconds(rates->head, head, passes, logits) +
                                 sample_seconds(rates, logits, load->info->vocab);
    lane->parts[GL_TIME_LAUNCHES] += passes * 2 * rates->launch_seconds;
    add_gathers(load, lane, head, passes, logits);
}

static gl_part_cost head_of_guesses(const gl_model_costs *costs, double rows) {
    gl_part_cost head = costs->head;
    if (costs->head_copy_bytes > 0 && rows <= GL_MOST_HEAD_COPY_ROWS) {
        head.bytes = head.quantized_bytes = costs->head_copy_bytes;
        head.quantized_flops = head.flops;
    }
    return head;
}

/* Every row of a step goes through the draft layer as far as its cache. That is two of its
 * products, and about half of its small kernels. Finding the accepted rows takes five more. */
static void add_draft_fill(const stage_load *load, double rows, lane_cost *lane) {
    const gl_model_costs *costs = load->on->costs;
    gl_part_cost fill = costs->draft_fill;
    double small = costs->draft.schedule.small_kernels - fused_launches(load, &costs->draft, rows);
    lane->parts[GL_TIME_DRAFTS] +=
        product_seconds(load->rates->dense, fill, 1, rows) +
        rounding_seconds(load->rates, fill, 2) + (2 + small / 2 + 5) * load->rates->launch_seconds +
        gather(load, lane, fill.gathers, rows * (double)fill.gathered_bytes);
}

static bool same_cost(const gl_layer_cost *a, const gl_layer_cost *b) {
    return a->dense.bytes == b->dense.bytes && a->expert.bytes == b->expert.bytes &&
           a->context.kv_bytes == b->context.kv_bytes &&
           a->context.state_bytes == b->context.state_bytes;
}

static lane_cost time_lane(const stage_load *load, const gl_stage_step *step, uint32_t index) {
    const gl_lane_shape *shape = &step->lanes[index];
    double rows = load->padded_rows ? load->padded_rows : rows_of(shape), logits = 0;
    for (uint32_t i = 0; i < shape->span_count; i++)
        logits += (double)shape->spans[i].sequences * shape->spans[i].logits;
    lane_cost lane = {.place = {.stage = step->stage, .lane = index * step->copies},
                      .parts[GL_TIME_HOST] = GL_STEP_SECONDS + rows * GL_TOKEN_SECONDS};
    lane_cost of_layer = {0};
    const gl_layer_cost *layers = load->on->costs->layers;
    for (uint32_t i = step->first_layer; i < step->end_layer; i++) {
        if (i == step->first_layer || !same_cost(&layers[i], &layers[i - 1]))
            of_layer = time_layer(load, &layers[i], shape, lane.place, rows);
        for (gl_time_part part = 0; part < GL_TIME_PARTS; part++)
            lane.parts[part] += of_layer.parts[part];
        gl_add_wire_bytes(&lane.gathered, of_layer.gathered, 1);
    }
    if (step->first_layer == 0 && rows > 0)
        add_embedding(load, rows, &lane);
    if (step->end_layer == load->info->layers)
        add_head(load, load->on->costs->head, load->padded_rows ? rows : logits, &lane);
    if (step->end_layer == load->info->layers && load->info->draft_layer && rows > 0)
        add_draft_fill(load, rows, &lane);
    return lane;
}

static double sum_of(const lane_cost *lane) {
    double seconds = 0;
    for (gl_time_part part = 0; part < GL_TIME_PARTS; part++)
        seconds += lane->parts[part];
    return seconds;
}

static void count_traffic(const gl_stage_step *step, const lane_cost *lane) {
    if (step->traffic)
        gl_add_wire_bytes(&step->traffic->gathers, lane->gathered, step->copies);
}

/* Returns the rows of one pass of the draft layer, at the mean context of the lane's sequences. */
static gl_span_shape chains_of(const gl_lane_shape *lane, uint32_t pass) {
    double sequences = 0, context = 0;
    for (const gl_span_shape *span = lane->spans; span < lane->spans + lane->span_count; span++) {
        sequences += span->sequences;
        context += (double)span->sequences * (span->cached + span->tokens - 1);
    }
    return (gl_span_shape){lane->chains[pass], 1, (uint32_t)(context / fmax(sequences, 1)), 1};
}

/* A pass is a decode step of a model that has only that layer and the head. Returns whether any
 * lane has rows in it. */
static bool add_draft_pass(const gl_timed_grid *on, const gl_stage_step *step, uint32_t pass,
                           gl_step_times *times) {
    gl_span_shape spans[GL_MAX_STAGE_WORKERS];
    gl_lane_shape lanes[GL_MAX_STAGE_WORKERS] = {0};
    gl_stage_step chains = *step;
    chains.lanes = lanes;
    for (uint32_t i = 0; i < step->shapes; i++) {
        spans[i] = chains_of(&step->lanes[i], pass);
        lanes[i] = (gl_lane_shape){.spans = &spans[i], .span_count = 1};
    }
    stage_load load = find_load(on, &chains, on->costs->draft.expert.bytes > 0);
    for (uint32_t i = 0; i < step->shapes && load.rows > 0; i++) {
        double rows = load.padded_rows ? load.padded_rows : spans[i].sequences;
        gl_grid_place place = {.stage = step->stage, .lane = i * step->copies};
        lane_cost lane = time_layer(&load, &on->costs->draft, &lanes[i], place, rows);
        add_head(&load, head_of_guesses(on->costs, rows), rows, &lane);
        times[i].parts[GL_TIME_DRAFTS] += sum_of(&lane);
        times[i].seconds += sum_of(&lane);
        count_traffic(step, &lane);
    }
    if (step->traffic)
        gl_add_wire_bytes(&step->traffic->exchange, load.exchange.bytes, load.rows > 0);
    return load.rows > 0;
}

void gl_time_stage(const gl_timed_grid *grid, const gl_stage_step *step, gl_step_times *times) {
    const gl_model_info *info = grid->costs->info;
    stage_load load = find_load(grid, step, info->experts > 0);
    for (uint32_t i = 0; i < step->shapes; i++) {
        lane_cost lane = time_lane(&load, step, i);
        times[i].seconds = sum_of(&lane);
        memcpy(times[i].parts, lane.parts, sizeof lane.parts);
        count_traffic(step, &lane);
    }
    for (uint32_t i = step->first_layer; step->traffic && i < step->end_layer; i++)
        gl_add_wire_bytes(&step->traffic->exchange, load.exchange.bytes,
                          grid->costs->layers[i].expert.bytes > 0);
    bool drafts = info->draft_layer && step->end_layer == info->layers;
    for (uint32_t pass = 0; drafts && pass < GL_MAX_DRAFTS; pass++)
        drafts = add_draft_pass(grid, step, pass, times);
}
