/* pipeline.h: when steps would start and end on a grid of workers, from their times on a stage. */
#ifndef GL_LAUNCH_BENCH_SIMULATOR_PIPELINE_H
#define GL_LAUNCH_BENCH_SIMULATOR_PIPELINE_H
#include "coordinator/cluster/cluster.h"
#include "coordinator/scheduler/scheduler.h"
#include "launch/bench/measure/recording.h"
#include "model/cost/step_time.h"

typedef struct gl_pipeline gl_pipeline;

/* The cluster and the grid must outlive the pipeline. Unless `context` is 0, every span is taken
 * to end at that length, wherever the scheduler has it. */
gl_pipeline *gl_pipeline_create(const gl_cluster *cluster, const gl_timed_grid *grid,
                                uint32_t context);
void gl_pipeline_destroy(gl_pipeline *self);
/* Returns whether the step was planned before the result of the one before it. */
bool gl_step_follows(const gl_step_message *step);
/* Runs a step that reaches the workers at `posted`, behind those before it, and records each
 * worker's times. Returns when the last lane has its result. */
double gl_pipeline_run(gl_pipeline *self, const gl_step_message *step, double posted,
                       gl_recording *recording);

#endif
