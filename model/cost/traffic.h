/* traffic.h: what a stage's workers send in a step, and how long their links take over it. */
#ifndef GL_MODEL_COST_TRAFFIC_H
#define GL_MODEL_COST_TRAFFIC_H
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

typedef struct {
    double within_hosts, between_hosts;
} gl_wire_bytes;

typedef struct {
    double seconds;
    gl_wire_bytes bytes; /* that all who take part send */
} gl_link_cost;

/* These are the two ways of one layer's exchange, with the kernels that fill and add up records. */
typedef struct {
    double out_seconds, back_seconds;
    gl_wire_bytes bytes;
} gl_exchange_cost;

/* `lane_rows` has each lane's rows. `padded_rows` is those of the step's graph, or 0. */
gl_exchange_cost gl_cost_of_exchange(const gl_timed_grid *grid, uint32_t stage,
                                     const uint32_t *lane_rows, uint32_t padded_rows);
/* Costs `count` all-gathers in one lane, whose whole results have `bytes` together. */
gl_link_cost gl_cost_of_gathers(const gl_timed_grid *grid, gl_grid_place lane, double count,
                                double bytes);
/* Costs sending a lane's rows to the next stage. */
gl_link_cost gl_cost_of_hand_over(const gl_timed_grid *grid, gl_grid_place lane, uint32_t rows);
/* Returns the time to fetch the table rows that these layers read for a lane's rows. */
double gl_table_seconds(const gl_timed_grid *grid, uint32_t first_layer, uint32_t end_layer,
                        uint32_t rows);
/* Returns the bytes of those table rows that the lane's workers get from others. */
gl_wire_bytes gl_table_wire_bytes(const gl_timed_grid *grid, gl_grid_place lane,
                                  uint32_t first_layer, uint32_t end_layer, uint32_t rows);

static inline void gl_add_wire_bytes(gl_wire_bytes *sum, gl_wire_bytes bytes, double times) {
    sum->within_hosts += times * bytes.within_hosts;
    sum->between_hosts += times * bytes.between_hosts;
}

#endif
