// The twin of parallel/transport/nccl_ptx.cuh, which says what each function does.
#ifndef GL_PARALLEL_TRANSPORT_NCCL_PTX_CUH
#define GL_PARALLEL_TRANSPORT_NCCL_PTX_CUH
#include <cstdint>

#include "base/clock.h"

inline uint64_t global_nanoseconds() {
    return uint64_t(gl_seconds() * 1e9);
}

#endif
