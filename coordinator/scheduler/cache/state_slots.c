#include "coordinator/scheduler/cache/state_slots.h"

#include <assert.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/ops.h"

typedef Gramline__Control__StateCopy copy_message;
typedef Gramline__Control__Snapshot snapshot_message;

/* Slots reuse the page pool for its counts and its order of eviction. A snapshot is published there
 * as the page of these dummy tokens that follows its prefix. */
static const int32_t NO_TOKENS[GL_PAGE_TOKENS];

struct gl_state_slots {
    gl_kv_pages *slots;
    bool stateless;

    /* These belong to the step being planned. It holds the slot of each snapshot, so there are no
     * more snapshots than slots. */
    snapshot_message *snapshots, **snapshot_list;
    copy_message *copies, **copy_list;
    size_t snapshot_count, copy_count, copy_capacity;
};

gl_state_slots *gl_state_slots_create(uint32_t slots) {
    gl_state_slots *pool = gl_alloc(1, sizeof *pool);
    pool->slots = gl_kv_pages_create(slots);
    pool->stateless = slots == 0;
    pool->snapshots = gl_alloc(slots, sizeof *pool->snapshots);
    pool->snapshot_list = gl_alloc(slots, sizeof(snapshot_message *));
    for (uint32_t i = 0; i < slots; i++)
        gramline__control__snapshot__init(pool->snapshot_list[i] = &pool->snapshots[i]);
    return pool;
}

void gl_state_slots_destroy(gl_state_slots *pool) {
    gl_kv_pages_destroy(pool->slots);
    free(pool->snapshots);
    free(pool->snapshot_list);
    free(pool->copies);
    free(pool->copy_list);
    free(pool);
}

gl_page_counts gl_state_slots_count(const gl_state_slots *pool) {
    return gl_kv_pages_count(pool->slots);
}

bool gl_state_slots_has_room(const gl_state_slots *pool) {
    gl_page_counts counts = gl_state_slots_count(pool);
    return pool->stateless || counts.free + counts.cached > 0;
}

static int32_t find(const gl_state_slots *pool, gl_prefix prefix) {
    return pool->stateless ? GL_NO_SLOT : gl_kv_pages_find(pool->slots, &prefix, NO_TOKENS);
}

bool gl_state_slots_can_resume(const gl_state_slots *pool, gl_prefix prefix, int32_t *snapshot) {
    *snapshot = find(pool, prefix);
    return pool->stateless || *snapshot != GL_NO_SLOT;
}

bool gl_state_slots_is_pending(const gl_state_slots *pool, int32_t snapshot) {
    return gl_kv_pages_is_used(pool->slots, snapshot);
}

static void add_copy(gl_state_slots *pool, int32_t from, int32_t to) {
    if (pool->copy_count == pool->copy_capacity) {
        pool->copy_capacity = 2 * pool->copy_capacity + 1;
        pool->copies = gl_resize(pool->copies, pool->copy_capacity, sizeof *pool->copies);
        pool->copy_list = gl_resize(pool->copy_list, pool->copy_capacity, sizeof(copy_message *));
    }
    copy_message *copy = &pool->copies[pool->copy_count++];
    gramline__control__state_copy__init(copy);
    copy->from = (uint32_t)from;
    copy->to = (uint32_t)to;
}

void gl_state_slots_restore(gl_state_slots *pool, int32_t snapshot, int32_t slot) {
    assert(!gl_state_slots_is_pending(pool, snapshot));
    gl_kv_pages_touch(pool->slots, snapshot);
    add_copy(pool, snapshot, slot);
}

int32_t gl_state_slots_take(gl_state_slots *pool, int32_t snapshot) {
    if (pool->stateless)
        return 0;
    if (snapshot != GL_NO_SLOT)
        gl_kv_pages_touch(pool->slots, snapshot);
    int32_t slot = gl_kv_pages_take(pool->slots);
    assert(slot != GL_NO_SLOT);
    if (snapshot != GL_NO_SLOT && snapshot != slot)
        gl_state_slots_restore(pool, snapshot, slot);
    return slot;
}

void gl_state_slots_release(gl_state_slots *pool, int32_t slot) {
    if (!pool->stateless)
        gl_kv_pages_release(pool->slots, slot);
}

/* Holds a slot for a new snapshot after `prefix`, or returns GL_NO_SLOT. */
static int32_t publish(gl_state_slots *pool, gl_prefix prefix, bool evict) {
    gl_page_counts counts = gl_state_slots_count(pool);
    if (counts.free + (evict ? counts.cached : 0) == 0 || find(pool, prefix) != GL_NO_SLOT)
        return GL_NO_SLOT;
    int32_t slot = gl_kv_pages_take(pool->slots);
    gl_kv_pages_publish(pool->slots, slot, &prefix, NO_TOKENS);
    return slot;
}

/* Copies are made in order, so the snapshot may be restored or taken over at once. */
bool gl_state_slots_keep_copy(gl_state_slots *pool, gl_prefix prefix, bool evict, int32_t slot) {
    int32_t snapshot = publish(pool, prefix, evict);
    if (snapshot == GL_NO_SLOT)
        return false;
    add_copy(pool, slot, snapshot);
    gl_kv_pages_release(pool->slots, snapshot);
    return true;
}

bool gl_state_slots_keep(gl_state_slots *pool, gl_prefix prefix, bool evict, gl_span_message *span,
                         uint32_t tokens) {
    int32_t slot = publish(pool, prefix, evict);
    if (slot == GL_NO_SLOT)
        return false;
    if (span->n_snapshots++ == 0)
        span->snapshots = pool->snapshot_list + pool->snapshot_count;
    snapshot_message *snapshot = &pool->snapshots[pool->snapshot_count++];
    snapshot->tokens = tokens;
    snapshot->slot = (uint32_t)slot;
    return true;
}

void gl_state_slots_forget(gl_state_slots *pool, gl_prefix prefix) {
    int32_t snapshot = find(pool, prefix);
    if (snapshot != GL_NO_SLOT && !gl_state_slots_is_pending(pool, snapshot))
        gl_kv_pages_forget(pool->slots, snapshot);
}

void gl_state_slots_end_step(gl_state_slots *pool, gl_lane_message *message) {
    for (size_t i = 0; i < pool->snapshot_count; i++)
        gl_kv_pages_release(pool->slots, (int32_t)pool->snapshots[i].slot);
    for (size_t i = 0; i < pool->copy_count; i++)
        pool->copy_list[i] = &pool->copies[i];
    message->state_copies = pool->copy_list;
    message->n_state_copies = pool->copy_count;
    pool->snapshot_count = pool->copy_count = 0;
}
