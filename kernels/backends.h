/* backends.h: the entry point of each back end. Everything else goes through device.h. */
#ifndef GL_KERNELS_BACKENDS_H
#define GL_KERNELS_BACKENDS_H
#include "kernels/device.h"

typedef gl_status gl_open_device_fn(const gl_device_options *, gl_device **, gl_error *);
/* GL_NOT_FOUND means that there is no GPU, and any other failure that none can be used. */
typedef gl_status gl_count_gpus_fn(uint32_t *, gl_error *);

gl_open_device_fn gl_reference_open, gl_cpu_open;

/* These are in the CUDA module, so only gl_cuda_module_symbol can reach them. */
gl_open_device_fn gl_cuda_open;
gl_count_gpus_fn gl_cuda_count_gpus;

/* Finds `name` in the CUDA module, which is loaded on first use: the file that
 * GRAMLINE_CUDA_MODULE names, or else libgramline-cuda.so beside the program. */
gl_status gl_cuda_module_symbol(const char *name, void **symbol, gl_error *err);

#endif
