/* outbox.h: a batch's updates, packed as responses, until its client reads them. */
#ifndef GL_COORDINATOR_API_OUTBOX_H
#define GL_COORDINATOR_API_OUTBOX_H
#include "base/quota.h"
#include "coordinator/scheduler/update.h"
#include "proto/inference.h"

/* Threads: it has no lock, so its call's lock must guard it. */
typedef struct {
    gl_share memory;
    struct gl_response *first, *last;
    size_t unread;  /* the bytes that those responses take */
    size_t sending; /* the bytes of the response that was taken last, and of gRPC's copy */
    bool is_full;
} gl_outbox;

/* `memory` is the server's quota, or NULL for no limit. */
gl_outbox gl_outbox_create(gl_quota *memory);
/* Whether so much is unread that the batch should start no more requests. */
bool gl_outbox_is_full(const gl_outbox *outbox);
/* Returns false if the server has no memory for it. Then clear the outbox. */
bool gl_outbox_add(gl_outbox *outbox, const gl_api_batch *batch, uint32_t index,
                   const gl_update *update);
/* The oldest response, whose bytes the caller frees, or NULL bytes if there is none. It adds the
 * requests that end in it to *ends. */
gl_text_buffer gl_outbox_take(gl_outbox *outbox, uint32_t *ends);
/* The response that was taken last counts against the memory until this. */
void gl_outbox_sent(gl_outbox *outbox);
/* Drops the responses that have not been taken. */
void gl_outbox_clear(gl_outbox *outbox);

#endif
