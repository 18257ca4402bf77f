/* profiler.h: the service gramline.v1.Profiler, which profiler.proto describes. */
#ifndef GL_COORDINATOR_SERVER_PROFILER_H
#define GL_COORDINATOR_SERVER_PROFILER_H
#include "coordinator/cluster/cluster.h"
#include "coordinator/server/service.h"
#include "proto/profiler.h"

extern const gl_service gl_profiler_service;

/* It points into the cluster, which must be planned. */
gl_deployment gl_describe_deployment(const gl_cluster *cluster);
/* The request has peaks above zero. */
gl_step_limit gl_count_step_limit(const gl_model_costs *costs,
                                  const gl_step_limit_request *request);

#endif
