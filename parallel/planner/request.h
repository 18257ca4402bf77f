/* request.h: the planner's input: the model's sizes, each worker's free memory and the user's
 * choices. */
#ifndef GL_PARALLEL_PLANNER_REQUEST_H
#define GL_PARALLEL_PLANNER_REQUEST_H
#include <stdbool.h>
#include <stdint.h>

#include "parallel/grid.h"

typedef enum { GL_TABLES_AUTO, GL_TABLES_DEVICE, GL_TABLES_HOST, GL_TABLES_DISK } gl_table_place;

/* The cost of one layer. The first includes the embedding, and the last the head. */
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
    void (*describe_layers)(const void *context, gl_grid grid, gl_layout_layer *layers);
    gl_stage_memory (*count_stage)(const void *context, gl_grid grid, uint32_t first_layer,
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
    uint32_t tp_size;      /* likewise */
    const uint32_t *split; /* the layers of each of `stages`; NULL lets the planner choose */
    gl_table_place tables;
    bool no_disk; /* there is no checkpoint to read rows from */
    /* The least that a lane must have room for. */
    uint64_t kv_tokens, state_slots;
    uint64_t ample_kv_tokens; /* a grid with room for fewer is taken only if no other has more */
} gl_layout_request;

#endif
