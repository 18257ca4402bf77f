// wgmma_operands.cuh: tells wgmma what its operands are, and where they lie in shared memory.
//
// A panel is rows of 128 bytes, and starts at a multiple of 1024 bytes. Chunk c of 16 bytes of row
// r lies at place c ^ r % 8 in that row, which is also how load_panel leaves it.
#ifndef GL_CUDA_WGMMA_OPERANDS_CUH
#define GL_CUDA_WGMMA_OPERANDS_CUH
#include "kernels/cuda/ptx.cuh"

// With wgmma_bf16_transposed the second operand is [k, n].
enum wgmma_kind { wgmma_bf16, wgmma_bf16_transposed, wgmma_e4m3 };

// Describes [16 rows of k, n] of BF16, in panels of 64 columns that are `panel_bytes` apart. The
// fields count 16 bytes, so adding 128 to the descriptor moves it on by 16 rows.
__device__ inline uint64_t describe_transposed(const void *rows, uint32_t panel_bytes) {
    constexpr uint64_t eight_rows = 1024 / 16, swizzle_128 = 1;
    return ((shared_address(rows) & 0x3FFFF) / 16 | panel_bytes / 16 << 16) | eight_rows << 32 |
           swizzle_128 << 62;
}

// Describes the first 32 bytes of a panel's rows, from a row that is a multiple of 8. Adding 2 to
// the descriptor moves it on to the next 32 bytes.
__device__ inline uint64_t describe(const void *rows) {
    return describe_transposed(rows, 16);
}

#endif
