// residual_read.cu: reads a block's input from a residual of several copies, for a few rows, in two
// launches.
//
// A norm's scale factors out of a product. So the first kernel multiplies each copy as it is, and
// scales the sums afterwards; several blocks read one copy, so none may change it. The second adds
// up the copies' sums, and each of its blocks owns 16 columns of every copy, which it updates and
// mixes. Both load 16 bytes at once, which permutes k, but of weights and inputs alike.
#include "kernels/cuda/fusions.h"
#include "kernels/cuda/norm.cuh"

namespace {

constexpr uint32_t lower_warps = 16, most_copies = 8, step_cols = 32, most_steps = 12;
constexpr uint32_t most_rank = most_steps * step_cols;

struct read_args : gl_residual_norm_op {
    const gl_bf16 *down, *up;
    void *mixed;
    float *lowered, *work;
    uint32_t rank, outputs, part_floats;

    // A part has one copy's sums for the `outputs`, then its norm's scale, and then its share.
    __device__ float *part(uint32_t row, uint32_t copy) const {
        return work + (row * shape.copies + copy) * part_floats;
    }

    __device__ float *copy_of(uint32_t row, uint32_t copy) const {
        return x + (size_t)(row * shape.copies + copy) * shape.width;
    }

    __device__ float share(uint32_t row, uint32_t copy) const {
        return addend ? 2.0F * sigmoid(logits[row * logit_stride + copy] / (float)shape.copies)
                      : 0.0F;
    }
};

// Lane 4w + p has weight rows w and w + 8, for rows 2p and 2p + 1. These place its sum i.
__device__ uint32_t row_of_sum(uint32_t i) {
    return lane_id() % 4 * 2 + i % 2;
}

__device__ uint32_t output_of_sum(uint32_t i) {
    return blockIdx.x * 16 + lane_id() / 4 + i / 2 * 8;
}

__device__ void add_step(float (&sums)[4], const uint4 &low, const uint4 &high, const uint4 &in) {
    mma(sums, {low.x, high.x, low.y, high.y}, in.x, in.y);
    mma(sums, {low.z, high.z, low.w, high.w}, in.z, in.w);
}

struct warp_results {
    float sums[4][32], squares[GL_FUSED_ROWS];
};

__device__ void store_parts(const read_args &op, const warp_results *results) {
    uint32_t warps = blockDim.x / 32, copy = blockIdx.y;
    for (uint32_t i = warp_id(); i < 4; i += warps) {
        uint32_t row = row_of_sum(i), output = output_of_sum(i);
        if (row >= op.shape.rows || output >= op.outputs)
            continue;
        float sum = 0.0F, squares = 0.0F;
#pragma unroll 4
        for (uint32_t warp = 0; warp < warps; warp++) {
            sum += results[warp].sums[i][lane_id()];
            squares += results[warp].squares[row];
        }
        float scale = rsqrtf(squares / (float)op.shape.width + op.eps);
        float *part = op.part(row, copy);
        part[output] = sum * scale;
        if (output == 0) {
            part[op.outputs] = scale;
            part[op.outputs + 1] = op.share(row, copy);
        }
    }
}

// A block takes 16 outputs and one copy, whose columns its warps share out.
__global__ void __launch_bounds__(32 * lower_warps) residual_lower(read_args op) {
    start_next_kernel();
    uint32_t width = op.shape.width, copy = blockIdx.y, row = min(lane_id() / 4, op.shape.rows - 1);
    auto weights_for = [&](uint32_t output) {
        return op.down + (size_t)(min(output, op.outputs - 1) * op.shape.copies + copy) * width;
    };
    const gl_bf16 *low = weights_for(output_of_sum(0)), *high = weights_for(output_of_sum(2));
    const float *norm = op.weight + copy * width, *x = op.copy_of(row, copy);
    const float *addend = op.addend ? op.addend + row * width : x; // whose share is then zero
    uint32_t first = warp_id() * step_cols + lane_id() % 4 * 8;
    for (uint32_t col = first; col < width; col += blockDim.x) {
        prefetch_l2(low + col);
        prefetch_l2(high + col);
        prefetch_l2(norm + col);
    }
    await_inputs();

    float share = op.share(row, copy), squares = 0.0F, sums[4] = {};
#pragma unroll 2
    for (uint32_t col = first; col < width; col += blockDim.x) {
        pack<8> values = load_pack<8>(x, GL_F32, col), added = load_pack<8>(addend, GL_F32, col);
        pack<8> weights = load_pack<8>(norm, GL_F32, col);
        for (int i = 0; i < 8; i++) {
            values.at[i] = fmaf(share, added.at[i], values.at[i]);
            weights.at[i] *= values.at[i];
        }
        squares += sum_of_squares(values);
        const float *in = weights.at;
        add_step(sums, *reinterpret_cast<const uint4 *>(low + col),
                 *reinterpret_cast<const uint4 *>(high + col),
                 {pack_bf16(in[0], in[1]), pack_bf16(in[2], in[3]), pack_bf16(in[4], in[5]),
                  pack_bf16(in[6], in[7])});
    }
    warp_results *results = shared_memory<warp_results>();
#pragma unroll
    for (int i = 0; i < 4; i++)
        results[warp_id()].sums[i][lane_id()] = sums[i];
    squares = warp_reduce<4>(squares, add_op());
    if (lane_id() % 4 == 0)
        results[warp_id()].squares[lane_id() / 4] = squares;
    __syncthreads();
    store_parts(op, results);
}

struct mix_memory {
    gl_bf16 hidden[GL_FUSED_ROWS][most_rank + step_cols]; // padded, to spread rows over the banks
    float terms[most_copies][4][32];
};

// Adds up the copies' sums. The first block also leaves those past the rank for the next norm.
__device__ void make_hidden(const read_args &op, mix_memory &memory) {
    uint32_t packs = op.rank / 8, copies = op.shape.copies, logits = op.outputs - op.rank;
    for (uint32_t at = threadIdx.x; at < op.shape.rows * packs; at += blockDim.x) {
        uint32_t row = at / packs, col = at % packs * 8;
        pack<8> sum = {};
#pragma unroll 4
        for (uint32_t copy = 0; copy < copies; copy++) {
            pack<8> part = load_pack<8>(op.part(row, copy), GL_F32, col);
            for (int i = 0; i < 8; i++)
                sum.at[i] += part.at[i];
        }
        for (float &value : sum.at)
            value = swiglu(value * (1.0F / (float)copies), 1.0F);
        store_pack(memory.hidden[row], GL_BF16, col, sum);
    }
    // Threads count down here, so that with one row it falls to those that were idle above.
    for (uint32_t at = blockDim.x - 1 - threadIdx.x; blockIdx.x == 0 && at < op.shape.rows * logits;
         at += blockDim.x) {
        uint32_t row = at / logits, output = op.rank + at % logits;
        float sum = 0.0F;
#pragma unroll 4
        for (uint32_t copy = 0; copy < copies; copy++)
            sum += op.part(row, copy)[output];
        op.lowered[row * op.outputs + output] = sum;
    }
}

// Gives a lane's four values of its warp's copy under the norm, and writes back what was added.
__device__ void update_copy(const read_args &op, const float (&weights)[2], float (&normed)[4]) {
    float values[4], added[4];
#pragma unroll
    for (uint32_t i = 0; i < 4; i++) {
        uint32_t row = row_of_sum(i), col = output_of_sum(i);
        if (row >= op.shape.rows)
            continue;
        const float *factors = op.part(row, warp_id()) + op.outputs;
        values[i] = op.copy_of(row, warp_id())[col];
        added[i] = op.addend ? op.addend[row * op.shape.width + col] : 0.0F;
        values[i] = fmaf(factors[1], added[i], values[i]);
        normed[i] = values[i] * factors[0] * weights[i / 2];
    }
#pragma unroll
    for (uint32_t i = 0; i < 4; i++)
        if (op.addend && row_of_sum(i) < op.shape.rows)
            op.copy_of(row_of_sum(i), warp_id())[output_of_sum(i)] = values[i];
}

// A warp takes one copy, and keeps all its weights in registers.
__global__ void __launch_bounds__(32 * most_copies) residual_raise(read_args op) {
    start_next_kernel();
    uint32_t copies = op.shape.copies, steps = op.rank / step_cols, place = lane_id() % 4 * 8;
    size_t own = warp_id() * op.shape.width + output_of_sum(0);
    uint4 low[most_steps] = {}, high[most_steps] = {};
#pragma unroll
    for (uint32_t step = 0; step < most_steps; step++)
        if (step < steps) {
            low[step] = load_streaming(op.up + own * op.rank + step * step_cols + place);
            high[step] = load_streaming(op.up + (own + 8) * op.rank + step * step_cols + place);
        }
    float weights[2] = {op.weight[own], op.weight[own + 8]}, normed[4] = {}, sums[4] = {};
    await_inputs();

    mix_memory &memory = *shared_memory<mix_memory>();
    update_copy(op, weights, normed);
    make_hidden(op, memory);
    __syncthreads();
    const gl_bf16 *hidden = memory.hidden[min(lane_id() / 4, op.shape.rows - 1)] + place;
#pragma unroll
    for (uint32_t step = 0; step < most_steps; step++)
        if (step < steps)
            add_step(sums, low[step], high[step],
                     *reinterpret_cast<const uint4 *>(hidden + step * step_cols));
#pragma unroll
    for (int i = 0; i < 4; i++)
        memory.terms[warp_id()][i][lane_id()] = sigmoid(sums[i]) * normed[i];
    __syncthreads();
    for (uint32_t i = warp_id(); i < 4; i += copies) {
        float sum = 0.0F;
        for (uint32_t copy = 0; copy < copies; copy++)
            sum += memory.terms[copy][i][lane_id()];
        if (row_of_sum(i) < op.shape.rows)
            gl_store(op.mixed, GL_BF16, row_of_sum(i) * op.shape.width + output_of_sum(i),
                     sum / (float)copies);
    }
}

} // namespace

bool gl_cuda_fuse_residual_read(gl_device *device, gl_stream stream,
                                const gl_residual_read_fusion *op) {
    const gl_residual_shape &shape = op->norm.shape;
    uint32_t rank = op->up->cols, outputs = op->down->rows;
    uint32_t part_floats = GL_ROUND_UP(outputs + 2, 8);
    if (!gl_cuda_fuses_products(device, shape.rows) || op->down->dtype != GL_BF16 ||
        op->up->dtype != GL_BF16 || (shape.width | rank) % step_cols != 0 || rank > most_rank ||
        shape.copies > most_copies || part_floats > shape.width ||
        (op->norm.addend && !op->norm.logits))
        return false;
    read_args args = {op->norm,
                      static_cast<const gl_bf16 *>(op->down->data),
                      static_cast<const gl_bf16 *>(op->up->data),
                      op->out,
                      op->lowered,
                      op->work,
                      rank,
                      outputs,
                      part_floats};
    if (shape.rows == 0)
        return true;
    gl_cuda *cuda = gl_cuda_of(device);
    uint32_t warps = GL_MIN(shape.width / step_cols, lower_warps);
    launch(cuda, stream, residual_lower, {GL_CEIL_DIV(outputs, 16), shape.copies}, 32 * warps,
           warps * sizeof(warp_results), args);
    launch(cuda, stream, residual_raise, shape.width / 16, 32 * shape.copies, sizeof(mix_memory),
           args);
    return true;
}
