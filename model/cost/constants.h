/* constants.h: every figure that a predicted time rests on, with where it comes from.
 * A figure changes only with a new measurement or publication, and never to meet a target. */
#ifndef GL_MODEL_COST_CONSTANTS_H
#define GL_MODEL_COST_CONSTANTS_H

typedef enum { GL_MEASURED, GL_PUBLISHED, GL_ASSUMED } gl_evidence;

/* A row gives the name after GL_, the value, its gl_evidence without GL_, and the source.
 * GPU figures are an H100's. The measured ones are from kernel_bench, and
 * docs/reference/performance.md has them as they were printed. A share of the bandwidth here has
 * the kernel's fixed time taken out, so that it holds for other sizes than the one measured. */
// clang-format off
#define GL_CONSTANTS(X)                                                                            \
    X(COPY_RATE, 3.0e12, MEASURED, "bytes/s of a copy")                                            \
    X(CUBLAS_RATE, 800e12, MEASURED, "flops/s of cuBLAS in BF16")                                  \
    X(LAUNCH_SECONDS, 2.7e-6, MEASURED,                                                            \
      "11 dense products of 345 MB reach 79% at one row; this is each one's time beyond 99%")      \
    X(STREAM_SHARE, 0.99, MEASURED, "experts at 16 rows")                                          \
    X(DENSE_16_SHARE, 0.88, MEASURED, "dense products at 16 rows: 72% with their launches")        \
    X(DENSE_32_SHARE, 0.695, MEASURED, "dense products at 32 rows: 59% with their launches")       \
    X(DENSE_4096_SHARE, 0.82, MEASURED, "of cuBLAS, dense products at 4,096 rows")                 \
    X(QUANTIZED_STREAM_SHARE, 0.88, MEASURED, "FP8 experts at 16 rows: 87% with their launches")   \
    X(TILED_SHARE, 0.22, MEASURED, "of cuBLAS, the tiled kernel on FP8 weights at 4,096 rows")     \
    X(EXPERTS_SECONDS, 9.8e-6, MEASURED,                                                           \
      "8 experts at one row reach 83%, and 66% in FP8; this is the time beyond streaming in both") \
    X(EXPERTS_4_SHARE, 0.98, MEASURED, "experts at 128 rows, which is 4 for each")                 \
    X(EXPERTS_256_SHARE, 0.48, MEASURED, "of cuBLAS, experts at 8,192 rows, or 256 for each")      \
    X(EXPERTS_512_SHARE, 0.60, MEASURED, "of cuBLAS, experts at 16,384 rows, or 512 for each")     \
    X(ROUTE_SECONDS, 9e-6, MEASURED, "routing, in one layer")                                      \
    X(LATENT_SECONDS, 16e-6, MEASURED,                                                             \
      "latent attention reaches 44% on 46 MB and 76% on 615 MB; this is the line's intercept")     \
    X(LATENT_SHARE, 0.81, MEASURED, "the slope of that line")                                      \
    X(LATENT_INTENSITY, 60.4, MEASURED, "flops a byte in that kernel, which takes 32 heads a pass")\
    X(GQA_SHARE, 0.63, MEASURED, "sparse attention at 16 rows: 55% with two launches")             \
    X(PROMPT_SHARE, 0.36, MEASURED, "of cuBLAS, latent attention over a prompt of 4,096")          \
    X(STATE_SHARE, 0.83, MEASURED, "DeltaNet at 16 rows: 78% with its launch")                     \
    X(SAMPLE_SECONDS, 0.2e-3 / 131072, MEASURED, "for each logit: top-p on 131,072 takes 0.2 ms")  \
    X(TABLE_ROW_SECONDS, 0.28e-6, MEASURED, "a prompt waits 13.7 ms for 49,152 rows in host memory")\
    X(SPAN_SECONDS, 0.55e-6, MEASURED, "the coordinator's 0.14 ms for 256 sequences, on Zen 3")    \
    X(CPU_THREAD_RATE, 18e9, MEASURED, "bytes/s of a Zen 3 thread: 88% of 41 GB/s on two")         \
    X(CPU_THREAD_FLOPS, 86e9, MEASURED, "flops/s of a Zen 3 thread: 87% of 198 GFLOP/s on two")    \
                                                                                                   \
    X(NVLINK_SECONDS, 24e-6, PUBLISHED, "an all-to-all of one row on 8 GPUs (pplx-kernels)")       \
    X(NVLINK_RATE, 204.5e9, PUBLISHED, "the middle of 185-224 GB/s on 8 H100s (NCCL EP)")          \
    X(NETWORK_SECONDS, 114e-6, PUBLISHED, "the middle of 96-132 us on 16-128 GPUs (pplx-kernels)") \
    X(NETWORK_RATE, 46.5e9, PUBLISHED, "the middle of 44-49 GB/s on 64 H100s (NCCL EP)")           \
    X(DEEPGEMM_RATE, 1550e12, PUBLISHED, "flops/s of FP8 products on an H800 (DeepGEMM)")          \
    X(FLASHMLA_RATE, 660e12, PUBLISHED, "flops/s of latent attention on an H800 (FlashMLA)")       \
    X(FLASH_ATTENTION_RATE, 740e12, PUBLISHED, "flops/s on an H100 (FlashAttention-3)")            \
    X(MULTIPROCESSORS, 132, PUBLISHED, "of an H100, each of which samples one row at a time")      \
                                                                                                   \
    X(DESIGN_SHARE, 0.8, ASSUMED, "of the published rate, for a kernel that has not been timed")   \
    X(PEER_STORE_SECONDS, 10e-6, ASSUMED, "an exchange by peer stores, in the design")             \
    X(F32_SHARE, 0.5, ASSUMED, "of the maker's f32 peak, for DeltaNet and --dtype f32")            \
    X(SMALL_KERNEL_ROWS, 2, ASSUMED, "f32 rows that a norm or a store moves for each token")       \
    X(STEP_SECONDS, 20e-6, ASSUMED, "a worker's host preparing a step")                            \
    X(TOKEN_SECONDS, 20e-9, ASSUMED, "the same, for each row")                                     \
    X(MESSAGE_SECONDS, 50e-6, ASSUMED, "a message between the coordinator and a worker")           \
    X(DISK_SECONDS, 150e-6, ASSUMED, "a disk's first random read")                                 \
    X(DISK_ROW_SECONDS, 2e-6, ASSUMED, "each further one")                                         \
    X(CPU_HOST_RATE, 200e9, ASSUMED, "bytes/s of all of a server's memory")                        \
    X(CPU_LAUNCH_SECONDS, 2e-6, ASSUMED, "waking a worker's threads for an operation")             \
    X(SHARED_MEMORY_SECONDS, 5e-6, ASSUMED, "a message between CPU workers of one host")           \
    X(SHARED_MEMORY_RATE, 8e9, ASSUMED, "their bytes/s")                                           \
    X(ETHERNET_SECONDS, 30e-6, ASSUMED, "a message between CPU workers of two hosts")              \
    X(ETHERNET_RATE, 25e9 / 8, ASSUMED, "their bytes/s")
// clang-format on

#define GL_DEFINE_CONSTANT(name, value, evidence, source) static const double GL_##name = (value);
GL_CONSTANTS(GL_DEFINE_CONSTANT)
#undef GL_DEFINE_CONSTANT

#endif
