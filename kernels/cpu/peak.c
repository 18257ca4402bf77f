/* The x86-64 loops are assembly, so that they need no compiler flags and cannot be optimised away.
 * Each has enough independent sums to hide its instruction's latency. */
#include "kernels/cpu/peak.h"

#include "base/memory.h"
#include "kernels/cpu/features.h"

enum { TURNS = 100000 };

/* Each word is near 1 as an f32 and as two BF16. Zeros would let a CPU run at a higher clock. */
#define OPERAND 0x3F9D3F6BU

static double in_plain_vectors(void) {
    enum { CHAINS = 12 };
    typedef float quad __attribute__((vector_size(16)));
    volatile quad unknown = {0.5F, 0.5F, 0.5F, 0.5F};
    quad factor = unknown, sums[CHAINS];
#pragma GCC unroll 12
    for (int i = 0; i < CHAINS; i++)
        sums[i] = unknown;
    for (int turn = 0; turn < TURNS; turn++) {
#pragma GCC unroll 12
        for (int i = 0; i < CHAINS; i++)
            sums[i] = sums[i] * factor + factor;
    }
#pragma GCC unroll 12
    for (int i = 0; i < CHAINS; i++)
        unknown = sums[i];
    return 2.0 * 4 * CHAINS * TURNS;
}

#ifdef __x86_64__
#define SUMS_ymm "2,3,4,5,6,7,8,9,10,11,12,13,14,15"
#define SUMS_zmm SUMS_ymm ",16,17,18,19,20,21,22,23,24,25"
enum { CHAINS_ymm = 14, CHAINS_zmm = 24 };

/* `step` adds `products` products of register 0 with itself to register \sum, and may use 1. */
// clang-format off
#define VECTOR_LOOP(name, reg, products, step)                                                     \
    static double name(void) {                                                                     \
        static const uint32_t operand = OPERAND;                                                   \
        uint32_t turns = TURNS;                                                                    \
        __asm__ volatile(".irp sum,0," SUMS_##reg "\n vbroadcastss %1, %%" #reg "\\sum\n .endr\n"  \
                         "1: .irp sum," SUMS_##reg "\n" step "\n .endr\n"                          \
                         "dec %0\n jnz 1b\n vzeroupper"                                            \
                         : "+r"(turns)                                                             \
                         : "m"(operand)                                                            \
                         : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7",   \
                           "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");  \
        return 2.0 * (products) * CHAINS_##reg * TURNS;                                            \
    }

VECTOR_LOOP(fma_256,   ymm,  8, "vfmadd231ps %%ymm0, %%ymm0, %%ymm\\sum")
VECTOR_LOOP(fma_512,   zmm, 16, "vfmadd231ps %%zmm0, %%zmm0, %%zmm\\sum")
VECTOR_LOOP(bf16_512,  zmm, 32, "vdpbf16ps %%zmm0, %%zmm0, %%zmm\\sum")
VECTOR_LOOP(bytes_256, ymm, 32, "vpmaddubsw %%ymm0, %%ymm0, %%ymm1\n"
                                "vpaddw %%ymm1, %%ymm\\sum, %%ymm\\sum")
VECTOR_LOOP(bytes_512, zmm, 64, "vpmaddubsw %%zmm0, %%zmm0, %%zmm1\n"
                                "vpaddw %%zmm1, %%zmm\\sum, %%zmm\\sum")
VECTOR_LOOP(vnni_256,  ymm, 32, "%{vex%} vpdpbusd %%ymm0, %%ymm0, %%ymm\\sum")
VECTOR_LOOP(vnni_512,  zmm, 64, "vpdpbusd %%zmm0, %%zmm0, %%zmm\\sum")

/* The kernels keep track of their thread's tile configuration, so the loop puts that back. */
#define TILE_LOOP(name, depth, instruction)                                                        \
    static double name(void) {                                                                     \
        static const gl_tile_config whole = {.palette = 1,                                         \
                                             .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},        \
                                             .rows = {16, 16, 16, 16, 16, 16, 16, 16}};            \
        gl_tile_config before;                                                                     \
        uint32_t row[16], turns = TURNS / 4;                                                       \
        for (size_t i = 0; i < GL_COUNT(row); i++)                                                 \
            row[i] = OPERAND;                                                                      \
        __asm__ volatile("sttilecfg %1\n ldtilecfg %2\n"                                           \
                         "tileloadd (%3,%4), %%tmm6\n tileloadd (%3,%4), %%tmm7\n"                 \
                         "1: .irp sum,0,1,2,3,4,5\n" instruction " %%tmm7, %%tmm6, %%tmm\\sum\n"   \
                         ".endr\n dec %0\n jnz 1b\n ldtilecfg %1"                                  \
                         : "+&r"(turns), "=m"(before)                                              \
                         : "m"(whole), "r"(row), "r"((size_t)0)                                    \
                         : "cc", "memory");                                                        \
        return 2.0 * 16 * 16 * (depth) * 6 * TURNS / 4;                                            \
    }

TILE_LOOP(bf16_tiles, 32, "tdpbf16ps")
TILE_LOOP(int8_tiles, 64, "tdpbssd")
// clang-format on
#endif

size_t gl_list_peak_loops(gl_dtype dtype, gl_peak_loop *loops[GL_MOST_PEAK_LOOPS]) {
    size_t count = 0;
    loops[count++] = in_plain_vectors;
#ifdef __x86_64__
    gl_cpu_features has = gl_find_cpu_features();
    bool bf16 = dtype == GL_BF16, int8 = dtype == GL_INT8;
    const struct {
        gl_peak_loop *loop;
        bool serves;
    } all[] = {{fma_256, has.avx2 && !int8},        {fma_512, has.avx512 && !int8},
               {bf16_512, has.avx512_bf16 && bf16}, {bf16_tiles, has.amx && bf16},
               {bytes_256, has.avx2 && int8},       {bytes_512, has.avx512 && int8},
               {vnni_256, has.avx_vnni && int8},    {vnni_512, has.avx512_vnni && int8},
               {int8_tiles, has.amx && int8}};
    static_assert(GL_COUNT(all) < GL_MOST_PEAK_LOOPS, "the list must hold them all");
    for (size_t i = 0; i < GL_COUNT(all); i++)
        if (all[i].serves)
            loops[count++] = all[i].loop;
#else
    (void)dtype;
#endif
    return count;
}
