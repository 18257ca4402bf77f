/* cpu_paths.h: the instruction sets that the CPU kernels are compiled for. */
#ifndef GL_KERNELS_CPU_PATHS_H
#define GL_KERNELS_CPU_PATHS_H

/* A CPU that can run one of these can run all the later ones too. */
#define GL_CPU_PATH_NAMES "amx", "avx512", "avx512f", "avx2", "portable"

#endif
