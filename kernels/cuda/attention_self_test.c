/* attention_self_test.c: the start-up tests of attention. Each gives a block several jobs, with
 * more steps than it has buffers, and ends within a page. */
#include "kernels/cuda/attention.h"
#include "kernels/cuda/ops.h"
#include "kernels/cuda/self_test_case.h"

enum { KEYS = 300, PAGES = GL_CEIL_DIV(KEYS, GL_PAGE_TOKENS), SLOTS = PAGES * GL_PAGE_TOKENS };
enum { SLOT_WIDTH = GL_MLA_KV_RANK + GL_MLA_ROPE_DIM };
enum { QUERY_WIDTH = GL_MLA_NOPE_DIM + GL_MLA_ROPE_DIM };

/* Scores then differ by enough that a wrong key changes the result. */
static const float SCALE = 0.25F;

/* Returns `count` numbers on the device: first, first + step, and so on, modulo `limit`. */
static const int32_t *series(gl_cuda *cuda, uint32_t count, uint32_t first, uint32_t step,
                             uint32_t limit) {
    gl_device *device = &cuda->device;
    int32_t *staged = device->staging(device);
    for (uint32_t i = 0; i < count; i++)
        staged[i] = (int32_t)((first + i * step) % limit);
    int32_t *numbers = gl_cuda_scratch(cuda, count, sizeof *numbers);
    device->write(device, numbers, staged, count * sizeof *numbers);
    return numbers;
}

/* Returns the last rows of a sequence whose pages are out of order. */
static gl_batch last_rows(gl_cuda *cuda, uint32_t rows) {
    gl_batch batch = {.rows = rows};
    batch.positions = series(cuda, rows, KEYS - rows, 1, KEYS);
    batch.page_starts = series(cuda, rows, 0, 0, 1);
    batch.pages = series(cuda, PAGES, 1, 3, PAGES);
    return batch;
}

static void *random_rows(gl_cuda *cuda, size_t rows, size_t width) {
    return gl_self_test_random(cuda, GL_BF16, rows * width);
}

gl_self_test_result gl_self_test_absorbed(gl_cuda *cuda, int heads) {
    enum { ROWS = 3 };
    gl_mla_shape shape = {.heads = (uint32_t)heads,
                          .kv_rank = GL_MLA_KV_RANK,
                          .nope_dim = GL_MLA_NOPE_DIM,
                          .rope_dim = GL_MLA_ROPE_DIM};
    cuda->device.reserve(&cuda->device,
                         &(gl_work_limits){.rows = ROWS, .context = KEYS, .mla = shape}, NULL);
    uint32_t queries = ROWS * shape.heads;
    gl_absorbed_attention op = {
        .out = cuda->attention.outputs, .scale = SCALE, .act = GL_BF16, .cache.shape = shape};
    op.latents = random_rows(cuda, queries, GL_MLA_KV_RANK);
    op.queries = random_rows(cuda, queries, QUERY_WIDTH);
    op.cache.slots = random_rows(cuda, SLOTS, SLOT_WIDTH);
    op.cache.frequencies = gl_self_test_random(cuda, GL_F32, GL_MLA_ROPE_DIM / 2);
    op.batch = last_rows(cuda, ROWS);
    gl_attend_in_rounds(cuda, op, &op.batch);
    return (gl_self_test_result){op.out, GL_BF16, queries * GL_MLA_KV_RANK};
}

gl_self_test_result gl_self_test_expanded(gl_cuda *cuda, int heads) {
    enum { ROWS = 140 };
    gl_expanded_attention op = {.rows = ROWS, .first_position = KEYS - ROWS, .scale = SCALE};
    op.heads = op.all_heads = (uint32_t)heads;
    uint32_t queries = ROWS * op.heads, keys = KEYS * op.heads;
    op.out = gl_cuda_scratch(cuda, queries, sizeof(gl_bf16[GL_MLA_V_DIM]));
    op.queries = random_rows(cuda, queries, QUERY_WIDTH);
    op.keys = random_rows(cuda, keys, GL_MLA_NOPE_DIM);
    op.values = random_rows(cuda, keys, GL_MLA_V_DIM);
    op.slots = random_rows(cuda, KEYS, SLOT_WIDTH);
    op.frequencies = gl_self_test_random(cuda, GL_F32, GL_MLA_ROPE_DIM / 2);
    (cuda->has_wgmma ? gl_attend_expanded_hopper : gl_attend_expanded)(cuda, &op);
    return (gl_self_test_result){op.out, GL_BF16, queries * GL_MLA_V_DIM};
}

/* Heads of 256 are gated and sparse, as Qwen's are. */
gl_self_test_result gl_self_test_gqa(gl_cuda *cuda, int head_dim) {
    enum { ROWS = 11, BLOCK_TOKENS = 4, MOST_BLOCKS = 16 };
    gl_gqa_shape shape = {.heads = 24, .kv_heads = 2, .head_dim = (uint32_t)head_dim};
    gl_index_shape index = {.block_tokens = BLOCK_TOKENS, .most_blocks = MOST_BLOCKS};
    uint32_t width = shape.heads * shape.head_dim, count = ROWS * width;
    gl_gqa_attend_op op = {.row_stride = width,
                           .gate_stride = shape.head_dim,
                           .block_tokens = BLOCK_TOKENS,
                           .most_blocks = MOST_BLOCKS,
                           .scale = SCALE,
                           .cache.shape = shape};
    op.out = gl_cuda_scratch(cuda, count, sizeof(gl_bf16));
    op.queries = random_rows(cuda, ROWS, width);
    op.cache.pages = random_rows(cuda, (size_t)SLOTS * 2 * shape.kv_heads, shape.head_dim);
    if (head_dim == 256) {
        op.gates = gl_self_test_random(cuda, GL_F32, count);
        op.blocks = series(cuda, ROWS * MOST_BLOCKS, 1, 4, 4 * MOST_BLOCKS);
    }
    gl_span span = {.rows = ROWS, .first_position = KEYS - ROWS};
    op.batch = last_rows(cuda, ROWS);
    op.batch.spans = &span;
    op.batch.span_count = 1;
    /* This comes last, since random values depend on the allocations before, and only wgmma has
     * masks. */
    cuda->device.reserve(
        &cuda->device,
        &(gl_work_limits){.rows = ROWS, .context = KEYS, .gqa = shape, .index = index}, NULL);
    cuda->device.gqa_attend(&cuda->device, GL_STREAM_MAIN, &op);
    return (gl_self_test_result){op.out, GL_BF16, count};
}
