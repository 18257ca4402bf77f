// The twin of parallel/transport/nccl_ptx.cuh, which says what each function does.
#ifndef GL_PARALLEL_TRANSPORT_NCCL_PTX_CUH
#define GL_PARALLEL_TRANSPORT_NCCL_PTX_CUH
#include <cstdint>

#include "base/clock.h"
#include "tests/emulator/core/grid.h"
#include "tests/emulator/doubles/windows.h"

inline uint64_t global_nanoseconds() {
    return uint64_t(gl_seconds() * 1e9);
}

inline uint64_t load_acquire(const uint64_t *from) {
    return __atomic_load_n(from, __ATOMIC_ACQUIRE);
}

inline void store_release(uint64_t *to, uint64_t value) { // NOLINT(readability-non-const-parameter)
    if (!emu::loses_flag(to))
        __atomic_store_n(to, value, __ATOMIC_RELEASE);
}

inline void fence_system() {}

template <typename T>
void store_anywhere(T *to, T value) {
    if (reinterpret_cast<uintptr_t>(to) % sizeof value)
        emu::fault("a store is misaligned");
    *to = value;
    emu::note_store(to, sizeof value);
}

using emu::pause_for_peer;

#endif
