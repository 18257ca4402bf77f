/* grid.h: how the workers are arranged. README.md defines stages, lanes and tensor parallelism. */
#ifndef GL_PARALLEL_GRID_H
#define GL_PARALLEL_GRID_H
#include <assert.h>
#include <stdint.h>

enum { GL_MAX_STAGE_WORKERS = 256, GL_MAX_TP_SIZE = 16 };

/* A lane has `tp_size` workers in each stage. Ranks count through a lane's workers first, so that
 * those are neighbours on one host, and then through the lanes and the stages. */
typedef struct {
    uint32_t stages, lanes, tp_size;
} gl_grid;

typedef struct {
    uint32_t stage, lane, tp_rank;
} gl_grid_place;

static inline uint32_t gl_stage_workers(gl_grid grid) {
    return grid.lanes * grid.tp_size;
}

static inline uint32_t gl_grid_workers(gl_grid grid) {
    return grid.stages * gl_stage_workers(grid);
}

static inline uint32_t gl_grid_rank(gl_grid grid, gl_grid_place place) {
    return (place.stage * grid.lanes + place.lane) * grid.tp_size + place.tp_rank;
}

static inline gl_grid_place gl_grid_place_of(gl_grid grid, uint32_t rank) {
    assert(gl_stage_workers(grid) > 0);
    return (gl_grid_place){rank / gl_stage_workers(grid), rank / grid.tp_size % grid.lanes,
                           rank % grid.tp_size};
}

/* Returns where part `index` begins when `total` is cut into `parts`. The first parts are the
 * larger. */
static inline uint64_t gl_part_start(uint64_t total, uint32_t parts, uint32_t index) {
    return total / parts * index + (index < total % parts ? index : total % parts);
}

#endif
