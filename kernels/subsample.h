/* subsample.h: turns log-mel features into encoder frames, eight to one, on any device.
 * It works in tiles of time, so its memory does not depend on how long the clips are. */
#ifndef GL_KERNELS_SUBSAMPLE_H
#define GL_KERNELS_SUBSAMPLE_H
#include "kernels/device.h"

/* A separable convolution is a depthwise one, then a pointwise one and a ReLU. */
typedef struct {
    gl_filters depthwise;
    const gl_matrix *pointwise; /* host; [channels, channels] */
    const float *pointwise_bias;
} gl_separable;

typedef struct {
    uint32_t bins, channels;
    uint32_t tile_frames; /* at least 1; it does not change a deterministic device's bits */
    gl_filters spread;    /* from one channel to all */
    gl_separable separable[2];
    const gl_matrix *linear; /* host; a column is channel * gl_subsampled(bins) + bin */
    const float *linear_bias;
    float scale;   /* of the result */
    void *scratch; /* gl_subsample_scratch_bytes on the device, free between calls */
} gl_subsampler;

static inline uint32_t gl_subsampled(uint32_t length) {
    return gl_subsampled_once(gl_subsampled_once(gl_subsampled_once(length)));
}

/* A tile is large enough to keep the device busy, and on a CPU small enough for its caches. */
static inline uint32_t gl_subsample_tile_frames(gl_device_kind kind) {
    return kind == GL_DEVICE_CUDA ? 2048 : 96;
}

/* This reads only bins, channels and tile_frames, so it can be called before the rest is loaded. */
size_t gl_subsample_scratch_bytes(const gl_subsampler *, gl_dtype act);

/* An excerpt is some of the gl_subsampled(length) frames of a clip, whose feature i is in row
 * feature_row + i. Frame t reads only the features 8t - 7 to 8t + 7, so feature_row may be
 * negative. */
typedef struct {
    int64_t feature_row;
    uint32_t length, first_frame, frames;
} gl_excerpt;

/* Queues the work on MAIN. `features` is f32 [rows, bins]. `out` is f32, and gets the frames of
 * one excerpt after another. The excerpts are on the host. */
void gl_subsample(gl_device *, const gl_subsampler *, float *out, const float *features,
                  const gl_excerpt *excerpts, uint32_t count);

#endif
