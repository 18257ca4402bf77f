/* step_time.h: how long one step takes on one stage. The simulator and the planner both use these
 * functions, which are pure and take microseconds. */
#ifndef GL_MODEL_COST_STEP_TIME_H
#define GL_MODEL_COST_STEP_TIME_H
#include "model/cost/rates.h"
#include "parallel/grid.h"

/* This is a model on a grid of equal workers, whose ranks fill one host after another. */
typedef struct {
    const gl_model_costs *costs; /* from gl_model_count_share, for the grid's tp_size */
    const gl_rates *rates;
    gl_grid grid;
    uint32_t per_host;
    bool graphs; /* on GPUs, decode steps are padded to a graph's rows */
} gl_timed_grid;

typedef enum {
    GL_TIME_DENSE,
    GL_TIME_ATTENTION, /* and recurrent state */
    GL_TIME_EXPERTS,   /* of the stage's busiest worker */
    GL_TIME_LAUNCHES,  /* the fixed time of each kernel, and norms and stores */
    GL_TIME_HEAD,      /* with sampling and the embedding */
    GL_TIME_GATHERS,   /* among a lane's workers */
    GL_TIME_EXCHANGE,  /* what the dense branch does not hide of the experts' exchange */
    GL_TIME_HAND_OVER, /* from one stage to the next */
    GL_TIME_TABLES,
    GL_TIME_HOST, /* the coordinator, its messages, and a worker preparing the step */
    GL_TIME_PARTS
} gl_time_part;

/* Returns a part's name as a report has it, such as "hand_over". */
const char *gl_time_part_name(gl_time_part part);

typedef struct {
    double seconds; /* the sum of the parts */
    double parts[GL_TIME_PARTS];
} gl_step_times;

typedef struct {
    const gl_span_shape *spans;
    uint32_t span_count;
} gl_lane_shape;

typedef struct {
    uint32_t stage, first_layer, end_layer;
    const gl_lane_shape *lanes; /* the lanes that have rows, or may have */
    uint32_t shapes;            /* how many those are */
    uint32_t copies;            /* how many lanes have each shape */
} gl_stage_step;

/* Writes for each shape the time of a lane that has it, if no other lane held it up. Lanes that
 * share experts go at the pace of the slowest. Routing is taken to be uniform. The hand-over,
 * the tables and the coordinator are left to the caller. */
void gl_time_stage(const gl_timed_grid *grid, const gl_stage_step *step, gl_step_times *times);

/* Returns the time to send a lane's rows from `stage` to the next. */
double gl_hand_over_seconds(const gl_timed_grid *grid, uint32_t stage, uint32_t rows);
/* Returns the time to fetch the table rows that these layers read for a lane's rows. */
double gl_table_seconds(const gl_timed_grid *grid, uint32_t first_layer, uint32_t end_layer,
                        uint32_t rows);

#endif
