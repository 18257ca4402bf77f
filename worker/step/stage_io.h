/* stage_io.h: receives a step's activations from the stage before, and sends them to the stage
 * after. */
#ifndef GL_WORKER_STEP_STAGE_IO_H
#define GL_WORKER_STEP_STAGE_IO_H
#include "worker/context.h"

typedef struct {
    const gl_worker_context *ctx;
    gl_links *links;
    /* A CPU sends a copy from here, and so may run a step ahead of the next stage. A GPU sends x
     * itself, since its next transfer would queue behind the send. */
    float *outgoing;
    /* The open send reads x itself, so the next step must wait for it before it writes there. */
    bool sending_x;
} gl_stage_io;

gl_stage_io gl_stage_io_load(gl_loader *loader, const gl_worker_context *ctx, gl_links *links);
/* Call it before a step writes to `x`, even on the first stage, which makes its own rows. */
void gl_stage_io_receive(gl_stage_io *stage_io, float *x, uint32_t rows);
/* The step may end while the rows are still on their way. */
void gl_stage_io_send(gl_stage_io *stage_io, float *x, uint32_t rows);

#endif
