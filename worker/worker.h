/* worker.h: one process of the grid. It holds a share of the model and runs the coordinator's
 * steps, as proto/control.proto describes. */
#ifndef GL_WORKER_WORKER_H
#define GL_WORKER_WORKER_H
#include "kernels/device.h"
#include "parallel/control/control.h"
#include "parallel/control/usage.h"
#include "parallel/transport/mpi_job.h"

typedef struct {
    gl_control *control; /* connected; the caller closes it */
    gl_job *job;         /* with its workers formed; NULL for a single worker */
    gl_usage *usage;     /* it adds each step here */
    /* `kind` may be AUTO, and `threads` is at least 1. The job gives the place. */
    gl_device_options device;
} gl_worker_options;

/* Returns GL_OK once told to stop. A failure has already been sent to the coordinator, if that was
 * possible; it may come in place of Hello, when the device cannot be opened.
 * A closed link is noticed only between steps, so the caller watches for that too. */
gl_status gl_worker_run(const gl_worker_options *options, gl_error *err);

#endif
