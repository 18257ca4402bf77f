// The twin of kernels/cuda/tma.cuh, which says what each function does.
#ifndef GL_CUDA_TMA_CUH
#define GL_CUDA_TMA_CUH
#include <cuda.h>

#include "kernels/cuda/wgmma.cuh"

#undef __grid_constant__
#define __grid_constant__

inline namespace twin {

inline void sync_threads_at(uint32_t id, uint32_t threads) {
    emu::reach_named_barrier(id, threads, true);
}

inline void arrive_at(uint32_t id, uint32_t threads) {
    emu::reach_named_barrier(id, threads, false);
}

struct mbarrier {
    uint64_t state;
};

inline void init_barrier(mbarrier *barrier, uint32_t arrivals) {
    emu::init_barrier(barrier, arrivals);
}

inline void arrive(mbarrier *barrier) {
    emu::arrive(barrier, 0);
}

inline void arrive_expecting(mbarrier *barrier, uint32_t bytes) {
    emu::arrive(barrier, bytes);
}

inline void arrive_after_copies(mbarrier *barrier) {
    emu::arrive_after_copies(barrier);
}

inline void await_phase(mbarrier *barrier, uint32_t parity) {
    emu::await_phase(barrier, parity);
}

inline void load_panel(void *to, const CUtensorMap *map, uint32_t first_row, uint32_t first_byte,
                       mbarrier *barrier) {
    emu::load_box(to, map, int32_t(first_byte), int32_t(first_row), barrier);
}

} // namespace twin
#endif
