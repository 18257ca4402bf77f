/* pass.h: which part of a text model a worker runs, and the inputs of one forward pass there. */
#ifndef GL_MODEL_PASS_H
#define GL_MODEL_PASS_H
#include "kernels/device.h"
#include "model/info.h"
#include "parallel/transport/links.h"

/* No width in a config may exceed this, so one row of any matrix fits a staging buffer. */
enum { GL_MAX_WIDTH = GL_STAGING_BYTES / 8, GL_MAX_LOGIT_ROWS = 256 };

/* Rounds a number of rows up to one of 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192 and so on, so
 * that few graphs cover all decode steps. */
static inline uint32_t gl_bucket_of(uint32_t rows) {
    uint32_t power = 1;
    while (power < rows)
        power *= 2;
    return power >= 32 && rows <= power / 4 * 3 ? power / 4 * 3 : power;
}

/* A plan is the part of a model that one worker runs. Each range is [first, end). */
typedef struct {
    bool embedding, head;
    bool draft_layer; /* which shares the head, and needs the embedding's table too */
    uint32_t first_layer, end_layer;
    /* This is [the stage's layers, its workers, expert_slots] ids of experts, with -1 in a worker's
     * last slots if it has fewer. Several may hold one expert. If it is NULL, or the stage has one
     * worker, they are cut into even parts in order, and each fills as many slots as there are. */
    const int32_t *experts;
    uint32_t expert_slots;
    uint32_t first_rank; /* the stage's workers have consecutive ranks */
    uint32_t lane, lanes, tp_rank, tp_size;
    /* This has a number for each worker of the stage, which is equal for those of one host. NULL
     * means that all are on one. */
    const uint32_t *hosts;
    uint32_t rows;   /* the most in one lane's step */
    gl_links *links; /* needed only to load onto a device, if the stage has several workers */
} gl_stage_plan;

static inline uint32_t gl_plan_workers(const gl_stage_plan *plan) {
    return plan->lanes * plan->tp_size;
}

/* Returns this worker's number within its stage. */
static inline uint32_t gl_plan_worker(const gl_stage_plan *plan) {
    return plan->lane * plan->tp_size + plan->tp_rank;
}

/* A piece is consecutive rows of a pass. After each piece but the last, the recurrent state in
 * `slot` is copied to `snapshot`, from which the prefix cache can resume. */
typedef struct {
    gl_batch batch;
    uint32_t slot, snapshot;
} gl_state_piece;

/* These are the table rows that one step reads on one stage. Pointers are device addresses, except
 * `model` and `context`. */
typedef struct {
    const gl_model *model;
    const void *rows;
    /* This has [tokens, the layer's tables] places in `rows`, for each layer that reads tables in
     * turn. A padding token's are -1. */
    const int32_t *index;
    uint32_t first_table, tokens;
    /* Unless this is NULL, `rows` and `index` are ready only for what MAIN gets after a call of it.
     * The device meanwhile runs the layers that were queued before. */
    void (*fetch)(void *context);
    void *context;
} gl_step_tables;

/* A pass is one step on one stage. Pointers are device addresses, except `lane_rows`, `pieces` and
 * `host_loras`. */
typedef struct {
    gl_device *device;
    gl_links *links;
    gl_batch batch;
    const uint32_t *lane_rows; /* of each lane in this step */
    bool padded; /* on all lanes alike: the step may be a graph, so the host awaits nothing */
    /* Routing adds each row's choices to these, which are [the stage's layers, experts +
     * identity_experts]. A lane's workers share its rows out. This may be NULL. */
    uint64_t *expert_loads;
    /* This is the residual stream, f32 [rows, stream_width]. It holds what the stage before sent,
     * and afterwards what the next stage is to get. */
    float *x;
    void *cache; /* kv_bytes for each of the stage's layers and each slot of `cache_pages` */
    uint32_t cache_pages;
    /* A slot has state_bytes for each of the stage's layers. See blocks/recurrent.h. */
    gl_state state;
    const gl_state_piece *pieces;
    uint32_t piece_count;
    /* Each row has 0 for no LoRA, or else 1 + its LoRA's index. This is NULL if all would be 0, and
     * a graph that was recorded so is replayed only for such steps. */
    const int32_t *loras;
    const int32_t *host_loras; /* the same; read it only if the model is split_by_lora */

    const int32_t *tokens; /* -1 in a padding row */
    gl_step_tables tables;
} gl_pass;

#endif
