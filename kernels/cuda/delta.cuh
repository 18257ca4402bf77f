// delta.cuh: what both forms of the gated delta rule read of a token.
#ifndef GL_CUDA_DELTA_CUH
#define GL_CUDA_DELTA_CUH
#include "kernels/cuda/common.cuh"
#include "kernels/cuda/delta.h"

// This finds the inputs and the state of one value head.
struct delta_head {
    const gl_delta_op &op;
    uint32_t head;

    __device__ uint32_t all_keys() const { return op.shape.key_heads * op.shape.key_dim; }
    __device__ uint32_t all_values() const { return op.shape.value_heads * op.shape.value_dim; }
    __device__ uint32_t key_head() const {
        return head / (op.shape.value_heads / op.shape.key_heads);
    }
    __device__ const float *inputs(size_t row) const {
        return op.qkv + row * (2 * all_keys() + all_values());
    }
    __device__ const float *query(size_t row) const {
        return inputs(row) + key_head() * op.shape.key_dim;
    }
    __device__ const float *key(size_t row) const { return query(row) + all_keys(); }
    __device__ const float *value(size_t row) const {
        return inputs(row) + 2 * all_keys() + head * op.shape.value_dim;
    }
    __device__ const float *z(size_t row) const {
        return op.gates + row * op.gate_stride + head * op.shape.value_dim;
    }
    __device__ size_t out_index(size_t row) const {
        return row * all_values() + head * op.shape.value_dim;
    }
    __device__ float *state(size_t row) const {
        return op.state.values + op.batch.state_slots[row] * op.state.slot_stride +
               (size_t)head * op.shape.key_dim * op.shape.value_dim;
    }

    __device__ float *log(size_t row) const {
        return op.state.values + op.batch.state_slots[row] * op.state.slot_stride +
               gl_delta_log_start(op.shape, head);
    }

    __device__ float strength(size_t row) const {
        return sigmoid(op.gates[row * op.gate_stride + all_values() + head]);
    }
    __device__ float log_decay(size_t row) const {
        float a = op.gates[row * op.gate_stride + all_values() + op.shape.value_heads + head] +
                  op.dt_bias[head];
        return -expf(op.a_log[head]) * (fmaxf(a, 0.0F) + log1pf(expf(-fabsf(a))));
    }
    __device__ float gate(float logit) const {
        return op.silu_gate ? logit * sigmoid(logit) : sigmoid(logit);
    }
};

// Returns the factor that makes a key or a query a unit vector.
__device__ inline float unit_scale(float squares) {
    return rsqrtf(squares + 1e-6F);
}

#endif
