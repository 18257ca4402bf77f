#include "model/cost/step_time.h"

#include <math.h>

#include "base/memory.h"
#include "model/cost/constants.h"
#include "model/pass.h"

/* A span of up to this many rows is a decode step's. */
enum { MOST_DECODE_ROWS = 8, MOST_FUSED_ROWS = 4 };

const char *gl_time_part_name(gl_time_part part) {
    static const char *const NAMES[GL_TIME_PARTS] = {"dense",  "attention", "experts",  "launches",
                                                     "head",   "gathers",   "exchange", "hand_over",
                                                     "tables", "host"};
    return NAMES[part];
}

/* What the lanes of a stage have in common in one step. */
typedef struct {
    const gl_timed_grid *on;
    const gl_rates *rates;
    const gl_model_info *info;
    uint32_t first_rank;
    double rows, most_rows;           /* of all lanes, and of the fullest */
    uint32_t padded_rows;             /* of every lane, or 0 */
    double experts_read, expert_rows; /* by the busiest worker, in a layer */
    double exchange_seconds;          /* out and back, in a layer */
} stage_load;

static double rows_of(const gl_lane_shape *lane) {
    double rows = 0;
    for (uint32_t i = 0; i < lane->span_count; i++)
        rows += (double)lane->spans[i].sequences * lane->spans[i].tokens;
    return rows;
}

static uint32_t graph_rows(uint32_t rows) {
    uint32_t power = 1;
    while (power < rows)
        power *= 2;
    return power >= 32 && rows <= power / 4 * 3 ? power / 4 * 3 : power;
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

static double link_seconds(gl_link_rate link, double bytes) {
    return bytes > 0 ? link.latency_seconds + bytes / link.bytes_per_second : 0;
}

static bool on_one_host(const gl_timed_grid *on, uint32_t rank, uint32_t count) {
    return rank / on->per_host == (rank + count - 1) / on->per_host;
}

/* A row goes once to each other host, and there to the workers that hold its experts. */
static double exchange_seconds(const stage_load *load) {
    const gl_timed_grid *on = load->on;
    uint32_t workers = gl_stage_workers(on->grid), hosts = GL_CEIL_DIV(workers, on->per_host);
    double rows = (load->padded_rows ? load->padded_rows : load->most_rows) / on->grid.tp_size;
    double out = rows * load->info->width * (double)gl_dtype_size(load->rates->device.dtype);
    double back = rows * load->info->width * (load->rates->device.deterministic ? 8 : 4);
    double peers = GL_MIN(workers, on->per_host) - 1;
    double copies = fmin(hosts * peers, load->info->experts_per_token);
    return link_seconds(load->rates->network, out * (hosts - 1)) +
           link_seconds(load->rates->network, back * (hosts - 1)) +
           link_seconds(load->rates->peer_store, out * copies) +
           link_seconds(load->rates->peer_store, back * copies);
}

static stage_load find_load(const gl_timed_grid *on, const gl_stage_step *step) {
    stage_load load = {on, on->rates, on->costs->info,
                       .first_rank = step->stage * gl_stage_workers(on->grid)};
    bool decode = true;
    for (const gl_lane_shape *lane = step->lanes; lane < step->lanes + step->shapes; lane++) {
        load.rows += step->copies * rows_of(lane);
        load.most_rows = fmax(load.most_rows, rows_of(lane));
        for (uint32_t i = 0; i < lane->span_count; i++)
            decode &= lane->spans[i].tokens == 1;
    }
    if (decode && on->graphs && on->rates->device.gpu)
        load.padded_rows = graph_rows((uint32_t)load.most_rows);
    if (load.info->experts > 0) {
        find_busiest(&load);
        load.exchange_seconds = exchange_seconds(&load);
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
    const gl_rate_curve *curve = span.tokens > MOST_DECODE_ROWS ? &rates->prompt : &rates->gqa;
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

/* Each worker of a lane sends its part of every row to the others. */
static double gather_seconds(const stage_load *load, gl_part_cost part, double rows) {
    uint32_t size = load->on->grid.tp_size;
    if (size == 1 || rows <= 0)
        return 0;
    bool whole_lanes = load->on->per_host % size == 0;
    gl_link_rate link =
        whole_lanes || on_one_host(load->on, load->first_rank, gl_stage_workers(load->on->grid))
            ? load->rates->peer_store
            : load->rates->network;
    return part.gathers * link.latency_seconds +
           rows * part.gathered_bytes * (size - 1) / size / link.bytes_per_second;
}

static double fixed_seconds(const stage_load *load, const gl_layer_cost *layer, double rows) {
    const gl_rates *rates = load->rates;
    const gl_layer_schedule *schedule = &layer->schedule;
    bool fused = rates->fuses && rows <= MOST_FUSED_ROWS && gl_stage_workers(load->on->grid) == 1;
    double launches = schedule->products + schedule->small_kernels - (fused ? schedule->fused : 0);
    double small_bytes = schedule->small_kernels * GL_SMALL_KERNEL_ROWS * rows *
                         load->info->stream_width * sizeof(float);
    /* Other attention than the latent kind is a kernel and the merge of its parts. */
    double attention =
        layer->absorbed_flops > 0 ? rates->latent_seconds : 2 * rates->launch_seconds;
    return launches * rates->launch_seconds + schedule->attentions * attention +
           (rates->small_rate > 0 ? small_bytes / rates->small_rate : 0);
}

/* The experts have a stream of their own, on which a layer routes, sends, computes, sends back and
 * combines. The main stream meanwhile runs what the family queued beside them. The two share one
 * GPU's bandwidth, so overlap hides waits and fixed times, but no work: the main stream ends after
 * its own time and the experts' work, and the experts run at half speed while it has work too. */
static void add_experts(const stage_load *load, const gl_layer_cost *layer, double rows,
                        double *parts) {
    const gl_rates *rates = load->rates;
    const gl_layer_schedule *schedule = &layer->schedule;
    double work =
        product_seconds(rates->experts, layer->expert, load->experts_read, load->expert_rows);
    double dense_share =
        fmin(schedule->beside_part +
                 2 * schedule->beside_weights / load->on->grid.tp_size / layer->dense.flops,
             1);
    double beside_work =
        dense_share * parts[GL_TIME_DENSE] + schedule->beside_part * parts[GL_TIME_ATTENTION];
    double beside_waits =
        schedule->beside_part * (parts[GL_TIME_LAUNCHES] + parts[GL_TIME_GATHERS]);
    double cover = beside_waits + fmax(beside_work - work, 0);
    /* The router's product and the combining kernel are the two launches. */
    double fixed =
        rates->experts_seconds + (rows > 0 ? rates->route_seconds + 2 * rates->launch_seconds : 0);
    if (!rates->device.gpu) /* one pool of threads runs both streams */
        cover = beside_work + fixed;
    parts[GL_TIME_EXPERTS] = work;
    parts[GL_TIME_LAUNCHES] += fmax(fixed - cover, 0);
    parts[GL_TIME_EXCHANGE] = fmax(load->exchange_seconds - fmax(cover - fixed, 0), 0);
}

static gl_step_times time_layer(const stage_load *load, const gl_layer_cost *layer,
                                const gl_lane_shape *lane, double rows) {
    gl_step_times times = {0};
    double *parts = times.parts;
    if (rows > 0) {
        parts[GL_TIME_DENSE] = product_seconds(load->rates->dense, layer->dense, 1, rows);
        parts[GL_TIME_LAUNCHES] = fixed_seconds(load, layer, rows);
        parts[GL_TIME_GATHERS] = gather_seconds(load, layer->dense, rows);
    }
    for (uint32_t i = 0; i < lane->span_count; i++)
        parts[GL_TIME_ATTENTION] += context_seconds(load->rates, layer, lane->spans[i]);
    if (layer->expert.bytes > 0)
        add_experts(load, layer, rows, parts);
    return times;
}

static void add_embedding(const stage_load *load, double rows, double *parts) {
    gl_part_cost projection = load->on->costs->embedding;
    projection.bytes -= load->on->costs->lookup_bytes;
    parts[GL_TIME_HEAD] += product_seconds(load->rates->head, projection, 1, rows);
    parts[GL_TIME_LAUNCHES] += load->rates->launch_seconds * (projection.flops > 0 ? 3 : 1);
    parts[GL_TIME_GATHERS] += gather_seconds(load, projection, rows);
}

static void add_head(const stage_load *load, double logits, double *parts) {
    const gl_rates *rates = load->rates;
    gl_part_cost head = load->on->costs->head;
    double passes = ceil(logits / GL_MAX_LOGIT_ROWS);
    parts[GL_TIME_HEAD] +=
        product_seconds(rates->head, head, passes, logits) +
        ceil(logits / rates->sampled_at_once) * load->info->vocab * rates->logit_seconds;
    parts[GL_TIME_LAUNCHES] += passes * 2 * rates->launch_seconds;
    parts[GL_TIME_GATHERS] += gather_seconds(load, head, logits);
}

static bool same_cost(const gl_layer_cost *a, const gl_layer_cost *b) {
    return a->dense.bytes == b->dense.bytes && a->expert.bytes == b->expert.bytes &&
           a->context.kv_bytes == b->context.kv_bytes &&
           a->context.state_bytes == b->context.state_bytes;
}

static gl_step_times time_lane(const stage_load *load, const gl_stage_step *step,
                               const gl_lane_shape *lane) {
    double rows = load->padded_rows ? load->padded_rows : rows_of(lane), logits = 0;
    for (uint32_t i = 0; i < lane->span_count; i++)
        logits += (double)lane->spans[i].sequences * lane->spans[i].logits;
    gl_step_times times = {.parts[GL_TIME_HOST] = GL_STEP_SECONDS + rows * GL_TOKEN_SECONDS};
    gl_step_times of_layer = {0};
    const gl_layer_cost *layers = load->on->costs->layers;
    for (uint32_t i = step->first_layer; i < step->end_layer; i++) {
        if (i == step->first_layer || !same_cost(&layers[i], &layers[i - 1]))
            of_layer = time_layer(load, &layers[i], lane, rows);
        for (gl_time_part part = 0; part < GL_TIME_PARTS; part++)
            times.parts[part] += of_layer.parts[part];
    }
    if (step->first_layer == 0 && rows > 0)
        add_embedding(load, rows, times.parts);
    if (step->end_layer == load->info->layers)
        add_head(load, load->padded_rows ? rows : logits, times.parts);
    for (gl_time_part part = 0; part < GL_TIME_PARTS; part++)
        times.seconds += times.parts[part];
    return times;
}

void gl_time_stage(const gl_timed_grid *grid, const gl_stage_step *step, gl_step_times *times) {
    stage_load load = find_load(grid, step);
    for (uint32_t i = 0; i < step->shapes; i++)
        times[i] = time_lane(&load, step, &step->lanes[i]);
}

double gl_hand_over_seconds(const gl_timed_grid *grid, uint32_t stage, uint32_t rows) {
    uint32_t workers = gl_stage_workers(grid->grid);
    bool near = on_one_host(grid, stage * workers, 2 * workers);
    return link_seconds(near ? grid->rates->peer : grid->rates->network,
                        (double)rows * grid->costs->info->stream_width * sizeof(float));
}

double gl_table_seconds(const gl_timed_grid *grid, uint32_t first_layer, uint32_t end_layer,
                        uint32_t rows) {
    const gl_model_info *info = grid->costs->info;
    double fetched = 0;
    for (uint32_t i = 0; i < info->tables; i++)
        if (info->table_layers[i] >= first_layer && info->table_layers[i] < end_layer)
            fetched += rows;
    /* Table rows travel between the hosts' memories, as a CPU's messages do. */
    uint32_t workers = gl_grid_workers(grid->grid);
    gl_link_rate link = on_one_host(grid, 0, workers)
                            ? (gl_link_rate){GL_SHARED_MEMORY_RATE, GL_SHARED_MEMORY_SECONDS}
                            : (gl_link_rate){GL_ETHERNET_RATE, GL_ETHERNET_SECONDS};
    double bytes = fetched * (double)grid->costs->table_row_bytes * (workers - 1) / workers;
    return fetched * grid->rates->table_row_seconds + link_seconds(link, bytes);
}
