// transducer.cu: the steps of greedy CTC and TDT decoding.
#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/select.cuh"

namespace {

// The count depends on the vocabulary alone, which fixes the order of summation.
unsigned threads_for_vocab(uint32_t vocab) {
    return GL_MIN(GL_CEIL_DIV(vocab, 256) * 32, 1024);
}

// Every thread of the block must call this.
__device__ uint32_t best_id(const float *logits, uint32_t count) {
    uint64_t best = 0;
    each_score(logits, threadIdx.x, count, blockDim.x, [&](uint32_t id, float logit) {
        best = max_op()(best, (uint64_t)order_key(logit) << 32 | ~id);
    });
    return ~(uint32_t)block_reduce(best, max_op());
}

__device__ gl_best_token find_best_token(const float *logits, uint32_t count) {
    uint32_t best = best_id(logits, count);
    float largest = logits[best], total = 0.0F;
    each_score(logits, threadIdx.x, count, blockDim.x,
               [&](uint32_t /*id*/, float logit) { total += expf(logit - largest); });
    return {(int32_t)best, -logf(block_reduce(total, add_op()))};
}

__global__ void __launch_bounds__(1024) best_token(gl_best_token_op op) {
    begin_kernel();
    gl_best_token best = find_best_token(op.logits + (size_t)blockIdx.x * op.vocab, op.vocab);
    if (threadIdx.x == 0)
        op.best[blockIdx.x] = best;
}

__global__ void __launch_bounds__(1024) tdt_advance(gl_tdt_advance_op op) {
    begin_kernel();
    size_t row = blockIdx.x;
    if (op.cursors[row].frame >= op.cursors[row].frames) {
        if (threadIdx.x == 0)
            op.tokens[row] = -1;
        return;
    }
    // The reductions' barriers keep the cursor as it is until every thread has read it.
    const float *logits = op.logits + row * (op.vocab + op.duration_count);
    gl_best_token token = find_best_token(logits, op.vocab);
    uint32_t duration = best_id(logits + op.vocab, op.duration_count);
    if (threadIdx.x == 0)
        gl_tdt_decide(&op, row, token, op.durations[duration]);
}

struct lstm_rows : gl_lstm_op {
    gl_dtype act;

    template <int N>
    __device__ void make(size_t row, uint32_t col, size_t at) const {
        if (tokens[row] < 0)
            return;
        auto gate = [&](size_t which) {
            return load_pack<N>(gates, GL_F32, (row * 4 + which) * width + col);
        };
        pack<N> input = gate(0), forget = gate(1), candidate = gate(2), output = gate(3);
        pack<N> cells = load_pack<N>(cell, GL_F32, at);
#pragma unroll
        for (int i = 0; i < N; i++) {
            cells.at[i] =
                sigmoid(forget.at[i]) * cells.at[i] + sigmoid(input.at[i]) * tanhf(candidate.at[i]);
            output.at[i] = sigmoid(output.at[i]) * tanhf(cells.at[i]);
        }
        store_pack(cell, GL_F32, at, cells);
        store_pack(hidden, act, at, output);
    }
};

struct join_rows : gl_tdt_join_op {
    gl_dtype act;

    template <int N>
    __device__ void make(size_t row, uint32_t col, size_t at) const {
        gl_tdt_cursor cursor = cursors[row];
        pack<N> values = {};
        if (cursor.frame < cursor.frames) {
            pack<N> frame = load_pack<N>(encoded, GL_F32,
                                         ((size_t)cursor.first_row + cursor.frame) * width + col);
            values = load_pack<N>(predicted, GL_F32, at);
            for (int i = 0; i < N; i++)
                values.at[i] = relu(frame.at[i] + values.at[i]);
        }
        store_pack(out, act, at, values);
    }
};

} // namespace

void gl_cuda_best_token(gl_device *device, gl_stream stream, const gl_best_token_op *op) {
    launch(gl_cuda_of(device), stream, best_token, op->rows, threads_for_vocab(op->vocab),
           reduce_bytes, *op);
}

void gl_cuda_lstm(gl_device *device, gl_stream stream, const gl_lstm_op *op) {
    launch_rows(gl_cuda_of(device), stream, lstm_rows{*op, device->dtype});
}

void gl_cuda_tdt_join(gl_device *device, gl_stream stream, const gl_tdt_join_op *op) {
    launch_rows(gl_cuda_of(device), stream, join_rows{*op, device->dtype});
}

void gl_cuda_tdt_advance(gl_device *device, gl_stream stream, const gl_tdt_advance_op *op) {
    launch(gl_cuda_of(device), stream, tdt_advance, op->rows, threads_for_vocab(op->vocab),
           reduce_bytes, *op);
}
