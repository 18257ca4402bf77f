/* step_pack.h: writes a Step's bytes directly, since protobuf-c is too slow for the engine's
 * thread. A worker gets its own lane in full, and the others in brief: their tokens if it has
 * table rows to find from them, and otherwise only their sizes. Each lane is written once in each
 * form, and a worker's message is put together from ranges of those bytes. */
#ifndef GL_PARALLEL_CONTROL_STEP_PACK_H
#define GL_PARALLEL_CONTROL_STEP_PACK_H
#include <stdbool.h>
#include <sys/uio.h>

#include "parallel/control/messages.h"

enum { GL_STEP_PARTS = 3 };

/* Zero it to start. It keeps its memory from step to step. */
typedef struct {
    uint8_t *bytes; /* the head, each lane in brief, then each lane in full */
    size_t capacity;
    size_t *starts; /* of those, then the end */
    size_t lanes;
    bool only_sizes; /* its owner sets this if no worker reads another lane's spans */
} gl_packed_step;

void gl_step_pack(gl_packed_step *packed, const gl_step_message *step);
/* Gives the parts that, joined, are the ToWorker for `lane`. They last until the next call of this
 * or of gl_step_pack. */
void gl_packed_step_parts(gl_packed_step *packed, size_t lane, struct iovec parts[GL_STEP_PARTS]);
void gl_packed_step_free(gl_packed_step *packed);

#endif
