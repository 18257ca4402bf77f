/* row_cost.h: how long a step takes, from which follows what one more row costs. The model's sizes
 * give the shape of that curve. The steps that have run correct it for the device, on which two
 * things matter beside the speed of memory: that of arithmetic, and the overhead of any step. */
#ifndef GL_COORDINATOR_SCHEDULER_DRAFTS_ROW_COST_H
#define GL_COORDINATOR_SCHEDULER_DRAFTS_ROW_COST_H
#include "model/cost/costs.h"

/* The bytes that a part of the model reads once, and its arithmetic for each row. */
typedef struct {
    double bytes, flops;
} gl_part_weight;

/* These are sums over the layers. */
typedef struct {
    gl_part_weight dense, head;
    gl_part_weight experts; /* the bytes of all, and the arithmetic of those that a row uses */
    gl_part_weight key;     /* one token's, in the cache */
    gl_part_weight state;   /* one sequence's */
    gl_part_weight pass;    /* of the draft layer and the head, which make one draft */
    double expert_chance;   /* that a row uses a given one */
    uint32_t most_keys;     /* 0 is no limit */
    double flops_per_byte;  /* that the device is taken to have at first */
} gl_step_weights;

gl_step_weights gl_weigh_steps(const gl_model_costs *costs, bool gpus);

/* What a step holds, summed over its lanes. */
typedef struct {
    double spans, rows, logits;
    double keys_read, keys_attended; /* a span reads a key once for all its rows */
    double passes, pass_rows;        /* of the draft layer; the passes are not a sum */
} gl_step_load;

void gl_step_load_add(gl_step_load *load, const gl_step_weights *weights, uint32_t first_position,
                      uint32_t rows, uint32_t logits);

enum { GL_SPEED_GUESSES = 25, GL_OVERHEAD_GUESSES = 3 };

/* The owner sets the first two and zeroes the rest. */
typedef struct {
    gl_step_weights weights;
    uint32_t lanes;
    /* It tries several speeds and overheads on each step, and uses the pair that has fitted best.
     */
    double misfits[GL_SPEED_GUESSES][GL_OVERHEAD_GUESSES];
    int32_t slowness; /* in guesses from the first assumption */
    double overhead;
    uint64_t steps;
    gl_step_load last_load;
    double last_seconds;
    double debt; /* the seconds of steps that have yet to pay for the trials so far */
} gl_row_costs;

/* Returns the time in a unit of its own. */
double gl_load_time(const gl_row_costs *costs, const gl_step_load *load);
void gl_row_costs_learn(gl_row_costs *costs, const gl_step_load *load, double seconds);

#endif
