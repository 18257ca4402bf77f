/* exchange.h: takes rows to the workers that hold their experts, and brings back partial sums.
 * parallel/exchange_plan.h explains hops, paths and passes.
 *
 * For each pass, all of a stage's workers call gl_send_rows, gl_receive_rows, gl_return_sums and
 * gl_await_sums in that order. Everything is queued on the experts' stream. */
#ifndef GL_MODEL_BLOCKS_EXCHANGE_H
#define GL_MODEL_BLOCKS_EXCHANGE_H
#include "model/pass.h"
#include "model/weights/loader.h"
#include "parallel/exchange_plan.h"

/* This is one hop at one worker. Its `outgoing` regions come first and end with the worker's own,
 * which is also the first of the `incoming` ones. So its own rows are never copied again. */
typedef struct {
    gl_hop_plan plan;
    uint32_t capacity, outgoing, incoming;
    char *records, *partials;
    uint32_t *counts, *host_counts;
    int32_t *places;
    const int32_t *regions_of;
    uint32_t leg_count;
    gl_leg legs[2 * GL_MAX_STAGE_WORKERS];
} gl_hop;

typedef struct {
    gl_exchange_plan plan;
    uint32_t worker, first_rank;
    gl_hop hops[2];
} gl_path;

/* Prepares the path of ordinary steps and then that of padded ones, which share their memory. */
void gl_load_paths(gl_loader *loader, const gl_stage_plan *plan, gl_exchange_shape shape,
                   gl_path paths[2]);

/* This is one pass of a layer's exchange. A choice's id is its worker * slots + its slot there. */
typedef struct {
    const gl_path *path;
    gl_device *device;
    gl_links *links;
    uint32_t step_rows[GL_MAX_STAGE_WORKERS]; /* that each worker routes, in all passes */
    uint32_t slots, number;
} gl_exchange_pass;

/* Starts to send this worker's rows of the pass. They may be none. */
void gl_send_rows(const gl_exchange_pass *pass, const void *in, const gl_choice *choices,
                  uint32_t rows);
/* Returns the work for this worker's experts, but for the matrices. Outside a padded step it blocks
 * until the counts are known, so queue other work first. */
gl_experts_op gl_receive_rows(const gl_exchange_pass *pass);
void gl_return_sums(const gl_exchange_pass *pass);
/* Fills in `partials` and `places`. */
void gl_await_sums(const gl_exchange_pass *pass, gl_combine_op *combine);

#endif
