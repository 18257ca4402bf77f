/* state_slots.h: one lane's slots of recurrent state, and what the next step is to copy between
 * them. A slot is used (by a sequence), cached (a snapshot: the state after some prefix) or free.
 * Like pages, slots change hands between plans and wait for no result. */
#ifndef GL_STATES_H
#define GL_STATES_H
#include "coordinator/scheduler/kv_pages.h"
#include "proto/control.pb-c.h"

enum { GL_NO_SLOT = GL_NO_PAGE };

typedef struct gl_states gl_states;

gl_states *gl_states_create(uint32_t slots);
/* Accepts NULL. */
void gl_states_destroy(gl_states *pool);
gl_page_counts gl_states_count(const gl_states *pool);

/* The snapshot after `prefix`, or GL_NO_SLOT. */
int32_t gl_states_find(const gl_states *pool, gl_prefix prefix);
/* Whether the step being planned takes this snapshot, so that only a later one can restore it. */
bool gl_states_is_pending(const gl_states *pool, int32_t snapshot);

/* Holds a slot for a sequence, with the contents of `snapshot` unless that is GL_NO_SLOT. One must
 * be free or cached; if the snapshot is the only one, the sequence gets the snapshot itself. */
int32_t gl_states_take(gl_states *pool, int32_t snapshot);
void gl_states_release(gl_states *pool, int32_t slot);
void gl_states_restore(gl_states *pool, int32_t snapshot, int32_t slot);

/* Has the newest span keep its state after `tokens` of its tokens, where it reaches `prefix`.
 * Returns false if that is kept already, or no slot is free and none may be evicted. */
bool gl_states_keep(gl_states *pool, gl_prefix prefix, bool evict, Gramline__Control__Span *span,
                    uint32_t tokens);
/* Frees the snapshot after `prefix`, if there is one. */
void gl_states_forget(gl_states *pool, gl_prefix prefix);
/* Ends the planning of a step. Its copies and snapshots last until the next is planned. */
void gl_states_end_step(gl_states *pool, Gramline__Control__Lane *message);

#endif
