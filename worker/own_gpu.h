/* own_gpu.h: the check that no two workers have been given one GPU. */
#ifndef GL_OWN_GPU_H
#define GL_OWN_GPU_H
#include "worker/context.h"

/* Fails if a worker of lower rank has this one's GPU. All workers call it together. */
gl_status gl_check_own_gpu(const gl_cell *cell, gl_error *err);

#endif
