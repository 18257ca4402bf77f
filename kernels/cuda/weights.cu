// weights.cu: makes random weights in place, and lays out scales and F32 rows for the products.
#include "kernels/cuda/common.cuh"

#include "base/random.h"
#include "kernels/cuda/gemm.h"

namespace {

constexpr unsigned threads = 256;

dim3 grid_for(const gl_cuda *cuda, size_t count) {
    return {(unsigned)GL_MIN(GL_CEIL_DIV(count, threads), (size_t)8 * cuda->multiprocessors)};
}

__device__ size_t first_index() {
    return (size_t)blockIdx.x * threads + threadIdx.x;
}
__device__ size_t index_step() {
    return (size_t)gridDim.x * threads;
}

__device__ void store_split(gl_bf16 *to, size_t index, uint32_t cols, float value) {
    gl_bf16 *place = to + index + index / cols * cols * 2;
    for (size_t part = 0; part < 3; part++) {
        place[part * cols] = (gl_bf16)(__float_as_uint(value) >> 16);
        value -= gl_bf16_to_f32(place[part * cols]);
    }
}

struct random_args {
    void *to;
    size_t count;
    uint64_t key, first;
    gl_dtype dtype;
    float bound;
    uint32_t split_cols; // 0 unless the matrix is split
};

__global__ void randomize(random_args args) {
    await_inputs();
    for (size_t i = first_index(); i < args.count; i += index_step()) {
        float value = gl_bf16_to_f32(gl_random_weight(args.key, args.first + i, args.bound));
        if (args.split_cols)
            store_split(static_cast<gl_bf16 *>(args.to), i, args.split_cols, value);
        else
            gl_store(args.to, args.dtype, i, value);
    }
}

struct random_codes_args {
    uint8_t *to;
    size_t bytes;
    uint64_t key;
    gl_dtype dtype;
};

__global__ void randomize_codes(random_codes_args args) {
    await_inputs();
    for (size_t i = first_index(); i < args.bytes; i += index_step())
        args.to[i] = gl_random_quantized(args.key, i, args.dtype);
}

struct scales_args {
    float *to;
    const float *from;
    uint32_t rows, in_row, stride;
    float otherwise;
};

__global__ void place_scales(scales_args args) {
    await_inputs();
    for (uint32_t i = first_index(); i < args.rows * args.in_row; i += index_step()) {
        uint32_t row = i % args.rows, group = i / args.rows;
        args.to[group * args.stride + row] =
            args.from ? args.from[row * args.in_row + group] : args.otherwise;
    }
}

struct split_args {
    gl_bf16 *to;
    const float *from;
    size_t count;
    uint32_t cols;
};

__global__ void split(split_args args) {
    await_inputs();
    for (size_t i = first_index(); i < args.count; i += index_step())
        store_split(args.to, i, args.cols, args.from[i]);
}

} // namespace

void gl_cuda_randomize(gl_device *device, void *to, gl_dtype dtype, size_t count, uint64_t key,
                       uint64_t first, float bound) {
    gl_cuda *cuda = gl_cuda_of(device);
    launch(cuda, GL_STREAM_MAIN, randomize, grid_for(cuda, count), threads, 0,
           {to, count, key, first, dtype, bound, 0});
}

void gl_cuda_randomize_matrix(gl_device *device, const gl_matrix *matrix, uint32_t group,
                              uint64_t key, float bound) {
    gl_cuda *cuda = gl_cuda_of(device);
    size_t count = (size_t)matrix->rows * matrix->cols;
    uint8_t *to = static_cast<uint8_t *>(matrix->data) + gl_matrix_offset(cuda, matrix, group, 0);
    if (float *scales = gl_matrix_scales(matrix, group, 0)) {
        size_t bytes = matrix->rows * gl_code_bytes(matrix->dtype, matrix->cols);
        launch(cuda, GL_STREAM_MAIN, randomize_codes, grid_for(cuda, bytes), threads, 0,
               {to, bytes, key, matrix->dtype});
        gl_cuda_place_scales(cuda, matrix, scales, matrix->rows, nullptr,
                             gl_random_scale(matrix->dtype, bound));
    } else {
        launch(cuda, GL_STREAM_MAIN, randomize, grid_for(cuda, count), threads, 0,
               {to, count, key, 0, matrix->dtype, bound,
                gl_matrix_is_split(cuda, matrix) ? matrix->cols : 0});
    }
}

void gl_cuda_place_scales(gl_cuda *cuda, const gl_matrix *matrix, float *to, uint32_t rows,
                          const float *from, float otherwise) {
    uint32_t in_row = gl_group_count(matrix->dtype, matrix->cols);
    launch(cuda, GL_STREAM_MAIN, place_scales, grid_for(cuda, (size_t)rows * in_row), threads, 0,
           {to, from, rows, in_row, gl_matrix_all_rows(matrix), otherwise});
}

void gl_cuda_split_rows(gl_cuda *cuda, gl_bf16 *to, const float *from, uint32_t rows,
                        uint32_t cols) {
    size_t count = (size_t)rows * cols;
    launch(cuda, GL_STREAM_MAIN, split, grid_for(cuda, count), threads, 0, {to, from, count, cols});
}
