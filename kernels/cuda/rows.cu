// rows.cu: operations in which each thread makes a few neighbouring values of one row.
#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/rows.cuh"

namespace {

template <int N>
__device__ pack<N> load_fp8(const uint8_t *from) {
    pack<N> values;
    if (N == 8 && reinterpret_cast<uintptr_t>(from) % 8 == 0) {
        uint64_t bytes = *reinterpret_cast<const uint64_t *>(from);
        for (int i = 0; i < N; i++)
            values.at[i] = gl_fp8_to_f32((uint8_t)(bytes >> 8 * i));
    } else {
        for (int i = 0; i < N; i++)
            values.at[i] = gl_fp8_to_f32(from[i]);
    }
    return values;
}

struct gather_rows : gl_gather_op {
    template <int N>
    __device__ void make(size_t row, uint32_t col, size_t at) const {
        pack<N> values = {};
        size_t from = (size_t)index[row] * width + col;
        if (index[row] >= 0)
            values = table_dtype == GL_FP8 ? load_fp8<N>(static_cast<const uint8_t *>(table) + from)
                                           : load_pack<N>(table, table_dtype, from);
        for (float &value : values.at)
            value *= scale;
        store_pack(out, out_dtype, at, values);
    }
};

struct swiglu_rows {
    void *out;
    const gl_bf16 *gate_and_up;
    uint32_t rows, width, out_stride;

    template <int N>
    __device__ void make(size_t row, uint32_t col, size_t at) const {
        pack<N> gate = load_pack<N>(gate_and_up, GL_BF16, at + row * width);
        pack<N> up = load_pack<N>(gate_and_up, GL_BF16, at + (row + 1) * width);
        for (int i = 0; i < N; i++)
            gate.at[i] = swiglu(gate.at[i], up.at[i]);
        store_pack(out, GL_BF16, row * out_stride + col, gate);
    }
};

struct finish_rows {
    void *out;
    const float *bias;
    uint32_t rows, width, out_stride;
    gl_dtype dtype;
    gl_activation activation;
    float bias_scale;

    template <int N>
    __device__ void make(size_t row, uint32_t col, size_t /*index*/) const {
        size_t at = row * out_stride + col;
        pack<N> values = load_pack<N>(out, dtype, at);
        finish_product(values, bias, col, bias_scale, activation);
        store_pack(out, dtype, at, values);
    }
};

struct activate_rows : gl_activate_op {
    gl_dtype act;

    template <int N>
    __device__ void make(size_t row, uint32_t col, size_t /*index*/) const {
        const float *from = in + row * in_stride + col;
        pack<N> values = load_unaligned<N>(from);
        bool gated = activation == GL_SILU_GATE;
        pack<N> up = gated ? load_unaligned<N>(from + width) : pack<N>{};
        for (int i = 0; i < N; i++) {
            float value = scale * values.at[i];
            if (activation != GL_IDENTITY) // with the bits of a gated matrix
                value = swiglu(value, gated ? scale * up.at[i] : 1.0F);
            values.at[i] = row_owners && row_owners[row] != column_owners[col + i] ? 0.0F : value;
        }
        store_pack(out, act, row * gl_stride_or(out_stride, width) + col, values);
    }
};

struct mix_rows {
    void *out;
    const void *normed;
    const float *logits;
    uint32_t rows, copies, width;
    gl_dtype act;

    template <int N>
    __device__ void make(size_t row, uint32_t col, size_t at) const {
        pack<N> sum = {};
#pragma unroll 4
        for (uint32_t copy = 0; copy < copies; copy++) {
            size_t from = (row * copies + copy) * width + col;
            pack<N> values = load_pack<N>(normed, act, from);
            pack<N> gates = load_pack<N>(logits, GL_F32, from);
            for (int i = 0; i < N; i++)
                sum.at[i] = fmaf(sigmoid(gates.at[i]), values.at[i], sum.at[i]);
        }
        for (float &value : sum.at)
            value /= (float)copies;
        store_pack(out, act, at, sum);
    }
};

struct gather_bytes : gl_gather_op {
    template <int N>
    __device__ void make(size_t row, uint32_t col, size_t at) const {
        size_t from = (size_t)index[row] * width + col;
        for (int i = 0; i < N; i++)
            static_cast<uint8_t *>(out)[at + i] =
                index[row] < 0 ? 0 : static_cast<const uint8_t *>(table)[from + i];
    }
};

} // namespace

void gl_cuda_gather(gl_device *device, gl_stream stream, const gl_gather_op *op) {
    if (op->out_dtype == GL_FP8)
        launch_rows(gl_cuda_of(device), stream, gather_bytes{*op});
    else
        launch_rows(gl_cuda_of(device), stream, gather_rows{*op});
}

void gl_cuda_activate(gl_device *device, gl_stream stream, const gl_activate_op *op) {
    launch_rows(gl_cuda_of(device), stream, activate_rows{*op, device->dtype}, op->out_stride);
}

void gl_cuda_residual_mix(gl_device *device, gl_stream stream, const gl_residual_mix_op *op) {
    launch_rows(gl_cuda_of(device), stream,
                mix_rows{op->out, op->normed, op->logits, op->shape.rows, op->shape.copies,
                         op->shape.width, device->dtype});
}

void gl_cuda_swiglu(gl_cuda *cuda, void *out, uint32_t rows, uint32_t width, uint32_t out_stride) {
    launch_rows(cuda, GL_STREAM_MAIN, swiglu_rows{out, cuda->gate_and_up, rows, width, out_stride},
                out_stride);
}

void gl_cuda_finish_product(gl_cuda *cuda, const gl_gemm *gemm) {
    launch_rows(cuda, GL_STREAM_MAIN,
                finish_rows{gemm->out, gemm->bias, gemm->rows, gemm->outputs, gemm->out_stride,
                            gemm->epilogue == GL_STORE_ACT ? gemm->act : GL_F32, gemm->activation,
                            gl_gemm_scale(gemm)},
                gemm->out_stride);
}
