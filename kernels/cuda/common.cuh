// common.cuh: what most kernels use: the launch, packed loads and stores, and reductions.
#ifndef GL_CUDA_COMMON_CUH
#define GL_CUDA_COMMON_CUH
#include <math.h>

#include "kernels/cuda/ops.h"
#include "kernels/cuda/ptx.cuh"

constexpr unsigned all_lanes = 0xFFFFFFFFU;
// One block_reduce or block_scan needs this much shared memory.
constexpr size_t reduce_bytes = 32 * sizeof(uint64_t);

template <typename Args>
void launch(gl_cuda *cuda, gl_stream stream, void (*kernel)(Args), dim3 grid, unsigned threads,
            size_t shared_bytes, const Args &args) {
    if (!grid.x || !grid.y || !grid.z || !gl_cuda_ready(cuda, stream))
        return;
    launch_shape shape = {grid, threads, shared_bytes, cuda->streams[stream], cuda->starts_early};
    gl_cuda_check(cuda, launch_kernel(kernel, shape, args), "launching a kernel");
}

// Opens a kernel that has nothing to fetch early.
__device__ inline void begin_kernel() {
    start_next_kernel();
    await_inputs();
}

__device__ inline unsigned lane_id() {
    return threadIdx.x % 32;
}
__device__ inline unsigned warp_id() {
    return threadIdx.x / 32;
}
__device__ inline float low_bf16(uint32_t pair) {
    return __uint_as_float(pair << 16);
}
__device__ inline float high_bf16(uint32_t pair) {
    return __uint_as_float(pair & 0xFFFF0000U);
}

__device__ inline float swiglu(float gate, float up) {
    return __fdividef(gate, 1.0F + __expf(-gate)) * up;
}

// A NaN stays a NaN, which fmaxf would not leave it.
__device__ inline float relu(float x) {
    return x < 0.0F ? 0.0F : x;
}

__device__ inline float sigmoid(float x) {
    return 1.0F / (1.0F + expf(-x));
}

// Maps floats to integers of the same order, with NaN least.
__device__ inline uint32_t order_key(float value) {
    uint32_t bits = __float_as_uint(value + 0.0F); // -0 becomes +0
    if (value != value)
        return 1;
    return bits >> 31 ? ~bits : bits | 0x80000000U;
}

// A pack is N neighbouring values. Eight move 16 bytes at a time; one suits rows of any width.
template <int N>
struct pack {
    float at[N];
};

template <int N>
__device__ inline pack<N> load_pack(const void *from, gl_dtype dtype, size_t index) {
    if constexpr (N == 1) {
        return {{gl_load(from, dtype, index)}};
    } else {
        if (dtype == GL_BF16) {
            uint4 v = *reinterpret_cast<const uint4 *>(static_cast<const gl_bf16 *>(from) + index);
            return {{low_bf16(v.x), high_bf16(v.x), low_bf16(v.y), high_bf16(v.y), low_bf16(v.z),
                     high_bf16(v.z), low_bf16(v.w), high_bf16(v.w)}};
        }
        const auto *quads =
            reinterpret_cast<const float4 *>(static_cast<const float *>(from) + index);
        float4 a = quads[0];
        float4 b = quads[1];
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
}

// Loads from an array with a stride, whose rows may start anywhere.
template <int N>
__device__ inline pack<N> load_unaligned(const float *from) {
    if (reinterpret_cast<uintptr_t>(from) % 16 == 0)
        return load_pack<N>(from, GL_F32, 0);
    pack<N> values;
    for (int i = 0; i < N; i++)
        values.at[i] = from[i];
    return values;
}

template <int N>
__device__ inline void store_pack(void *to, gl_dtype dtype, size_t index, const pack<N> &values) {
    const float *v = values.at;
    if constexpr (N == 1) {
        gl_store(to, dtype, index, v[0]);
    } else if (dtype == GL_BF16) {
        *reinterpret_cast<uint4 *>(static_cast<gl_bf16 *>(to) +
                                   index) = {pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3]),
                                             pack_bf16(v[4], v[5]), pack_bf16(v[6], v[7])};
    } else {
        auto *quads = reinterpret_cast<float4 *>(static_cast<float *>(to) + index);
        quads[0] = {v[0], v[1], v[2], v[3]};
        quads[1] = {v[4], v[5], v[6], v[7]};
    }
}

struct add_op {
    template <typename T>
    __device__ T operator()(T a, T b) const {
        return a + b;
    }
};

struct max_op {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
    __device__ uint64_t operator()(uint64_t a, uint64_t b) const { return a > b ? a : b; }
};

// Reduces each run of `Lanes` lanes; all of them get the result.
template <int Lanes = 32, typename T, typename Op>
__device__ inline T warp_reduce(T value, Op op) {
#pragma unroll
    for (int distance = Lanes / 2; distance > 0; distance /= 2)
        value = op(value, __shfl_xor_sync(all_lanes, value, distance));
    return value;
}

// Reduces over the block, and every thread gets the result. It uses the first reduce_bytes of
// shared memory.
template <typename T, typename Op>
__device__ inline T block_reduce(T value, Op op) {
    T *of_warp = shared_memory<T>();
    value = warp_reduce(value, op);
    if (lane_id() == 0)
        of_warp[warp_id()] = value;
    __syncthreads();
    value = of_warp[0];
    for (unsigned warp = 1; warp < blockDim.x / 32; warp++)
        value = op(value, of_warp[warp]);
    __syncthreads();
    return value;
}

// Returns the sum over this lane and the earlier ones.
template <typename T>
__device__ inline T warp_running_sum(T running) {
#pragma unroll
    for (unsigned distance = 1; distance < 32; distance *= 2) {
        T earlier = __shfl_up_sync(all_lanes, running, distance);
        running += lane_id() >= distance ? earlier : 0;
    }
    return running;
}

template <typename T>
struct scan_result {
    T before, total;
};

// Returns the sum over earlier threads, and over all. It uses the first reduce_bytes of shared
// memory.
template <typename T>
__device__ inline scan_result<T> block_scan(T value) {
    T *of_warp = shared_memory<T>();
    T running = warp_running_sum(value);
    if (lane_id() == 31)
        of_warp[warp_id()] = running;
    __syncthreads();
    scan_result<T> result = {running - value, 0};
    for (unsigned warp = 0; warp < blockDim.x / 32; warp++) {
        result.before += warp < warp_id() ? of_warp[warp] : 0;
        result.total += of_warp[warp];
    }
    __syncthreads();
    return result;
}

// Applies RoPE to one pair. The angle is reduced in f64, which is exact enough and needs no local
// memory.
__device__ inline float2 rotate_pair(float a, float b, int32_t position, float frequency) {
    double turns = (double)__fmul_rn((float)position, frequency) * 0.15915494309189535;
    float sine;
    float cosine;
    sincospif(2.0F * (float)(turns - rint(turns)), &sine, &cosine);
    return {a * cosine - b * sine, a * sine + b * cosine};
}

#endif
