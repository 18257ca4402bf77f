/* step_pack.h: a Step as bytes. A worker gets its own lane in full, and of the others only the
 * tokens, from which it counts rows and finds table rows. */
#ifndef GL_PARALLEL_CONTROL_STEP_PACK_H
#define GL_PARALLEL_CONTROL_STEP_PACK_H
#include <sys/uio.h>

#include "parallel/control/messages.h"

enum { GL_STEP_PARTS = 3 };

/* Starts zeroed, and keeps its memory from step to step. */
typedef struct {
    uint8_t *bytes; /* the head, each lane in brief, then each lane in full */
    size_t capacity;
    size_t *starts; /* of those, then the end */
    size_t lanes;
} gl_packed_step;

void gl_step_pack(gl_packed_step *packed, const gl_step_message *step);
/* Joined, the parts are the ToWorker for `lane`. They last until the next call of either. */
void gl_packed_step_parts(gl_packed_step *packed, size_t lane, struct iovec parts[GL_STEP_PARTS]);
void gl_packed_step_free(gl_packed_step *packed);

#endif
