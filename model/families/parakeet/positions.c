#include "model/families/parakeet/positions.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"

enum { KEPT_ROWS = 2 * GL_KEPT_REACH + 1 };

gl_position_cache gl_load_position_cache(gl_loader *loader, uint32_t width, uint32_t layers) {
    float *frequencies = gl_alloc(width / 2, sizeof *frequencies);
    for (uint32_t i = 0; i < width / 2; i++)
        frequencies[i] = 1 / powf(10000, (float)(2 * i) / (float)width);
    gl_position_cache cache = {loader->device, .width = width};
    cache.frequencies = gl_load_constants(loader, frequencies, width / 2);
    cache.kept =
        gl_load_buffer(loader, (size_t)layers * KEPT_ROWS, width * gl_dtype_size(loader->act));
    free(frequencies);
    return cache;
}

static void *row_of(const gl_position_cache *cache, const void *rows, size_t row) {
    return gl_row_of(rows, row, cache->width * gl_dtype_size(cache->device->dtype));
}

static uint32_t write_sinusoids(const gl_position_cache *cache, gl_reach reach, void *out) {
    uint32_t rows = reach.past + 1 + reach.future;
    cache->device->sinusoids(
        cache->device, GL_STREAM_MAIN,
        &(gl_sinusoids_op){out, cache->frequencies, rows, cache->width, reach.past});
    return rows;
}

static void project(const gl_position_cache *cache, const gl_conformer *block, void *out,
                    const void *in, uint32_t rows) {
    cache->device->matmul(
        cache->device, GL_STREAM_MAIN,
        &(gl_matmul_op){.out = out, .in = in, .matrix = &block->relative_keys, .rows = rows});
}

gl_positions gl_kept_positions(const gl_position_cache *cache, uint32_t layer) {
    return (gl_positions){row_of(cache, cache->kept, (size_t)layer * KEPT_ROWS), GL_KEPT_REACH};
}

void gl_extend_positions(gl_position_cache *cache, const gl_conformer *blocks, uint32_t layers,
                         gl_reach reach, void *scratch) {
    uint32_t furthest = GL_MAX(reach.past, reach.future);
    if (furthest < cache->made)
        return;
    uint32_t rows = write_sinusoids(cache, (gl_reach){furthest, furthest}, scratch);
    uint32_t added = furthest + 1 - cache->made; /* at each end */
    for (uint32_t i = 0; i < layers; i++) {
        void *kept = row_of(cache, gl_kept_positions(cache, i).rows, GL_KEPT_REACH - furthest);
        project(cache, &blocks[i], kept, scratch, added);
        project(cache, &blocks[i], row_of(cache, kept, rows - added),
                row_of(cache, scratch, rows - added), added);
    }
    cache->made = furthest + 1;
}

gl_positions gl_make_positions(const gl_position_cache *cache, const gl_conformer *block,
                               gl_reach reach, void *scratch, void *out) {
    project(cache, block, out, scratch, write_sinusoids(cache, reach, scratch));
    return (gl_positions){out, reach.past};
}
