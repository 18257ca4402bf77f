/* memory.h: allocation for bookkeeping, and size arithmetic.
 * These end the process when memory runs out. Weights and caches use calls that report it. */
#ifndef GL_BASE_MEMORY_H
#define GL_BASE_MEMORY_H
#include <stddef.h>

#define GL_COUNT(array) (sizeof(array) / sizeof *(array))
#define GL_MIN(a, b) ((a) < (b) ? (a) : (b))
#define GL_MAX(a, b) ((a) > (b) ? (a) : (b))
#define GL_CEIL_DIV(a, b) (((a) + (b)-1) / (b))
#define GL_ROUND_UP(a, b) (GL_CEIL_DIV(a, b) * (b))

/* None of these returns NULL, and each result is released with free. Only gl_alloc zeroes. */
void *gl_alloc(size_t count, size_t size) __attribute__((returns_nonnull));
void *gl_resize(void *items, size_t count, size_t size) __attribute__((returns_nonnull));
/* Makes room for item `count` of an array that only this has sized, starting from NULL. */
void *gl_make_room(void *items, size_t count, size_t size) __attribute__((returns_nonnull));
void *gl_duplicate(const void *items, size_t count, size_t size) __attribute__((returns_nonnull));
char *gl_format(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));

#endif
