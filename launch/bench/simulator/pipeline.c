#include "launch/bench/simulator/pipeline.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"

/* Assumed, not measured: a worker's host preparing a step, and a disk's random reads. */
static const double STEP_SECONDS = 20e-6, TOKEN_SECONDS = 20e-9;
static const double DISK_LATENCY_SECONDS = 150e-6, DISK_ROW_SECONDS = 2e-6;

typedef struct {
    gl_span_shape *spans;
    uint32_t span_count, rows, sequences, picks;
    double handed_over;  /* when the stage before started to send */
    double own, experts; /* seconds of compute on this stage */
    gl_step_time time;
} lane_step;

typedef struct {
    double free, sent; /* when its last step ended, and when the next stage had that */
} worker_clock;

struct gl_pipeline {
    const gl_cluster *cluster;
    const gl_speeds *speeds;
    const gl_model_info *model;
    size_t partial_bytes;
    lane_step *lanes;
    worker_clock *clocks;
    uint32_t rows, most_rows; /* of the step: in all lanes, and in the fullest */
};

gl_pipeline *gl_pipeline_create(const gl_cluster *cluster, const gl_speeds *speeds,
                                bool deterministic) {
    gl_pipeline *self = gl_alloc(1, sizeof *self);
    *self = (gl_pipeline){.cluster = cluster,
                          .speeds = speeds,
                          .model = cluster->sizing.costs->info,
                          .partial_bytes = deterministic ? sizeof(double) : sizeof(float),
                          .lanes = gl_alloc(cluster->layout.lanes, sizeof(lane_step)),
                          .clocks = gl_alloc(cluster->worker_count, sizeof(worker_clock))};
    for (uint32_t lane = 0; lane < cluster->layout.lanes; lane++)
        self->lanes[lane].spans = gl_alloc(cluster->sizing.max_sequences, sizeof(gl_span_shape));
    return self;
}

void gl_pipeline_destroy(gl_pipeline *self) {
    for (uint32_t lane = 0; lane < self->cluster->layout.lanes; lane++)
        free(self->lanes[lane].spans);
    free(self->lanes);
    free(self->clocks);
    free(self);
}

/* Sequences that decode become one shape, at their mean context. */
static void read_lane(lane_step *lane, const Gramline__Control__Lane *message) {
    *lane = (lane_step){.spans = lane->spans, .sequences = (uint32_t)message->n_spans};
    uint32_t decoding = 0;
    uint64_t context = 0;
    for (size_t i = 0; i < message->n_spans; i++) {
        const gl_span_message *span = message->spans[i];
        uint32_t tokens = (uint32_t)span->n_tokens;
        uint32_t logits = (uint32_t)span->n_scored_tokens + (span->sampling != NULL);
        lane->rows += tokens;
        lane->picks += logits;
        if (tokens == 1 && logits == 1) {
            decoding++;
            context += span->first_position;
        } else {
            lane->spans[lane->span_count++] =
                (gl_span_shape){1, tokens, span->first_position, logits};
        }
    }
    if (decoding > 0)
        lane->spans[lane->span_count++] =
            (gl_span_shape){decoding, 1, (uint32_t)(context / decoding), 1};
}

static gl_link_rate link_between(const gl_speeds *speeds, uint32_t rank, uint32_t other) {
    return rank / speeds->per_host == other / speeds->per_host ? speeds->peer : speeds->network;
}

static double transfer_seconds(gl_link_rate link, double bytes) {
    return bytes > 0 ? link.latency_seconds + bytes / link.bytes_per_second : 0;
}

static void count_compute(const gl_pipeline *self, const gl_layout_share *held, lane_step *lane) {
    const gl_speeds *speeds = self->speeds;
    gl_step_cost cost = gl_share_cost(
        self->cluster->sizing.costs,
        &(gl_step_share){held->first_layer, held->end_layer, held->end_expert - held->first_expert,
                         lane->spans, lane->span_count, self->rows - lane->rows});
    lane->own = STEP_SECONDS + lane->rows * TOKEN_SECONDS +
                (held->end_layer - held->first_layer) *
                    (speeds->layer_seconds + lane->rows * speeds->row_seconds +
                     lane->sequences * speeds->sequence_seconds);
    if (held->end_layer == self->model->layers)
        lane->own += lane->picks * speeds->sample_seconds;
    lane->experts = 0;
    for (gl_cost_kind kind = 0; kind < GL_COST_KINDS; kind++) {
        gl_effort effort = cost.operations[kind];
        effort.flops = gl_equivalent_flops(effort, speeds->peaks);
        *(kind == GL_COST_EXPERTS ? &lane->experts : &lane->own) +=
            gl_curve_seconds(&speeds->curves[kind], effort);
    }
}

/* In each layer the fullest lane sends its rows to every other, and gets back a sum from each.
 * None of this is taken to hide behind compute. */
static double exchange_seconds(const gl_pipeline *self, uint32_t first_rank) {
    const gl_cluster *cluster = self->cluster;
    const gl_layout_share *held = &cluster->layout.shares[first_rank];
    uint32_t others = cluster->layout.lanes - 1;
    gl_link_rate link = link_between(self->speeds, first_rank, first_rank + others);
    double elements = (double)self->most_rows * others * self->model->width;
    return (held->end_layer - held->first_layer) *
           (transfer_seconds(link, elements * gl_dtype_size(cluster->sizing.options.dtype)) +
            transfer_seconds(link, elements * self->partial_bytes));
}

/* Owners start on the rows once the step is posted, so a worker that is still busy loses only the
 * upload. */
static double table_seconds(const gl_pipeline *self, uint32_t rank, const lane_step *lane,
                            double since_posted) {
    const gl_cluster *cluster = self->cluster;
    const gl_layout_share *held = &cluster->layout.shares[rank];
    double rows = 0;
    for (uint32_t i = 0; i < self->model->tables; i++)
        if (self->model->table_layers[i] >= held->first_layer &&
            self->model->table_layers[i] < held->end_layer)
            rows += lane->rows;
    double bytes = rows * (double)cluster->sizing.costs->table_row_bytes, fetch = 0;
    if (cluster->worker_count > 1)
        fetch = transfer_seconds(link_between(self->speeds, 0, cluster->worker_count - 1), bytes);
    uint32_t hosts = GL_CEIL_DIV(cluster->worker_count, self->speeds->per_host);
    if (cluster->layout.tables == GL_TABLES_DISK && rows > 0)
        fetch += DISK_LATENCY_SECONDS + rows * cluster->layout.lanes * DISK_ROW_SECONDS / hosts;
    return fmax(fetch - since_posted, 0) + transfer_seconds(self->speeds->host_link, bytes);
}

/* Returns when the worker has all that it needs to compute. */
static double await_inputs(gl_pipeline *self, uint32_t rank, lane_step *lane, double posted) {
    uint32_t lanes = self->cluster->layout.lanes;
    gl_step_time *time = &lane->time;
    gramline__v1__step_time__init(time);
    time->tokens = lane->rows;
    time->sequences = lane->sequences;
    time->began = fmax(self->clocks[rank].free, posted);
    if (self->cluster->sizing.gpus) /* it sends from the buffer that it computes in */
        time->began = fmax(time->began, self->clocks[rank].sent);
    time->table = (float)table_seconds(self, rank, lane, time->began - posted);
    double ready = time->began + time->table;
    if (rank < lanes || lane->rows == 0)
        return ready;
    double received =
        fmax(ready, lane->handed_over) +
        transfer_seconds(link_between(self->speeds, rank - lanes, rank),
                         (double)lane->rows * self->model->stream_width * sizeof(float));
    self->clocks[rank - lanes].sent = received;
    time->receive = (float)(received - ready);
    return received;
}

static void run_stage(gl_pipeline *self, uint32_t first_rank, double posted,
                      gl_recording *recording) {
    const gl_layout *layout = &self->cluster->layout;
    double all_ready = 0, most_own = 0, most_experts = 0;
    for (uint32_t i = 0; i < layout->lanes; i++) {
        lane_step *lane = &self->lanes[i];
        all_ready = fmax(all_ready, await_inputs(self, first_rank + i, lane, posted));
        count_compute(self, &layout->shares[first_rank + i], lane);
        most_own = fmax(most_own, lane->own);
        most_experts = fmax(most_experts, lane->experts);
    }
    /* Lanes that share experts meet twice a layer, so each goes at the pace of the slowest. */
    bool in_step = layout->lanes > 1 && self->model->experts > 0;
    double together = all_ready + most_own + most_experts + exchange_seconds(self, first_rank);
    for (uint32_t i = 0; i < layout->lanes; i++) {
        lane_step *lane = &self->lanes[i];
        worker_clock *clock = &self->clocks[first_rank + i];
        gl_step_time *time = &lane->time;
        time->compute = (float)(lane->own + lane->experts);
        double alone = time->began + time->table + time->receive + time->compute;
        double computed = in_step ? fmax(together, alone) : alone;
        time->exchange = (float)(computed - alone);
        /* A worker has one send under way at a time. */
        lane->handed_over = clock->free = fmax(computed, clock->sent);
        time->send = (float)(clock->free - computed);
        gl_record_step(recording, first_rank + i, time);
    }
}

double gl_pipeline_run(gl_pipeline *self, const gl_step_message *step, double posted,
                       gl_recording *recording) {
    const gl_layout *layout = &self->cluster->layout;
    self->rows = self->most_rows = 0;
    for (uint32_t i = 0; i < layout->lanes; i++) {
        read_lane(&self->lanes[i], step->lanes[i]);
        self->rows += self->lanes[i].rows;
        self->most_rows = GL_MAX(self->most_rows, self->lanes[i].rows);
    }
    for (uint32_t stage = 0; stage < layout->stages; stage++)
        run_stage(self, stage * layout->lanes, posted, recording);
    double answered = 0;
    for (uint32_t i = 0; i < layout->lanes; i++)
        answered = fmax(answered, self->lanes[i].handed_over);
    return answered;
}
