/* measure.c: the GPU's limits, as a large copy and cuBLAS's large products reach them.
 * cuBLAS uses the best instructions that the GPU has, whether our kernels do or not. */
#include <math.h>

#include "base/clock.h"
#include "kernels/cuda/blas.h"
#include "kernels/cuda/ops.h"

enum { MOST_SIDE = 8192, TRIALS = 3, REPEATS = 8 };

typedef struct {
    gl_gemm gemm;
    char *memory;
    size_t copy_bytes;
} workload;

static void run_copy(gl_cuda *cuda, const workload *load) {
    cuda->device.copy(&cuda->device, GL_STREAM_MAIN, load->memory + load->copy_bytes, load->memory,
                      load->copy_bytes);
}

static void run_gemm(gl_cuda *cuda, const workload *load) {
    gl_blas_gemm(cuda, &load->gemm, false);
}

static void run_fp8_gemm(gl_cuda *cuda, const workload *load) {
    gl_blas_fp8_squares(cuda, load->gemm.out, load->memory, load->gemm.rows);
}

static double best_seconds(gl_cuda *cuda, void (*run)(gl_cuda *, const workload *),
                           const workload *load) {
    double best = INFINITY;
    for (int trial = 0; trial < TRIALS; trial++) {
        double start = gl_seconds();
        for (int i = 0; i < REPEATS; i++)
            run(cuda, load);
        cuda->device.finish(&cuda->device, GL_STREAM_MAIN, NULL);
        best = fmin(best, (gl_seconds() - start) / REPEATS);
    }
    return best;
}

gl_status gl_cuda_measure(gl_device *device, gl_device_peaks *peaks, gl_error *err) {
    gl_cuda *cuda = gl_cuda_of(device);
    size_t available = 0;
    size_t total = 0;
    gl_cuda_check(cuda, cudaMemGetInfo(&available, &total), "counting its memory");
    /* The product is large enough to fill the chip, and small enough to fit beside a loaded
     * model. */
    uint32_t side = GL_MIN(MOST_SIDE, 64 * cuda->multiprocessors);
    size_t size = gl_dtype_size(device->dtype);
    while (side > 64 && 4 * size * side * side > available / 4 * 3)
        side /= 2;
    size_t square = size * side * side;
    size_t bytes = GL_MAX(GL_MIN(16 * square, available / 4 * 3) / 512 * 512, 4 * square);

    void *memory = NULL;
    cudaError_t allocated = cudaMalloc(&memory, bytes);
    if (allocated == cudaErrorMemoryAllocation) { /* which must not fail the device */
        cudaGetLastError();
        return gl_fail(err, GL_RESOURCE_EXHAUSTED, "the GPU has no memory left to measure with");
    }
    if (!gl_cuda_check(cuda, allocated, "allocating memory to measure with"))
        return gl_cuda_status(cuda, err);
    /* The values are random, because zeros draw less power and so run faster. */
    gl_cuda_randomize(device, memory, device->dtype, bytes / size, 1, 0, 1.0F);
    workload load = {.memory = memory, .copy_bytes = bytes / 2};
    gl_matrix matrix = {1, side, side, device->dtype, .data = memory};
    load.gemm = gl_gemm_of(cuda, &matrix, load.memory + 2 * square, load.memory + square, side);
    peaks->bytes_per_second = (double)bytes / best_seconds(cuda, run_copy, &load);
    double flops = 2.0 * side * side * side;
    peaks->flops = flops / best_seconds(cuda, run_gemm, &load);
    gl_cuda_randomize_matrix(device, &(gl_matrix){1, 2 * side, side, GL_FP8, .data = memory}, 0, 1,
                             1.0F);
    bool has_fp8 = gl_blas_fp8_squares(cuda, load.gemm.out, memory, side);
    peaks->fp8_flops = has_fp8 ? flops / best_seconds(cuda, run_fp8_gemm, &load) : 0;
    cudaFree(memory);
    return gl_cuda_status(cuda, err);
}
