/* cache.h: a bounded cache of table rows. A row that is used again outlives rows used once,
 * so a long prompt does not sweep out the common n-grams. Threads: one at a time. */
#ifndef GL_WORKER_TABLES_CACHE_H
#define GL_WORKER_TABLES_CACHE_H
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/status.h"

/* Entries are numbered from 1, so that zeroed memory is an empty cache and stays untouched until it
 * is used. */
typedef struct {
    size_t row_bytes;
    uint32_t capacity, used, hand;
    uint32_t *buckets; /* `capacity` chains */
    struct gl_cached_row *entries;
    char *rows;
} gl_table_cache;

/* It takes at most `bytes` in all, but always holds a row. Free it even after a failure. */
gl_status gl_table_cache_init(gl_table_cache *cache, uint64_t bytes, uint64_t most_rows,
                              size_t row_bytes, gl_error *err);
void gl_table_cache_free(gl_table_cache *cache);
/* Returns the row, or NULL if it is absent. `use` is false for a row that is only expected to be
 * used. The bytes that this and gl_table_cache_add give last until the next row is added. */
const char *gl_table_cache_find(gl_table_cache *cache, uint64_t row, bool use);
/* Makes room for an absent row, which the caller writes there. */
char *gl_table_cache_add(gl_table_cache *cache, uint64_t row, bool use);

#endif
