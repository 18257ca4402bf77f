// barriers.h: how the warps of a block wait for each other, as the PTX manual defines it: named
// barriers, mbarriers with the copies that report to them, and the pool of registers.
//
// A copy's destination is NaN from its start until a thread has waited for its phase.
#ifndef GL_EMU_BARRIERS_H
#define GL_EMU_BARRIERS_H
#include <cstdint>

namespace emu {

// bar.sync and bar.arrive
void reach_named_barrier(uint32_t id, uint32_t threads, bool wait);
// setmaxnreg
void set_registers(unsigned count, bool raising);

void init_barrier(void *barrier, uint32_t arrivals);
void arrive(void *address, uint32_t expected_bytes);
void arrive_after_copies(void *address);
void await_phase(void *address, uint32_t parity);

// This is what the emulated driver keeps in a CUtensorMap: a matrix of bytes, whose boxes are 128
// bytes wide and swizzled.
struct TensorMap {
    static constexpr uint64_t valid = 0x70616D726F736E74;
    uint64_t mark;
    const unsigned char *start;
    uint64_t rows, row_bytes, row_stride;
    uint32_t box_rows;
};

// cp.async.bulk.tensor.2d of the map in `opaque`, reporting to the mbarrier at `address`
void load_box(void *to, const void *opaque, int32_t first_byte, int32_t first_row, void *address);

} // namespace emu
#endif
