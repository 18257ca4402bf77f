/* remote.h: a server as a benchmark's target, whether in this process or another. */
#ifndef GL_LAUNCH_BENCH_MEASURE_REMOTE_H
#define GL_LAUNCH_BENCH_MEASURE_REMOTE_H
#include "launch/bench/measure/target.h"
#include "proto/rpc/client.h"

/* Fails if the server does not answer, or is not ready. */
gl_status gl_bench_connect(const gl_rpc_connection *server, gl_bench_target **out, gl_error *err);

#endif
