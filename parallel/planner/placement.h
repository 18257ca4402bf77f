/* placement.h: what each worker of one grid holds, and whether that fits. */
#ifndef GL_PARALLEL_PLANNER_PLACEMENT_H
#define GL_PARALLEL_PLANNER_PLACEMENT_H
#include "parallel/planner/request.h"

/* Returns the place as --tables spells it. */
const char *gl_table_place_name(gl_table_place place);
/* Returns the place as a sentence has it, such as "on disk". */
const char *gl_table_place_phrase(gl_table_place place);
/* Returns 0 for the most wanted place, and more for the others. */
uint32_t gl_table_place_order(gl_table_place place);

/* The memory, a GPU's or a CPU host's, from which a worker takes its KV cache and state pool. */
typedef struct {
    double bytes;                 /* negative if even the rest does not fit */
    double kv_bytes, state_bytes; /* of a token and of a slot, for all the workers that share it */
} gl_cache_room;

/* What one worker holds. Each range is [first, end). */
typedef struct {
    uint32_t first_layer, end_layer;
    uint32_t experts; /* that it has room for in each layer; experts.h says which */
    uint64_t first_table_row, end_table_row;
    uint64_t bytes;                 /* of weights on the device, table rows included */
    uint64_t working_bytes;         /* on the device */
    uint64_t host_bytes;            /* table rows or their cache, and buffers */
    uint64_t kv_bytes, state_bytes; /* of one token, and of one slot */
    uint32_t host;                  /* equal for the workers of one host */
    double time;                    /* of its stage, as a share of the slowest stage's */
    gl_cache_room room;
} gl_layout_share;

/* A grid's predicted speeds, in tokens a second. */
typedef struct {
    gl_grid grid;
    uint32_t users;    /* the most that can decode at once, each at the wanted speed; it may be 0 */
    double user_speed; /* that each of those gets */
    double lone_speed;
    double prefill; /* for each worker */
} gl_layout_rating;

enum { GL_MOST_RATINGS = 6 };

struct gl_layout {
    uint32_t stages, lanes, tp_size;
    gl_table_place tables;
    bool fits;
    double lack;             /* the bytes that the tightest memory lacks; not positive if it fits */
    gl_layout_share *shares; /* by rank; the caller frees them */

    /* The choice fills these for a layout that fits. Its own rating is first, and the runners-up
     * follow. */
    char why[320];
    gl_layout_rating ratings[GL_MOST_RATINGS];
    uint32_t rating_count; /* 0 if no speed was predicted */
};

static inline gl_grid gl_layout_grid(const gl_layout *layout) {
    return (gl_grid){layout->stages, layout->lanes, layout->tp_size};
}

/* Each of these returns how much of one cache every lane has room for, given the size of the other,
 * if the caches may use the fraction `part` of each room. A cache that no layer uses has room for
 * GL_ANY_NUMBER. */
#define GL_ANY_NUMBER (UINT64_C(1) << 40)
uint64_t gl_layout_kv_tokens(const gl_layout *layout, double part, uint64_t state_slots);
uint64_t gl_layout_state_slots(const gl_layout *layout, double part, uint64_t kv_tokens);

/* Returns the layout with the tables in the best place that fits, or else the nearest miss. */
gl_layout gl_place_on_grid(const gl_layout_request *request, gl_grid grid);

/* The GPU or host that is the furthest from having room for the request. */
typedef struct {
    double needed, available;
    uint32_t rank;
    bool is_host;
} gl_tightest;

gl_tightest gl_find_tightest(const gl_layout_request *request, const gl_layout *layout);

#endif
