/* pipeline.h: the time that steps would take on a grid of workers, from the model's costs. */
#ifndef GL_LAUNCH_BENCH_SIMULATOR_PIPELINE_H
#define GL_LAUNCH_BENCH_SIMULATOR_PIPELINE_H
#include "coordinator/cluster/cluster.h"
#include "coordinator/scheduler/scheduler.h"
#include "launch/bench/measure/recording.h"
#include "launch/bench/simulator/speeds.h"

typedef struct gl_pipeline gl_pipeline;

/* The cluster and the speeds must outlive the pipeline. */
gl_pipeline *gl_pipeline_create(const gl_cluster *cluster, const gl_speeds *speeds,
                                bool deterministic);
void gl_pipeline_destroy(gl_pipeline *self);
/* Runs a step that reaches the workers at `posted`, behind those before it, and records each
 * worker's times. Returns when the last lane has its result. */
double gl_pipeline_run(gl_pipeline *self, const gl_step_message *step, double posted,
                       gl_recording *recording);

#endif
