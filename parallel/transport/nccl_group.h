/* nccl_group.h: some workers and their NCCL communicator. */
#ifndef GL_PARALLEL_TRANSPORT_NCCL_GROUP_H
#define GL_PARALLEL_TRANSPORT_NCCL_GROUP_H
#include <nccl.h>

#include "kernels/cuda/ops.h"

#ifdef __cplusplus
extern "C" {
#endif
#include "parallel/transport/links.h"

/* Member i is the worker `first + i * stride`. */
typedef struct {
    gl_cuda *cuda;
    uint32_t first, stride, size;
    uint32_t own;    /* this worker's number among the members */
    ncclUniqueId id; /* which the first member makes */
    ncclComm_t comm; /* NULL for a single member, and once aborted */
} gl_nccl_group;

/* Keeps `result` as the device's failure if it is the first. Returns whether it was a success. */
bool gl_nccl_check(gl_cuda *, ncclResult_t result, const char *doing);
/* Queues transfers with other members as one launch. */
void gl_nccl_transfer(const gl_nccl_group *, gl_stream, const gl_transfer *, size_t count);

#ifdef __cplusplus
}
#endif
#endif
