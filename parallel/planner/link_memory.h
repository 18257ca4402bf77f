/* link_memory.h: the GPU memory that NCCL takes for send and receive within a host. It has buffers
 * for each channel to each peer, which among eight H100s come to 2.6 GiB a GPU. */
#ifndef GL_PARALLEL_PLANNER_LINK_MEMORY_H
#define GL_PARALLEL_PLANNER_LINK_MEMORY_H
#include "parallel/planner/hardware.h"
#include "parallel/planner/request.h"

/* Returns the channels between two such GPUs of a communicator on one host, within the limit that
 * NCCL_MAX_P2P_NCHANNELS sets. An unknown GPU is NULL, and has none. */
uint32_t gl_nccl_channels(const gl_gpu *gpu);
/* Counts a worker's pipeline, and its stage or, without experts, its lane. A model with experts
 * connects its lanes too where peer stores fail, which a plan does not expect. */
uint64_t gl_nccl_bytes(const gl_layout_request *request, gl_grid grid, uint32_t rank);

#endif
