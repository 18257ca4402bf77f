/* cpu_rates.h: this host's speed at each kind of operation, from timing samples of the model. */
#ifndef GL_LAUNCH_BENCH_SIMULATOR_CPU_RATES_H
#define GL_LAUNCH_BENCH_SIMULATOR_CPU_RATES_H
#include "coordinator/cluster/sizing.h"
#include "kernels/device.h"
#include "model/cost/rates.h"

/* Times them on `at_once` devices at a time, for a few seconds. Links keep their nominal rates. */
gl_status gl_time_cpu_rates(const gl_sizing *sizing, const gl_device_options *device,
                            uint32_t at_once, gl_rates *rates, gl_error *err);

#endif
