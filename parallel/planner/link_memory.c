#include "parallel/planner/link_memory.h"

#include <stdlib.h>

#include "base/memory.h"

/* These are NCCL's defaults. A channel takes 10 MiB to receive and 2 to send. */
enum { NVLINK_CHANNELS = 32, OTHER_CHANNELS = 2, CHANNEL_BYTES = 12 << 20 };
static const double FASTEST_PCIE = 64e9;

uint32_t gl_nccl_channels(const gl_gpu *gpu) {
    if (!gpu)
        return 0;
    uint32_t channels = gpu->peer_rate > FASTEST_PCIE ? NVLINK_CHANNELS : OTHER_CHANNELS;
    const char *text = getenv("NCCL_MAX_P2P_NCHANNELS");
    long most = text ? strtol(text, NULL, 0) : 0;
    while (most > 0 && channels / 2 >= most) /* NCCL rounds it up to a power of two */
        channels /= 2;
    return channels;
}

/* Counts the buffers for at most `most_peers` of the workers `first + i * stride`. Every pair gets
 * the channels of the slowest, so a communicator that spans hosts has few. */
static uint64_t communicator_bytes(const gl_layout_worker *own, const gl_layout_worker *first,
                                   size_t stride, uint32_t count, uint32_t most_peers) {
    uint32_t near = 0;
    for (size_t i = 0; i < count; i++)
        near += first[i * stride].host == own->host;
    uint64_t channels =
        near == count ? own->nccl_channels : GL_MIN(own->nccl_channels, OTHER_CHANNELS);
    return channels * GL_MIN(near - 1, most_peers) * CHANNEL_BYTES;
}

uint64_t gl_nccl_bytes(const gl_layout_request *request, gl_grid grid, uint32_t rank) {
    const gl_layout_worker *all = request->workers, *own = &all[rank];
    uint32_t width = gl_stage_workers(grid), group = request->model.experts ? width : grid.tp_size;
    /* A pipeline receives from one peer and sends to another, which together count as one. */
    return communicator_bytes(own, &all[rank % width], width, grid.stages, 1) +
           communicator_bytes(own, own - rank % group, 1, group, group);
}
