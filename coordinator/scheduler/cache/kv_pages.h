/* kv_pages.h: who holds each KV page of one lane, and which prefixes the pages can supply again.
 * Invariant: every page is used (held by a sequence), cached (kept for its prefix) or free. */
#ifndef GL_COORDINATOR_SCHEDULER_CACHE_KV_PAGES_H
#define GL_COORDINATOR_SCHEDULER_CACHE_KV_PAGES_H
#include <stdbool.h>
#include <stdint.h>

/* Names a run of whole pages of tokens from position 0. A name is never given to another run. */
typedef uint64_t gl_prefix;
enum { GL_NO_PREFIX = 0, GL_NO_PAGE = -1 };

/* Returns the name of the empty run. Each LoRA has its own in each cache scope, so no two of those
 * share a longer run. Longer runs are numbered from 1, and never reach the top bit. */
static inline gl_prefix gl_empty_prefix(uint64_t scope, uint32_t lora) {
    return (scope + lora) | UINT64_C(1) << 63;
}

typedef struct gl_kv_pages gl_kv_pages;
typedef struct {
    uint32_t used, cached, free;
} gl_page_counts;

gl_kv_pages *gl_kv_pages_create(uint32_t count);
void gl_kv_pages_destroy(gl_kv_pages *pool);
gl_page_counts gl_kv_pages_count(const gl_kv_pages *pool);

/* Holds a page to write: a free one, else the cached one unused for longest, else GL_NO_PAGE. */
int32_t gl_kv_pages_take(gl_kv_pages *pool);
/* Adds a holder to a page that gl_kv_pages_find gave. */
void gl_kv_pages_share(gl_kv_pages *pool, int32_t page);
void gl_kv_pages_release(gl_kv_pages *pool, int32_t page);
bool gl_kv_pages_is_used(const gl_kv_pages *pool, int32_t page);
/* Makes a cached page the last that gl_kv_pages_take would give. */
void gl_kv_pages_touch(gl_kv_pages *pool, int32_t page);
/* Frees a cached page. */
void gl_kv_pages_forget(gl_kv_pages *pool, int32_t page);

/* Finds the page for the GL_PAGE_TOKENS `tokens` that follow *prefix, and extends *prefix by
 * them. Otherwise gives GL_NO_PAGE. Tokens are compared, so a clash of hashes does no harm. */
int32_t gl_kv_pages_find(const gl_kv_pages *pool, gl_prefix *prefix, const int32_t *tokens);
/* Puts a held page in the prefix cache, unless that has one for these tokens already. Either way it
 * extends *prefix. */
void gl_kv_pages_publish(gl_kv_pages *pool, int32_t page, gl_prefix *prefix, const int32_t *tokens);

#endif
