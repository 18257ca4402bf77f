#include "kernels/cpu/features.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Older compilers have no name for these instructions in __builtin_cpu_supports. */
static bool has_avx_vnni(void) {
    unsigned a = 0, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1U;
}

static bool has_hyperthreads(void) {
    enum { TOPOLOGY = 11 };
    unsigned a, threads = 0, c, d;
    return __get_cpuid_count(TOPOLOGY, 0, &a, &threads, &c, &d) && (threads & 0xFFFFU) > 1;
}

/* Linux keeps room for the tile registers only in a process that has asked for it. */
static bool may_use_amx(void) {
    enum { BF16 = 1 << 22, TILES = 1 << 24, INT8 = 1 << 25, ALL = BF16 | TILES | INT8 };
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned a, b, c, d = 0;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & ALL) == ALL &&
           syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#endif

gl_cpu_features gl_find_cpu_features(void) {
    gl_cpu_features has = {0};
#ifdef __x86_64__
    has.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    has.avx_vnni = has.avx2 && has_avx_vnni();
    has.avx512 = has.avx2 && __builtin_cpu_supports("avx512bw") &&
                 __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    has.avx512_vnni = has.avx512 && __builtin_cpu_supports("avx512vnni");
    has.avx512_bf16 = has.avx512_vnni && __builtin_cpu_supports("avx512bf16");
    has.amx = has.avx512_bf16 && may_use_amx();
    has.hyperthreads = has_hyperthreads();
    has.is_intel = __builtin_cpu_is("intel");
#endif
    return has;
}
