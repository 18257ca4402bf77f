// gemm_inputs.cu: rounds the inputs of a product with `fp8_inputs`, once for all its blocks.
#include "kernels/cuda/gemm.h"
#include "kernels/cuda/rounding.cuh"

namespace {

constexpr uint32_t threads = 256;

struct rounding_args {
    gl_rounded_rows to;
    const void *in;
    gl_dtype act, dtype;
    gl_row_list rows;
    uint32_t cols, in_stride;
};

// Lanes past the last row go through the motions, since the shuffles need whole warps.
__device__ void round_group(const rounding_args &args, uint32_t rows, uint32_t groups,
                            uint32_t own) {
    uint32_t row = own / groups, group = own % groups;
    uint32_t col = group * GL_INPUT_GROUP + threadIdx.x % group_lanes * 8;
    uint32_t count = row < rows && col < args.cols ? min(args.cols - col, 8U) : 0;
    size_t index = (size_t)row * args.cols + col;
    size_t from = count ? gl_listed_row(args.rows, row) * args.in_stride + col : 0;
    bool packed = count && args.cols % 8 == 0;

    pack<8> values = {};
    if (packed) {
        values = load_pack<8>(args.in, args.act, from);
    } else {
#pragma unroll
        for (uint32_t i = 0; i < 8; i++)
            values.at[i] = i < count ? gl_load(args.in, args.act, from + i) : 0.0F;
    }
    float scale = scale_to_fp8(values);
    if (count && col % GL_INPUT_GROUP == 0)
        args.to.scales[group * args.rows.most + row] = scale;
    if (packed && args.dtype == GL_FP8) {
        store_fp8(args.to.values, index, values);
        return;
    }
    for (float &value : values.at)
        value = nearest_fp8(value);
    if (packed) {
        store_pack(args.to.values, args.act, index, values);
    } else {
#pragma unroll
        for (uint32_t i = 0; i < 8; i++)
            if (i < count)
                gl_store(args.to.values, args.act, index + i, values.at[i]);
    }
}

__global__ void __launch_bounds__(threads) round_rows(rounding_args args) {
    begin_kernel();
    constexpr uint32_t together = threads / group_lanes;
    uint32_t rows = gl_listed_count(args.rows), groups = GL_CEIL_DIV(args.cols, GL_INPUT_GROUP);
    for (uint32_t first = blockIdx.x * together; first < rows * groups;
         first += gridDim.x * together)
        round_group(args, rows, groups, first + threadIdx.x / group_lanes);
}

} // namespace

void gl_gemm_round_inputs(gl_cuda *cuda, gl_stream stream, gl_gemm *gemm, gl_gemm_kernel kernel,
                          gl_rounded_rows to, gl_row_list rows) {
    size_t lanes = (size_t)rows.likely * GL_CEIL_DIV(gemm->cols, GL_INPUT_GROUP) * group_lanes;
    gl_dtype dtype = kernel.run == gl_gemm_hopper ? GL_FP8 : gemm->act;
    launch(cuda, stream, round_rows, GL_CEIL_DIV(lanes, threads), threads, 0,
           {to, gemm->in, gemm->act, dtype, rows, gemm->cols, gemm->in_stride});
    gemm->in_stride = gemm->cols;
    gemm->in = to.values;
    gemm->in_scales = to.scales;
    gemm->in_scale_stride = rows.most;
}
