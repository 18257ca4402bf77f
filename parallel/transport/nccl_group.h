/* nccl_group.h: some workers and their NCCL communicator. */
#ifndef GL_PARALLEL_TRANSPORT_NCCL_GROUP_H
#define GL_PARALLEL_TRANSPORT_NCCL_GROUP_H
#include <nccl.h>

#include "kernels/cuda/ops.h"

#ifdef __cplusplus
extern "C" {
#endif
#include "parallel/transport/links.h"

typedef struct {
    gl_cuda *cuda;
    const gl_links_options *options;
    gl_ranks members;
    uint32_t own;    /* this worker's number among them */
    ncclUniqueId id; /* which the first of them makes */
    ncclComm_t comm; /* NULL until connected, and once aborted */
} gl_nccl_group;

/* This worker must be one of the members. */
gl_nccl_group gl_nccl_group_of(const gl_links_options *, gl_ranks members);
/* The members call it together, while the links are being opened. */
gl_status gl_nccl_group_connect(gl_nccl_group *, gl_error *);
/* NCCL connects two workers at their first transfer, which blocks the host and takes memory. So
 * this exchanges a byte with every other member, or in a `chain` passes one from each to the next.
 * The members call it together, and then finish MAIN. */
gl_status gl_nccl_group_warm_up(gl_nccl_group *, bool chain, gl_error *);
/* Queues transfers with other members as one launch. */
void gl_nccl_transfer(const gl_nccl_group *, gl_stream, const gl_transfer *, size_t count);

gl_status gl_nccl_status(ncclResult_t result, const char *doing, gl_error *);
/* Keeps `result` as the device's failure if it is the first. Returns whether it was a success. */
bool gl_nccl_check(gl_cuda *, ncclResult_t result, const char *doing);

#ifdef __cplusplus
}
#endif
#endif
