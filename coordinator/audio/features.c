#include "coordinator/audio/features.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/vector_clones.h"
#include "coordinator/audio/spectrum.h"

static const double LEAST_DEVIATION = 1e-5;

enum { GROUP_SAMPLES = GL_SPECTRUM_FRAMES * GL_HOP, PENDING = 4 * GL_SPECTRUM_SPAN };

typedef struct {
    const gl_feature_options *options;
    gl_spectrum *spectrum;
    gl_features features; /* its frames come in whole groups until the end */
    size_t frame_room;
    double *sums, *squares; /* by bin */
    float last_sample;
    size_t pending_count;
    float pending[PENDING]; /* pre-emphasised, from the start of the next frame's window */
} extractor;

GL_WIDEST_VECTORS static void emphasise(const float *restrict samples, size_t count, float before,
                                        float factor, float *restrict out) {
    out[0] = samples[0] - factor * before;
    for (size_t i = 1; i < count; i++)
        out[i] = samples[i] - factor * samples[i - 1];
}

GL_WIDEST_VECTORS static void add_moments(const float *values, size_t frames, size_t bins,
                                          double *restrict sums, double *restrict squares) {
    for (size_t frame = 0; frame < frames; frame++, values += bins)
        for (size_t bin = 0; bin < bins; bin++) {
            sums[bin] += values[bin];
            squares[bin] += (double)values[bin] * values[bin];
        }
}

GL_WIDEST_VECTORS static void rescale(float *restrict values, size_t frames, size_t bins,
                                      const float *means, const float *scales) {
    for (size_t frame = 0; frame < frames; frame++, values += bins)
        for (size_t bin = 0; bin < bins; bin++)
            values[bin] = (values[bin] - means[bin]) * scales[bin];
}

/* Adds up to a group of frames. */
static gl_status add_frames(extractor *e, const float *samples, uint32_t count, gl_error *err) {
    gl_features *features = &e->features;
    size_t bins = e->options->bins;
    if (features->frames + GL_SPECTRUM_FRAMES > e->frame_room) {
        e->frame_room = GL_MAX(2 * e->frame_room, 1024);
        float *values = realloc(features->values, e->frame_room * bins * sizeof *values);
        if (!values)
            return gl_fail(err, GL_RESOURCE_EXHAUSTED, "there is no memory for more than %u s",
                           features->frames / (GL_SAMPLE_RATE / GL_HOP));
        features->values = values;
    }
    float *added = features->values + features->frames * bins;
    gl_spectrum_compute(e->spectrum, samples, added);
    add_moments(added, count, bins, e->sums, e->squares);
    features->frames += count;
    return GL_OK;
}

static gl_status take_samples(void *context, const float *samples, size_t count, gl_error *err) {
    extractor *e = context;
    e->features.samples += count;
    for (size_t taken; count > 0; samples += taken, count -= taken) {
        taken = GL_MIN(count, PENDING - e->pending_count);
        emphasise(samples, taken, e->last_sample, e->options->preemphasis,
                  e->pending + e->pending_count);
        e->last_sample = samples[taken - 1];
        e->pending_count += taken;
        size_t used = 0;
        for (; used + GL_SPECTRUM_SPAN <= e->pending_count; used += GROUP_SAMPLES)
            GL_TRY(add_frames(e, e->pending + used, GL_SPECTRUM_FRAMES, err));
        e->pending_count -= used;
        memmove(e->pending, e->pending + used, e->pending_count * sizeof *e->pending);
    }
    const gl_feature_options *options = e->options;
    size_t bytes = (size_t)e->features.frames * options->bins * sizeof(float);
    return options->go_on ? options->go_on(options->context, bytes, err) : GL_OK;
}

/* The last windows reach past the recording, into zeros. */
static gl_status add_last_frames(extractor *e, gl_error *err) {
    memset(e->pending + e->pending_count, 0, (PENDING - e->pending_count) * sizeof *e->pending);
    uint64_t frames = e->features.samples / GL_HOP;
    for (const float *samples = e->pending; e->features.frames < frames; samples += GROUP_SAMPLES)
        GL_TRY(
            add_frames(e, samples, GL_MIN(frames - e->features.frames, GL_SPECTRUM_FRAMES), err));
    return GL_OK;
}

/* Sums of floats are exact in doubles, so a constant bin, as in silence, becomes exactly 0. */
static void normalise(extractor *e) {
    size_t bins = e->options->bins;
    double frames = e->features.frames;
    float *means = gl_alloc(2 * bins, sizeof *means), *scales = means + bins;
    for (size_t bin = 0; bin < bins; bin++) {
        double mean = e->sums[bin] / frames;
        double variance = fmax(e->squares[bin] - mean * e->sums[bin], 0) / (frames - 1);
        means[bin] = (float)mean;
        scales[bin] = (float)(1 / (sqrt(variance) + LEAST_DEVIATION));
    }
    rescale(e->features.values, e->features.frames, bins, means, scales);
    free(means);
}

gl_status gl_features_compute(gl_text file, const gl_feature_options *options, gl_features *out,
                              gl_error *err) {
    extractor e = {.options = options,
                   .spectrum = gl_spectrum_create(options->bins),
                   .sums = gl_alloc(options->bins, sizeof *e.sums),
                   .squares = gl_alloc(options->bins, sizeof *e.squares),
                   .pending_count = GL_WINDOW / 2};
    gl_status status =
        gl_audio_decode(file, options->most_seconds, take_samples, &e, &e.features.times, err);
    if (status == GL_OK)
        status = add_last_frames(&e, err);
    *out = e.features;
    if (status == GL_OK && out->frames >= 2) {
        normalise(&e);
        out->values = gl_resize(out->values, (size_t)out->frames * options->bins, sizeof(float));
    } else {
        free(out->values);
        *out = status == GL_OK ? (gl_features){.samples = out->samples, .times = out->times}
                               : (gl_features){0};
    }
    free(e.spectrum);
    free(e.sums);
    free(e.squares);
    return status;
}
