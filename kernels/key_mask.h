/* key_mask.h: which frames of its own clip a frame of speech attends to. */
#ifndef GL_KERNELS_KEY_MASK_H
#define GL_KERNELS_KEY_MASK_H
#include "base/dtype.h"

typedef enum {
    GL_MASK_FULL,
    GL_MASK_LOCAL,   /* query i sees keys i - left to i + right */
    GL_MASK_CHUNKED, /* all of its own chunk of right + 1, and left / (right + 1) before that */
} gl_mask_kind;

/* `left` and `right` are below 2^31, and may exceed the clip. */
typedef struct {
    gl_mask_kind kind;
    uint32_t left, right;
} gl_key_mask;

/* The offset of a visible key, query minus key, lies from -future to past. */
typedef struct {
    uint32_t past, future;
} gl_reach;

/* Returns how far a frame can see in a clip of `frames`, which is at least 1. */
GL_INLINE gl_reach gl_mask_reach(gl_key_mask mask, uint32_t frames) {
    uint32_t last = frames - 1, chunk = mask.right + 1;
    if (mask.kind == GL_MASK_FULL)
        return (gl_reach){last, last};
    uint32_t past = mask.kind == GL_MASK_LOCAL ? mask.left : mask.left / chunk * chunk + mask.right;
    return (gl_reach){past < last ? past : last, mask.right < last ? mask.right : last};
}

#endif
