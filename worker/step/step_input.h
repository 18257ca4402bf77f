/* step_input.h: all that the device needs to know of a step, laid out for one upload. */
#ifndef GL_WORKER_STEP_STEP_INPUT_H
#define GL_WORKER_STEP_STEP_INPUT_H
#include "worker/context.h"

typedef struct {
    /* In a decode step, every span of every lane is one token and its drafts, and scores none. All
     * rows are then sampled, and the step's work and addresses depend on `lane_rows` and
     * `span_rows` alone, which is what lets a graph replay it. */
    bool decode;
    bool padded; /* a decode step that replays a graph, with the rows of one bucket in every lane */
    bool has_lora;     /* some row of this lane uses a LoRA */
    bool awaits_masks; /* between the forward pass and the sampling, in every lane alike */
    uint32_t lane_rows[GL_MAX_LANES];
    uint32_t rows, samples; /* of this lane, padding included */
    uint32_t span_rows;     /* as in gl_batch: 0, or a power of two up to 1 + GL_MAX_DRAFTS */
} gl_step_shape;

/* The arrays within one buffer. The host's and the device's have the same layout. */
typedef struct {
    int32_t *tokens, *positions, *page_starts, *state_slots, *loras, *table_index;
    int32_t *sample_rows; /* the row of each sample */
    gl_sampling *sampling;
    void *lists;     /* each span's pages, seen tokens and biases; offsets count from here */
    uint32_t *masks; /* they come later than the rest, and lie after the lists */
} gl_step_arrays;

typedef struct {
    const gl_worker_context *ctx;
    char *pinned, *uploaded;

    /* Of the latest step. */
    gl_step_shape shape;
    gl_step_arrays host, device;
    gl_span *spans;
    size_t bytes, mask_bytes; /* the first does not count the second */
} gl_step_input;

/* Free it even after a failure. */
gl_status gl_step_input_init(gl_step_input *input, const gl_worker_context *ctx, gl_error *err);
void gl_step_input_free(gl_step_input *input);
/* Fills the host's arrays from a checked step, all but `table_index` and `masks`. */
gl_status gl_step_input_fill(gl_step_input *input, const gl_step_message *step, uint32_t kv_pages,
                             gl_error *err);

#endif
