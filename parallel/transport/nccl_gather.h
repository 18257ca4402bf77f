/* nccl_gather.h: a lane's all-gather between GPUs, in pieces that fit a fixed staging buffer. */
#ifndef GL_PARALLEL_TRANSPORT_NCCL_GATHER_H
#define GL_PARALLEL_TRANSPORT_NCCL_GATHER_H
#include "parallel/transport/nccl_group.h"

#ifdef __cplusplus
extern "C" {
#endif

/* MAIN and EXPERTS may both be gathering, so each has its own staging and clock. */
enum { GL_GATHER_STREAMS = 2, GL_GATHER_STAGING_BYTES = 8 << 20 };

/* The kernels time the gathers, since marks between them would slow a graph. */
typedef struct {
    uint64_t began, total; /* in nanoseconds */
} gl_gather_clock;

typedef struct {
    const gl_nccl_group *lane;
    bool on_link_stream; /* where NCCL cannot order two communicators by itself */
    char *staging;
    gl_gather_clock *clocks, *pinned_clocks;
} gl_nccl_gather;

/* Allocates what a lane of several workers needs. */
void gl_nccl_gather_open(gl_nccl_gather *);
void gl_nccl_gather_run(const gl_nccl_gather *, gl_stream, const gl_all_gather *);
/* Queues a reading of the clocks, which gl_nccl_gather_seconds returns once `stream` is idle. */
void gl_nccl_gather_read_clocks(const gl_nccl_gather *, gl_stream);
double gl_nccl_gather_seconds(const gl_nccl_gather *);

#ifdef __cplusplus
}
#endif
#endif
