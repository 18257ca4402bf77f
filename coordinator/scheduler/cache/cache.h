/* cache.h: all that one lane's workers keep of their sequences' past, behind one interface: KV
 * pages with the indexer's keys, slots of recurrent state, and the prefix cache over both.
 *
 * A sequence reserves positions, and steps then write them. Those whose tokens are certain are
 * committed, and the others, which held rejected drafts, are rewound. Workers are told of neither:
 * the position of the next span says it all, for the n-gram history too.
 *
 * Each stage runs steps in the order planned and keeps its own part of a page. So a later step
 * may read a page that an earlier one writes, or overwrite one that an earlier one reads, while
 * both are in flight: pages change hands between plans, and wait for no result. A layer
 * stores the keys of all its rows before any attends, so a span may even read a page that another
 * writes in the same step. */
#ifndef GL_COORDINATOR_SCHEDULER_CACHE_CACHE_H
#define GL_COORDINATOR_SCHEDULER_CACHE_CACHE_H
#include "coordinator/scheduler/cache/state_slots.h"

typedef struct {
    gl_kv_pages *pages;
    gl_state_slots *states;
    bool keeps_prefixes;
} gl_cache;

/* What one sequence holds. Its owner sets the first group and zeroes the rest. */
typedef struct {
    const int32_t *tokens;
    uint32_t prompt_length, longest;
    gl_prefix empty_prefix;

    int32_t *pages;
    uint32_t page_count, published_pages;
    gl_prefix prefix; /* of the published pages */
    uint32_t state_slot;
    uint32_t fork;             /* where it parts from the longest prefix whose pages are cached */
    gl_prefix output_snapshot; /* the latest that it took past its prompt */
} gl_cache_hold;

/* `state_slots` is 0 if the model has no recurrent state. */
gl_cache gl_cache_create(uint32_t pages, uint32_t state_slots, bool keeps_prefixes);
void gl_cache_free(gl_cache *cache);

/* Below, the prefix cache may supply up to `reusable` positions, and *cached is how many from
 * position 0 the sequence then has without computing them. */

/* Returns whether a newcomer can have `positions`, and leave the others some room to grow. */
bool gl_cache_has_room(const gl_cache *cache, const gl_cache_hold *hold, uint32_t positions,
                       uint32_t reusable, uint32_t *cached);
/* There must be room. It reserves only what is cached. */
void gl_cache_admit(gl_cache *cache, gl_cache_hold *hold, uint32_t reusable, uint32_t *cached);
/* Takes up what others have committed since. Returns false if the sequence should sit out the step
 * being planned, which takes a snapshot that it can start from. */
bool gl_cache_reuse(gl_cache *cache, gl_cache_hold *hold, uint32_t reusable, uint32_t *cached);
void gl_cache_release(gl_cache *cache, gl_cache_hold *hold);

/* Reserves the first `positions`, which may pass `longest` by a page, or as many of them as it can.
 * Returns how many of them the sequence has. */
uint32_t gl_cache_reserve(gl_cache *cache, gl_cache_hold *hold, uint32_t positions);
uint32_t gl_cache_reserved(const gl_cache_hold *hold);
/* Gives the prefix cache the first `positions` of the `length` certain tokens. They end in `span`,
 * which is being planned, or if that is NULL in the sequence's last span, which has run. */
void gl_cache_commit(gl_cache *cache, gl_cache_hold *hold, uint32_t positions, uint32_t length,
                     gl_span_message *span);
/* Returns whether committing `positions` may copy the sequence's state, which a later span must
 * then not have changed. */
bool gl_cache_commit_reads_state(const gl_cache *cache, const gl_cache_hold *hold,
                                 uint32_t positions);
/* Gives back what is reserved past `positions`, none of which may be committed. */
void gl_cache_rewind(gl_cache *cache, gl_cache_hold *hold, uint32_t positions);

/* Tells a span where its rows and those of the draft layer are kept. */
void gl_cache_place_span(const gl_cache_hold *hold, gl_span_message *span);
/* Ends the planning of a step, and adds the copies that are due to it. */
void gl_cache_end_step(gl_cache *cache, gl_lane_message *message);

#endif
