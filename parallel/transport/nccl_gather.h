/* nccl_gather.h: a lane's all-gather and all-reduce on GPUs, in pieces that fit fixed staging. */
#ifndef GL_PARALLEL_TRANSPORT_NCCL_GATHER_H
#define GL_PARALLEL_TRANSPORT_NCCL_GATHER_H
#include "parallel/transport/gather_staging.h"
#include "parallel/transport/nccl_stores.h"

#ifdef __cplusplus
extern "C" {
#endif

/* GL_WINDOW_GATHERS has flags, which must be zero at first, and then the staging buffers. */
enum {
    GL_GATHER_BLOCKS = 32,
    GL_GATHER_FLAG_BYTES = GL_GATHER_STREAMS * GL_MAX_TP_SIZE * GL_GATHER_BLOCKS * 8,
    GL_GATHER_WINDOW_BYTES = GL_GATHER_FLAG_BYTES + GL_GATHER_MOST_BYTES,
};

/* This is on the device, where a graph's replay advances it. The kernels time the gathers, since
 * marks between them would slow a graph. */
typedef struct {
    uint64_t began, total;     /* in nanoseconds */
    uint64_t pushed, gathered; /* pieces, by peer stores */
} gl_gather_state;

typedef struct {
    const gl_nccl_group *lane;
    gl_gather_state *states, *pinned_states; /* by stream */

    /* These three are set for gathers by peer stores. */
    const gl_nccl_stores *stores;
    uint32_t waiting_blocks; /* the same on all the lane's workers, and GL_GATHER_BLOCKS at most */
    char **windows; /* pinned: where each of the lane's workers has its GL_WINDOW_GATHERS */

    /* These two are for gathers by NCCL's send and receive. */
    char *staging;
    bool on_link_stream; /* where NCCL cannot order two communicators by itself */
} gl_nccl_gather;

/* Allocates the states and `windows`. The caller provides `stores` or `staging`. */
void gl_nccl_gather_open(gl_nccl_gather *);
void gl_nccl_gather_run(const gl_nccl_gather *, gl_stream, const gl_all_gather *);
void gl_nccl_gather_reduce(const gl_nccl_gather *, const gl_all_reduce *);
/* Queues a reading of the clocks, which gl_nccl_gather_seconds returns once `stream` is idle. */
void gl_nccl_gather_read_clocks(const gl_nccl_gather *, gl_stream);
double gl_nccl_gather_seconds(const gl_nccl_gather *);

#ifdef __cplusplus
}
#endif
#endif
