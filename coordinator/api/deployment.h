/* deployment.h: how a cluster is laid out, and the least time that a step can take on it.
 * The Profiler service sends these, and the simulator works them out for a planned cluster. */
#ifndef GL_COORDINATOR_API_DEPLOYMENT_H
#define GL_COORDINATOR_API_DEPLOYMENT_H
#include "coordinator/cluster/cluster.h"
#include "proto/profiler.h"

/* The message points into the cluster, which must be planned. */
gl_deployment gl_describe_deployment(const gl_cluster *cluster);
/* The request's peaks must be above zero. */
gl_step_limit gl_count_step_limit(const gl_model_costs *costs,
                                  const gl_step_limit_request *request);

#endif
