/* positions.h: each layer's projection of the offsets between frames. Those of near offsets are
 * made when a clip first needs them, and kept. A clip that sees further has its own made anew. */
#ifndef GL_MODEL_FAMILIES_PARAKEET_POSITIONS_H
#define GL_MODEL_FAMILIES_PARAKEET_POSITIONS_H
#include "model/families/parakeet/conformer.h"

enum { GL_KEPT_REACH = 1024 };

typedef struct {
    gl_device *device;
    uint32_t width;
    const float *frequencies;
    void *kept;    /* act [layers, 2 * GL_KEPT_REACH + 1, width] */
    uint32_t made; /* offsets nearer than this are there */
} gl_position_cache;

gl_position_cache gl_load_position_cache(gl_loader *loader, uint32_t width, uint32_t layers);

static inline bool gl_reach_is_kept(gl_reach reach) {
    return reach.past <= GL_KEPT_REACH && reach.future <= GL_KEPT_REACH;
}

/* Here and in gl_make_positions, `scratch` and `out` are act [2 * the longer side of the reach + 1,
 * width]. */
void gl_extend_positions(gl_position_cache *cache, const gl_conformer *blocks, uint32_t layers,
                         gl_reach reach, void *scratch);
gl_positions gl_kept_positions(const gl_position_cache *cache, uint32_t layer);
gl_positions gl_make_positions(const gl_position_cache *cache, const gl_conformer *block,
                               gl_reach reach, void *scratch, void *out);

#endif
