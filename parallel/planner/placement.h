/* placement.h: tries each grid and each place for the tables, and keeps the best layout. */
#ifndef GL_PARALLEL_PLANNER_PLACEMENT_H
#define GL_PARALLEL_PLANNER_PLACEMENT_H
#include "base/status.h"
#include "parallel/planner/request.h"

/* Returns the place as --tables spells it. */
const char *gl_table_place_name(gl_table_place place);
/* Returns the place as a sentence has it, such as "on disk". */
const char *gl_table_place_phrase(gl_table_place place);

/* The memory, a GPU's or a CPU host's, from which a worker takes its KV cache and state pool. */
typedef struct {
    double bytes;                 /* negative if even the rest does not fit */
    double kv_bytes, state_bytes; /* of a token and of a slot, for all the workers that share it */
} gl_cache_room;

/* What one worker holds. Each range is [first, end). */
typedef struct {
    uint32_t first_layer, end_layer, first_expert, end_expert;
    uint64_t first_table_row, end_table_row;
    uint64_t bytes;                 /* of weights on the device, table rows included */
    uint64_t working_bytes;         /* on the device */
    uint64_t host_bytes;            /* table rows or their cache, and buffers */
    uint64_t kv_bytes, state_bytes; /* of one token, and of one slot */
    uint32_t host;                  /* equal for the workers of one host */
    double time;                    /* of its stage, as a share of the slowest stage's */
    gl_cache_room room;
} gl_layout_share;

typedef struct {
    uint32_t stages, lanes, tp_size;
    gl_table_place tables;
    bool fits;
    gl_layout_share *shares; /* by rank; the caller frees them */
} gl_layout;

static inline gl_grid gl_layout_grid(const gl_layout *layout) {
    return (gl_grid){layout->stages, layout->lanes, layout->tp_size};
}

/* Each of these returns how much of one cache every lane has room for, given the size of the other,
 * if the caches may use the fraction `part` of each room. A cache that no layer uses has room for
 * GL_ANY_NUMBER. */
#define GL_ANY_NUMBER (UINT64_C(1) << 40)
uint64_t gl_layout_kv_tokens(const gl_layout *layout, double part, uint64_t state_slots);
uint64_t gl_layout_state_slots(const gl_layout *layout, double part, uint64_t kv_tokens);

/* Refuses a grid that no amount of memory would allow. `stages` and `tp_size` may be 0. */
gl_status gl_layout_check_grid(uint32_t workers, uint32_t stages, uint32_t tp_size, uint32_t layers,
                               gl_error *err);
/* Returns the best layout, or else the nearest miss. The grid must have been checked. */
gl_layout gl_layout_choose(const gl_layout_request *request);

/* The GPU or host that is the furthest from having room for the request. */
typedef struct {
    double needed, available;
    uint32_t rank;
    bool is_host;
} gl_tightest;

gl_tightest gl_find_tightest(const gl_layout_request *request, const gl_layout *layout);

#endif
