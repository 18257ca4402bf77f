/* nccl_stores.h: memory that other GPUs' kernels write into, through NCCL's device API.
 *
 * A kernel stores straight into the windows of the `near` members, which NCCL calls its load/store
 * team, and has the network card put bytes into the others' (GIN). These members have a
 * communicator for that alone, so that giving it up leaves the plain transfers unharmed.
 * No failure of NCCL here is kept as the device's. */
#ifndef GL_PARALLEL_TRANSPORT_NCCL_STORES_H
#define GL_PARALLEL_TRANSPORT_NCCL_STORES_H
#include "parallel/transport/nccl_group.h"

/* The API changes from one release to the next, and its header needs CUDA 12.2. */
#if NCCL_VERSION_CODE >= 22807 && NCCL_VERSION_CODE < 23000 && CUDART_VERSION >= 12020 &&          \
    __has_include(<nccl_device.h>)
#define GL_NCCL_DEVICE_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* The host and the kernels that wait for peers talk through this, in pinned memory. */
typedef struct {
    uint64_t stop;    /* the host sets it to end every wait */
    uint64_t gave_up; /* a kernel sets it to 1 + the rank that it had waited for in vain */
} gl_wait_board;

/* NCCL's own barriers and waits can be neither aborted nor timed, so kernels wait by this. */
typedef struct {
    gl_wait_board *board;
    uint64_t *failed; /* on the device; once it is set, kernels neither send nor wait */
    uint64_t nanoseconds;
} gl_wait_limit;

typedef struct {
    char *memory;
    struct ncclWindow_vidmem *handle;
} gl_nccl_window;

typedef enum {
    GL_WINDOW_GATHERS,
    GL_WINDOW_FLAGS,
    GL_WINDOW_REGIONS,
    GL_WINDOW_COUNT
} gl_window_use;

typedef struct {
    gl_nccl_group group;
    uint32_t first_near, near; /* among the members */
    struct ncclDevComm *device_comm;
    gl_nccl_window windows[GL_WINDOW_COUNT];
    gl_wait_limit limit;
} gl_nccl_stores;

static inline bool gl_nccl_stores_use_gin(const gl_nccl_stores *stores) {
    return stores->near < stores->group.members.count;
}

/* Fails, and says why, unless this build and the NCCL that it has loaded can do the rest. */
gl_status gl_nccl_stores_supported(gl_error *);
/* The members of a connected group call this together. It blocks until all have. */
gl_status gl_nccl_stores_open(gl_nccl_stores *, gl_error *);
gl_status gl_nccl_window_allocate(gl_nccl_window *, size_t bytes, gl_error *);
/* The members call this together, with one size. It blocks until all have. */
gl_status gl_nccl_window_register(const gl_nccl_stores *, gl_nccl_window *, size_t bytes,
                                  gl_error *);
/* Queues on MAIN the writing of where `count` near members' windows are. */
void gl_nccl_window_locate(const gl_nccl_stores *, const gl_nccl_window *, uint32_t first_member,
                           uint32_t count, char **pinned);
/* Waits for the GPU's kernels but for no peer, and undoes whatever of the above has been done. */
void gl_nccl_stores_close(gl_nccl_stores *);

#ifdef __cplusplus
}
#endif
#endif
