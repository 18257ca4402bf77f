#include "kernels/subsample.h"

#include "base/memory.h"

/* A tile has two lists of strips: before and after the first pointwise convolution. */
typedef struct {
    gl_subsample_conv_op early, late;
    uint32_t middle_times, frames;
} tile;

/* Each of two buffers holds the image that has been subsampled by 4. n frames need 2n + 1 of its
 * times. */
static size_t buffer_bytes(const gl_subsampler *self, gl_dtype act) {
    size_t times = 2 * (size_t)self->tile_frames + GL_MOST_STRIPS;
    return GL_ROUND_UP(times * gl_subsampled_once(gl_subsampled_once(self->bins)) * self->channels *
                           gl_dtype_size(act),
                       256);
}

size_t gl_subsample_scratch_bytes(const gl_subsampler *self, gl_dtype act) {
    return 2 * buffer_bytes(self, act);
}

static void add_frames(tile *to, const gl_excerpt *from, uint32_t first, uint32_t count) {
    uint32_t times = gl_subsampled_once(gl_subsampled_once(from->length)),
             start = first ? 2 * first - 1 : 0;
    uint32_t needed = GL_MIN(2 * (first + count), times) - start;
    to->early.strips[to->early.strip_count++] =
        (gl_strip){from->feature_row, from->length, start, needed, to->middle_times};
    to->late.strips[to->late.strip_count++] =
        (gl_strip){(int64_t)to->middle_times - start, times, first, count, to->frames};
    to->middle_times += needed;
    to->frames += count;
}

static void convolve(gl_device *device, const gl_subsample_conv_op *strided,
                     const gl_separable *layer, void *out, uint32_t points) {
    device->subsample_conv(device, GL_STREAM_MAIN, strided);
    device->matmul(device, GL_STREAM_MAIN,
                   &(gl_matmul_op){.out = out,
                                   .in = strided->out,
                                   .matrix = layer->pointwise,
                                   .rows = points,
                                   .bias = layer->pointwise_bias,
                                   .activation = GL_RELU});
}

/* Empties the tile, and returns where the next one's frames go. */
static float *run_tile(gl_device *device, const gl_subsampler *self, tile *work, float *out) {
    void *filtered = work->early.out, *mixed = (void *)work->late.in;
    uint32_t bins = gl_subsampled(self->bins), frames = work->frames;
    convolve(device, &work->early, &self->separable[0], mixed,
             work->middle_times * work->late.bins);
    convolve(device, &work->late, &self->separable[1], mixed, frames * bins);
    device->flatten(device, GL_STREAM_MAIN,
                    &(gl_flatten_op){filtered, mixed, frames, bins, self->channels});
    device->matmul(device, GL_STREAM_MAIN,
                   &(gl_matmul_op){.out = out,
                                   .in = filtered,
                                   .matrix = self->linear,
                                   .rows = frames,
                                   .epilogue = GL_SCALE_F32,
                                   .add_scale = self->scale,
                                   .bias = self->linear_bias});
    work->early.strip_count = work->late.strip_count = work->middle_times = work->frames = 0;
    return out + (size_t)frames * self->linear->rows;
}

void gl_subsample(gl_device *device, const gl_subsampler *self, float *out, const float *features,
                  const gl_excerpt *excerpts, uint32_t count) {
    tile work = {.early = {.out = self->scratch,
                           .in = features,
                           .spread = self->spread,
                           .filters = self->separable[0].depthwise,
                           .bins = self->bins,
                           .channels = self->channels},
                 .late = {.out = self->scratch,
                          .in = (char *)self->scratch + buffer_bytes(self, device->dtype),
                          .filters = self->separable[1].depthwise,
                          .bins = gl_subsampled_once(gl_subsampled_once(self->bins)),
                          .channels = self->channels}};
    for (const gl_excerpt *from = excerpts; from < excerpts + count; from++)
        for (uint32_t done = 0; done < from->frames;) {
            uint32_t frames = GL_MIN(from->frames - done, self->tile_frames - work.frames);
            add_frames(&work, from, from->first_frame + done, frames);
            done += frames;
            if (work.frames == self->tile_frames || work.early.strip_count == GL_MOST_STRIPS)
                out = run_tile(device, self, &work, out);
        }
    if (work.frames)
        run_tile(device, self, &work, out);
}
