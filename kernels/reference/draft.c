/* draft.c: the rows of a draft layer's pass. */
#include "kernels/reference/reference.h"

void gl_reference_accept_drafts(gl_device *device, gl_stream stream,
                                const gl_accept_drafts_op *op) {
    for (uint32_t r = 0; r < op->rows; r++)
        gl_accept_row(op, r);
}
