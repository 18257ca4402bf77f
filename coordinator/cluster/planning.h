/* planning.h: the planner's whole request, which adds the workers and the cost model's predictions
 * to what sizing.h says of the model. Nothing is timed. */
#ifndef GL_COORDINATOR_CLUSTER_PLANNING_H
#define GL_COORDINATOR_CLUSTER_PLANNING_H
#include "coordinator/cluster/sizing.h"
#include "model/cost/steady.h"

typedef struct {
    const gl_layout_worker *items;
    uint32_t count;
    const gl_gpu *gpu; /* that all of them have; NULL if it is not known */
    uint32_t threads;  /* of each, on CPUs */
} gl_planned_workers;

typedef struct {
    gl_layout_request request;
    const gl_sizing *sizing;
    gl_rates rates;
    uint32_t per_host;
    gl_model_costs *shares[GL_MAX_TP_SIZE + 1]; /* by tp_size */
} gl_planning;

/* Speeds are predicted for a known GPU, or if the user has stated one. The result points at
 * `sizing` and at the workers' items. */
gl_planning *gl_planning_create(const gl_sizing *sizing, gl_planned_workers workers);
void gl_planning_destroy(gl_planning *planning);
/* Does gl_layout_plan with such a request. */
gl_status gl_plan_layout(const gl_sizing *sizing, gl_planned_workers workers, gl_layout *out,
                         gl_error *err);
/* Returns the load that speeds are predicted for. Drafts count only at a stated acceptance. */
gl_steady_load gl_steady_load_of(const gl_sizing *sizing, uint32_t users);

#endif
