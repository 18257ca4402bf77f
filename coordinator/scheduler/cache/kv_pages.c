#include "coordinator/scheduler/cache/kv_pages.h"

#include <assert.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/memory.h"
#include "base/random.h"
#include "kernels/ops.h"

typedef struct page_entry {
    uint32_t holders;
    gl_prefix before, name; /* `name` is GL_NO_PREFIX unless the page is published */
    int32_t tokens[GL_PAGE_TOKENS];
    TAILQ_ENTRY(page_entry) idle;
    LIST_ENTRY(page_entry) in_bucket;
} page_entry;

LIST_HEAD(bucket, page_entry);

struct gl_kv_pages {
    page_entry *entries;
    struct bucket *buckets; /* the published pages; as many buckets as pages */
    uint32_t count;
    gl_page_counts counts;
    TAILQ_HEAD(, page_entry) idle; /* free pages, then cached ones from the oldest */
    gl_prefix last_name;
};

gl_kv_pages *gl_kv_pages_create(uint32_t count) {
    gl_kv_pages *pool = gl_alloc(1, sizeof *pool);
    pool->entries = gl_alloc(count, sizeof *pool->entries);
    pool->buckets = gl_alloc(count, sizeof *pool->buckets);
    pool->count = pool->counts.free = count;
    TAILQ_INIT(&pool->idle);
    for (uint32_t i = 0; i < count; i++)
        TAILQ_INSERT_TAIL(&pool->idle, &pool->entries[i], idle);
    return pool;
}

void gl_kv_pages_destroy(gl_kv_pages *pool) {
    free(pool->entries);
    free(pool->buckets);
    free(pool);
}

gl_page_counts gl_kv_pages_count(const gl_kv_pages *pool) {
    return pool->counts;
}

bool gl_kv_pages_is_used(const gl_kv_pages *pool, int32_t page) {
    return pool->entries[page].holders > 0;
}

void gl_kv_pages_share(gl_kv_pages *pool, int32_t page) {
    page_entry *entry = &pool->entries[page];
    if (entry->holders++ > 0)
        return;
    TAILQ_REMOVE(&pool->idle, entry, idle);
    pool->counts.used++;
    if (entry->name == GL_NO_PREFIX)
        pool->counts.free--;
    else
        pool->counts.cached--;
}

static void hold_to_write(gl_kv_pages *pool, int32_t page) {
    page_entry *entry = &pool->entries[page];
    gl_kv_pages_share(pool, page);
    if (entry->name != GL_NO_PREFIX)
        LIST_REMOVE(entry, in_bucket);
    entry->name = GL_NO_PREFIX;
}

int32_t gl_kv_pages_take(gl_kv_pages *pool) {
    page_entry *entry = TAILQ_FIRST(&pool->idle);
    if (!entry)
        return GL_NO_PAGE;
    int32_t page = (int32_t)(entry - pool->entries);
    hold_to_write(pool, page);
    return page;
}

void gl_kv_pages_release(gl_kv_pages *pool, int32_t page) {
    page_entry *entry = &pool->entries[page];
    assert(entry->holders > 0);
    if (--entry->holders > 0)
        return;
    pool->counts.used--;
    if (entry->name == GL_NO_PREFIX) {
        TAILQ_INSERT_HEAD(&pool->idle, entry, idle);
        pool->counts.free++;
    } else {
        TAILQ_INSERT_TAIL(&pool->idle, entry, idle);
        pool->counts.cached++;
    }
}

void gl_kv_pages_touch(gl_kv_pages *pool, int32_t page) {
    gl_kv_pages_share(pool, page);
    gl_kv_pages_release(pool, page);
}

void gl_kv_pages_forget(gl_kv_pages *pool, int32_t page) {
    hold_to_write(pool, page);
    gl_kv_pages_release(pool, page);
}

static struct bucket *bucket_of(const gl_kv_pages *pool, gl_prefix before, const int32_t *tokens) {
    uint64_t hash = gl_mix(before);
    for (int i = 0; i < GL_PAGE_TOKENS; i++)
        hash = gl_mix(hash + (uint32_t)tokens[i] + 1);
    return &pool->buckets[hash % pool->count];
}

int32_t gl_kv_pages_find(const gl_kv_pages *pool, gl_prefix *prefix, const int32_t *tokens) {
    const page_entry *entry;
    LIST_FOREACH(entry, bucket_of(pool, *prefix, tokens), in_bucket)
    if (entry->before == *prefix && memcmp(entry->tokens, tokens, sizeof entry->tokens) == 0) {
        *prefix = entry->name;
        return (int32_t)(entry - pool->entries);
    }
    return GL_NO_PAGE;
}

void gl_kv_pages_publish(gl_kv_pages *pool, int32_t page, gl_prefix *prefix,
                         const int32_t *tokens) {
    page_entry *entry = &pool->entries[page];
    assert(entry->holders == 1 && entry->name == GL_NO_PREFIX);
    int32_t twin = gl_kv_pages_find(pool, prefix, tokens);
    if (twin != GL_NO_PAGE) {
        gl_kv_pages_touch(pool, twin); /* the pages that follow are found only through it */
        return;
    }
    struct bucket *bucket = bucket_of(pool, *prefix, tokens);
    entry->before = *prefix;
    entry->name = *prefix = ++pool->last_name;
    memcpy(entry->tokens, tokens, sizeof entry->tokens);
    LIST_INSERT_HEAD(bucket, entry, in_bucket);
}
