#include "coordinator/scheduler/cache/cache.h"

#include <assert.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/ops.h"

enum {
    /* One page in this many is kept from newcomers, so that running sequences can grow. */
    HEADROOM_RATIO = 100,
    /* A request that shares part of a long prompt recomputes at most this much of that part. */
    SNAPSHOT_INTERVAL = 2048,
};

gl_cache gl_cache_create(uint32_t pages, uint32_t state_slots, bool keeps_prefixes) {
    return (gl_cache){gl_kv_pages_create(pages), gl_state_slots_create(state_slots),
                      keeps_prefixes};
}

void gl_cache_free(gl_cache *cache) {
    gl_kv_pages_destroy(cache->pages);
    gl_state_slots_destroy(cache->states);
}

static const int32_t *page_tokens(const gl_cache_hold *hold, size_t index) {
    return hold->tokens + index * GL_PAGE_TOKENS;
}

/* What the prefix cache has of a sequence, in pages from position 0. */
typedef struct {
    uint32_t found;
    uint32_t usable; /* recurrent state can start only from a snapshot, so these end at one */
    uint32_t in_use; /* of the usable pages that the sequence lacks */
    int32_t snapshot;
} prefix_match;

static prefix_match match_prefix(const gl_cache *cache, const gl_cache_hold *hold,
                                 uint32_t reusable) {
    uint32_t first = hold->published_pages, in_use = 0;
    prefix_match match = {.found = first, .usable = first, .snapshot = GL_NO_SLOT};
    gl_prefix prefix = first ? hold->prefix : hold->empty_prefix;
    while (match.found < reusable / GL_PAGE_TOKENS) {
        int32_t snapshot,
            page = gl_kv_pages_find(cache->pages, &prefix, page_tokens(hold, match.found));
        if (page == GL_NO_PAGE)
            break;
        match.found++;
        in_use += gl_kv_pages_is_used(cache->pages, page);
        if (gl_state_slots_can_resume(cache->states, prefix, &snapshot))
            match = (prefix_match){match.found, match.found, in_use, snapshot};
    }
    return match;
}

/* Puts the matched pages in place of the sequence's own. Returns the positions in all that it has
 * published or matched. */
static uint32_t adopt_pages(gl_cache *cache, gl_cache_hold *hold, prefix_match match) {
    hold->fork = match.found * GL_PAGE_TOKENS;
    for (; hold->published_pages < match.usable; hold->published_pages++) {
        uint32_t index = hold->published_pages;
        int32_t page = gl_kv_pages_find(cache->pages, &hold->prefix, page_tokens(hold, index));
        gl_kv_pages_share(cache->pages, page);
        if (index < hold->page_count)
            gl_kv_pages_release(cache->pages, hold->pages[index]);
        else
            hold->page_count++;
        hold->pages[index] = page;
    }
    return hold->published_pages * GL_PAGE_TOKENS;
}

bool gl_cache_has_room(const gl_cache *cache, const gl_cache_hold *hold, uint32_t positions,
                       uint32_t reusable, uint32_t *cached) {
    if (!gl_state_slots_has_room(cache->states))
        return false;
    prefix_match match = match_prefix(cache, hold, reusable);
    *cached = match.usable * GL_PAGE_TOKENS;
    gl_page_counts counts = gl_kv_pages_count(cache->pages);
    uint32_t needed = GL_CEIL_DIV(positions, GL_PAGE_TOKENS) - match.in_use;
    uint32_t idle = counts.free + counts.cached;
    return needed + (counts.used ? (counts.used + idle) / HEADROOM_RATIO : 0) <= idle;
}

void gl_cache_admit(gl_cache *cache, gl_cache_hold *hold, uint32_t reusable, uint32_t *cached) {
    hold->pages = gl_alloc(GL_CEIL_DIV(hold->longest, GL_PAGE_TOKENS) + 1, sizeof *hold->pages);
    hold->prefix = hold->empty_prefix;
    prefix_match match = match_prefix(cache, hold, reusable);
    hold->state_slot = (uint32_t)gl_state_slots_take(cache->states, match.snapshot);
    *cached = adopt_pages(cache, hold, match);
}

bool gl_cache_reuse(gl_cache *cache, gl_cache_hold *hold, uint32_t reusable, uint32_t *cached) {
    prefix_match match = match_prefix(cache, hold, reusable);
    if (match.snapshot != GL_NO_SLOT) {
        if (gl_state_slots_is_pending(cache->states, match.snapshot))
            return false;
        gl_state_slots_restore(cache->states, match.snapshot, (int32_t)hold->state_slot);
    }
    *cached = adopt_pages(cache, hold, match);
    return true;
}

void gl_cache_release(gl_cache *cache, gl_cache_hold *hold) {
    hold->published_pages = 0;
    gl_cache_rewind(cache, hold, 0);
    gl_state_slots_release(cache->states, (int32_t)hold->state_slot);
    free(hold->pages);
    hold->pages = NULL;
    hold->output_snapshot = GL_NO_PREFIX;
}

uint32_t gl_cache_reserved(const gl_cache_hold *hold) {
    return hold->page_count * GL_PAGE_TOKENS;
}

uint32_t gl_cache_reserve(gl_cache *cache, gl_cache_hold *hold, uint32_t positions) {
    assert(positions <= hold->longest + GL_PAGE_TOKENS);
    while (gl_cache_reserved(hold) < positions) {
        int32_t page = gl_kv_pages_take(cache->pages);
        if (page == GL_NO_PAGE)
            return gl_cache_reserved(hold);
        hold->pages[hold->page_count++] = page;
    }
    return positions;
}

/* The last page is released first, so that the prefix cache evicts a prefix from its end. */
void gl_cache_rewind(gl_cache *cache, gl_cache_hold *hold, uint32_t positions) {
    assert(positions >= hold->published_pages * GL_PAGE_TOKENS);
    while (hold->page_count > GL_CEIL_DIV(positions, GL_PAGE_TOKENS))
        gl_kv_pages_release(cache->pages, hold->pages[--hold->page_count]);
}

static bool take_snapshot(gl_cache *cache, const gl_cache_hold *hold, bool evict,
                          gl_span_message *span, uint32_t position) {
    return span ? gl_state_slots_keep(cache->states, hold->prefix, evict, span,
                                      position - span->first_position)
                : gl_state_slots_keep_copy(cache->states, hold->prefix, evict,
                                           (int32_t)hold->state_slot);
}

/* A later request is likely to start where this prompt ends, or where it left another. Powers of
 * two are a guess at a prefix that nobody has shared yet, and are worth only a free slot. */
static void snapshot_prompt(gl_cache *cache, gl_cache_hold *hold, gl_span_message *span,
                            uint32_t position) {
    bool likely = position + GL_PAGE_TOKENS >= hold->prompt_length || position == hold->fork ||
                  position % SNAPSHOT_INTERVAL == 0;
    if (likely || (position & (position - 1)) == 0)
        take_snapshot(cache, hold, likely, span, position);
}

/* One snapshot follows the output, for the next turn of a chat or the return from a preemption.
 * Once it has been evicted it evicts no other, or running sequences would flush the pool. */
static void snapshot_output(gl_cache *cache, gl_cache_hold *hold, gl_span_message *span,
                            uint32_t position) {
    bool first = hold->output_snapshot == GL_NO_PREFIX;
    if (!first)
        gl_state_slots_forget(cache->states, hold->output_snapshot);
    if (take_snapshot(cache, hold, first, span, position))
        hold->output_snapshot = hold->prefix;
}

static bool fills_a_page(const gl_cache *cache, const gl_cache_hold *hold, uint32_t positions) {
    return cache->keeps_prefixes && hold->published_pages < positions / GL_PAGE_TOKENS;
}

void gl_cache_commit(gl_cache *cache, gl_cache_hold *hold, uint32_t positions, uint32_t length,
                     gl_span_message *span) {
    assert(positions <= length && positions <= gl_cache_reserved(hold));
    while (fills_a_page(cache, hold, positions)) {
        uint32_t index = hold->published_pages++, end = (index + 1) * GL_PAGE_TOKENS;
        gl_kv_pages_publish(cache->pages, hold->pages[index], &hold->prefix,
                            page_tokens(hold, index));
        if (end < hold->prompt_length)
            snapshot_prompt(cache, hold, span, end);
        else if (end + GL_PAGE_TOKENS > length)
            snapshot_output(cache, hold, span, end);
    }
}

bool gl_cache_commit_reads_state(const gl_cache *cache, const gl_cache_hold *hold,
                                 uint32_t positions) {
    return gl_state_slots_count(cache->states).used > 0 && fills_a_page(cache, hold, positions);
}

void gl_cache_place_span(const gl_cache_hold *hold, gl_span_message *span) {
    size_t end = span->first_position + span->n_tokens + GL_MAX(span->next_drafts, 1) - 1;
    span->n_pages = GL_CEIL_DIV(end, GL_PAGE_TOKENS);
    assert(span->n_pages <= hold->page_count);
    span->pages = hold->pages;
    span->state_slot = hold->state_slot;
}

void gl_cache_end_step(gl_cache *cache, gl_lane_message *message) {
    gl_state_slots_end_step(cache->states, message);
}
