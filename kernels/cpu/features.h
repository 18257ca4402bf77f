/* features.h: the instructions that this host lets a process use. */
#ifndef GL_KERNELS_CPU_FEATURES_H
#define GL_KERNELS_CPU_FEATURES_H
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    bool avx2; /* with FMA */
    bool avx_vnni;
    bool avx512; /* F, BW, DQ and VL */
    bool avx512_vnni;
    bool avx512_bf16; /* with VNNI */
    bool amx;         /* for BF16 and INT8, with all of AVX-512 above */
    bool hyperthreads;
    bool is_intel;
} gl_cpu_features;

/* This is what `ldtilecfg` reads: the shape of each of AMX's tile registers. */
typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} gl_tile_config;

/* All are false on a host that is not x86-64. It also asks Linux for permission to use AMX. */
gl_cpu_features gl_find_cpu_features(void);

#endif
