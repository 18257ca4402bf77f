// ptx.cuh: all that only nvcc can compile: the launch, shared memory and inline PTX.
// The emulated GPU puts a twin of this file earlier on the include path.
#ifndef GL_CUDA_PTX_CUH
#define GL_CUDA_PTX_CUH
#include <cuda_runtime.h>
#include <stdint.h>

struct launch_shape {
    dim3 grid;
    unsigned threads;
    size_t shared_bytes;
    cudaStream_t stream;
    // From sm_90: the kernel may start while the one before it runs; see await_inputs.
    bool early;
};

// Every kernel takes one struct.
template <typename Args>
cudaError_t launch_kernel(void (*kernel)(Args), const launch_shape &shape, const Args &args) {
    if (shape.shared_bytes > 48 * 1024) {
        cudaError_t status = cudaFuncSetAttribute(
            kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)shape.shared_bytes);
        if (status != cudaSuccess)
            return status;
    }
    cudaLaunchAttribute early = {};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {shape.grid, dim3(shape.threads),  shape.shared_bytes, shape.stream,
                                 &early,     shape.early ? 1U : 0U};
    return cudaLaunchKernelEx(&config, kernel, args);
}

// The block's shared memory, aligned to 1024 bytes. Kernels declare no other.
template <typename T>
__device__ inline T *shared_memory() {
    extern __shared__ __align__(1024) unsigned char block_memory[];
    return reinterpret_cast<T *>(block_memory);
}

__device__ inline uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

// Lets the next kernel of the stream start, so that it can fetch weights meanwhile.
__device__ inline void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits for the kernels before this one. Until then a thread may only read weights and the batch.
__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Loads 16 bytes of weights that are read once. It is not a .nc load, which the compiler could move
// below await_inputs.
__device__ inline uint4 load_streaming(const void *from) {
    uint4 value;
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(from)
                 : "memory");
    return value;
}

__device__ inline void prefetch_l2(const void *from) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

// Copies 16 bytes to shared memory, or writes zeros and reads nothing.
__device__ inline void copy_async(void *to, const void *from, bool valid) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(valid ? 16 : 0)
                 : "memory");
}

__device__ inline void copy_async(float *to, const float *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
                 : "memory");
}

__device__ inline void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most `Pending` of this thread's committed groups are unfinished.
template <int Pending>
__device__ inline void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Loads four 8x8 matrices of 16-bit values. Lane 8m + r gives the address of row r of matrix m.
__device__ inline void load_fragments(uint32_t (&to)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

__device__ inline void load_fragments_transposed(uint32_t (&to)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// sum[16, 8] += a[16, 16] * b[16, 8], from BF16.
__device__ inline void mma(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Rounds two values to BF16, with `low` in the low half.
__device__ inline uint32_t pack_bf16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// a * b + c in each BF16 half. Subnormals are kept.
__device__ inline uint32_t fma_bf16_pairs(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// 2^x within 2 ulp; subnormal results become 0.
__device__ inline float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

#endif
