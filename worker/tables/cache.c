#include "worker/tables/cache.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"

enum { MOST_USES = 4 };

typedef struct gl_cached_row {
    uint64_t row;
    uint32_t next; /* in its chain */
    uint32_t uses; /* less one for each time that the hand has spared it */
} entry;

gl_status gl_table_cache_init(gl_table_cache *cache, uint64_t bytes, uint64_t most_rows,
                              size_t row_bytes, gl_error *err) {
    uint64_t fitting = bytes / (row_bytes + sizeof(entry) + sizeof *cache->buckets);
    uint32_t capacity = (uint32_t)GL_MAX(GL_MIN(GL_MIN(fitting, most_rows), INT32_MAX), 1);
    *cache = (gl_table_cache){.row_bytes = row_bytes,
                              .capacity = capacity,
                              .buckets = calloc(capacity, sizeof *cache->buckets),
                              .entries = calloc((size_t)capacity + 1, sizeof(entry)),
                              .rows = calloc(capacity, row_bytes)};
    if (!cache->buckets || !cache->entries || !cache->rows)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                       "cannot get %.1f GB of host memory for --table-cache", (double)bytes / 1e9);
    return GL_OK;
}

void gl_table_cache_free(gl_table_cache *cache) {
    free(cache->buckets);
    free(cache->entries);
    free(cache->rows);
}

/* Returns the link that leads to the row, or else the end of its chain. */
static uint32_t *link_to(const gl_table_cache *cache, uint64_t row) {
    uint32_t *link = &cache->buckets[(gl_mix(row) >> 32) * cache->capacity >> 32];
    while (*link && cache->entries[*link].row != row)
        link = &cache->entries[*link].next;
    return link;
}

static char *row_at(const gl_table_cache *cache, uint32_t place) {
    return cache->rows + (place - 1) * cache->row_bytes;
}

const char *gl_table_cache_find(gl_table_cache *cache, uint64_t row, bool use) {
    uint32_t place = *link_to(cache, row);
    if (!place)
        return NULL;
    entry *found = &cache->entries[place];
    found->uses += use && found->uses < MOST_USES;
    return row_at(cache, place);
}

/* This is CLOCK eviction: the hand goes round, and takes the first row that was not used again. */
static uint32_t evict(gl_table_cache *cache) {
    for (;;) {
        cache->hand = cache->hand % cache->capacity + 1;
        entry *old = &cache->entries[cache->hand];
        if (old->uses <= 1) {
            *link_to(cache, old->row) = old->next;
            return cache->hand;
        }
        old->uses--;
    }
}

char *gl_table_cache_add(gl_table_cache *cache, uint64_t row, bool use) {
    uint32_t place = cache->used < cache->capacity ? ++cache->used : evict(cache);
    cache->entries[place] = (entry){.row = row, .uses = use};
    *link_to(cache, row) = place;
    return row_at(cache, place);
}
