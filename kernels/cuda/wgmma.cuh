// wgmma.cuh: Hopper's asynchronous tensor-core instructions, which exist on sm_90a alone.
// Like ptx.cuh, this file has a twin in the emulated GPU.
#ifndef GL_CUDA_WGMMA_CUH
#define GL_CUDA_WGMMA_CUH
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/wgmma_operands.cuh"

// A kernel puts its body under `if constexpr (compiles_wgmma)`, so that other GPUs get no code.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool compiles_wgmma = true;
#define GL_HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#else
constexpr bool compiles_wgmma = false;
#define GL_HOPPER_ASM(...) __trap()
#endif

// Lets wgmma see what this thread has put in shared memory; a barrier must follow.
__device__ inline void publish_to_wgmma() {
    GL_HOPPER_ASM("fence.proxy.async.shared::cta;" ::: "memory");
}

// Must come between any other use of a wgmma's registers and that wgmma.
__device__ inline void begin_wgmmas() {
    GL_HOPPER_ASM("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void commit_wgmmas() {
    GL_HOPPER_ASM("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most `Pending` committed groups are unfinished.
template <int Pending>
__device__ inline void await_wgmmas() {
    GL_HOPPER_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving a use of the sums across the fence or wait beside this call.
template <int Fragments>
__device__ inline void claim_sums(float (&sums)[Fragments][4]) {
#pragma unroll
    for (int i = 0; i < 4 * Fragments; i++)
        asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

// Does the same for first operands that are in registers.
template <int Fragments>
__device__ inline void claim_operands(uint32_t (&a)[Fragments][4]) {
#pragma unroll
    for (int i = 0; i < 4 * Fragments; i++)
        asm volatile("" : "+r"(a[i / 4][i % 4])::"memory");
}

// These two move registers between the warpgroups of a block that fills its multiprocessor. All
// four warps call them. Taking waits until another warpgroup has given enough up.
template <int Count>
__device__ inline void lower_registers_to() {
    GL_HOPPER_ASM("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
__device__ inline void raise_registers_to() {
    GL_HOPPER_ASM("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// Rounds four values to E4M3, with the first in the low byte. Values beyond its range become 448.
__device__ inline uint32_t pack_e4m3(float first, float second, float third, float fourth) {
    uint32_t bytes = 0;
    GL_HOPPER_ASM("{.reg .b16 low, high;"
                  "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
                  "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
                  "mov.b32 %0, {low, high};}"
                  : "=r"(bytes)
                  : "f"(first), "f"(second), "f"(third), "f"(fourth));
    return bytes;
}

// GL_NAMES_n lists the sums of n columns as PTX names them, and GL_SUMS_n as operands.
// clang-format off
#define GL_NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define GL_NAMES_64 GL_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define GL_NAMES_128 GL_NAMES_64                                                                   \
    ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"                             \
    ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define GL_NAMES_256 GL_NAMES_128                                                                  \
    ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"                             \
    ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"                             \
    ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"                 \
    ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define GL_SUMS_8(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define GL_SUMS_32(i) GL_SUMS_8(i), GL_SUMS_8((i) + 1), GL_SUMS_8((i) + 2), GL_SUMS_8((i) + 3)
#define GL_SUMS_64(i) GL_SUMS_32(i), GL_SUMS_32((i) + 4)
#define GL_SUMS_128(i) GL_SUMS_64(i), GL_SUMS_64((i) + 8)
#define GL_SUMS_256(i) GL_SUMS_128(i), GL_SUMS_128((i) + 16)

#define GL_WGMMA(n, kind, add_name, operands, ...)                                                 \
    GL_HOPPER_ASM("{.reg .pred add; setp.ne.b32 add, " add_name ", 0;"                             \
                  "wgmma.mma_async.sync.aligned.m64n" #n kind " {" GL_NAMES_##n "}, " operands ";}"\
                  : GL_SUMS_##n(0) : "r"((int)add), "l"(b), __VA_ARGS__)

// Four warps start sums[64, n] (+)= a[64, k] * transpose(b[n, k]), where a row of k has 32 bytes.
// Each warp gets 16 rows, as n / 8 fragments of mma's layout. `b` is a descriptor. `a` is one too,
// or the warp's 16 rows of BF16 in mma's layout.
#define GL_DEFINE_WGMMA(n, ADD, B, A0, A1, A2, A3)                                                 \
    template <wgmma_kind Kind = wgmma_bf16>                                                        \
    __device__ inline void wgmma(float (&sums)[(n) / 8][4], uint64_t a, uint64_t b, bool add) {    \
        if constexpr (Kind == wgmma_e4m3)                                                          \
            GL_WGMMA(n, "k32.f32.e4m3.e4m3", ADD, A0 "," B ", add, 1, 1", "l"(a));                 \
        else if constexpr (Kind == wgmma_bf16)                                                     \
            GL_WGMMA(n, "k16.f32.bf16.bf16", ADD, A0 "," B ", add, 1, 1, 0, 0", "l"(a));           \
        else                                                                                       \
            GL_WGMMA(n, "k16.f32.bf16.bf16", ADD, A0 "," B ", add, 1, 1, 0, 1", "l"(a));           \
    }                                                                                              \
    template <wgmma_kind Kind = wgmma_bf16>                                                        \
    __device__ inline void wgmma(float (&sums)[(n) / 8][4], const uint32_t (&a)[4], uint64_t b,    \
                                 bool add) {                                                       \
        static_assert(Kind != wgmma_e4m3);                                                         \
        if constexpr (Kind == wgmma_bf16)                                                          \
            GL_WGMMA(n, "k16.f32.bf16.bf16", ADD,                                                  \
                     "{" A0 "," A1 "," A2 "," A3 "}," B ", add, 1, 1, 0",                          \
                     "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                  \
        else                                                                                       \
            GL_WGMMA(n, "k16.f32.bf16.bf16", ADD,                                                  \
                     "{" A0 "," A1 "," A2 "," A3 "}," B ", add, 1, 1, 1",                          \
                     "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                  \
    }

GL_DEFINE_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21")
GL_DEFINE_WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37")
GL_DEFINE_WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69")
GL_DEFINE_WGMMA(256, "%128", "%129", "%130", "%131", "%132", "%133")
// clang-format on

#endif
