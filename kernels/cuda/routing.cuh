// routing.cuh: a warp chooses the experts of one row.
#ifndef GL_CUDA_ROUTING_CUH
#define GL_CUDA_ROUTING_CUH
#include "kernels/cuda/select.cuh"

// Returns the bytes of shared memory that choose_experts needs.
inline size_t routing_bytes(const gl_route_op &op) {
    return op.top_k * sizeof(gl_choice) + 3 * sizeof(float) * op.options;
}

// Leaves the row's choices at the start of its shared memory, `choices`. It awaits the kernel's
// inputs. Each lane keeps to its own options, so they need no barrier.
__device__ inline void choose_experts(const gl_route_op &op, size_t row, gl_choice *choices) {
    auto *probabilities = reinterpret_cast<float *>(choices + op.top_k);
    float *bias = probabilities + op.options;
    auto *keys = reinterpret_cast<uint32_t *>(bias + op.options);
    if (op.bias)
        each_score(op.bias, lane_id(), op.options, 32,
                   [&](uint32_t i, float value) { bias[i] = value; });
    bool padding = op.positions[row] < 0;
    await_inputs();
    if (padding) {
        for (uint32_t k = lane_id(); k < op.top_k; k += 32)
            choices[k] = {-1, 0.0F};
        return;
    }

    float largest = -INFINITY;
    each_score(
        op.logits + row * op.options, lane_id(), op.options, 32,
        [&](uint32_t i, float logit) { largest = fmaxf(largest, probabilities[i] = logit); });
    largest = warp_reduce(largest, max_op());
    float total = 0.0F;
#pragma unroll 4
    for (uint32_t i = lane_id(); i < op.options; i += 32)
        total += probabilities[i] = expf(probabilities[i] - largest);
    total = warp_reduce(total, add_op());
#pragma unroll 4
    for (uint32_t i = lane_id(); i < op.options; i += 32) {
        probabilities[i] /= total;
        keys[i] = order_key(probabilities[i] + (op.bias ? bias[i] : 0.0F));
    }

    float chosen = 0.0F;
    for (uint32_t k = 0; k < op.top_k; k++) {
        uint32_t own_key = 0;
        uint32_t own = UINT32_MAX;
#pragma unroll 4
        for (uint32_t i = lane_id(); i < op.options; i += 32) {
            own = keys[i] > own_key ? i : own;
            own_key = max(own_key, keys[i]);
        }
        uint32_t best_key = __reduce_max_sync(all_lanes, own_key);
        uint32_t best = __reduce_min_sync(all_lanes, own_key == best_key ? own : UINT32_MAX);
        if (best == own) {
            choices[k] = {(int32_t)best, probabilities[best] * op.scale};
            chosen += probabilities[best];
            keys[best] = 0;
        }
    }
    if (op.normalize) {
        chosen = warp_reduce(chosen, add_op());
        __syncwarp();
        for (uint32_t k = lane_id(); k < op.top_k; k += 32)
            choices[k].weight /= chosen;
    }
}

__device__ inline void count_load(const gl_route_op &op, gl_choice choice) {
    if (op.loads && choice.expert >= 0)
        atomicAdd(reinterpret_cast<unsigned long long *>(op.loads + choice.expert), 1ULL);
}

#endif
