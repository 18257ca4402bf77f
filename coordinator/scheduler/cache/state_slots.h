/* state_slots.h: one lane's slots of recurrent state, and what the next step is to copy between
 * them. A slot is used (by a sequence), cached (a snapshot: the state after some prefix) or free.
 * Like pages, slots change hands between plans and wait for no result. A pool of no slots is that
 * of a model without state: it always has room, can resume anywhere, and keeps nothing. */
#ifndef GL_COORDINATOR_SCHEDULER_CACHE_STATE_SLOTS_H
#define GL_COORDINATOR_SCHEDULER_CACHE_STATE_SLOTS_H
#include "coordinator/scheduler/cache/kv_pages.h"
#include "parallel/control/messages.h"

enum { GL_NO_SLOT = GL_NO_PAGE };

typedef struct gl_state_slots gl_state_slots;

gl_state_slots *gl_state_slots_create(uint32_t slots);
void gl_state_slots_destroy(gl_state_slots *pool);
gl_page_counts gl_state_slots_count(const gl_state_slots *pool);
bool gl_state_slots_has_room(const gl_state_slots *pool);

/* Returns whether a sequence can start after `prefix`, and gives the slot of the snapshot that it
 * must start from, or GL_NO_SLOT. */
bool gl_state_slots_can_resume(const gl_state_slots *pool, gl_prefix prefix, int32_t *snapshot);
/* Returns whether the step being planned takes this snapshot, so that only a later step can restore
 * it. */
bool gl_state_slots_is_pending(const gl_state_slots *pool, int32_t snapshot);

/* Holds a slot for a sequence, with the contents of `snapshot` unless that is GL_NO_SLOT. One must
 * be free or cached; if the snapshot is the only one, the sequence gets the snapshot itself. */
int32_t gl_state_slots_take(gl_state_slots *pool, int32_t snapshot);
void gl_state_slots_release(gl_state_slots *pool, int32_t slot);
/* Has the step being planned copy a snapshot into a sequence's slot. */
void gl_state_slots_restore(gl_state_slots *pool, int32_t snapshot, int32_t slot);

/* Has the newest span keep its state after `tokens` of its tokens, where it reaches `prefix`.
 * Returns false if that is kept already, or no slot is free and none may be evicted. */
bool gl_state_slots_keep(gl_state_slots *pool, gl_prefix prefix, bool evict, gl_span_message *span,
                         uint32_t tokens);
/* Likewise keeps the state in `slot`, whose last span has run and reaches `prefix` or went past it
 * by drafts. The next step begins with the copy. */
bool gl_state_slots_keep_copy(gl_state_slots *pool, gl_prefix prefix, bool evict, int32_t slot);
/* Frees the snapshot after `prefix`, if there is one. */
void gl_state_slots_forget(gl_state_slots *pool, gl_prefix prefix);
/* Ends the planning of a step. Its copies and snapshots last until the next is planned. */
void gl_state_slots_end_step(gl_state_slots *pool, gl_lane_message *message);

#endif
