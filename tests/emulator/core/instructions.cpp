#include "tests/emulator/core/instructions.h"

#include <cstring>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "tests/emulator/core/grid.h"
#include "tests/emulator/core/settings.h"

namespace emu {
namespace {

// One copy serves all warps: no other runs until each lane of this one has moved on.
uint64_t lane_values[warp_size];

void publish_values(void *const *lanes) {
    for (int lane = 0; lane < warp_size; lane++)
        lane_values[lane] = *static_cast<uint64_t *>(lanes[lane]);
}

struct MatrixLoad {
    uint32_t *to;
    const void *row;
};

// Lane 4g + t receives elements 2t and 2t + 1 of row g of each matrix, or of column g.
template <bool Transposed>
void load_matrices_in_warp(void *const *lanes) {
    uint16_t matrices[4][8][8];
    for (int lane = 0; lane < warp_size; lane++) {
        const void *row = static_cast<MatrixLoad *>(lanes[lane])->row;
        memcpy(matrices[lane / 8][lane % 8], row, 16);
    }
    for (int lane = 0; lane < warp_size; lane++) {
        uint32_t *to = static_cast<MatrixLoad *>(lanes[lane])->to;
        int g = lane / 4, t = lane % 4;
#pragma GCC unroll 4
        for (int m = 0; m < 4; m++) {
            if (Transposed)
                to[m] = matrices[m][2 * t][g] | uint32_t(matrices[m][2 * t + 1][g]) << 16;
            else
                memcpy(&to[m], &matrices[m][g][2 * t], 4);
        }
    }
}

struct Product {
    float *sum;
    const uint32_t *a;
    uint32_t b[2];
};

using Floats = float __attribute__((vector_size(32)));
using Pairs = uint32_t __attribute__((vector_size(32)));

// Widens the value in the high half of each word, whose low half is zero.
template <bool F16>
void widen(Floats &to, const Pairs &bits) {
    to = Floats(bits);
    if (F16) {
        Pairs size = (bits & 0x7FFFFFFFU) >> 3, not_finite = Pairs(size >= 0x0F800000U);
        to =
            Floats(Pairs(Floats(size) * 0x1p112F) | (not_finite & 0x7F800000U) | (bits & 1U << 31));
    }
}

// Lane 4g + t holds, in registers of two values each:
//   a: rows g, g + 8, g, g + 8 at columns 2t, 2t, 2t + 8, 2t + 8
//   b: column g at rows 2t, 2t + 8
//   sum: rows g, g + 8 at column 2t
template <bool F16>
void multiply(void *const *lanes) {
    Pairs a[16], b[8]; // a[row][k / 2], b[k / 2][column]
    Floats sum[16];
    for (int lane = 0; lane < warp_size; lane++) {
        const Product &mine = *static_cast<Product *>(lanes[lane]);
        int g = lane / 4, t = lane % 4;
#pragma GCC unroll 2
        for (int side = 0; side < 2; side++) {
            a[g + 8 * side][t] = mine.a[side];
            a[g + 8 * side][t + 4] = mine.a[side + 2];
            b[t + 4 * side][g] = mine.b[side];
            memcpy(reinterpret_cast<float *>(&sum[g + 8 * side]) + 2 * t, mine.sum + 2 * side, 8);
        }
    }
    Floats b_even[8], b_odd[8], a_even[16], a_odd[16];
    for (int k = 0; k < 8; k++) {
        widen<F16>(b_even[k], b[k] << 16);
        widen<F16>(b_odd[k], b[k] & 0xFFFF0000U);
    }
    for (int row = 0; row < 16; row++) {
        widen<F16>(a_even[row], a[row] << 16);
        widen<F16>(a_odd[row], a[row] & 0xFFFF0000U);
    }
    for (int row = 0; row < 16; row++) {
        Floats dot = {};
#pragma GCC unroll 8
        for (int k = 0; k < 8; k++)
            dot += a_even[row][k] * b_even[k] + a_odd[row][k] * b_odd[k];
        sum[row] += dot;
    }
    for (int lane = 0; lane < warp_size; lane++) {
        float *to = static_cast<Product *>(lanes[lane])->sum;
        memcpy(to, reinterpret_cast<float *>(&sum[lane / 4]) + lane % 4 * 2, 8);
        memcpy(to + 2, reinterpret_cast<float *>(&sum[lane / 4 + 8]) + lane % 4 * 2, 8);
    }
}

} // namespace

const uint64_t *values_of_lanes(unsigned mask, uint64_t value) {
    if (mask != ~0U)
        fault("only full warp masks are emulated");
    run_in_warp(publish_values, &value);
    return lane_values;
}

void load_matrices(uint32_t *to, const void *row, bool transposed) {
    shared_address(row, 16, 16);
    MatrixLoad mine = {to, row};
    run_in_warp(transposed ? load_matrices_in_warp<true> : load_matrices_in_warp<false>, &mine);
}

void mma(float *sum, const uint32_t *a, uint32_t b0, uint32_t b1) {
    Product mine = {sum, a, {b0, b1}};
    run_in_warp(multiply<false>, &mine);
}

void mma_f16(float *sum, const uint32_t *a, uint32_t b0, uint32_t b1) {
    Product mine = {sum, a, {b0, b1}};
    run_in_warp(multiply<true>, &mine);
}

uint16_t to_f16(float value) {
    return __half_raw(__float2half_rn(value)).x;
}

uint8_t to_e4m3(float value) {
    if (!settings().has_wgmma)
        fault("pack_e4m3 needs sm_90a");
    return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
}

} // namespace emu
