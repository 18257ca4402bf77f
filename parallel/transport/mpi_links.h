/* mpi_links.h: opens the links that suit a worker's device. */
#ifndef GL_PARALLEL_TRANSPORT_MPI_LINKS_H
#define GL_PARALLEL_TRANSPORT_MPI_LINKS_H
#include "parallel/transport/links.h"
#include "parallel/transport/mpi_job.h"

/* Opens NCCL links for a GPU, which find each other through MPI, or MPI links for a device whose
 * memory is the host's. All workers call it together. `job` is NULL for a single worker. */
gl_status gl_links_open(gl_job *job, gl_device *device, gl_grid grid, bool experts,
                        double timeout_seconds, gl_links **out, gl_error *err);

#endif
