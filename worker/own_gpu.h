/* own_gpu.h: the check that no two workers have been given one GPU. */
#ifndef GL_WORKER_OWN_GPU_H
#define GL_WORKER_OWN_GPU_H
#include "worker/context.h"

/* Fails if a worker of lower rank has this one's GPU. All workers call it together. */
gl_status gl_check_own_gpu(const gl_worker_context *ctx, gl_error *err);

#endif
