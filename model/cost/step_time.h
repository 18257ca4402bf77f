/* step_time.h: how long one step takes on one stage. The simulator and the planner both use these
 * functions, which are pure and take microseconds. */
#ifndef GL_MODEL_COST_STEP_TIME_H
#define GL_MODEL_COST_STEP_TIME_H
#include "kernels/ops.h"
#include "model/cost/traffic.h"

typedef enum {
    GL_TIME_DENSE,
    GL_TIME_ATTENTION, /* and recurrent state */
    GL_TIME_EXPERTS,   /* of the stage's busiest worker */
    GL_TIME_LAUNCHES,  /* the fixed time of each kernel, and norms and stores */
    GL_TIME_HEAD,      /* with sampling and the embedding */
    GL_TIME_DRAFTS,    /* all that the draft layer takes, with its own head and gathers */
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
    uint32_t chains[GL_MAX_DRAFTS]; /* the rows of each pass of the draft layer */
} gl_lane_shape;

typedef struct {
    gl_wire_bytes exchange, gathers, hand_over, tables;
} gl_step_traffic;

typedef struct {
    uint32_t stage, first_layer, end_layer;
    const gl_lane_shape *lanes; /* the lanes that have rows, or may have */
    uint32_t shapes;            /* how many those are */
    uint32_t copies;            /* how many lanes have each shape */
    gl_step_traffic *traffic;   /* gets what the step sends added to it; may be NULL */
} gl_stage_step;

/* Writes for each shape the time of a lane that has it, if no other lane held it up. Lanes that
 * share experts go at the pace of the slowest. Routing is taken to be uniform. The hand-over,
 * the tables and the coordinator are left to the caller. */
void gl_time_stage(const gl_timed_grid *grid, const gl_stage_step *step, gl_step_times *times);

#endif
