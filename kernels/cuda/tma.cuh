// tma.cuh: the barriers by which some warps of a Hopper block feed the others, and the copy engine
// (TMA) that reports to them. Like ptx.cuh, this file has a twin in the emulated GPU.
#ifndef GL_CUDA_TMA_CUH
#define GL_CUDA_TMA_CUH
#include <cuda.h>

#include "kernels/cuda/wgmma.cuh"

// Waits until `threads` threads, in whole warps, have come to barrier `id`, which is from 1 to 15.
__device__ inline void sync_threads_at(uint32_t id, uint32_t threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts among those threads, and does not wait.
__device__ inline void arrive_at(uint32_t id, uint32_t threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// An mbarrier lies in shared memory. A phase of it ends when all its arrivals have come, and all
// the bytes that they announced. The next phase then begins.
struct mbarrier {
    uint64_t state;
};

// One thread does this, and __syncthreads must follow.
__device__ inline void init_barrier(mbarrier *barrier, uint32_t arrivals) {
    GL_HOPPER_ASM("mbarrier.init.shared::cta.b64 [%0], %1;"
                  "fence.proxy.async.shared::cta;" ::"r"(shared_address(barrier)),
                  "r"(arrivals)
                  : "memory");
}

__device__ inline void arrive(mbarrier *barrier) {
    GL_HOPPER_ASM("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
                  : "memory");
}

// Arrives, and announces the bytes that load_panel will bring in this phase.
__device__ inline void arrive_expecting(mbarrier *barrier, uint32_t bytes) {
    GL_HOPPER_ASM(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
        "r"(bytes)
        : "memory");
}

// Arrives later, when the copies that this thread has started with copy_async have landed. A thread
// that has awaited that phase must call publish_to_wgmma before wgmma reads them.
__device__ inline void arrive_after_copies(mbarrier *barrier) {
    GL_HOPPER_ASM(
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier))
        : "memory");
}

// Waits for the end of the phase whose number has this parity. Phases count from 0, and a new
// barrier passes for having ended phase -1. After 30 seconds the kernel fails, so that a mistake
// cannot hang the GPU; time at a debugger's breakpoint counts. Call await_inputs first, since
// earlier kernels may take any time.
__device__ inline void await_phase(mbarrier *barrier, uint32_t parity) {
    GL_HOPPER_ASM("{.reg .pred done; .reg .s64 began, waited;\n"
                  "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                  "@done bra DONE;\n"
                  "mov.u64 began, %%globaltimer;\n"
                  "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                  "@done bra DONE;\n"
                  "mov.u64 waited, %%globaltimer;\n"
                  "sub.s64 waited, waited, began;\n"
                  "setp.lt.s64 done, waited, 30000000000;\n"
                  "@done bra AGAIN;\n"
                  "trap;\n"
                  "DONE:}" ::"r"(shared_address(barrier)),
                  "r"(parity)
                  : "memory");
}

// Starts to copy 128 bytes of some rows of a matrix to a panel; see gl_cuda_map_matrix. What lies
// outside the matrix comes as zeros, and counts toward the barrier's bytes too. `map` must be part
// of a kernel argument that is `const __grid_constant__`.
__device__ inline void load_panel(void *to, const CUtensorMap *map, uint32_t first_row,
                                  uint32_t first_byte, mbarrier *barrier) {
    GL_HOPPER_ASM("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                  "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
                  "l"(map), "r"(first_byte), "r"(first_row), "r"(shared_address(barrier))
                  : "memory");
}

#endif
