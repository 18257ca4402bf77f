/* deploy.h: plans a model over the workers that have joined, and has them load it. */
#ifndef GL_COORDINATOR_CLUSTER_DEPLOY_H
#define GL_COORDINATOR_CLUSTER_DEPLOY_H
#include "coordinator/cluster/cluster.h"

/* Waits for each worker's Hello, and chooses the sizing and the layout from the memory that they
 * report. The model must outlive the cluster. */
gl_status gl_deploy_plan(gl_cluster *cluster, const gl_model *model,
                         const gl_deploy_options *options, gl_error *err);
/* Has the workers load their shares (Setup), then allocate caches to fit the memory that is left
 * (Start). On success the cluster is ready for steps. */
gl_status gl_deploy_load(gl_cluster *cluster, gl_error *err);

#endif
