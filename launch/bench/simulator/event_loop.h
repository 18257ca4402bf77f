/* event_loop.h: runs a workload through the real scheduler, on a pipeline that only counts time. */
#ifndef GL_LAUNCH_BENCH_SIMULATOR_EVENT_LOOP_H
#define GL_LAUNCH_BENCH_SIMULATOR_EVENT_LOOP_H
#include "coordinator/api/request/check.h"
#include "launch/bench/measure/workload.h"
#include "launch/bench/simulator/pipeline.h"

/* Nothing is computed, so no request stops before its max_tokens, and the share `acceptance` of
 * each sequence's drafts is kept. */
gl_status gl_simulate(gl_scheduler *scheduler, gl_pipeline *pipeline, const gl_request_rules *rules,
                      const gl_workload *workload, double acceptance, gl_recording *recording,
                      gl_error *err);

#endif
