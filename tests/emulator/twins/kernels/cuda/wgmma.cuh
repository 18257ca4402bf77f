// The twin of kernels/cuda/wgmma.cuh, which says what each function does.
#ifndef GL_CUDA_WGMMA_CUH
#define GL_CUDA_WGMMA_CUH
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/wgmma_operands.cuh"
#include "tests/emulator/core/barriers.h"
#include "tests/emulator/core/wgmma.h"

inline namespace twin {

constexpr bool compiles_wgmma = true;

using emu::begin_wgmmas;
using emu::commit_wgmmas;

inline void publish_to_wgmma() {
    emu::publish_copies();
}

template <int Pending>
void await_wgmmas() {
    emu::await_wgmmas(Pending);
}

template <int Fragments>
void claim_sums(float (&)[Fragments][4]) {}

template <int Fragments>
void claim_operands(uint32_t (&)[Fragments][4]) {}

inline uint32_t pack_e4m3(float first, float second, float third, float fourth) {
    return emu::to_e4m3(first) | emu::to_e4m3(second) << 8 | emu::to_e4m3(third) << 16 |
           uint32_t(emu::to_e4m3(fourth)) << 24;
}

template <int Count>
void lower_registers_to() {
    emu::set_registers(Count, false);
}

template <int Count>
void raise_registers_to() {
    emu::set_registers(Count, true);
}

template <wgmma_kind Kind = wgmma_bf16, int Fragments>
void wgmma(float (&sums)[Fragments][4], uint64_t a, uint64_t b, bool add) {
    static_assert(Fragments == 4 || Fragments == 8 || Fragments == 16 || Fragments == 32);
    emu::wgmma({&sums[0][0], 8 * Fragments, nullptr, a, b, Kind == wgmma_e4m3,
                Kind == wgmma_bf16_transposed, add});
}

template <wgmma_kind Kind = wgmma_bf16, int Fragments>
void wgmma(float (&sums)[Fragments][4], const uint32_t (&a)[4], uint64_t b, bool add) {
    static_assert(Fragments == 4 || Fragments == 8 || Fragments == 16 || Fragments == 32);
    static_assert(Kind != wgmma_e4m3);
    emu::wgmma({&sums[0][0], 8 * Fragments, a, 0, b, false, Kind == wgmma_bf16_transposed, add});
}

} // namespace twin
#endif
