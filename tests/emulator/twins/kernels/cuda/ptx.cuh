// The twin of kernels/cuda/ptx.cuh, which says what each function does.
#ifndef GL_CUDA_PTX_CUH
#define GL_CUDA_PTX_CUH
#include <memory>

#include "base/dtype.h"
#include "tests/emulator/doubles/launch.h"
#include "tests/emulator/twins/builtins.h"
#include "tests/emulator/twins/pointer_fields.h"

// ptx_check links these beside the real ones.
inline namespace twin {

struct launch_shape {
    dim3 grid;
    unsigned threads;
    size_t shared_bytes;
    cudaStream_t stream;
    bool early;
};

template <typename Args>
cudaError_t launch_kernel(void (*kernel)(Args), const launch_shape &shape, const Args &args) {
    static_assert(sizeof args <= 32764, "CUDA's limit on a kernel's arguments");
    auto kept = std::make_shared<Args>(args);
    emu::Kernel emulated = {[kernel, kept] { kernel(*kept); }, &typeid(Args), shape.grid,
                            shape.threads, shape.shared_bytes};
    return emu::launch({emulated, reinterpret_cast<const void *>(kernel), shape.stream, shape.early,
                        kept.get(), emu::pointer_offsets<Args>()});
}

template <typename T>
T *shared_memory() {
    return reinterpret_cast<T *>(emu::block_memory);
}

inline uint32_t shared_address(const void *pointer) {
    return emu::shared_address(pointer);
}

using emu::await_inputs;
using emu::commit_copies;
using emu::start_next_kernel;

inline uint4 load_streaming(const void *from) {
    if (reinterpret_cast<uintptr_t>(from) % sizeof(uint4))
        emu::fault("a 16-byte load is misaligned");
    return *static_cast<const uint4 *>(from);
}

inline void prefetch_l2(const void *) {}

// Reads as early as a GPU may, and writes as late.
inline void copy_async(void *to, const void *from, bool valid) {
    emu::copy_async(to, valid ? load_streaming(from) : uint4{});
}

inline void copy_async(float *to, const float *from) {
    emu::copy_async(to, {__float_as_uint(*from), 0, 0, 0}, sizeof *to);
}

template <int Pending>
void await_copies() {
    emu::await_copies(Pending);
}

inline void load_fragments(uint32_t (&to)[4], const void *row) {
    emu::load_matrices(to, row, false);
}

inline void load_fragments_transposed(uint32_t (&to)[4], const void *row) {
    emu::load_matrices(to, row, true);
}

inline void mma(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    emu::mma(sum, a, b0, b1);
}

inline uint32_t pack_bf16(float low, float high) {
    return gl_f32_to_bf16(low) | uint32_t(gl_f32_to_bf16(high)) << 16;
}

// It rounds twice, so it matches a GPU only where the result is exact in f32.
inline uint32_t fma_bf16_pairs(uint32_t a, uint32_t b, uint32_t c) {
    auto half = [&](int shift) {
        return fmaf(gl_bf16_to_f32(a >> shift), gl_bf16_to_f32(b >> shift),
                    gl_bf16_to_f32(c >> shift));
    };
    return pack_bf16(half(0), half(16));
}

inline float fast_exp2(float x) {
    return x < -126 ? 0 : exp2f(x);
}

} // namespace twin
#endif
