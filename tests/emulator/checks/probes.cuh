// probes.cuh: a small kernel for each PTX wrapper and built-in. Both compilers build it.
#ifndef GL_EMU_PROBES_CUH
#define GL_EMU_PROBES_CUH
#include "kernels/cuda/half.cuh"
#include "kernels/cuda/tma.cuh"
#include "tests/emulator/checks/twin_probes.h"

namespace {

constexpr unsigned all = ~0U;

// Calls `body` with this thread's random words and its share of the output.
#define PROBE(name)                                                                                \
    __device__ void name##_body(const uint32_t *in, uint32_t *out, const CUtensorMap *map);        \
    __global__ void __launch_bounds__(probe_threads, 1)                                            \
        name(const __grid_constant__ ProbeArguments arguments) {                                   \
        await_inputs();                                                                            \
        name##_body(arguments.in + threadIdx.x * probe_words,                                      \
                    arguments.out + threadIdx.x * probe_words, &arguments.map);                    \
    }                                                                                              \
    __device__ __forceinline__ void name##_body(const uint32_t *in, uint32_t *out,                 \
                                                [[maybe_unused]] const CUtensorMap *map)

// Small whole numbers, whose sums are exact in any order.
__device__ float small(uint32_t random) {
    return float(int(random % 17) - 8);
}

__device__ uint32_t small_pair(uint32_t random) {
    return __float_as_uint(small(random)) >> 16 | __float_as_uint(small(random >> 16));
}

__device__ float between(uint32_t random, float least, float most) {
    return __fadd_rn(least, __fmul_rn(float(random >> 8) / 16777216, most - least));
}

PROBE(loads) {
    prefetch_l2(in);
    uint4 value = load_streaming(in + 4);
    *reinterpret_cast<uint4 *>(out) = value;
    out[4] = __ldcg(in);
    char *shared = shared_memory<char>();
    out[5] = shared_address(shared + threadIdx.x) - shared_address(shared);
    out[6] = shared_address(shared) % 1024;
}

PROBE(copies) {
    uint4 *shared = shared_memory<uint4>();
    for (unsigned group = 0; group < 3; group++) {
        copy_async(shared + group * probe_threads + threadIdx.x, in + 4 * group, in[group] % 4);
        commit_copies();
    }
    await_copies<1>();
    __syncthreads();
    uint4 *to = reinterpret_cast<uint4 *>(out);
    to[0] = shared[threadIdx.x ^ 33];
    to[1] = shared[probe_threads + (threadIdx.x ^ 65)];
    await_copies<0>();
    to[2] = shared[2 * probe_threads + threadIdx.x];
    auto *word = reinterpret_cast<float *>(shared + 3 * probe_threads) + threadIdx.x;
    copy_async(word, reinterpret_cast<const float *>(in + 13));
    commit_copies();
    await_copies<0>();
    out[12] = __float_as_uint(*word);
}

PROBE(fragments) {
    uint4 *shared = shared_memory<uint4>();
    shared[threadIdx.x] = *reinterpret_cast<const uint4 *>(in);
    __syncthreads();
    uint32_t plain[4], transposed[4];
    load_fragments(plain, shared + in[4] % probe_threads);
    load_fragments_transposed(transposed, shared + in[5] % probe_threads);
    for (int i = 0; i < 4; i++) {
        out[i] = plain[i];
        out[4 + i] = transposed[i];
    }
}

PROBE(products) {
    uint32_t a[4];
    float sum[4];
    for (int i = 0; i < 4; i++) {
        a[i] = small_pair(in[i]);
        sum[i] = small(in[4 + i]);
    }
    mma(sum, a, small_pair(in[8]), small_pair(in[9]));
    for (int i = 0; i < 4; i++)
        out[i] = __float_as_uint(sum[i] + 0.5F); // which also hides the sign of a zero
}

// Any bits: subnormals, NaNs, and with the low half fixed, ties.
PROBE(packing) {
    for (unsigned i = 0; i < probe_words; i++)
        out[i] = pack_bf16(__uint_as_float(in[i]), __uint_as_float(in[i] << 16 | 0x8000));
}

// The first operand is subnormal, and the values to round reach past both ends of the range.
PROBE(halves) {
    auto pair = [](uint32_t random, float unit) {
        return pack_f16(small(random) * unit, small(random >> 16) * unit);
    };
    uint32_t a[4];
    float sum[4] = {};
    for (int i = 0; i < 4; i++)
        a[i] = pair(in[i], 0x1p-18F);
    mma_f16(sum, a, pair(in[8], 256), pair(in[9], 256));
    for (int i = 0; i < 4; i++)
        out[i] = __float_as_uint(sum[i] + 0.5F);
    for (unsigned i = 4; i < probe_words; i++) {
        uint32_t bits = (in[i] & 0x807FFFFFU) | (96 + in[i] % 50) << 23;
        out[i] = pack_f16(__uint_as_float(bits), __uint_as_float((bits & ~0x1FFFU) | 0x1000));
    }
}

// Subnormal pairs times 2^120, as FP8 is widened, and small whole numbers.
PROBE(pair_products) {
    for (unsigned i = 0; i < probe_words; i += 4) {
        out[i] = fma_bf16_pairs(in[i] & 0x87F087F0, 0x7B807B80, 0x80008000);
        out[i + 1] = fma_bf16_pairs(small_pair(in[i]), small_pair(in[i + 1]), 0x3F003F00);
        out[i + 2] = __byte_perm(in[i], in[i + 1], in[i + 2] & 0x7777);
    }
}

PROBE(powers) {
    for (unsigned i = 0; i < probe_words; i++)
        out[i] = __float_as_uint(fast_exp2(i ? between(in[i], -150, 120) : -INFINITY));
}

PROBE(shuffles) {
    for (unsigned width = 32; width >= 4; width /= 2, out += 4) {
        out[0] = __shfl_sync(all, in[0], int(in[1] % 64), int(width));
        out[1] = __shfl_xor_sync(all, in[0], 9, int(width));
        out[2] = __shfl_up_sync(all, in[0], 3, int(width));
        out[3] = __shfl_down_sync(all, in[0], 2, int(width));
    }
    out[0] = uint32_t(__shfl_xor_sync(all, uint64_t(in[0]) << 32, 1) >> 32);
}

PROBE(votes) {
    out[0] = __ballot_sync(all, int(in[0] & 4));
    out[1] = __match_any_sync(all, in[0] % 5);
    out[2] = __reduce_add_sync(all, in[0]);
    out[3] = __reduce_max_sync(all, in[0]);
    out[4] = __reduce_min_sync(all, int(in[0]));
    out[5] = __popc(in[0]) | __ffs(int(in[0])) << 8;
    out[6] = uint32_t(__umul64hi(uint64_t(in[0]) << 30, uint64_t(in[1]) << 20));
}

PROBE(functions) {
    float sine = 0, cosine = 0;
    sincospif(between(in[0], -1, 1), &sine, &cosine);
    out[0] = __float_as_uint(sine);
    out[1] = __float_as_uint(cosine);
    out[2] = __float_as_uint(rsqrtf(between(in[1], 1e-6F, 100)));
    out[3] = __float_as_uint(__expf(between(in[2], -8, 8)));
    out[4] = __float_as_uint(__fdividef(between(in[3], -8, 8), between(in[4], 1, 1000)));
    out[5] = __float_as_uint(__fdividef(1, between(in[5], 1e38F, 3e38F)));
}

// Fills 48 KiB of shared memory with what `value` makes of random words.
template <typename Value>
__device__ const char *fill_operands(const uint32_t *in, Value value) {
    uint32_t *shared = shared_memory<uint32_t>();
    for (unsigned i = 0; i < 48; i++)
        shared[threadIdx.x * 48 + i] = value(in[i]);
    publish_to_wgmma();
    __syncthreads();
    return shared_memory<char>();
}

template <int Fragments>
__device__ void put_sums(uint32_t *out, float (&sums)[Fragments][4]) {
    claim_sums(sums);
#pragma unroll
    for (unsigned i = 0; i < 4 * Fragments; i++)
        out[i] = __float_as_uint(sums[i / 4][i % 4] + 0.5F);
}

// Each group of warps has 64 rows of its own, then come the 256 that they share. The second pass
// overwrites the sums, the others add to them.
PROBE(warpgroups) {
    const char *rows = fill_operands(in, [](uint32_t random) { return small_pair(random); });
    uint64_t a = describe(rows + threadIdx.x / 128 * 64 * 128), b = describe(rows + 128 * 128);
    float sums[32][4] = {};
    begin_wgmmas();
#pragma unroll
    for (unsigned pass = 0; pass < 5; pass++) {
        wgmma(sums, a + pass % 4 * 2, b + pass % 4 * 2, pass != 1);
        commit_wgmmas();
    }
    await_wgmmas<0>();
    put_sums(out, sums);
}

// The first set of sums is read while the second may be in flight.
PROBE(register_operands) {
    const char *rows = fill_operands(in, [](uint32_t random) { return small_pair(random); });
    uint32_t a[2][4];
    for (unsigned i = 0; i < 8; i++)
        a[i / 4][i % 4] = small_pair(in[48 + i]);
    float narrow[4][4] = {}, wide[16][4] = {};
    claim_operands(a);
    begin_wgmmas();
    wgmma(narrow, a[0], describe(rows) + 6, false);
    commit_wgmmas();
    wgmma<wgmma_bf16_transposed>(wide, a[0], describe_transposed(rows, 8192), false);
    wgmma<wgmma_bf16_transposed>(wide, a[1], describe_transposed(rows, 8192) + 128, true);
    commit_wgmmas();
    await_wgmmas<1>();
    put_sums(out, narrow);
    await_wgmmas<0>();
    put_sums(out + 16, wide);
}

// Operands from 1 to 4 in steps of a half have sums that the tensor cores' 14 bits hold exactly.
// The values to round reach past both ends of the range, and every other one is a tie.
PROBE(eight_bits) {
    const char *rows = fill_operands(in, [](uint32_t random) {
        return (random & 0x84848484U) + 0x38383838U + (random & 0x08080808U);
    });
    uint64_t a = describe(rows + threadIdx.x / 128 * 64 * 128), b = describe(rows + 128 * 128);
    float sums[16][4] = {};
    begin_wgmmas();
    wgmma<wgmma_e4m3>(sums, a, b, false);
    wgmma<wgmma_e4m3>(sums, a + 6, b + 6, true);
    commit_wgmmas();
    await_wgmmas<0>();
    put_sums(out, sums);
    for (unsigned i = 64; i < probe_words; i += 2) {
        auto value = [&](unsigned at, bool tie) {
            uint32_t bits = (in[at] & 0x807FFFFFU) | (114 + in[at] % 24) << 23;
            return __uint_as_float(tie ? (bits & 0xFFF00000U) | 0x80000 : bits);
        };
        out[i] =
            pack_e4m3(value(i, false), value(i, true), value(i + 1, false), value(i + 1, true));
    }
}

// The first warpgroup fills one stage three times, and the second reads it. The last panel reaches
// past the matrix on two sides.
PROBE(pipelines) {
    struct workspace {
        uint4 panel[probe_panel_rows * 8], copies[128];
        mbarrier full, empty;
    };
    workspace &shared = *shared_memory<workspace>();
    if (threadIdx.x == 0) {
        init_barrier(&shared.full, 129);
        init_barrier(&shared.empty, 128);
    }
    __syncthreads();
    unsigned thread = threadIdx.x % 128;
    for (unsigned turn = 0; turn < 3; turn++) {
        if (threadIdx.x < 128) {
            await_phase(&shared.empty, turn % 2 ^ 1);
            if (thread == 0) {
                arrive_expecting(&shared.full, sizeof shared.panel);
                load_panel(shared.panel, map, 123 * turn, 208 * turn, &shared.full);
            }
            copy_async(shared.copies + thread, in + 4 * turn, true);
            arrive_after_copies(&shared.full);
        } else {
            await_phase(&shared.full, turn % 2);
            reinterpret_cast<uint4 *>(out)[2 * turn] = shared.panel[thread];
            reinterpret_cast<uint4 *>(out)[2 * turn + 1] = shared.copies[thread ^ 37];
            arrive(&shared.empty);
        }
    }
    auto *words = reinterpret_cast<uint32_t *>(&shared + 1);
    if (threadIdx.x < 128) {
        sync_threads_at(3, probe_threads);
        out[0] = words[thread];
    } else {
        words[thread ^ 65] = in[0];
        arrive_at(3, probe_threads);
    }
}

struct Probe {
    const char *name;
    void (*kernel)(ProbeArguments);
    // Results are floats this close, in units of the last place; 0 compares bits.
    unsigned ulps;
    bool needs_sm90;
};

const Probe probes[] = {
    {"load_streaming, prefetch_l2, shared_address", loads, 0, false},
    {"copy_async", copies, 0, false},
    {"load_fragments", fragments, 0, false},
    {"mma", products, 0, false},
    {"pack_bf16", packing, 0, false},
    {"mma_f16, pack_f16", halves, 0, false},
    {"fma_bf16_pairs, __byte_perm", pair_products, 0, false},
    {"fast_exp2", powers, 3, false},
    {"shuffles", shuffles, 0, false},
    {"votes and integer built-ins", votes, 0, false},
    {"float built-ins", functions, 12, false},
    {"wgmma", warpgroups, 0, true},
    {"wgmma from registers, and transposed", register_operands, 0, true},
    {"wgmma of E4M3, pack_e4m3", eight_bits, 0, true},
    {"load_panel, mbarriers, named barriers", pipelines, 0, true},
};

} // namespace
#endif
