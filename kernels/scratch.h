/* scratch.h: the memory that a back end takes for itself, estimated without opening it. */
#ifndef GL_KERNELS_SCRATCH_H
#define GL_KERNELS_SCRATCH_H
#include "kernels/device.h"

/* Returns the bytes that `open` and `reserve` allocate on a CPU or CUDA device. */
uint64_t gl_estimate_scratch(const gl_device_options *options, const gl_work_limits *limits);

#endif
