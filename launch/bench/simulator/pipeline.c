#include "launch/bench/simulator/pipeline.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "model/cost/constants.h"

/* The workers of a lane go in step, so one clock serves them all. */
typedef struct {
    gl_span_shape *spans;
    uint32_t rows, sequences;
    double handed_over; /* when the stage before started to send */
    double transfer;    /* how long that took */
    double ready;       /* when it has all that it needs to compute on this stage */
    gl_step_time time;
} lane_step;

typedef struct {
    double free, sent; /* when its last step ended, and when the next stage had that */
} lane_clock;

struct gl_pipeline {
    const gl_cluster *cluster;
    const gl_timed_grid *on;
    uint32_t context;
    bool follows; /* the step in hand does */
    lane_step *lanes;
    gl_lane_shape *shapes;
    gl_step_times *times;
    lane_clock *clocks; /* by stage and lane */
};

gl_pipeline *gl_pipeline_create(const gl_cluster *cluster, const gl_timed_grid *grid,
                                uint32_t context) {
    uint32_t lanes = grid->grid.lanes;
    gl_pipeline *self = gl_alloc(1, sizeof *self);
    *self =
        (gl_pipeline){.cluster = cluster,
                      .on = grid,
                      .context = context,
                      .lanes = gl_alloc(lanes, sizeof(lane_step)),
                      .shapes = gl_alloc(lanes, sizeof(gl_lane_shape)),
                      .times = gl_alloc(lanes, sizeof(gl_step_times)),
                      .clocks = gl_alloc((size_t)grid->grid.stages * lanes, sizeof(lane_clock))};
    for (uint32_t lane = 0; lane < lanes; lane++)
        self->lanes[lane].spans = gl_alloc(cluster->sizing.max_sequences, sizeof(gl_span_shape));
    return self;
}

void gl_pipeline_destroy(gl_pipeline *self) {
    for (uint32_t lane = 0; lane < self->on->grid.lanes; lane++)
        free(self->lanes[lane].spans);
    free(self->lanes);
    free(self->shapes);
    free(self->times);
    free(self->clocks);
    free(self);
}

/* Sequences that decode as many rows become one shape, at their mean context. */
static gl_lane_shape read_lane(lane_step *lane, const Gramline__Control__Lane *message,
                               uint32_t context) {
    *lane = (lane_step){.spans = lane->spans, .sequences = (uint32_t)message->n_spans};
    gl_lane_shape shape = {.spans = lane->spans};
    uint32_t decoding[1 + GL_MAX_DRAFTS] = {0};
    uint64_t cached[1 + GL_MAX_DRAFTS] = {0};
    for (size_t i = 0; i < message->n_spans; i++) {
        const gl_span_message *span = message->spans[i];
        uint32_t tokens = (uint32_t)span->n_tokens;
        uint32_t before = context ? context - GL_MIN(tokens, context) : span->first_position;
        uint32_t logits = (uint32_t)(span->n_scored_tokens + gl_sampled_rows(span));
        lane->rows += tokens;
        for (uint32_t pass = 0; pass < span->next_drafts; pass++)
            shape.chains[pass]++;
        if (tokens == 1 + span->drafts && logits == tokens) {
            decoding[span->drafts]++;
            cached[span->drafts] += before;
        } else {
            lane->spans[shape.span_count++] = (gl_span_shape){1, tokens, before, logits};
        }
    }
    for (uint32_t drafts = 0; drafts <= GL_MAX_DRAFTS; drafts++)
        if (decoding[drafts] > 0)
            lane->spans[shape.span_count++] =
                (gl_span_shape){decoding[drafts], 1 + drafts,
                                (uint32_t)(cached[drafts] / decoding[drafts]), 1 + drafts};
    return shape;
}

bool gl_step_follows(const gl_step_message *step) {
    for (size_t i = 0; i < step->n_lanes; i++)
        if (step->lanes[i]->n_spans > 0)
            return step->lanes[i]->spans[0]->follows != 0;
    return false;
}

/* Owners start on the rows once the step is posted, so a worker that is still busy loses less. A
 * step that follows another has no tokens until that has ended. */
static double table_wait(const gl_pipeline *self, const gl_stage_step *step, uint32_t rows,
                         double since_posted) {
    double fetch = gl_table_seconds(self->on, step->first_layer, step->end_layer, rows);
    if (fetch > 0 && self->cluster->layout.tables == GL_TABLES_DISK) {
        uint32_t hosts = GL_CEIL_DIV(self->cluster->worker_count, self->on->per_host);
        double reads = (double)rows * self->on->grid.lanes * self->on->costs->info->tables;
        fetch += GL_DISK_SECONDS + reads * GL_DISK_ROW_SECONDS / hosts;
    }
    return self->follows ? fetch : fmax(fetch - since_posted, 0);
}

static lane_clock *clock_of(gl_pipeline *self, uint32_t stage, uint32_t lane) {
    return &self->clocks[stage * self->on->grid.lanes + lane];
}

static void await_inputs(gl_pipeline *self, const gl_stage_step *step, uint32_t index,
                         double posted) {
    lane_step *lane = &self->lanes[index];
    const lane_clock *clock = clock_of(self, step->stage, index);
    gl_step_time *time = &lane->time;
    gramline__v1__step_time__init(time);
    time->tokens = lane->rows;
    time->sequences = lane->sequences;
    time->began = fmax(clock->free, posted);
    if (self->cluster->sizing.gpus) /* it sends from the buffer that it computes in */
        time->began = fmax(time->began, clock->sent);
    time->table = (float)table_wait(self, step, lane->rows, time->began - posted);
    gl_add_wire_bytes(&step->traffic->tables,
                      gl_table_wire_bytes(self->on, (gl_grid_place){step->stage, index, 0},
                                          step->first_layer, step->end_layer, lane->rows),
                      1);
    double ready = lane->ready = time->began + time->table;
    if (step->stage == 0 || lane->rows == 0)
        return;
    gl_link_cost sent =
        gl_cost_of_hand_over(self->on, (gl_grid_place){step->stage - 1, index, 0}, lane->rows);
    gl_add_wire_bytes(&step->traffic->hand_over, sent.bytes, 1);
    lane->transfer = sent.seconds;
    lane->ready = clock_of(self, step->stage - 1, index)->sent =
        fmax(ready, lane->handed_over) + sent.seconds;
    time->receive = (float)(lane->ready - ready);
}

static void add_times(const gl_pipeline *self, uint32_t lane, double *sums) {
    for (gl_time_part part = 0; part < GL_TIME_PARTS; part++)
        sums[part] += self->times[lane].parts[part];
    sums[GL_TIME_TABLES] += self->lanes[lane].time.table;
    sums[GL_TIME_HAND_OVER] += self->lanes[lane].transfer;
}

static void run_stage(gl_pipeline *self, uint32_t stage, double posted, gl_recording *recording) {
    gl_grid grid = self->on->grid;
    const gl_layout_share *held = &self->cluster->layout.shares[stage * gl_stage_workers(grid)];
    gl_stage_step step = {
        stage, held->first_layer,           held->end_layer, self->shapes, grid.lanes,
        1,     &recording->forecast.traffic};
    gl_time_stage(self->on, &step, self->times);
    double all_ready = 0;
    uint32_t slowest = 0;
    for (uint32_t i = 0; i < grid.lanes; i++) {
        await_inputs(self, &step, i, posted);
        all_ready = fmax(all_ready, self->lanes[i].ready);
        slowest = self->times[i].seconds > self->times[slowest].seconds ? i : slowest;
    }
    double longest = self->times[slowest].seconds;
    add_times(self, slowest, recording->forecast.seconds);
    /* Lanes that share experts meet twice a layer, so each goes at the pace of the slowest. */
    bool in_step = self->on->costs->info->experts > 0;
    for (uint32_t i = 0; i < grid.lanes; i++) {
        lane_step *lane = &self->lanes[i];
        lane_clock *clock = clock_of(self, stage, i);
        const gl_step_times *own = &self->times[i];
        double compute = own->seconds - own->parts[GL_TIME_EXCHANGE] - own->parts[GL_TIME_GATHERS];
        double computed = in_step ? all_ready + longest : lane->ready + own->seconds;
        /* A worker has one send under way at a time. */
        lane->handed_over = clock->free = fmax(computed, clock->sent);
        lane->time.compute = (float)compute;
        lane->time.exchange = (float)fmax(computed - lane->ready - compute, 0);
        lane->time.send = (float)(clock->free - computed);
        for (uint32_t part = 0; part < grid.tp_size; part++)
            gl_record_step(recording, gl_grid_rank(grid, (gl_grid_place){stage, i, part}),
                           &lane->time);
    }
}

double gl_pipeline_run(gl_pipeline *self, const gl_step_message *step, double posted,
                       gl_recording *recording) {
    gl_grid grid = self->on->grid;
    self->follows = gl_step_follows(step);
    for (uint32_t i = 0; i < grid.lanes; i++)
        self->shapes[i] = read_lane(&self->lanes[i], step->lanes[i], self->context);
    for (uint32_t stage = 0; stage < grid.stages; stage++)
        run_stage(self, stage, posted, recording);
    double answered = 0;
    for (uint32_t i = 0; i < grid.lanes; i++)
        answered = fmax(answered, self->lanes[i].handed_over);
    return answered;
}
