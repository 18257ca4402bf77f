/* memory.c: device and pinned memory, and loading weights through it. */
#include <stdlib.h>

#include "base/clock.h"
#include "kernels/cuda/gemm.h"
#include "kernels/cuda/ops.h"

#define GIB 1073741824.0

static uint64_t free_bytes(gl_device *device) {
    gl_cuda *cuda = gl_cuda_of(device);
    size_t available = 0;
    size_t total = 0;
    gl_cuda_check(cuda, cudaMemGetInfo(&available, &total), "counting its memory");
    /* Graphs, NCCL's buffers and kernels that load on first use are allocated later. */
    size_t held_back = GL_MIN(total / 16, (size_t)1 << 30);
    available /= cuda->sharers;
    return available > held_back ? available - held_back : 0;
}

static void remember(void ***list, size_t *count, void *memory) {
    *list = gl_resize(*list, *count + 1, sizeof memory);
    (*list)[(*count)++] = memory;
}

static gl_status allocate(gl_device *device, size_t bytes, void **out, gl_error *err) {
    gl_cuda *cuda = gl_cuda_of(device);
    *out = NULL;
    cudaError_t result = cudaMalloc(out, GL_MAX(bytes, 1));
    if (result == cudaErrorMemoryAllocation)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                       "GPU %d has %.2f GiB of memory left, and %.2f GiB more is needed; use more "
                       "workers, or a smaller --max-batch-tokens or --kv-tokens",
                       cuda->ordinal, (double)free_bytes(device) / GIB, (double)bytes / GIB);
    if (gl_cuda_check(cuda, result, "allocating memory"))
        remember(&cuda->allocations, &cuda->allocation_count, *out);
    return gl_cuda_status(cuda, err);
}

static gl_status allocate_pinned(gl_device *device, size_t bytes, void **out, gl_error *err) {
    gl_cuda *cuda = gl_cuda_of(device);
    *out = NULL;
    if (gl_cuda_check(cuda, cudaHostAlloc(out, GL_MAX(bytes, 1), cudaHostAllocDefault),
                      "pinning host memory"))
        remember(&cuda->pinned, &cuda->pinned_count, *out);
    return gl_cuda_status(cuda, err);
}

static size_t matrix_bytes(gl_device *device, const gl_matrix *matrix) {
    if (gl_is_quantized(matrix->dtype))
        return gl_staged_bytes(matrix->dtype, gl_matrix_all_rows(matrix), matrix->cols);
    return gl_matrix_offset(gl_cuda_of(device), matrix, matrix->groups, 0);
}

static void *staging(gl_device *device) {
    gl_cuda *cuda = gl_cuda_of(device);
    cuda->staging_turn = (cuda->staging_turn + 1) % GL_CUDA_STAGING_BUFFERS;
    cudaEvent_t sent = cuda->staging_sent[cuda->staging_turn];
    double began = gl_seconds();
    while (gl_cuda_keep_waiting(cuda, cudaEventQuery(sent), began, "loading weights"))
        continue;
    return cuda->staging[cuda->staging_turn];
}

static void write_bytes(gl_device *device, void *to, const void *staged, size_t bytes) {
    gl_cuda *cuda = gl_cuda_of(device);
    device->upload(device, GL_STREAM_MAIN, to, staged, bytes);
    gl_cuda_check(
        cuda,
        cudaEventRecord(cuda->staging_sent[cuda->staging_turn], cuda->streams[GL_STREAM_MAIN]),
        "loading weights");
}

static void write_rows(gl_device *device, const gl_matrix *matrix, uint32_t group,
                       uint32_t first_row, uint32_t rows, const void *staged) {
    gl_cuda *cuda = gl_cuda_of(device);
    void *to = (char *)matrix->data + gl_matrix_offset(cuda, matrix, group, first_row);
    size_t bytes = rows * gl_code_bytes(matrix->dtype, matrix->cols);
    if (gl_is_quantized(matrix->dtype)) {
        size_t scales = gl_staged_row(matrix->dtype, rows, matrix->cols, 0).scales;
        device->upload(device, GL_STREAM_MAIN, cuda->unsplit_rows, (const char *)staged + scales,
                       rows * gl_scale_bytes(matrix->dtype, matrix->cols));
        gl_cuda_place_scales(cuda, matrix, gl_matrix_scales(matrix, group, first_row), rows,
                             cuda->unsplit_rows, 0);
    }
    if (gl_matrix_is_split(cuda, matrix)) {
        write_bytes(device, cuda->unsplit_rows, staged, bytes);
        gl_cuda_split_rows(cuda, to, cuda->unsplit_rows, rows, matrix->cols);
    } else {
        write_bytes(device, to, staged, bytes);
    }
}

void gl_cuda_memory_open(gl_cuda *cuda) {
    gl_device *device = &cuda->device;
    device->free_bytes = free_bytes;
    device->allocate = allocate;
    device->allocate_pinned = allocate_pinned;
    device->matrix_bytes = matrix_bytes;
    device->staging = staging;
    device->write = write_bytes;
    device->write_rows = write_rows;
    for (int i = 0; i < GL_CUDA_STAGING_BUFFERS; i++) {
        allocate_pinned(device, GL_STAGING_BYTES, &cuda->staging[i], NULL);
        gl_cuda_check(cuda,
                      cudaEventCreateWithFlags(&cuda->staging_sent[i], cudaEventDisableTiming),
                      "making an event");
    }
    cuda->unsplit_rows = gl_cuda_scratch(cuda, GL_STAGING_BYTES, 1);
}

void gl_cuda_memory_close(gl_cuda *cuda) {
    for (size_t i = 0; i < cuda->allocation_count; i++)
        cudaFree(cuda->allocations[i]);
    for (size_t i = 0; i < cuda->pinned_count; i++)
        cudaFreeHost(cuda->pinned[i]);
    for (int i = 0; i < GL_CUDA_STAGING_BUFFERS; i++)
        if (cuda->staging_sent[i])
            cudaEventDestroy(cuda->staging_sent[i]);
    free(cuda->allocations);
    free(cuda->pinned);
}
