// rows.cuh: runs an operation in which each thread makes a few neighbouring values of one row.
// It has `rows`, `width`, and make<N>(row, col, index).
#ifndef GL_CUDA_ROWS_CUH
#define GL_CUDA_ROWS_CUH
#include "kernels/cuda/common.cuh"

constexpr unsigned row_threads = 128;

template <int N, typename Op>
__global__ void __launch_bounds__(row_threads) each_pack(Op op) {
    begin_kernel();
    size_t index = ((size_t)blockIdx.x * row_threads + threadIdx.x) * N;
    size_t row = index / op.width;
    if (row < op.rows)
        op.template make<N>(row, (uint32_t)(index - row * op.width), index);
}

// An operation whose output rows lie apart gives their stride.
template <typename Op>
void launch_rows(gl_cuda *cuda, gl_stream stream, const Op &op, uint32_t out_stride = 0) {
    bool wide = (op.width | out_stride) % 8 == 0;
    size_t packs = (size_t)op.rows * op.width / (wide ? 8 : 1);
    launch(cuda, stream, wide ? each_pack<8, Op> : each_pack<1, Op>,
           (unsigned)GL_CEIL_DIV(packs, row_threads), row_threads, 0, op);
}

#endif
