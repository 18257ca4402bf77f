// norm.cuh: the RMS norm of a row by a block.
#ifndef GL_CUDA_NORM_CUH
#define GL_CUDA_NORM_CUH
#include "kernels/cuda/common.cuh"

constexpr unsigned most_threads = 1024;

// One row, normalised by a block.
struct norm_row {
    void *out;
    const float *in, *weight;
    uint32_t width;
    float eps;
    gl_dtype act;
};

// The count depends on the width alone, which fixes the order of summation.
inline unsigned threads_for(uint32_t packs) {
    return GL_MIN(GL_ROUND_UP(packs, 32), most_threads);
}

template <int N>
__device__ float sum_of_squares(const pack<N> &values) {
    float sum = 0.0F;
    for (float value : values.at)
        sum += value * value;
    return sum;
}

template <int N>
__device__ void store_scaled(const norm_row &row, uint32_t col, pack<N> values,
                             const pack<N> &weights, float scale) {
    for (int i = 0; i < N; i++)
        values.at[i] = values.at[i] * scale * weights.at[i];
    store_pack(row.out, row.act, col, values);
}

// A thread's first pack stays in registers. Only very wide rows have more, and those are reread.
// Awaits the kernel's inputs, after it has fetched the weights. make(col) gives a pack of the
// row, and leaves it in `in`.
template <int N, typename Make>
__device__ void normalize(const norm_row &row, Make make) {
    uint32_t first = threadIdx.x * N;
    uint32_t step = blockDim.x * N;
    pack<N> weights = {};
    pack<N> values = {};
    if (row.out && first < row.width)
        weights = load_pack<N>(row.weight, GL_F32, first);
    await_inputs();
    if (first < row.width)
        values = make(first);
    float squares = sum_of_squares(values);
    for (uint32_t col = first + step; col < row.width; col += step)
        squares += sum_of_squares(make(col));
    if (!row.out)
        return;
    float scale = rsqrtf(block_reduce(squares, add_op()) / (float)row.width + row.eps);
    if (first < row.width)
        store_scaled(row, first, values, weights, scale);
    for (uint32_t col = first + step; col < row.width; col += step)
        store_scaled(row, col, load_pack<N>(row.in, GL_F32, col),
                     load_pack<N>(row.weight, GL_F32, col), scale);
}

template <int N>
__device__ void normalize(const norm_row &row) {
    normalize<N>(row, [&](uint32_t col) { return load_pack<N>(row.in, GL_F32, col); });
}

__device__ inline void *advance(void *values, gl_dtype dtype, size_t count) {
    return static_cast<char *>(values) + count * gl_dtype_size(dtype);
}

#endif
