// indexer.cu: caches block keys, scores them for each row, and lists the best.
#include "kernels/cuda/fusions.h"
#include "kernels/cuda/gqa_store.cuh"
#include "kernels/cuda/select.cuh"

namespace {

constexpr uint32_t warps = 4, threads = 32 * warps;
constexpr uint32_t warp_blocks = 32, tile_heads = 4, prompt_rows = 32;

struct index_args : gl_gqa_select_op {
    void *queries;
    float *scores;
    uint32_t first_row, rows, score_stride;
    uint32_t rows_together; // that one warp scores
    gl_dtype act;

    __device__ uint32_t complete_blocks(uint32_t row) const {
        return (uint32_t)(batch.positions[row] + 1) / shape.block_tokens;
    }

    // Returns the element of the pages at which a block's key starts.
    __device__ size_t key_start(uint32_t row, uint32_t block) const {
        uint32_t token = block * shape.block_tokens;
        size_t page = batch.pages[batch.page_starts[row] + token / GL_PAGE_TOKENS];
        return (page * (GL_PAGE_TOKENS / shape.block_tokens) +
                token % GL_PAGE_TOKENS / shape.block_tokens) *
               shape.head_dim;
    }

    __device__ const float *raw_key_in_step(size_t row) const {
        return projected + row * row_stride + shape.heads * shape.head_dim;
    }

    __device__ float *raw_key_in_ring(uint32_t row, uint32_t position) const {
        return raw_keys.values + batch.state_slots[row] * raw_keys.slot_stride +
               position % gl_raw_key_rows(shape) * shape.head_dim;
    }
};

// A warp makes the key of the block that ends with this row.
__device__ void complete_block(const index_args &op, uint32_t row, uint32_t position) {
    uint32_t dim = op.shape.head_dim, tokens = op.shape.block_tokens;
    uint32_t in_step =
        __popc(__ballot_sync(all_lanes, gl_batch_has(&op.batch, row, -(int32_t)lane_id())) | 1);
    float *mean = shared_memory<float>();
    for (uint32_t col = lane_id(); col < dim; col += 32) {
        float sum = 0.0F;
#pragma unroll 4
        for (uint32_t back = tokens; back-- > 0;)
            sum += (back < in_step ? op.raw_key_in_step(row - back)
                                   : op.raw_key_in_ring(row, position - back))[col];
        mean[col] = sum / (float)tokens;
    }
    __syncwarp();
    store_head(op.pages, op.act, op.key_start(row, position / tokens), mean,
               {dim, op.k_norm, op.eps, op.rotation, (int32_t)(position + 1 - tokens)});
}

// A long span's last rows replace what its first rows read, so a later kernel does this.
__device__ void remember_raw_key(const index_args &op, uint32_t row) {
    int32_t position = op.batch.positions[row];
    if (position < 0 || gl_batch_has(&op.batch, row, (int32_t)gl_raw_key_rows(op.shape)))
        return;
    for (uint32_t col = threadIdx.x; col < op.shape.head_dim; col += blockDim.x)
        op.raw_key_in_ring(row, position)[col] = op.raw_key_in_step(row)[col];
}

// A warp takes a head of a row: a query, or after them the key.
__device__ void store_index_head(const index_args &op, size_t row, uint32_t head) {
    size_t dim = op.shape.head_dim;
    int32_t position = op.batch.positions[row];
    if (head == op.shape.heads && position >= 0 && (position + 1) % op.shape.block_tokens == 0)
        complete_block(op, row, position);
    else if (head < op.shape.heads && op.blocks && op.complete_blocks(row) > op.shape.most_blocks)
        store_head(op.queries, op.act, (row * op.shape.heads + head) * dim,
                   op.projected + row * op.row_stride + head * dim,
                   {op.shape.head_dim, op.q_norm, op.eps, op.rotation, position});
}

__global__ void __launch_bounds__(threads) index_store(index_args op) {
    begin_kernel();
    store_index_head(op, blockIdx.x, blockIdx.y * warps + warp_id());
}

struct both_store_args {
    index_args index;
    gl_gqa_store_op attention;
};

// The attention's heads follow the indexer's.
__global__ void __launch_bounds__(threads, 8) index_and_gqa_store(both_store_args op) {
    begin_kernel();
    uint32_t head = blockIdx.y * warps + warp_id(), index_heads = op.index.shape.heads + 1;
    if (head < index_heads)
        store_index_head(op.index, blockIdx.x, head);
    else
        store_gqa_head(op.attention, op.index.act, blockIdx.x, head - index_heads);
}

// This kernel takes any size and dtype. A thread scores a block for a row.
__global__ void __launch_bounds__(threads) score_any(index_args op) {
    begin_kernel();
    uint32_t row = op.first_row + blockIdx.x, dim = op.shape.head_dim;
    uint32_t blocks = op.complete_blocks(row);
    if (blocks <= op.shape.most_blocks)
        return;
    for (uint32_t block = blockIdx.y * threads + threadIdx.x; block < blocks;
         block += gridDim.y * threads) {
        size_t key = op.key_start(row, block);
        float score = 0.0F;
        for (size_t head = 0; head < op.shape.heads; head++) {
            size_t query = ((size_t)row * op.shape.heads + head) * dim;
            float dot = 0.0F;
            for (uint32_t col = 0; col < dim; col++)
                dot +=
                    gl_load(op.queries, op.act, query + col) * gl_load(op.pages, op.act, key + col);
            score += fmaxf(dot, 0.0F);
        }
        op.scores[(size_t)blockIdx.x * op.score_stride + block] = score;
    }
}

// A warp keeps the keys of 32 blocks in registers, and scores them for two rows at a time. A lane
// loads 16 bytes at once: that permutes the columns, but of keys and queries alike.
template <uint32_t Dim>
struct block_keys {
    uint4 keys[warp_blocks / 8][Dim / 32];

    static __device__ void load_head(uint4 (&to)[Dim / 32], const void *head) {
#pragma unroll
        for (uint32_t i = 0; i < Dim / 32; i++)
            to[i] = static_cast<const uint4 *>(head)[4 * i + lane_id() % 4];
    }

    __device__ void load(const index_args &op, uint32_t row, uint32_t first, uint32_t end) {
#pragma unroll
        for (uint32_t i = 0; i < warp_blocks / 8; i++)
            load_head(keys[i], static_cast<const gl_bf16 *>(op.pages) +
                                   op.key_start(row, min(first + 8 * i + lane_id() / 4, end - 1)));
    }

    // Scores the blocks for `row` and, if it is before `end_row`, for the next.
    __device__ void score(const index_args &op, uint32_t row, uint32_t end_row,
                          uint32_t first) const {
        uint32_t head = lane_id() / 4 % tile_heads, query_row = row + lane_id() / 4 / tile_heads;
        uint4 query[Dim / 32] = {};
        if (head < op.shape.heads && query_row < end_row)
            load_head(query, static_cast<const gl_bf16 *>(op.queries) +
                                 ((size_t)query_row * op.shape.heads + head) * Dim);
        float dots[warp_blocks / 16][4] = {};
#pragma unroll
        for (uint32_t i = 0; i < Dim / 32; i++)
#pragma unroll
            for (uint32_t m = 0; m < warp_blocks / 16; m++) {
                const uint4 &low = keys[2 * m][i], &high = keys[2 * m + 1][i];
                mma(dots[m], {low.x, high.x, low.y, high.y}, query[i].x, query[i].y);
                mma(dots[m], {low.z, high.z, low.w, high.w}, query[i].z, query[i].w);
            }
        row += lane_id() % 4 / 2;
#pragma unroll
        for (uint32_t i = 0; i < warp_blocks / 8; i++) {
            float two_heads =
                fmaxf(dots[i / 2][i % 2 * 2], 0.0F) + fmaxf(dots[i / 2][i % 2 * 2 + 1], 0.0F);
            float sum = warp_reduce<2>(two_heads, add_op());
            uint32_t block = first + 8 * i + lane_id() / 4;
            if (lane_id() % 2 == 0 && row < end_row && block < op.score_stride)
                op.scores[(size_t)(row - op.first_row) * op.score_stride + block] = sum;
        }
    }
};

template <uint32_t Dim>
__global__ void __launch_bounds__(threads, 4) score_blocks(index_args op) {
    begin_kernel();
    uint32_t start = op.first_row + blockIdx.x * op.rows_together;
    uint32_t stop = min(start + op.rows_together, op.first_row + op.rows);
    // Bit i of `ends`: a run of one sequence's rows ends with row start + i.
    uint32_t own = min(start + lane_id(), stop - 1);
    uint32_t needed = __ballot_sync(all_lanes, start + lane_id() < stop &&
                                                   op.complete_blocks(own) > op.shape.most_blocks);
    uint32_t ends = __ballot_sync(all_lanes, own + 1 == stop || !gl_batch_has(&op.batch, own, 1));
    while (needed) {
        uint32_t skipped = __ffs((int)needed) - 1;
        uint32_t run = __ffs((int)(ends >> skipped));
        needed &= (uint32_t)(UINT64_MAX << (skipped + run));
        uint32_t first_row = start + skipped, end_row = first_row + run;
        uint32_t blocks = op.complete_blocks(end_row - 1);
        for (uint32_t first = (blockIdx.y * warps + warp_id()) * warp_blocks; first < blocks;
             first += gridDim.y * warps * warp_blocks) {
            block_keys<Dim> keys;
            keys.load(op, first_row, first, blocks);
            for (uint32_t row = first_row; row < end_row; row += 2)
                keys.score(op, row, end_row, first);
        }
    }
}

// Lists the blocks whose score is above `least`, and the first of those at it. Each warp counts a
// stretch of the blocks, and then knows where in the list to write them.
__device__ void list_blocks(int32_t *list, uint32_t wanted, const score_row &row, uint32_t least) {
    uint32_t stretch = GL_ROUND_UP(GL_CEIL_DIV(row.count, blockDim.x / 32), 32);
    uint32_t first = warp_id() * stretch, end = min(first + stretch, row.count);
    uint64_t own = 0; // those above in the high half, and ties in the low
    each_score(row.scores, first + lane_id(), end, 32, [&](uint32_t /*block*/, float score) {
        own += (uint64_t)(order_key(score) > least) << 32 | (order_key(score) == least);
    });
    auto scan = block_scan(own);
    uint64_t before = __shfl_sync(all_lanes, scan.before, 0);
    auto above = (uint32_t)(before >> 32), ties = (uint32_t)before;
    uint32_t most_ties = wanted - (uint32_t)(scan.total >> 32);
    uint32_t earlier_lanes = (1U << lane_id()) - 1;
    for (; first < end; first += 32) {
        uint32_t block = first + lane_id();
        uint32_t key = block < end ? order_key(row.scores[block]) : 0;
        uint32_t lanes_above = __ballot_sync(all_lanes, key > least);
        uint32_t lanes_tied = __ballot_sync(all_lanes, key == least);
        uint32_t tie = ties + __popc(lanes_tied & earlier_lanes);
        if (key > least || (key == least && tie < most_ties))
            list[above + __popc(lanes_above & earlier_lanes) + min(tie, most_ties)] =
                (int32_t)block;
        above += __popc(lanes_above);
        ties += __popc(lanes_tied);
    }
}

// A block takes a row.
__global__ void __launch_bounds__(1024) choose_blocks(index_args op) {
    begin_kernel();
    uint32_t row = op.first_row + blockIdx.x, wanted = op.shape.most_blocks;
    remember_raw_key(op, row);
    if (!op.blocks)
        return;
    int32_t *list = op.blocks + (size_t)row * wanted;
    uint32_t blocks = op.complete_blocks(row);
    if (blocks <= wanted) {
        for (uint32_t block = threadIdx.x; block < blocks; block += blockDim.x)
            list[block] = (int32_t)block;
        return;
    }
    score_row scores = {op.scores + (size_t)blockIdx.x * op.score_stride, blocks};
    list_blocks(list, wanted, scores,
                select_key(scores, wanted - 1, [](float) { return (uint64_t)1; }));
}

index_args args_to_store(const gl_cuda *cuda, const gl_gqa_select_op &op) {
    return {op, cuda->gqa.index_queries, nullptr, 0, 0, 0, 0, cuda->device.dtype};
}

using score_kernel = void (*)(index_args);

score_kernel on_tensor_cores(const gl_cuda *cuda, const gl_index_shape &shape) {
    if (cuda->device.dtype != GL_BF16 || shape.heads > tile_heads)
        return nullptr;
    return shape.head_dim == 128  ? score_blocks<128>
           : shape.head_dim == 64 ? score_blocks<64>
           : shape.head_dim == 32 ? score_blocks<32>
                                  : nullptr;
}

} // namespace

void gl_index_store(gl_cuda *cuda, const gl_gqa_select_op *op) {
    launch(cuda, GL_STREAM_MAIN, index_store, {op->batch.rows, op->shape.heads / warps + 1},
           threads, op->shape.head_dim * sizeof(float), args_to_store(cuda, *op));
}

void gl_index_and_gqa_store(gl_cuda *cuda, const gl_store_and_select_fusion *op) {
    uint32_t heads = op->select.shape.heads + 1 + stored_heads(op->store);
    launch(cuda, GL_STREAM_MAIN, index_and_gqa_store,
           {op->select.batch.rows, GL_CEIL_DIV(heads, warps)}, threads,
           op->select.shape.head_dim * sizeof(float), {args_to_store(cuda, op->select), op->store});
}

void gl_index_choose(gl_cuda *cuda, const gl_gqa_select_op *op, uint32_t first_row, uint32_t rows,
                     uint32_t blocks) {
    score_kernel score = on_tensor_cores(cuda, op->shape);
    uint32_t together = !score ? 1
                        : op->batch.span_count
                            ? prompt_rows
                            : GL_MIN(GL_MAX(op->batch.span_rows, 1), prompt_rows);
    index_args args = {
        *op,      cuda->gqa.index_queries, cuda->gqa.block_scores, first_row, rows, blocks,
        together, cuda->device.dtype};
    if (blocks > op->shape.most_blocks) {
        uint32_t groups = GL_CEIL_DIV(rows, together);
        uint32_t stretches = GL_MIN(GL_CEIL_DIV(blocks, warps * warp_blocks),
                                    GL_CEIL_DIV(8 * cuda->multiprocessors, groups));
        launch(cuda, GL_STREAM_MAIN, score ? score : score_any, {groups, stretches}, threads, 0,
               args);
    }
    launch(cuda, GL_STREAM_MAIN, choose_blocks, rows, GL_MIN(GL_ROUND_UP(blocks / 8 + 1, 32), 1024),
           sizeof(select_memory), args);
}
