#include "parallel/planner/split.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "parallel/planner/experts.h"
#include "parallel/planner/link_memory.h"

/* Sums over the layers before some layer. */
typedef struct {
    double bytes; /* with the least KV cache and state pool, and without experts */
    double expert_bytes, time;
} totals;

typedef struct {
    const gl_layout_request *request;
    uint32_t stages, stage_workers;
    totals *before;
    double working_bytes;
    double allowed; /* the shortfall that cannot be avoided */
} problem;

/* The cost of the stages up to `stage`, if that has layers [first, end). */
typedef double extend_fn(const problem *, double earlier, uint32_t stage, uint32_t first,
                         uint32_t end);

/* What the fullest GPU of a stage would lack, or 0. */
static double shortfall(const problem *p, uint32_t stage, uint32_t first, uint32_t end) {
    const gl_layout_request *request = p->request;
    double fixed = p->before[end].bytes - p->before[first].bytes + p->working_bytes;
    double per_expert = p->before[end].expert_bytes - p->before[first].expert_bytes;
    gl_expert_room room = gl_room_for_experts(request->model.experts,
                                              request->model.redundant_experts, p->stage_workers);
    double worst = 0;
    for (uint32_t w = 0; request->gpus && w < p->stage_workers; w++)
        worst =
            fmax(worst, fixed + per_expert * gl_room_of_worker(room, w) -
                            (double)request->workers[stage * p->stage_workers + w].device_bytes);
    return worst;
}

static double worst_shortfall(const problem *p, double earlier, uint32_t stage, uint32_t first,
                              uint32_t end) {
    return fmax(earlier, shortfall(p, stage, first, end));
}

/* Sums the 16th powers of the stages' times. The slowest stage dominates such a sum, and among
 * splits that tie on it the other stages are evened out too. */
static double unevenness(const problem *p, double earlier, uint32_t stage, uint32_t first,
                         uint32_t end) {
    if (shortfall(p, stage, first, end) > p->allowed)
        return INFINITY;
    double power = (p->before[end].time - p->before[first].time) * p->stages /
                   p->before[p->request->model.layers].time;
    for (int i = 0; i < 4; i++)
        power *= power;
    return earlier + power;
}

/* Returns the least cost of any split, by dynamic programming over (stage, end layer), and writes
 * that split. */
static double solve(const problem *p, extend_fn *extend, uint32_t *ends) {
    size_t width = p->request->model.layers + 1;
    double *costs = gl_alloc((p->stages + 1) * width, sizeof *costs);
    uint32_t *firsts = gl_alloc((p->stages + 1) * width, sizeof *firsts);
    for (size_t i = 1; i < (p->stages + 1) * width; i++)
        costs[i] = INFINITY;
    for (uint32_t stage = 0; stage < p->stages; stage++)
        for (uint32_t end = stage + 1; end + (p->stages - stage) <= width; end++)
            for (uint32_t first = stage; first < end; first++) {
                double earlier = costs[stage * width + first];
                size_t at = (stage + 1) * width + end;
                double cost = isinf(earlier) ? earlier : extend(p, earlier, stage, first, end);
                if (cost <= costs[at]) {
                    costs[at] = cost;
                    firsts[at] = first;
                }
            }
    for (uint32_t stage = p->stages, end = (uint32_t)width - 1; stage > 0; stage--) {
        ends[stage - 1] = end;
        end = firsts[stage * width + end];
    }
    double least = costs[(p->stages + 1) * width - 1];
    free(costs);
    free(firsts);
    return least;
}

void gl_split_layers(const gl_layout_request *request, const gl_layout_layer *layers, gl_grid grid,
                     uint32_t *ends) {
    const gl_layout_model *model = &request->model;
    problem p = {.request = request,
                 .stages = grid.stages,
                 .stage_workers = gl_stage_workers(grid),
                 .before = gl_alloc(model->layers + 1, sizeof(totals))};
    p.working_bytes =
        (double)model
            ->count_stage(model->context, (gl_stage_part){grid, .end_layer = model->layers})
            .working_bytes;
    p.working_bytes += (double)gl_nccl_bytes(request, grid, 0);
    for (uint32_t i = 0; i < model->layers; i++)
        p.before[i + 1] = (totals){
            p.before[i].bytes + (double)(layers[i].bytes + request->kv_tokens * layers[i].kv_bytes +
                                         request->state_slots * layers[i].state_bytes),
            p.before[i].expert_bytes + (double)layers[i].expert_bytes,
            p.before[i].time + layers[i].time};
    /* The first pass finds the least shortfall of memory that any split has, and the second the
     * most even split within it. */
    p.allowed = solve(&p, worst_shortfall, ends);
    solve(&p, unevenness, ends);
    free(p.before);
}
