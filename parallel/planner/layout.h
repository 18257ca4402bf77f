/* layout.h: the planner, which decides what each worker holds. A pure function of its numbers. */
#ifndef GL_PARALLEL_PLANNER_LAYOUT_H
#define GL_PARALLEL_PLANNER_LAYOUT_H
#include <stdbool.h>
#include <stdint.h>

#include "base/status.h"

typedef enum { GL_TABLES_AUTO, GL_TABLES_DEVICE, GL_TABLES_HOST, GL_TABLES_DISK } gl_table_place;

/* As --tables spells it. */
const char *gl_table_place_name(gl_table_place place);
/* "on disk", and so on. */
const char *gl_table_place_phrase(gl_table_place place);

/* The first layer includes the embedding, and the last the head. */
typedef struct {
    uint64_t bytes;        /* without experts */
    uint64_t expert_bytes; /* of one */
    uint64_t kv_bytes;     /* of one token */
    uint64_t state_bytes;  /* of one slot in the state pool */
    double time;           /* of a typical step, in any unit */
} gl_layout_layer;

/* What each worker of a stage holds besides experts, table rows, KV cache and state pool. */
typedef struct {
    uint64_t weight_bytes;
    uint64_t working_bytes; /* on the device */
    uint64_t host_bytes;
    uint64_t kv_bytes; /* of one token, beyond what the layers take */
} gl_stage_memory;

typedef struct {
    uint32_t layers, experts; /* experts of one layer */
    uint64_t table_rows, table_row_bytes;
    uint64_t step_row_bytes;  /* the table rows that one lane's largest step reads */
    uint64_t disk_bytes;      /* of host memory that a worker takes to read rows from disk */
    uint64_t tokens_per_slot; /* that take as much memory as one state slot; 0 without state */
    bool speech; /* lanes exchange nothing, and the KV cache is the room for one whole clip */
    void (*describe_layers)(const void *context, uint32_t lanes, gl_layout_layer *layers);
    gl_stage_memory (*count_stage)(const void *context, uint32_t lanes, uint32_t first_layer,
                                   uint32_t end_layer);
    const void *context;
} gl_layout_model;

/* The memory that one worker finds free. */
typedef struct {
    uint32_t host; /* equal for the workers of one host, which share host_bytes */
    uint64_t host_bytes;
    uint64_t device_bytes; /* of a GPU */
} gl_layout_worker;

typedef struct {
    gl_layout_model model;
    const gl_layout_worker *workers;
    uint32_t worker_count;
    bool gpus;             /* otherwise a worker's device memory is its host's */
    uint32_t stages;       /* 0 lets the planner choose */
    const uint32_t *split; /* the layers of each of `stages`; NULL lets the planner choose */
    gl_table_place tables;
    bool no_disk; /* there is no checkpoint to read rows from */
    /* The least that a lane must have room for. */
    uint64_t kv_tokens, state_slots;
    uint64_t ample_kv_tokens; /* a grid with room for fewer is taken only if no other has more */
} gl_layout_request;

/* The memory, a GPU's or a CPU host's, from which a worker takes its KV cache and state pool. */
typedef struct {
    double bytes;                 /* negative if even the rest does not fit */
    double kv_bytes, state_bytes; /* of a token and of a slot, for all the workers that share it */
} gl_cache_room;

/* Each range is [first, end). */
typedef struct {
    uint32_t first_layer, end_layer, first_expert, end_expert;
    uint64_t first_table_row, end_table_row;
    uint64_t bytes;                 /* of weights on the device, table rows included */
    uint64_t working_bytes;         /* on the device */
    uint64_t host_bytes;            /* table rows or their cache, and buffers */
    uint64_t kv_bytes, state_bytes; /* of one token, and of one slot */
    double time;                    /* of its stage, as a share of the slowest stage's */
    gl_cache_room room;
} gl_layout_share;

typedef struct {
    uint32_t stages, lanes;
    gl_table_place tables;
    bool fits;
    gl_layout_share *shares; /* by rank, which is stage * lanes + lane; the caller frees them */
} gl_layout;

/* What every lane has room for, given the other and a part of each room. A cache that no layer
 * uses has room for GL_ANY_NUMBER. */
#define GL_ANY_NUMBER (UINT64_C(1) << 40)
uint64_t gl_layout_kv_tokens(const gl_layout *layout, double part, uint64_t state_slots);
uint64_t gl_layout_state_slots(const gl_layout *layout, double part, uint64_t kv_tokens);

/* Refuses a grid that no amount of memory would allow. `stages` may be 0. */
gl_status gl_layout_check_grid(uint32_t workers, uint32_t stages, uint32_t layers, gl_error *err);
/* The best layout, or else the nearest miss. The grid has been checked. */
gl_layout gl_layout_choose(const gl_layout_request *request);

typedef struct {
    char lack[192];   /* which memory is too small, and by how much */
    char advice[160]; /* "it would fit with ..." */
} gl_layout_verdict;

gl_layout_verdict gl_layout_explain(const gl_layout_request *request, const gl_layout *miss);
/* All three. Where nothing fits, `out` has no shares and the message has the verdict. */
gl_status gl_layout_plan(const gl_layout_request *request, gl_layout *out, gl_error *err);

#endif
