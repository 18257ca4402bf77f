/* ranges.h: which of a matrix's rows, or of a vector's values, a worker holds. */
#ifndef GL_MODEL_WEIGHTS_RANGES_H
#define GL_MODEL_WEIGHTS_RANGES_H
#include <stddef.h>
#include <stdint.h>

enum { GL_MAX_RANGES = 6 };

typedef struct {
    uint32_t first, count;
} gl_range;

/* Ranges rise and do not overlap, and any may be empty. What they pick is held end to end. */
typedef struct {
    gl_range at[GL_MAX_RANGES];
} gl_ranges;

static inline gl_ranges gl_one_range(gl_range range) {
    return (gl_ranges){{range}};
}

static inline gl_ranges gl_all_of(uint64_t count) {
    return gl_one_range((gl_range){0, (uint32_t)count});
}

/* Returns the rows of some heads, where each has `rows` and head 0's start at `start`. */
static inline gl_range gl_rows_of_heads(gl_range heads, uint32_t rows, uint32_t start) {
    return (gl_range){start + heads.first * rows, heads.count * rows};
}

static inline uint32_t gl_picked_count(const gl_ranges *ranges) {
    uint32_t count = 0;
    for (size_t i = 0; i < GL_MAX_RANGES; i++)
        count += ranges->at[i].count;
    return count;
}

/* Returns the place in the whole of the item that is held at `index`. */
static inline size_t gl_picked(const gl_ranges *ranges, size_t index) {
    const gl_range *range = ranges->at;
    for (; index >= range->count; range++)
        index -= range->count;
    return range->first + index;
}

#endif
