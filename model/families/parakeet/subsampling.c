#include "model/families/parakeet/subsampling.h"

#include <math.h>

#include "base/memory.h"

#define MODULE "encoder.subsampling."

enum { FILTER_SIZE = 9 };

/* `points` is how often one frame applies the filters, which the count of flops needs. */
static gl_filters load_filters(gl_loader *loader, uint32_t number, uint32_t channels,
                               uint32_t points) {
    gl_tensor weight =
        gl_linear_tensor(channels, FILTER_SIZE, 1.4, MODULE "layers.%u.weight", number);
    weight.filter = true;
    weight = gl_stored_as(weight, 4, (uint32_t[]){channels, 1, 3, 3});
    gl_filters filters = {.weights = gl_load_mapped(loader, weight, NULL, true)};
    filters.bias = gl_load_vector(loader, gl_bias_of(&weight, channels), 1);
    loader->flops += 2.0 * FILTER_SIZE * channels * points;
    return filters;
}

static gl_separable load_separable(gl_loader *loader, gl_affine *pointwise, uint32_t number,
                                   uint32_t channels, uint32_t points) {
    gl_filters depthwise = load_filters(loader, number, channels, points);
    gl_tensor_name name = gl_name(MODULE "layers.%u", number + 1);
    *pointwise =
        gl_load_unquantized_affine(loader, gl_module_weight(name.text, channels, channels, 2));
    loader->flops += 2.0 * channels * channels * (points - 1);
    return (gl_separable){depthwise, &pointwise->matrix, pointwise->bias};
}

void gl_load_subsampling(gl_subsampling *self, gl_loader *loader, const gl_parakeet_config *config,
                         uint32_t rows) {
    uint32_t bins = config->speech.mel_bins, channels = config->channels;
    gl_subsampler *subsampler = &self->subsampler;
    /* Without a device the loader only counts, and assumes the GPU's larger tile. */
    gl_device_kind kind = loader->device ? loader->device->kind : GL_DEVICE_CUDA;
    *subsampler = (gl_subsampler){.bins = bins,
                                  .channels = channels,
                                  .tile_frames = GL_MIN(gl_subsample_tile_frames(kind), rows + 1),
                                  .scale = config->scale_input ? sqrtf((float)config->width) : 1};
    subsampler->spread = load_filters(loader, 0, channels, 4 * gl_subsampled_once(bins));
    subsampler->separable[0] = load_separable(loader, &self->pointwise[0], 2, channels,
                                              2 * gl_subsampled_once(gl_subsampled_once(bins)));
    subsampler->separable[1] =
        load_separable(loader, &self->pointwise[1], 5, channels, gl_subsampled(bins));
    self->linear =
        gl_load_unquantized_affine(loader, gl_module_weight(MODULE "linear", config->width,
                                                            channels * gl_subsampled(bins), 0));
    subsampler->linear = &self->linear.matrix;
    subsampler->linear_bias = self->linear.bias;
    subsampler->scratch =
        gl_load_buffer(loader, 1, gl_subsample_scratch_bytes(subsampler, loader->act));

    size_t frame_bytes = sizeof(float) * GL_SUBSAMPLING * bins;
    self->rows = rows;
    self->pinned = gl_load_pinned(loader, rows + 1, frame_bytes);
    self->uploaded = gl_load_buffer(loader, rows + 1, frame_bytes);
}

/* A stretch is some frames of one part. `given` is the range of mel frames in `features`. */
typedef struct {
    gl_clip_part part;
    gl_frame_range frames, given;
    const float *features;
} stretch;

static void subsample(const gl_subsampling *self, gl_device *device, float *out,
                      const stretch *stretches, uint32_t count) {
    gl_excerpt excerpts[GL_MAX_CLIPS];
    size_t row = 0, bins = self->subsampler.bins;
    for (uint32_t i = 0; i < count; i++) {
        const stretch *from = &stretches[i];
        gl_frame_range mel = gl_mel_frames_for(from->part, from->frames);
        memcpy(self->pinned + row * bins, from->features + (mel.first - from->given.first) * bins,
               mel.count * bins * sizeof(float));
        excerpts[i] = (gl_excerpt){(int64_t)row - mel.first, from->part.mel_frames,
                                   from->frames.first, from->frames.count};
        row += mel.count;
    }
    device->upload(device, GL_STREAM_MAIN, self->uploaded, self->pinned,
                   row * bins * sizeof(float));
    gl_subsample(device, &self->subsampler, out, self->uploaded, excerpts, count);
}

gl_status gl_run_subsampling(const gl_subsampling *self, const gl_speech_pass *pass,
                             const gl_speech_info *speech, float *x, gl_error *err) {
    stretch stretches[GL_MAX_CLIPS] = {0};
    for (uint32_t i = 0; i < pass->count; i++) {
        gl_clip_part part = pass->parts[i];
        gl_frame_range frames = gl_frames_after(speech, part, 0);
        stretches[i] = (stretch){part, frames, gl_mel_frames_for(part, frames), pass->features[i]};
    }
    /* A clip that is longer than the buffers is alone in its step, and passes through in turns. */
    for (gl_frame_range *left = &stretches->frames; left->count > self->rows;) {
        stretch turn = *stretches;
        turn.frames.count = self->rows;
        subsample(self, pass->device, x, &turn, 1);
        GL_TRY(pass->links->finish(pass->links, GL_STREAM_MAIN, err));
        *left = (gl_frame_range){left->first + self->rows, left->count - self->rows};
        x += (size_t)self->rows * self->linear.matrix.rows;
    }
    if (stretches->frames.count > 0)
        subsample(self, pass->device, x, stretches, pass->count);
    return GL_OK;
}
