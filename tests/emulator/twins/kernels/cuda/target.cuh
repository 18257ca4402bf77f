// The twin of kernels/cuda/target.cuh, which says what each function does.
#ifndef GL_CUDA_TARGET_CUH
#define GL_CUDA_TARGET_CUH
#include "tests/emulator/core/settings.h"

inline uint32_t compiled_capability() {
    return emu::settings().built_for;
}

inline bool compiled_with_wgmma() {
    return emu::settings().has_wgmma;
}

#endif
