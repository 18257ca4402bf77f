/* client.h: sends a workload over gRPC, each request when it is due, and times the answers. */
#ifndef GL_LAUNCH_BENCH_MEASURE_CLIENT_H
#define GL_LAUNCH_BENCH_MEASURE_CLIENT_H
#include "launch/bench/measure/recording.h"
#include "launch/bench/measure/workload.h"
#include "proto/rpc/client.h"

/* Returns once every call has ended. *began is the start in gl_seconds. It fails if a call does. */
gl_status gl_bench_send(gl_rpc_client *client, const gl_workload *workload, gl_recording *recording,
                        double *began, gl_error *err);

#endif
