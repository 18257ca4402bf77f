#include "coordinator/api/outbox.h"

#include <stdlib.h>

#include "base/memory.h"
#include "coordinator/api/update_pack.h"

/* A response takes no more updates once it has RESPONSE_BYTES. A scored token takes under 200. */
enum { RESPONSE_BYTES = 256 << 10, PROMPT_TOKENS_PER_UPDATE = 4096, FULL_BYTES = 8 << 20 };
/* The memory that the server counts for any call covers this many bytes of its results. */
enum { ALLOWANCE_BYTES = 32 << 10 };

typedef struct gl_response {
    struct gl_response *next;
    gl_text_buffer bytes;
    uint32_t ends;
} response;

gl_outbox gl_outbox_create(gl_quota *memory) {
    return (gl_outbox){.memory = {memory, ALLOWANCE_BYTES, 0}};
}

bool gl_outbox_is_full(const gl_outbox *outbox) {
    return outbox->is_full;
}

/* Sending a response takes a copy of it, for which there must be room from the start. */
static size_t bytes_needed(const gl_outbox *outbox) {
    size_t copy = GL_MIN(outbox->unread, RESPONSE_BYTES);
    return outbox->unread + GL_MAX(outbox->sending, copy);
}

/* Results must leave this much of the server's memory free, so that new calls can still enter. */
static uint64_t reserve(const gl_outbox *outbox) {
    return outbox->memory.quota ? outbox->memory.quota->most / 16 : 0;
}

/* An outbox is full once it has as much as is left, and may grow until it has twice that. So the
 * largest ones stop first, and leave room for readers that keep up. */
static void check_full(gl_outbox *outbox) {
    uint64_t counted = gl_share_beyond_allowance(&outbox->memory, outbox->memory.amount);
    bool crowds = counted > 0 && counted + reserve(outbox) > gl_quota_left(outbox->memory.quota);
    outbox->is_full = outbox->first && (outbox->unread >= FULL_BYTES || crowds);
}

static void open_response(gl_outbox *outbox) {
    if (outbox->first) {
        gl_text_buffer *closed = &outbox->last->bytes;
        outbox->unread -= closed->capacity - closed->size;
        closed->capacity = closed->size;
        closed->bytes = gl_resize(closed->bytes, closed->size, 1);
    }
    response *fresh = gl_alloc(1, sizeof *fresh);
    *(outbox->first ? &outbox->last->next : &outbox->first) = fresh;
    outbox->last = fresh;
}

static bool add_piece(gl_outbox *outbox, const gl_api_batch *batch, uint32_t index,
                      const gl_update *piece) {
    if (!outbox->first || outbox->last->bytes.size >= RESPONSE_BYTES)
        open_response(outbox);
    gl_text_buffer *bytes = &outbox->last->bytes;
    size_t before = bytes->capacity;
    gl_update_pack(batch, index, piece, bytes);
    outbox->last->ends += piece->finish != GL_UNFINISHED;
    if (bytes->capacity == before)
        return true;
    outbox->unread += bytes->capacity - before;
    bool fits = gl_share_resize(&outbox->memory, bytes_needed(outbox),
                                outbox->unread / 2 + reserve(outbox));
    check_full(outbox);
    return fits;
}

bool gl_outbox_add(gl_outbox *outbox, const gl_api_batch *batch, uint32_t index,
                   const gl_update *update) {
    gl_update rest = *update;
    while (rest.prompt_count > PROMPT_TOKENS_PER_UPDATE) {
        gl_update piece = {.prompt = rest.prompt, .prompt_count = PROMPT_TOKENS_PER_UPDATE};
        if (!add_piece(outbox, batch, index, &piece))
            return false;
        rest.prompt += PROMPT_TOKENS_PER_UPDATE;
        rest.prompt_count -= PROMPT_TOKENS_PER_UPDATE;
    }
    return add_piece(outbox, batch, index, &rest);
}

static gl_text_buffer remove_first(gl_outbox *outbox, uint32_t *ends) {
    response *taken = outbox->first;
    gl_text_buffer bytes = taken->bytes;
    outbox->unread -= bytes.capacity;
    outbox->first = taken->next;
    *ends += taken->ends;
    free(taken);
    return bytes;
}

static void settle(gl_outbox *outbox) {
    gl_share_force(&outbox->memory, bytes_needed(outbox));
    check_full(outbox);
}

gl_text_buffer gl_outbox_take(gl_outbox *outbox, uint32_t *ends) {
    if (!outbox->first)
        return (gl_text_buffer){0};
    gl_text_buffer bytes = remove_first(outbox, ends);
    outbox->sending = bytes.capacity + bytes.size;
    settle(outbox);
    return bytes;
}

void gl_outbox_sent(gl_outbox *outbox) {
    outbox->sending = 0;
    settle(outbox);
}

void gl_outbox_clear(gl_outbox *outbox) {
    for (uint32_t ends = 0; outbox->first;)
        free(remove_first(outbox, &ends).bytes);
    settle(outbox);
}
