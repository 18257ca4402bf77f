/* draft.c: the rows of a draft layer's pass. */
#include "kernels/cpu/simd/ops.h"

/* A row is a few comparisons, so all of them take less time than waking a thread. */
void GL_PATH(accept_drafts)(gl_device *device, gl_stream stream, const gl_accept_drafts_op *op) {
    for (uint32_t r = 0; r < op->rows; r++)
        gl_accept_row(op, r);
}
