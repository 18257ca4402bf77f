// instructions.h: the warp-wide instructions, as the PTX manual defines them.
#ifndef GL_EMU_INSTRUCTIONS_H
#define GL_EMU_INSTRUCTIONS_H
#include <cstdint>

namespace emu {

// Every lane's `value`, valid until this lane's next call. Shuffles and votes are built on it.
const uint64_t *values_of_lanes(unsigned mask, uint64_t value);

// ldmatrix.x4
void load_matrices(uint32_t *to, const void *row, bool transposed);
// mma.m16n8k16, BF16 to f32
void mma(float *sum, const uint32_t *a, uint32_t b0, uint32_t b1);
// The same from F16
void mma_f16(float *sum, const uint32_t *a, uint32_t b0, uint32_t b1);
// cvt.rn.f16.f32, by NVIDIA's own host code
uint16_t to_f16(float value);
// cvt.rn.satfinite.e4m3x2.f32, likewise
uint8_t to_e4m3(float value);

} // namespace emu
#endif
