#include "coordinator/scheduler/lane.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "kernels/ops.h"

enum {
    /* One page in this many is kept from newcomers, so that running sequences can grow. */
    HEADROOM_RATIO = 100,
    /* A request that shares part of a long prompt recomputes at most this much of that part. */
    SNAPSHOT_INTERVAL = 2048,
};

void gl_lane_init(gl_lane *lane, uint32_t pages, uint32_t state_slots) {
    *lane = (gl_lane){.pages = gl_kv_pages_create(pages),
                      .states = state_slots ? gl_state_slots_create(state_slots) : NULL};
    TAILQ_INIT(&lane->running);
    TAILQ_INIT(&lane->prefilling);
    TAILQ_INIT(&lane->ready);
}

void gl_lane_free(gl_lane *lane) {
    gl_kv_pages_destroy(lane->pages);
    gl_state_slots_destroy(lane->states);
}

static uint32_t pages_needed(const gl_sequence *sequence) {
    return GL_CEIL_DIV(gl_sequence_goal(sequence), GL_PAGE_TOKENS);
}

static const int32_t *page_tokens(const gl_sequence *sequence, size_t index) {
    return sequence->tokens + index * GL_PAGE_TOKENS;
}

/* A scope is a hash with a secret in it, so nobody can look for two whose first bytes agree. */
static gl_prefix empty_prefix(const gl_sequence *sequence) {
    const gl_request *request = &sequence->submitted.request;
    uint64_t scope;
    memcpy(&scope, request->cache_scope, sizeof scope);
    return gl_empty_prefix(scope, request->lora);
}

/* What the prefix cache has of a sequence, in pages from position 0. */
typedef struct {
    uint32_t found;
    uint32_t usable; /* recurrent state cannot be rewound, so these end at a snapshot */
    uint32_t in_use; /* of the usable pages that the sequence lacks */
    int32_t snapshot;
} prefix_match;

static prefix_match match_prefix(const gl_lane *lane, const gl_sequence *sequence) {
    uint32_t first = sequence->published_pages, in_use = 0;
    prefix_match match = {.found = first, .usable = first, .snapshot = GL_NO_SLOT};
    gl_prefix prefix = first ? sequence->prefix : empty_prefix(sequence);
    while (match.found < gl_sequence_reusable(sequence) / GL_PAGE_TOKENS) {
        int32_t page = gl_kv_pages_find(lane->pages, &prefix, page_tokens(sequence, match.found));
        if (page == GL_NO_PAGE)
            break;
        match.found++;
        in_use += gl_kv_pages_is_used(lane->pages, page);
        int32_t snapshot = lane->states ? gl_state_slots_find(lane->states, prefix) : GL_NO_SLOT;
        if (!lane->states || snapshot != GL_NO_SLOT)
            match = (prefix_match){match.found, match.found, in_use, snapshot};
    }
    return match;
}

/* Puts the matched pages in place of the sequence's own, and counts their positions as computed. */
static void adopt_pages(gl_sequence *sequence, prefix_match match) {
    gl_lane *lane = sequence->lane;
    sequence->fork = match.found * GL_PAGE_TOKENS;
    for (uint32_t index = sequence->published_pages; index < match.usable; index++) {
        int32_t page =
            gl_kv_pages_find(lane->pages, &sequence->prefix, page_tokens(sequence, index));
        gl_kv_pages_share(lane->pages, page);
        if (index < sequence->page_count)
            gl_kv_pages_release(lane->pages, sequence->pages[index]);
        else
            sequence->page_count++;
        sequence->pages[index] = page;
        sequence->scheduled = ++sequence->published_pages * GL_PAGE_TOKENS;
    }
    if (sequence->scheduled > sequence->reached) {
        sequence->cached_tokens += sequence->scheduled - sequence->reached;
        lane->cached_tokens += sequence->scheduled - sequence->reached;
        sequence->reached = sequence->scheduled;
    }
}

bool gl_lane_has_room(const gl_lane *lane, const gl_sequence *sequence, uint32_t *reused) {
    if (lane->states) {
        gl_page_counts slots = gl_state_slots_count(lane->states);
        if (slots.free + slots.cached == 0)
            return false;
    }
    prefix_match match = match_prefix(lane, sequence);
    *reused = match.usable * GL_PAGE_TOKENS;
    gl_page_counts counts = gl_kv_pages_count(lane->pages);
    uint32_t needed = pages_needed(sequence) - match.in_use, idle = counts.free + counts.cached;
    return needed + (counts.used ? (counts.used + idle) / HEADROOM_RATIO : 0) <= idle;
}

void gl_lane_admit(gl_lane *lane, gl_sequence *sequence) {
    const gl_request *request = &sequence->submitted.request;
    sequence->lane = lane;
    sequence->pages = gl_alloc(
        GL_CEIL_DIV(request->prompt_length + request->max_tokens, GL_PAGE_TOKENS), sizeof(int32_t));
    sequence->prefix = empty_prefix(sequence);
    TAILQ_INSERT_TAIL(&lane->running, sequence, queue);
    lane->running_count++;
    sequence->run_queue = &lane->prefilling;
    TAILQ_INSERT_TAIL(sequence->run_queue, sequence, run_link);
    if (request->clip.mel_frames > 0) /* a clip has no cache */
        return;
    prefix_match match = match_prefix(lane, sequence);
    if (lane->states)
        sequence->state_slot = (uint32_t)gl_state_slots_take(lane->states, match.snapshot);
    adopt_pages(sequence, match);
    bool grown = gl_lane_grow(sequence);
    assert(grown);
}

void gl_lane_evict(gl_sequence *sequence) {
    gl_lane *lane = sequence->lane;
    gl_lane_suspend(sequence);
    lane->decoding_count -= sequence->decoding;
    sequence->decoding = false;
    /* The last page is released first, so that the cache evicts a prefix from its end. */
    while (sequence->page_count > 0)
        gl_kv_pages_release(lane->pages, sequence->pages[--sequence->page_count]);
    if (lane->states)
        gl_state_slots_release(lane->states, (int32_t)sequence->state_slot);
    free(sequence->pages);
    sequence->pages = NULL;
    sequence->scheduled = sequence->published_pages = sequence->read_ahead_end = 0;
    sequence->output_snapshot = GL_NO_PREFIX;
    sequence->lane = NULL;
    TAILQ_REMOVE(&lane->running, sequence, queue);
    lane->running_count--;
}

void gl_lane_suspend(gl_sequence *sequence) {
    if (!sequence->run_queue)
        return;
    TAILQ_REMOVE(sequence->run_queue, sequence, run_link);
    sequence->lane->ready_count -= sequence->decoding;
    sequence->run_queue = NULL;
}

void gl_lane_make_ready(gl_sequence *sequence) {
    gl_lane *lane = sequence->lane;
    sequence->run_queue = &lane->ready;
    TAILQ_INSERT_TAIL(sequence->run_queue, sequence, run_link);
    lane->ready_count++;
    lane->decoding_count += !sequence->decoding;
    sequence->decoding = true;
}

bool gl_lane_grow(gl_sequence *sequence) {
    while (sequence->page_count < pages_needed(sequence)) {
        int32_t page = gl_kv_pages_take(sequence->lane->pages);
        if (page == GL_NO_PAGE)
            return false;
        sequence->pages[sequence->page_count++] = page;
    }
    return true;
}

bool gl_lane_reuse(gl_sequence *sequence) {
    gl_lane *lane = sequence->lane;
    prefix_match match = match_prefix(lane, sequence);
    if (match.snapshot != GL_NO_SLOT) {
        if (gl_state_slots_is_pending(lane->states, match.snapshot))
            return false;
        gl_state_slots_restore(lane->states, match.snapshot, (int32_t)sequence->state_slot);
    }
    adopt_pages(sequence, match);
    return true;
}

/* A later request is likely to start where this prompt ends, or where it left another. Powers of
 * two are a guess at a prefix that nobody has shared yet, and are worth only a free slot. */
static void snapshot_prompt(gl_sequence *sequence, gl_span_message *span, uint32_t position) {
    bool likely = position + GL_PAGE_TOKENS >= sequence->submitted.request.prompt_length ||
                  position == sequence->fork || position % SNAPSHOT_INTERVAL == 0;
    if (likely || (position & (position - 1)) == 0)
        gl_state_slots_keep(sequence->lane->states, sequence->prefix, likely, span,
                            position - span->first_position);
}

/* One snapshot follows the output, for the next turn of a chat or the return from a preemption.
 * Once it has been evicted it evicts no other, or running sequences would flush the pool. */
static void snapshot_output(gl_sequence *sequence, gl_span_message *span, uint32_t position) {
    gl_state_slots *states = sequence->lane->states;
    bool first = sequence->output_snapshot == GL_NO_PREFIX;
    if (!first)
        gl_state_slots_forget(states, sequence->output_snapshot);
    if (gl_state_slots_keep(states, sequence->prefix, first, span, position - span->first_position))
        sequence->output_snapshot = sequence->prefix;
}

void gl_lane_publish(gl_sequence *sequence, gl_span_message *span) {
    gl_lane *lane = sequence->lane;
    while (sequence->published_pages < sequence->scheduled / GL_PAGE_TOKENS) {
        uint32_t index = sequence->published_pages++, end = (index + 1) * GL_PAGE_TOKENS;
        gl_kv_pages_publish(lane->pages, sequence->pages[index], &sequence->prefix,
                            page_tokens(sequence, index));
        if (!lane->states)
            continue;
        if (end < sequence->submitted.request.prompt_length)
            snapshot_prompt(sequence, span, end);
        else if (end + GL_PAGE_TOKENS > sequence->length)
            snapshot_output(sequence, span, end);
    }
}
