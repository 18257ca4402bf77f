#include "parallel/planner/grids.h"

#include <inttypes.h>
#include <math.h>

#include "base/memory.h"

bool gl_allows_grid(const gl_layout_request *request, gl_grid grid) {
    uint32_t tp_size = request->tp_size ? request->tp_size : request->stages ? 1 : grid.tp_size;
    return gl_grid_workers(grid) == request->worker_count && grid.stages <= request->model.layers &&
           gl_stage_workers(grid) <= GL_MAX_STAGE_WORKERS &&
           (!request->stages || grid.stages == request->stages) && grid.tp_size == tp_size &&
           tp_size <= (request->model.speech ? 1 : GL_MAX_TP_SIZE);
}

static bool allows_any_grid(const gl_layout_request *request) {
    uint32_t workers = request->worker_count, tp_size = GL_MAX(request->tp_size, 1);
    for (uint32_t stages = 1; stages <= GL_MIN(workers, request->model.layers); stages++)
        if (gl_allows_grid(request, (gl_grid){stages, workers / stages / tp_size, tp_size}))
            return true;
    return false;
}

static gl_status check_split(const gl_layout_request *request, gl_error *err) {
    uint64_t sum = 0;
    for (uint32_t i = 0; i < request->split_count; i++)
        sum += request->split[i];
    if (request->split_count != request->stages)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--split has %u numbers, but --stages is %u",
                       request->split_count, request->stages);
    if (sum != request->model.layers)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "--split adds up to %" PRIu64 ", but the model has %u layers", sum,
                       request->model.layers);
    return GL_OK;
}

gl_status gl_find_grid_fault(const gl_layout_request *request, gl_error *err) {
    uint32_t workers = request->worker_count, stages = GL_MAX(request->stages, 1);
    uint32_t tp_size = GL_MAX(request->tp_size, 1);
    if (request->split_count)
        GL_TRY(check_split(request, err));
    if (allows_any_grid(request))
        return GL_OK;
    if (tp_size > 1 && request->model.speech)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "--tensor-parallel does not apply to a speech model");
    if (tp_size > GL_MAX_TP_SIZE)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--tensor-parallel is %u, but the most is %d",
                       tp_size, GL_MAX_TP_SIZE);
    if (stages > request->model.layers)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--stages is %u, but the model has only %u layers",
                       stages, request->model.layers);
    if (workers % stages || workers % tp_size)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "%s is %u, which does not divide the number of workers, %u",
                       workers % stages ? "--stages" : "--tensor-parallel",
                       workers % stages ? stages : tp_size, workers);
    if (workers / stages % tp_size)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "--stages %u times --tensor-parallel %u does not divide the number of "
                       "workers, %u",
                       stages, tp_size, workers);
    return gl_fail(err, GL_INVALID_ARGUMENT,
                   "%u workers would leave a stage with more than %d of them", workers,
                   GL_MAX_STAGE_WORKERS);
}

/* Going below a number counts for more than going above it, since each worker then holds more. */
static double distance(uint32_t asked, uint32_t given) {
    double ratio = asked ? log((double)given / asked) : 0;
    return ratio < 0 ? -2 * ratio : ratio;
}

gl_layout_request gl_nearest_possible(const gl_layout_request *request) {
    gl_layout_request next = *request, nearest = *request;
    next.split_count = 0;
    double least = INFINITY;
    for (uint32_t workers = request->worker_count;
         workers > 0 && 2 * distance(request->worker_count, workers) < least; workers--)
        for (uint32_t stages = 1; stages <= GL_MIN(workers, request->model.layers); stages++)
            for (uint32_t tp_size = 1; tp_size <= GL_MAX_TP_SIZE; tp_size++) {
                next.worker_count = workers;
                next.stages = request->stages ? stages : 0;
                next.tp_size = request->tp_size ? tp_size : 0;
                double far = 2 * distance(request->worker_count, workers) +
                             distance(request->stages, stages) +
                             distance(request->tp_size, tp_size);
                if (far < least &&
                    gl_allows_grid(&next, (gl_grid){stages, workers / stages / tp_size, tp_size})) {
                    least = far;
                    nearest = next;
                }
            }
    return nearest;
}
