// conformer.cu: a speech encoder's layer norm, gated convolution and sinusoids.
#include "kernels/cuda/clips.cuh"
#include "kernels/cuda/norm.cuh"
#include "kernels/cuda/rows.cuh"

namespace {

// A block takes a row. A thread's first pack stays in registers, and any others are reread.
template <int N>
__global__ void __launch_bounds__(most_threads) layer_norm(gl_layer_norm_op op) {
    begin_kernel();
    size_t start = (size_t)blockIdx.x * op.width;
    uint32_t first = threadIdx.x * N;
    pack<N> held = first < op.width ? load_pack<N>(op.x, GL_F32, start + first) : pack<N>{};
    auto each = [&](auto visit) {
        for (uint32_t col = first; col < op.width; col += blockDim.x * N)
            visit(col, col == first ? held : load_pack<N>(op.x, GL_F32, start + col));
    };
    float sum = 0.0F, squares = 0.0F;
    each([&](uint32_t /*col*/, pack<N> values) {
        for (float value : values.at)
            sum += value;
    });
    float mean = block_reduce(sum, add_op()) / (float)op.width;
    each([&](uint32_t /*col*/, pack<N> values) {
        for (float value : values.at)
            squares += (value - mean) * (value - mean);
    });
    float scale = rsqrtf(block_reduce(squares, add_op()) / (float)op.width + op.eps);
    each([&](uint32_t col, pack<N> values) {
        pack<N> weights = load_pack<N>(op.weight, GL_F32, col);
        pack<N> biases = load_pack<N>(op.bias, GL_F32, col);
        for (int i = 0; i < N; i++)
            values.at[i] = fmaf((values.at[i] - mean) * scale, weights.at[i], biases.at[i]);
        store_pack(op.out, op.out_dtype, start + col, values);
    });
}

// A block gates a patch into shared memory. A thread then convolves some times of one channel.
constexpr uint32_t patch_times = 64, patch_channels = 64, thread_times = 16;
constexpr uint32_t patch_threads = patch_channels * patch_times / thread_times;

template <int N>
__device__ void gate_patch(float *gated, const clip_args<gl_glu_convolve_op> &op,
                           gl_clip_span clip) {
    uint32_t count = (patch_times + op.taps - 1) * patch_channels;
    for (uint32_t at = threadIdx.x * N; at < count; at += patch_threads * N) {
        // A time before the clip wraps round.
        uint32_t time = blockIdx.x * patch_times + at / patch_channels - op.taps / 2;
        uint32_t col = blockIdx.y * patch_channels + at % patch_channels;
        pack<N> values = {};
        if (time < clip.rows && col < op.width) {
            size_t from = ((size_t)clip.first_row + time) * 2 * op.width + col;
            pack<N> gates = load_pack<N>(op.in, op.act, from + op.width);
            values = load_pack<N>(op.in, op.act, from);
            for (int i = 0; i < N; i++)
                values.at[i] = __fdividef(values.at[i], 1.0F + __expf(-gates.at[i]));
        }
        store_pack(gated, GL_F32, at, values);
    }
}

template <int N>
__global__ void __launch_bounds__(patch_threads) glu_convolve(clip_args<gl_glu_convolve_op> op) {
    begin_kernel();
    gl_clip_span clip = op.listed[blockIdx.z];
    if (blockIdx.x * patch_times >= clip.rows)
        return;
    float *gated = shared_memory<float>();
    gate_patch<N>(gated, op, clip);
    __syncthreads();
    uint32_t own_time = threadIdx.x / patch_channels * thread_times;
    uint32_t time = blockIdx.x * patch_times + own_time;
    uint32_t col = blockIdx.y * patch_channels + threadIdx.x % patch_channels;
    if (time >= clip.rows || col >= op.width)
        return;
    gated += own_time * patch_channels + threadIdx.x % patch_channels;
    float sums[thread_times] = {};
    for (uint32_t tap = 0; tap < op.taps; tap++, gated += patch_channels) {
        float weight = op.weights[(size_t)tap * op.width + col];
#pragma unroll
        for (uint32_t t = 0; t < thread_times; t++)
            sums[t] = fmaf(weight, gated[(size_t)t * patch_channels], sums[t]);
    }
    float bias = op.bias[col];
#pragma unroll
    for (uint32_t t = 0; t < thread_times; t++)
        if (time + t < clip.rows)
            gl_store(op.out, op.act, ((size_t)clip.first_row + time + t) * op.width + col,
                     swiglu(sums[t] + bias, 1.0F));
}

struct sinusoid_rows : gl_sinusoids_op {
    gl_dtype act;

    template <int N>
    __device__ void make(size_t row, uint32_t col, size_t at) const {
        pack<N> values;
#pragma unroll
        for (int i = 0; i < N; i++) {
            float2 turned =
                rotate_pair(1.0F, 0.0F, (int32_t)(zero_row - row), frequencies[(col + i) / 2]);
            values.at[i] = (col + i) % 2 ? turned.x : turned.y;
        }
        store_pack(out, act, at, values);
    }
};

} // namespace

void gl_cuda_layer_norm(gl_device *device, gl_stream stream, const gl_layer_norm_op *op) {
    bool by_packs = op->width % 8 == 0;
    launch(gl_cuda_of(device), stream, by_packs ? layer_norm<8> : layer_norm<1>,
           op->width ? op->rows : 0, threads_for(op->width / (by_packs ? 8 : 1)), reduce_bytes,
           *op);
}

void gl_cuda_glu_convolve(gl_device *device, gl_stream /*stream*/, const gl_glu_convolve_op *op) {
    launch_clips(gl_cuda_of(device), op->width % 8 == 0 ? glu_convolve<8> : glu_convolve<1>, *op,
                 patch_times, GL_CEIL_DIV(op->width, patch_channels), patch_threads,
                 sizeof(float) * (patch_times + op->taps - 1) * patch_channels);
}

void gl_cuda_sinusoids(gl_device *device, gl_stream stream, const gl_sinusoids_op *op) {
    launch_rows(gl_cuda_of(device), stream, sinusoid_rows{*op, device->dtype});
}
