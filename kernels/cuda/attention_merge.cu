// attention_merge.cu: merges the parts of the rows whose keys absorbed attention has cut.
// A warp takes 256 columns of a head. With few rows, a block's warps share out the parts instead.
#include "kernels/cuda/attention.cuh"

namespace {

constexpr uint32_t warps = 8, warp_cols = 256, head_pieces = kv_rank / warp_cols;
constexpr uint32_t loads_at_once = 8, most_shared_rows = 8;

struct merge_args : gl_absorbed_attention {
    uint32_t ways; // warps that take the same columns: one or all
};

__global__ void __launch_bounds__(32 * warps) merge_parts(merge_args op) {
    begin_kernel();
    uint32_t heads = op.cache.shape.heads, way = warp_id() % op.ways;
    uint32_t piece = (blockIdx.y * warps + warp_id()) / op.ways;
    uint32_t head = piece / head_pieces, col = piece % head_pieces * warp_cols + lane_id() * 8;
    gl_row_parts parts = op.row_parts[blockIdx.x];
    if (parts.count == 1 || head >= heads)
        return;

    running_mean mean;
    for (uint32_t first = way; first < parts.count; first += loads_at_once * op.ways) {
        pack<8> values[loads_at_once];
        float log_weights[loads_at_once];
#pragma unroll
        for (uint32_t i = 0; i < loads_at_once; i++) {
            uint32_t part = min(first + i * op.ways, parts.count - 1);
            size_t at = (size_t)(parts.first_slot + part * op.part_stride) * heads + head;
            values[i] = load_pack<8>(op.parts, GL_BF16, at * kv_rank + col);
            log_weights[i] = op.part_weights[at];
        }
#pragma unroll
        for (uint32_t i = 0; i < loads_at_once; i++)
            if (first + i * op.ways < parts.count)
                mean.add(values[i], log_weights[i], 1.0F);
    }
    if (op.ways > 1) {
        running_mean *means = shared_memory<running_mean>();
        means[threadIdx.x] = mean;
        __syncthreads();
        if (way > 0)
            return;
        for (uint32_t warp = 1; warp < warps; warp++) {
            const running_mean &other = means[32 * warp + lane_id()];
            mean.add(other.sum, other.largest, other.total);
        }
    }
    store_pack(op.out, GL_BF16, ((size_t)blockIdx.x * heads + head) * kv_rank + col, mean.value());
}

} // namespace

void gl_attend_merge(gl_cuda *cuda, const gl_absorbed_attention *op) {
    uint32_t ways = op->fixed_parts || op->batch.rows > most_shared_rows ? 1 : warps;
    uint32_t blocks = GL_CEIL_DIV(op->cache.shape.heads * head_pieces * ways, warps);
    launch(cuda, GL_STREAM_MAIN, merge_parts, {op->batch.rows, blocks}, 32 * warps,
           ways > 1 ? 32 * warps * sizeof(running_mean) : 0, {*op, ways});
}
