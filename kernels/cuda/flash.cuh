// flash.cuh: the steps of attention on tensor cores, with a running softmax.
#ifndef GL_CUDA_FLASH_CUH
#define GL_CUDA_FLASH_CUH
#include "kernels/cuda/attention_parts.h"
#include "kernels/cuda/common.cuh"
#include "kernels/cuda/half.cuh"

// Scores are kept in base 2, for which the hardware has an instruction.
constexpr float log2_e = 1.4426950408889634F;

// Returns the length of the fixed parts of a row that has `keys` keys, at least one.
__device__ inline uint32_t fixed_part_keys(uint32_t keys) {
    return GL_CEIL_DIV(keys, GL_MOST_FIXED_PARTS * GL_FIXED_PART_KEYS) * GL_FIXED_PART_KEYS;
}

__device__ inline uint32_t fixed_parts(uint32_t keys) {
    uint32_t length = fixed_part_keys(keys);
    return GL_CEIL_DIV(keys, length);
}

// Rows in shared memory have 16 spare bytes, so that eight of them start in different banks.
template <uint32_t Width>
using padded_row = gl_bf16[Width + 8];

// These two types tell the templates below the format of their operands.
struct bf16_operands {
    static __device__ uint32_t round(float low, float high) { return pack_bf16(low, high); }
    static __device__ void multiply(float (&sum)[4], const uint32_t (&a)[4], const uint32_t *b) {
        mma(sum, a, b[0], b[1]);
    }
};

struct f16_operands {
    static __device__ uint32_t round(float low, float high) { return pack_f16(low, high); }
    static __device__ void multiply(float (&sum)[4], const uint32_t (&a)[4], const uint32_t *b) {
        mma_f16(sum, a, b[0], b[1]);
    }
};

// Loads columns col to col + 15 of two rows, as this lane's part of mma's first operand.
__device__ inline void load_query_fragment(uint32_t (&to)[4], const gl_bf16 *low_row,
                                           const gl_bf16 *high_row, uint32_t col) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        to[i] = *reinterpret_cast<const uint32_t *>((i % 2 ? high_row : low_row) + col + i / 2 * 8 +
                                                    lane_id() % 4 * 2);
}

// Loads columns col to col + 15 of 16 keys, as two second operands.
template <typename Row>
__device__ inline void load_key_fragments(uint32_t (&to)[4], const Row *keys, uint32_t col) {
    load_fragments(to, &keys[lane_id() / 16 * 8 + lane_id() % 8][col + lane_id() / 8 % 2 * 8]);
}

// Adds the scores of 16 keys, from `keys` on, over columns col to col + 15.
template <typename Format = bf16_operands, typename Row>
__device__ inline void score_keys(float (*scores)[4], const uint32_t (&query)[4], const Row *keys,
                                  uint32_t col) {
    uint32_t b[4];
    load_key_fragments(b, keys, col);
    Format::multiply(scores[0], query, b);
    Format::multiply(scores[1], query, b + 2);
}

// Loads columns col to col + 15 of 16 values, as two second operands.
template <typename Row>
__device__ inline void load_value_fragments(uint32_t (&to)[4], const Row *values, uint32_t col) {
    load_fragments_transposed(to, &values[lane_id() % 16][col + lane_id() / 16 * 8]);
}

// Multiplies the fragments' low rows by `low`, and their high rows by `high`.
template <int Count>
__device__ inline void scale_rows(float (&sums)[Count][4], float low, float high) {
#pragma unroll
    for (int i = 0; i < 4 * Count; i++)
        sums[i / 4][i % 4] *= i % 4 < 2 ? low : high;
}

// Stores this lane's part of the fragments' low or high row.
template <int Count>
__device__ inline void store_row(gl_bf16 *row, const float (&sums)[Count][4], int half) {
#pragma unroll
    for (int i = 0; i < Count; i++)
        *reinterpret_cast<uint32_t *>(row + 8 * i + lane_id() % 4 * 2) =
            pack_bf16(sums[i][2 * half], sums[i][2 * half + 1]);
}

// Rounds sixteen columns of sums into a first operand.
template <typename Format = bf16_operands>
__device__ inline void pack_operand(uint32_t (&to)[4], const float (*sums)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        to[i] = Format::round(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
}

// The softmax of a warp's 16 queries over the keys so far. A lane has part of two, eight apart.
struct running_softmax {
    // It starts finite, so that a step in which a query sees no key changes nothing.
    float largest[2] = {-1e30F, -1e30F}, totals[2] = {};

    // Hides the keys after the last that this lane's low and high query may see.
    template <int Count>
    static __device__ void hide(float (&scores)[Count][4], int32_t low, int32_t high) {
        auto own = (int32_t)(lane_id() % 4 * 2);
#pragma unroll
        for (int i = 0; i < 4 * Count; i++)
            if (i / 4 * 8 + i % 2 > (i % 4 < 2 ? low : high) - own)
                scores[i / 4][i % 4] = -INFINITY;
    }

    // Turns scores into weights. Returns the factors by which the earlier sums fade.
    template <int Count>
    __device__ float2 weigh(float (&scores)[Count][4], float scale) {
        float fades[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float best = -INFINITY;
#pragma unroll
            for (auto &fragment : scores)
                best = fmaxf(best, fmaxf(fragment[2 * half], fragment[2 * half + 1]));
            best = fmaxf(largest[half], warp_reduce<4>(best, max_op()) * scale);
            fades[half] = fast_exp2(largest[half] - best);
            largest[half] = best;
            totals[half] *= fades[half];
        }
#pragma unroll
        for (auto &fragment : scores)
#pragma unroll
            for (int i = 0; i < 4; i++)
                totals[i / 2] += fragment[i] = fast_exp2(fmaf(fragment[i], scale, -largest[i / 2]));
        return {fades[0], fades[1]};
    }
};

// A warp's 16 queries, which take `Keys` keys at a step with mma.sync.
template <uint32_t KeyDim, uint32_t ValueDim, uint32_t Keys>
struct flash_rows : running_softmax {
    // Registers hold no more of a query; a thread parks the rest in shared memory of its own.
    static constexpr uint32_t held_dim = KeyDim < 192 ? KeyDim : 192;
    static constexpr size_t parked_bytes = (KeyDim - held_dim) / 16 * sizeof(uint4);

    uint32_t query[held_dim / 16][4];
    uint4 *parked;
    float sums[ValueDim / 8][4] = {};

    // `room` has parked_bytes for each thread of the block.
    __device__ void load_queries(const gl_bf16 *low, const gl_bf16 *high, void *room) {
        parked = static_cast<uint4 *>(room) + warp_id() * (KeyDim - held_dim) * 2 + lane_id();
#pragma unroll
        for (uint32_t col = 0; col < held_dim; col += 16)
            load_query_fragment(query[col / 16], low, high, col);
#pragma unroll
        for (uint32_t col = held_dim; col < KeyDim; col += 16) {
            uint32_t part[4];
            load_query_fragment(part, low, high, col);
            parked[(col - held_dim) * 2] = {part[0], part[1], part[2], part[3]};
        }
    }

    __device__ void score(float (&scores)[Keys / 8][4], const padded_row<KeyDim> *keys) const {
#pragma unroll
        for (uint32_t col = 0; col < held_dim; col += 16)
#pragma unroll
            for (uint32_t key = 0; key < Keys; key += 16)
                score_keys(scores + key / 8, query[col / 16], keys + key, col);
#pragma unroll
        for (uint32_t col = held_dim; col < KeyDim; col += 16) {
            uint4 part = parked[(col - held_dim) * 2];
#pragma unroll
            for (uint32_t key = 0; key < Keys; key += 16)
                score_keys(scores + key / 8, {part.x, part.y, part.z, part.w}, keys + key, col);
        }
    }

    // Turns scores into weights.
    __device__ void weigh(float (&scores)[Keys / 8][4], float scale) {
        float2 fades = running_softmax::weigh(scores, scale);
        scale_rows(sums, fades.x, fades.y);
    }

    __device__ void add_values(const float (&scores)[Keys / 8][4],
                               const padded_row<ValueDim> *values) {
#pragma unroll
        for (uint32_t key = 0; key < Keys; key += 16) {
            uint32_t weights[4];
            pack_operand(weights, scores + key / 8);
#pragma unroll
            for (uint32_t col = 0; col < ValueDim; col += 16) {
                uint32_t b[4];
                load_value_fragments(b, values + key, col);
                mma(sums[col / 8], weights, b[0], b[1]);
                mma(sums[col / 8 + 1], weights, b[2], b[3]);
            }
        }
    }
};

// This keeps a weighted mean whose weights are given as log2.
struct running_mean {
    pack<8> sum = {};
    float largest = -1e30F, total = 0.0F;

    __device__ void add(const pack<8> &values, float log_weight, float count) {
        float before = largest;
        largest = fmaxf(largest, log_weight);
        float fade = fast_exp2(before - largest);
        float weight = fast_exp2(log_weight - largest);
        total = total * fade + weight * count;
        for (int i = 0; i < 8; i++)
            sum.at[i] = sum.at[i] * fade + weight * values.at[i];
    }

    // Returns zeros if nothing had any weight.
    __device__ pack<8> value() const {
        pack<8> mean = sum;
        for (float &each : mean.at)
            each *= total == 0.0F ? 0.0F : 1.0F / total;
        return mean;
    }
};

#endif
