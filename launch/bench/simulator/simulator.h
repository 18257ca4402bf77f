/* simulator.h: a planned cluster as a benchmark's target. It needs only config.json. */
#ifndef GL_LAUNCH_BENCH_SIMULATOR_SIMULATOR_H
#define GL_LAUNCH_BENCH_SIMULATOR_SIMULATOR_H
#include "launch/bench/measure/target.h"
#include "launch/job/cluster_flags.h"
#include "launch/job/described_machine.h"

enum { GL_MOST_SIMULATED_WORKERS = 256 };

/* Without a GPU's name, the workers have this host's CPU, which each run measures anew. Unless
 * `context` is 0, the grid is planned for sequences of that length. */
gl_status gl_simulator_open(const gl_cluster_flags *flags, const gl_machine_flags *machine,
                            uint32_t context, gl_bench_target **out, gl_error *err);

#endif
