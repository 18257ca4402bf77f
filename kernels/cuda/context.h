/* context.h: the state of one GPU, which the back end's host code and kernel launchers share. */
#ifndef GL_KERNELS_CUDA_CONTEXT_H
#define GL_KERNELS_CUDA_CONTEXT_H
#include <cuda_runtime_api.h>
#include <pthread.h>

#ifdef __cplusplus
extern "C" {
#endif
#include "base/memory.h"
#include "kernels/device.h"

enum { GL_CUDA_STAGING_BUFFERS = 3 };

/* A tile is consecutive rows that are multiplied by one group of a matrix. */
typedef struct {
    uint32_t group, first_row, rows;
} gl_row_tile;

/* These are rows that a kernel may have listed and counted. */
typedef struct {
    const uint32_t *rows;  /* NULL takes them in order */
    const uint32_t *count; /* NULL if there are just `most` */
    uint32_t most, likely; /* the second sizes launches */
} gl_row_list;

GL_INLINE uint32_t gl_listed_count(gl_row_list list) {
    return list.count ? *list.count : list.most;
}

GL_INLINE size_t gl_listed_row(gl_row_list list, size_t index) {
    return list.rows ? list.rows[index] : index;
}

/* A wave is the rows that `experts` takes at once. A slot is one (row, expert) pair of it, and
 * slots are sorted by expert. */
typedef struct {
    gl_row_list rows, slots;
    uint32_t number, tile_rows;
    bool rounded; /* the first product reads a copy, which has just the wave's rows */
} gl_wave;

/* A wave counts these. The last is the index of gl_row_at at which the next wave starts. */
enum { GL_WAVE_ROWS, GL_WAVE_SLOTS, GL_WAVE_TILES, GL_WAVE_END, GL_WAVE_COUNTS };

typedef struct {
    uint32_t *rows;
    int32_t *slot_of_choice; /* [the wave's rows, top_k]; -1 for an expert that is not held here */
    uint32_t *row_of_slot;
    gl_row_tile *tiles;
    uint32_t *counts;
    void *hidden, *outputs;           /* act, a row for each slot */
    float *in_scales, *hidden_scales; /* for `fp8_inputs` */
} gl_expert_scratch;

/* This says where a row's parts of latent attention are. One part is the result itself. */
typedef struct {
    uint32_t first_slot, count;
} gl_row_parts;

/* These are a product's inputs, rounded for `fp8_inputs`. */
typedef struct {
    void *values;
    float *scales;
} gl_rounded_rows;

typedef struct {
    void *queries, *outputs; /* absorbed: act [rows, heads, kv_rank] */
    gl_bf16 *parts;          /* split keys: [slots, heads, kv_rank] */
    float *part_weights;     /* log2 of each part's softmax denominator */
    gl_row_parts *row_parts; /* [some rows] */
    gl_bf16 *latents;        /* expanded: one sequence's pages, in order */
    gl_bf16 *keys, *values;  /* expanded: [tokens, some heads, dim] */
    uint32_t expanded_tokens, expanded_head_tokens;
} gl_attention_scratch;

typedef struct {
    float *parts;        /* split keys: [rows, splits, heads, head_dim] */
    float *part_weights; /* log2 of each part's softmax denominator */
    void *index_queries; /* act [rows, heads, head_dim] */
    float *block_scores; /* [some rows, blocks] */
    size_t score_capacity;
    uint32_t *masks;      /* [rows, masked_keys / 32]: a bit for each key that a sparse row sees */
    uint32_t masked_keys; /* 0 if there are no masks */
} gl_gqa_scratch;

/* These have an entry for each of `chunks` chunks of a prompt; delta.h says what they hold. */
typedef struct {
    struct gl_chunk_keys *keys;     /* [chunks, key_heads] */
    struct gl_chunk_mixing *mixing; /* [chunks, value_heads] */
    uint32_t chunks;
} gl_delta_scratch;

/* One launch takes up to this many spans side by side. They travel in its arguments. */
enum { GL_LISTED_SPANS = 64 };
typedef struct {
    uint32_t count, most_rows;
    gl_span at[GL_LISTED_SPANS];
} gl_span_list;

/* Returns whether the list is now full. */
static inline bool gl_span_list_add(gl_span_list *list, gl_span span) {
    list->at[list->count++] = span;
    list->most_rows = GL_MAX(list->most_rows, span.rows);
    return list->count == GL_LISTED_SPANS;
}

typedef struct {
    gl_device device;
    int ordinal;
    uint32_t multiprocessors;
    bool has_wgmma, starts_early; /* what the kernels, as they were compiled, can do here */
    uint32_t sharers;             /* workers on this GPU */
    size_t shared_bytes;          /* the most that a block may have */

    cudaStream_t streams[GL_STREAM_COUNT];
    cudaEvent_t marks[GL_STREAM_COUNT];
    cudaEvent_t *timers; /* by the index of a gl_device mark */
    uint32_t timer_count;
    struct cublasContext *blas; /* on MAIN */
    gl_graph *graphs;
    bool recording;
    bool link_stream_used; /* since the last begin_graph */

    void **allocations, **pinned;
    size_t allocation_count, pinned_count;
    void *staging[GL_CUDA_STAGING_BUFFERS];
    cudaEvent_t staging_sent[GL_CUDA_STAGING_BUFFERS];
    uint32_t staging_turn;
    float *unsplit_rows; /* F32 rows and scales on their way into a matrix */

    gl_work_limits limits;
    gl_bf16 *gate_and_up;       /* cuBLAS's result for a gated matrix */
    gl_rounded_rows rounded[2]; /* for products on MAIN, and beside it */
    float *unpenalized_logits;
    gl_expert_scratch experts;
    gl_attention_scratch attention;
    gl_gqa_scratch gqa;
    gl_delta_scratch delta;

    pthread_mutex_t failure_lock;
    gl_error failure;
    double timeout_seconds; /* of any one wait */
    bool abandoned;         /* a call is stuck on another thread, so nothing may be freed */
} gl_cuda;

static inline gl_cuda *gl_cuda_of(gl_device *device) {
    return (gl_cuda *)device;
}

/* Keeps `failure` unless there was one before. */
void gl_cuda_fail(gl_cuda *, const gl_error *failure);
/* Keeps `result` if it is the first failure. Returns whether it was a success. */
bool gl_cuda_check(gl_cuda *, cudaError_t result, const char *doing);
/* Returns the kept failure, if any. `err` may be NULL. */
gl_status gl_cuda_status(gl_cuda *, gl_error *err);
/* Returns whether work may be queued on `stream`. It also makes this GPU current for the table
 * thread. */
bool gl_cuda_ready(gl_cuda *, gl_stream stream);
/* Allocates until `close`. A failure is kept and gives NULL. */
void *gl_cuda_scratch(gl_cuda *, size_t count, size_t size);

#ifdef __cplusplus
}
#endif
#endif
