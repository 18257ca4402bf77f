/* measure.h: finds the CPU's peak memory bandwidth and arithmetic rate. */
#ifndef GL_KERNELS_CPU_MEASURE_H
#define GL_KERNELS_CPU_MEASURE_H
#include "kernels/device.h"

gl_status gl_cpu_measure(gl_device *device, gl_device_peaks *peaks, gl_error *err);

#endif
