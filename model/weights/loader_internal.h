/* loader_internal.h: what the loader's two files share. */
#ifndef GL_MODEL_WEIGHTS_LOADER_INTERNAL_H
#define GL_MODEL_WEIGHTS_LOADER_INTERNAL_H
#include "model/weights/loader.h"

enum {
    /* Stays in a core's cache between being read and being converted or packed. */
    GL_PIECE_BYTES = 64 << 10,
    /* Spans several huge pages, so that two threads seldom fault in the same one. */
    GL_STRETCH_BYTES = 8 << 20,
};

static inline bool gl_loading(const gl_loader *loader) {
    return loader->device && gl_loader_ok(loader);
}

/* Counts the bytes in `tally`. NULL unless loading. */
void *gl_loader_allocate(gl_loader *loader, size_t bytes, uint64_t *tally);

/* Reads items [first, first + count) of a job. */
typedef gl_status gl_read_range_fn(const void *job, size_t first, size_t count, gl_error *err);
/* Shares `count` items among the loader's threads, `piece` at a time. Returns whether all were
 * read.
 */
bool gl_loader_read(gl_loader *loader, size_t count, size_t piece, gl_read_range_fn *read,
                    const void *job);

#endif
