/* nccl_all_to_all.h: gl_all_to_all by peer stores and GIN. One kernel sends, and another waits. */
#ifndef GL_PARALLEL_TRANSPORT_NCCL_ALL_TO_ALL_H
#define GL_PARALLEL_TRANSPORT_NCCL_ALL_TO_ALL_H
#include "parallel/transport/nccl_stores.h"

#ifdef __cplusplus
extern "C" {
#endif

/* GL_WINDOW_FLAGS begins with so many bytes, which must be zero at first. */
enum { GL_ALL_TO_ALL_FLAG_BYTES = 2 * GL_MAX_STAGE_WORKERS * 8 };

/* A message adds 1 + its records to one of two tallies at the receiver, in turn, so the next may
 * arrive before it has been read. These are on the device, where a graph's replay advances them. */
typedef struct {
    struct {
        uint64_t sent[2], seen[2]; /* the tallies */
        uint32_t sends, receives;
        uint32_t blocks_done; /* of the send that is under way */
    } peers[GL_MAX_STAGE_WORKERS];
    unsigned long long puts;
} gl_all_to_all_state;

typedef struct {
    uint16_t member, region, peer_region;
} gl_short_leg;

typedef struct {
    uint32_t count;
    gl_short_leg at[GL_MAX_STAGE_WORKERS];
} gl_leg_list;

typedef struct {
    const gl_nccl_stores *stores;
    gl_all_to_all_state *state; /* zero at first */
    /* These describe the exchange that has been started and not yet joined. */
    gl_leg_list receives;
    uint32_t *counts;
    uint32_t put_peer; /* 1 + the rank of any peer that is sent to through the network, or 0 */
} gl_nccl_all_to_all;

void gl_nccl_all_to_all_start(gl_nccl_all_to_all *, gl_stream, const gl_nccl_window *regions,
                              const gl_all_to_all *);
/* Does nothing unless an exchange has been started. */
void gl_nccl_all_to_all_join(gl_nccl_all_to_all *, gl_stream);

#ifdef __cplusplus
}
#endif
#endif
