/* request.h: the planner's input: the model's sizes, each worker's free memory and the user's
 * choices. */
#ifndef GL_PARALLEL_PLANNER_REQUEST_H
#define GL_PARALLEL_PLANNER_REQUEST_H
#include <stdbool.h>
#include <stdint.h>

#include "parallel/grid.h"

typedef enum { GL_TABLES_AUTO, GL_TABLES_DEVICE, GL_TABLES_HOST, GL_TABLES_DISK } gl_table_place;

/* The cost of one layer to a lane's first worker. The first includes the embedding, and the last
 * the head. */
typedef struct {
    uint64_t bytes;        /* without experts */
    uint64_t expert_bytes; /* of one */
    uint64_t kv_bytes;     /* of one token */
    uint64_t state_bytes;  /* of one slot in the state pool */
    double time;           /* of a typical step, in any unit */
} gl_layout_layer;

/* What a worker holds besides experts and table rows. */
typedef struct {
    uint64_t weight_bytes;
    uint64_t working_bytes; /* on the device */
    uint64_t host_bytes;
    uint64_t kv_bytes, state_bytes; /* of one token, and of one slot */
} gl_stage_memory;

/* One worker's part of a stage. */
typedef struct {
    gl_grid grid;
    uint32_t tp_rank, first_layer, end_layer;
    const uint32_t *hosts; /* of the stage's workers; NULL if they share one */
} gl_stage_part;

typedef struct {
    uint32_t layers, experts;   /* experts of one layer */
    uint32_t redundant_experts; /* further copies of them */
    uint64_t table_rows, table_row_bytes;
    uint64_t step_row_bytes;  /* the table rows that one lane's largest step reads */
    uint64_t disk_bytes;      /* of host memory that a worker takes to read rows from disk */
    uint64_t tokens_per_slot; /* that take as much memory as one state slot; 0 without state */
    bool speech; /* lanes exchange nothing, and the KV cache is the room for one whole clip */
    void (*describe_layers)(const void *context, gl_grid grid, gl_layout_layer *layers);
    gl_stage_memory (*count_stage)(const void *context, gl_stage_part part);
    const void *context;
} gl_layout_model;

/* The memory that one worker finds free. */
typedef struct {
    uint32_t host; /* equal for the workers of one host, which share host_bytes */
    uint64_t host_bytes;
    uint64_t device_bytes;  /* of a GPU */
    uint32_t nccl_channels; /* see gl_nccl_channels */
} gl_layout_worker;

typedef struct gl_layout gl_layout;

/* Predictions for a layout that fits, at a typical context. */
typedef struct {
    const void *model; /* the callbacks' first argument; NULL if there are none */
    uint32_t (*most_users)(const void *model, const gl_layout *layout); /* at least 1 */
    /* Returns the tokens a second that each user gets, while so many decode. */
    double (*decode)(const void *model, const gl_layout *layout, uint32_t users);
    /* Returns the prompt tokens a second of all workers together, in full steps. */
    double (*prefill)(const void *model, const gl_layout *layout);
    double user_speed; /* that each user is to get; 0 asks only for throughput */
    char basis[160];   /* what the predictions assume, as in "at a context of 2048 tokens" */
} gl_layout_speeds;

typedef struct {
    gl_layout_model model;
    gl_layout_speeds speeds;
    const gl_layout_worker *workers;
    uint32_t worker_count;
    bool gpus;             /* otherwise a worker's device memory is its host's */
    uint32_t stages;       /* 0 lets the planner choose */
    uint32_t tp_size;      /* likewise, unless `stages` is given: then 0 is 1 */
    const uint32_t *split; /* the layers of each stage */
    uint32_t split_count;  /* 0 lets the planner choose */
    gl_table_place tables;
    bool no_disk; /* there is no checkpoint to read rows from */
    /* The least that a lane must have room for. */
    uint64_t kv_tokens, state_slots;
    uint64_t ample_kv_tokens; /* a grid with room for fewer is taken only if no other has more */
    uint64_t longest_tokens;  /* of any sequence */
} gl_layout_request;

#endif
