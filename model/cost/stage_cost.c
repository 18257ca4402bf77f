/* stage_cost.c: the memory of one worker of a stage, counted by loading it with no device. */
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/scratch.h"
#include "model/cost/costs.h"
#include "model/tables.h"
#include "parallel/transport/gather_staging.h"

/* A table lookup takes this many bytes for each row that it may list. */
enum { LOOKUP_BYTES = 40 };

enum { SEEN_TOKENS = 1 << 21 };

uint64_t gl_most_seen_tokens(const gl_model_info *info, uint32_t sequences, uint32_t context) {
    uint64_t of_one = GL_MIN(context, info->vocab);
    return GL_MIN(sequences * of_one, GL_MAX(of_one, SEEN_TOKENS));
}

uint64_t gl_row_list_bytes(const gl_model_info *info, uint32_t rows) {
    return (uint64_t)rows * GL_MAX_DRAFTS * sizeof(gl_seen_token) +
           GL_MIN(rows, GL_MAX_LOGIT_ROWS) * gl_mask_words(info) * sizeof(uint32_t);
}

/* Counts a step's inputs and results, each of which is on the device and in pinned memory. */
static uint64_t message_bytes(const gl_model *model, const gl_stage_plan *plan,
                              gl_step_limits limits) {
    const gl_model_info *info = &model->info;
    uint32_t tables = gl_tables_of_layers(info, plan->first_layer, plan->end_layer).count;
    uint64_t per_token = (6 + tables) * sizeof(int32_t) + sizeof(gl_sampling);
    uint64_t pages = GL_CEIL_DIV(limits.context, GL_PAGE_TOKENS);
    uint64_t bytes = plan->rows * per_token + limits.sequences * pages * sizeof(int32_t);
    if (!plan->head)
        return bytes;
    uint64_t seen = gl_most_seen_tokens(info, limits.sequences, limits.context);
    return bytes + plan->rows * sizeof(gl_sample) + seen * sizeof(gl_seen_token) +
           gl_row_list_bytes(info, plan->rows);
}

/* Counts the rows of a draft layer's passes, and the residual stream of its guesses. */
static uint64_t draft_runner_bytes(const gl_model *model, const gl_stage_plan *plan,
                                   gl_step_limits limits) {
    uint64_t per_row = sizeof(gl_draft_source) + 3 * sizeof(int32_t);
    uint64_t per_sequence =
        GL_MAX_DRAFTS * (per_row + sizeof(gl_sample)) + model->info.stream_width * sizeof(float);
    return plan->draft_layer ? plan->rows * per_row + limits.sequences * per_sequence : 0;
}

/* Counts the buffers where table rows land, and where a device gathers those that it serves. These
 * are in both memories too. */
static uint64_t row_bytes(const gl_model *model, gl_dtype dtype, const gl_stage_plan *plan,
                          uint64_t tokens) {
    const gl_model_info *info = &model->info;
    uint64_t rows = tokens * gl_tables_of_layers(info, plan->first_layer, plan->end_layer).count +
                    GL_MIN(tokens * info->tables, GL_TABLE_GATHER_ROWS);
    return rows * info->table_width * gl_dtype_size(gl_model_table_dtype(model, dtype));
}

/* Pinned memory is counted as the device's, which on a CPU it is. */
static uint64_t frame_bytes(const gl_model *model, gl_dtype dtype, void *stage) {
    enum { FRAMES = 1 << 16 };
    gl_loader loader = gl_model_loader(model, dtype);
    model->family->speech->load_long_clip_buffers(stage, FRAMES, &loader);
    return GL_CEIL_DIV(loader.buffer_bytes + loader.pinned_bytes, FRAMES);
}

gl_stage_cost gl_model_stage_cost(const gl_model *model, gl_device_traits device,
                                  gl_step_limits limits, const gl_stage_plan *plan) {
    const gl_model_info *info = &model->info;
    gl_loader loader = gl_planning_loader(model, device);
    loader.limits.rows = plan->rows;
    loader.limits.context = limits.context;
    void *stage = gl_load_stage(model, plan, &loader);
    bool speech = gl_is_speech_model(info);
    uint64_t per_frame = speech ? frame_bytes(model, device.dtype, stage) : 0;
    free(stage);
    uint64_t tokens = plan->rows, x_buffers = !speech + !(device.gpu || plan->head);
    uint64_t mirrored =
        speech ? 0
               : message_bytes(model, plan, limits) + row_bytes(model, device.dtype, plan, tokens);
    /* Beside BF16 activations, a GPU holds an F32 weight as three BF16 ones. */
    uint64_t split =
        device.gpu && device.dtype == GL_BF16 ? loader.f32_elements * sizeof(gl_bf16) : 0;
    uint64_t staging = device.gpu && plan->tp_size > 1 ? GL_GATHER_MOST_BYTES : 0;
    return (gl_stage_cost){
        .weight_bytes = loader.weight_bytes + split,
        .working_bytes = loader.buffer_bytes + staging +
                         gl_estimate_scratch(&loader.planned, &loader.limits) +
                         x_buffers * tokens * info->stream_width * sizeof(float) + mirrored +
                         draft_runner_bytes(model, plan, limits),
        .host_bytes = mirrored + loader.pinned_bytes + 2 * tokens * info->tables * LOOKUP_BYTES,
        .frame_bytes = per_frame,
        .cache = gl_worker_cache_cost(model, device.dtype, plan)};
}
