// wgmma.h: Hopper's wgmma.mma_async, from BF16 or E4M3 to f32, as the PTX manual defines it.
//
// A set of sums is NaN from its first instruction until a wait has ended its last.
#ifndef GL_EMU_WGMMA_H
#define GL_EMU_WGMMA_H
#include <cstdint>

namespace emu {

struct Wgmma {
    float *sums;
    unsigned columns;
    const uint32_t *a_registers; // or null, and then `a` is a descriptor
    uint64_t a, b;
    bool e4m3, b_transposed, add;
};

void begin_wgmmas();
void wgmma(Wgmma operands);
void commit_wgmmas();
void await_wgmmas(unsigned pending);

} // namespace emu
#endif
