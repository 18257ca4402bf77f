#include "coordinator/scheduler/drafts/lookup.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"

/* The lengths of the n-grams in the index, ascending. */
static const uint32_t ORDERS[] = {1, 2, 5};

enum {
    /* A newer n-gram overwrites one with the same hash. That costs at most a guess, since a match
     * is compared token by token. */
    SLOTS_PER_TOKEN = 4,
    FEWEST_SLOTS = 1 << 12,
    MOST_SLOTS = 1 << 19,
    /* Matches are compared this far back, and one as long is followed until it fails. */
    LONGEST_COMPARED = 16,
    /* A text that is being edited goes on within EDIT_TOKENS of where a match this long failed. */
    LONG_MATCH = 4,
    EDIT_TOKENS = 8,
    /* A match there counts as this much longer than it is. */
    EDIT_CREDIT = 3,
};

void gl_lookup_drafts_free(gl_lookup_drafts *lookup) {
    free(lookup->index);
}

/* Enters the n-grams that end before `end`, and gives the positions that they replace. */
static void enter(gl_lookup_drafts *lookup, const int32_t *tokens, uint32_t end,
                  uint32_t earlier[GL_COUNT(ORDERS)]) {
    uint64_t hash = 0;
    for (uint32_t order = 0, n = 0; order < GL_COUNT(ORDERS) && ORDERS[order] <= end; order++) {
        for (; n < ORDERS[order]; n++)
            hash = gl_mix(hash + (uint32_t)tokens[end - 1 - n] + 1);
        uint32_t *slot = &lookup->index[hash & (lookup->slots - 1)];
        earlier[order] = *slot;
        *slot = end;
    }
}

/* Brings the index up to `length` tokens, with room for one more. A larger one is filled anew. */
static void index_up_to(gl_lookup_drafts *lookup, const int32_t *tokens, uint32_t length) {
    uint32_t slots = GL_MAX(lookup->slots, FEWEST_SLOTS), done = lookup->length;
    while (slots < MOST_SLOTS && slots / SLOTS_PER_TOKEN <= length)
        slots *= 2;
    if (slots > lookup->slots) {
        free(lookup->index);
        lookup->index = gl_alloc(lookup->slots = slots, sizeof *lookup->index);
        done = length - GL_MIN(length, MOST_SLOTS / SLOTS_PER_TOKEN);
    }
    for (uint32_t unused[GL_COUNT(ORDERS)]; done < length;)
        enter(lookup, tokens, ++done, unused);
    lookup->length = length;
}

void gl_lookup_drafts_skip(gl_lookup_drafts *lookup, const int32_t *tokens, uint32_t length) {
    index_up_to(lookup, tokens, length);
    lookup->matched = 0;
}

/* Takes the match that ends before `source` if it is longer than the one held. */
static void consider(gl_lookup_drafts *lookup, const int32_t *tokens, uint32_t source,
                     uint32_t credit) {
    uint32_t matched = 0, most = source < lookup->length ? GL_MIN(source, LONGEST_COMPARED) : 0;
    while (matched < most && tokens[source - 1 - matched] == tokens[lookup->length - 1 - matched])
        matched++;
    if (matched > 0 && matched + credit > lookup->matched) {
        lookup->source = source;
        lookup->matched = matched + credit;
    }
}

void gl_lookup_drafts_read(gl_lookup_drafts *lookup, const int32_t *tokens) {
    index_up_to(lookup, tokens, lookup->length);
    if (lookup->matched > 0 && tokens[lookup->source] == tokens[lookup->length]) {
        lookup->source++;
        lookup->matched++;
    } else {
        if (lookup->matched >= LONG_MATCH) {
            lookup->left_at = lookup->source;
            lookup->left_since = lookup->length;
        }
        lookup->matched = 0;
    }
    uint32_t earlier[GL_COUNT(ORDERS)] = {0};
    enter(lookup, tokens, ++lookup->length, earlier);
    if (lookup->matched >= LONGEST_COMPARED)
        return;
    if (lookup->matched < LONG_MATCH && lookup->left_since > 0 &&
        lookup->length - lookup->left_since <= EDIT_TOKENS)
        for (uint32_t i = 1; i <= EDIT_TOKENS; i++)
            consider(lookup, tokens, lookup->left_at + i, EDIT_CREDIT);
    for (size_t order = 0; order < GL_COUNT(ORDERS); order++)
        consider(lookup, tokens, earlier[order], 0);
}

/* A match that runs into the end of the tokens is a loop, and goes round again. */
int32_t gl_lookup_drafts_guess(const gl_lookup_drafts *lookup, const int32_t *tokens,
                               uint32_t ahead) {
    return tokens[lookup->source + ahead % (lookup->length - lookup->source)];
}
