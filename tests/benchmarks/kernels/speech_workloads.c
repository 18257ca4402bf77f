/* Activations are as warm as the operation before leaves them, so only weights rotate. */
#include "tests/benchmarks/kernels/speech_workloads.h"

#include "base/memory.h"
#include "kernels/subsample.h"

#define QUEUE(name)                                                                                \
    static void queue_##name(gl_device *device, void *op, uint32_t set) {                          \
        (void)set;                                                                                 \
        device->name(device, GL_STREAM_MAIN, op);                                                  \
    }
QUEUE(relative_attend)
QUEUE(glu_convolve)
QUEUE(layer_norm)
QUEUE(best_token)

static uint32_t width_of(const speech_shape *m) {
    return m->heads * m->head_dim;
}

static void open_for(stopwatch *w, const speech_shape *m, gl_clip_span clip, double set_bytes) {
    gl_work_limits limits = {.rows = clip.rows, .cols = m->ffn_width, .glu_taps = m->taps};
    limits.relative_head_dim = m->head_dim;
    stopwatch_open(w, limits, set_bytes);
}

timing time_relative_attend(stopwatch *w, const speech_shape *m, gl_clip_span clip) {
    size_t width = width_of(m), count = clip.rows * width;
    gl_reach reach = gl_mask_reach(clip.mask, clip.rows);
    size_t positions = (reach.past + 1 + reach.future) * width;
    double pairs = 0, bytes = ACT_BYTES * (double)(4 * count + positions);
    gl_key_window window = gl_window_of(clip);
    for (uint32_t i = 0; i < clip.rows; i++)
        pairs += gl_end_key(window, i, clip.rows) - gl_first_key(window, i);
    /* Each pair costs about as much time as this many bytes would. */
    open_for(w, m, clip, bytes + pairs * (double)width);
    gl_relative_attend_op op = {.heads = m->heads,
                                .head_dim = m->head_dim,
                                .zero_row = reach.past,
                                .scale = 0.1F,
                                .clips = &clip,
                                .clip_count = 1};
    op.out = stopwatch_random(w, GL_BF16, count);
    op.qkv = stopwatch_random(w, GL_BF16, 3 * count);
    op.positions = stopwatch_random(w, GL_BF16, positions);
    op.content_bias = stopwatch_random(w, GL_F32, width);
    op.position_bias = stopwatch_random(w, GL_F32, width);
    return (timing){stopwatch_time(w, queue_relative_attend, NULL, &op), bytes,
                    6 * pairs * (double)width};
}

timing time_glu_convolve(stopwatch *w, const speech_shape *m, gl_clip_span clip) {
    size_t count = (size_t)clip.rows * width_of(m);
    double bytes = 3 * ACT_BYTES * (double)count;
    open_for(w, m, clip, bytes);
    gl_glu_convolve_op op = {
        .width = width_of(m), .taps = m->taps, .clips = &clip, .clip_count = 1};
    op.out = stopwatch_random(w, GL_BF16, count);
    op.in = stopwatch_random(w, GL_BF16, 2 * count);
    op.weights = stopwatch_random(w, GL_F32, (size_t)m->taps * op.width);
    op.bias = stopwatch_random(w, GL_F32, op.width);
    return (timing){stopwatch_time(w, queue_glu_convolve, NULL, &op), bytes,
                    2.0 * m->taps * (double)count};
}

timing time_layer_norm(stopwatch *w, const speech_shape *m, gl_clip_span clip) {
    size_t count = (size_t)clip.rows * width_of(m);
    double bytes = (F32_BYTES + ACT_BYTES) * (double)count;
    open_for(w, m, clip, bytes);
    gl_layer_norm_op op = {.rows = clip.rows, .width = width_of(m), .eps = 1e-5F};
    op.out = stopwatch_random(w, GL_BF16, count);
    op.x = stopwatch_random(w, GL_F32, count);
    op.weight = stopwatch_random(w, GL_F32, op.width);
    op.bias = stopwatch_random(w, GL_F32, op.width);
    return (timing){stopwatch_time(w, queue_layer_norm, NULL, &op), bytes, 0};
}

typedef struct {
    gl_matmul_op up, down;
    gl_matrix matrices[MAX_SETS][2];
} feed_forward;

static void queue_feed_forward(gl_device *device, void *context, uint32_t set) {
    feed_forward *f = context;
    f->up.matrix = &f->matrices[set][0];
    f->down.matrix = &f->matrices[set][1];
    device->matmul(device, GL_STREAM_MAIN, &f->up);
    device->matmul(device, GL_STREAM_MAIN, &f->down);
}

static gl_matrix random_matrix(stopwatch *w, uint32_t rows, uint32_t cols) {
    return stopwatch_matrix(w, (gl_matrix){1, rows, cols, .dtype = w->weights});
}

timing time_feed_forward(stopwatch *w, const speech_shape *m, gl_clip_span clip) {
    size_t count = (size_t)clip.rows * width_of(m);
    double weights = 2.0 * width_of(m) * m->ffn_width;
    double bytes = weights * (double)gl_dtype_size(w->weights);
    open_for(w, m, clip, bytes);
    feed_forward f = {.up = {.rows = clip.rows, .activation = GL_SILU},
                      .down = {.rows = clip.rows, .epilogue = GL_ADD_F32, .add_scale = 0.5F}};
    f.up.in = stopwatch_random(w, GL_BF16, count);
    f.down.in = f.up.out = stopwatch_random(w, GL_BF16, (size_t)clip.rows * m->ffn_width);
    f.down.out = stopwatch_random(w, GL_F32, count);
    f.down.bias = f.up.bias = stopwatch_random(w, GL_F32, GL_MAX(m->ffn_width, width_of(m)));
    for (uint32_t set = 0; set < w->sets; set++) {
        f.matrices[set][0] = random_matrix(w, m->ffn_width, width_of(m));
        f.matrices[set][1] = random_matrix(w, width_of(m), m->ffn_width);
    }
    return (timing){stopwatch_time(w, queue_feed_forward, NULL, &f), bytes,
                    2 * weights * clip.rows};
}

typedef struct {
    gl_subsampler layers;
    gl_excerpt excerpt;
    float *features, *out;
} subsampling;

static void queue_subsample(gl_device *device, void *context, uint32_t set) {
    (void)set;
    subsampling *s = context;
    gl_subsample(device, &s->layers, s->out, s->features, &s->excerpt, 1);
}

timing time_subsample(stopwatch *w, const speech_shape *m, gl_clip_span clip) {
    uint32_t channels = m->channels, cols = channels * gl_subsampled(m->bins);
    /* Each strided convolution leaves a quarter of the points. */
    double flops = 2.0 * clip.rows * cols * ((16 + 4 + 1) * 9 + (4 + 1) * channels + width_of(m));
    open_for(w, m, clip, flops / 10);
    gl_matrix pointwise = random_matrix(w, channels, channels);
    gl_matrix linear = random_matrix(w, width_of(m), cols);
    const float *weights = stopwatch_random(w, GL_F32, GL_MAX(9 * channels, width_of(m)));
    gl_separable separable = {{weights, weights}, &pointwise, weights};
    subsampling s = {.layers = {m->bins,
                                channels,
                                gl_subsample_tile_frames(w->options.kind),
                                separable.depthwise,
                                {separable, separable},
                                &linear,
                                weights,
                                .scale = 1},
                     .excerpt = {.length = 8 * clip.rows, .frames = clip.rows}};
    s.layers.scratch =
        stopwatch_random(w, GL_BF16, gl_subsample_scratch_bytes(&s.layers, GL_BF16) / 2);
    s.features = stopwatch_random(w, GL_F32, (size_t)s.excerpt.length * m->bins);
    s.out = stopwatch_random(w, GL_F32, (size_t)clip.rows * width_of(m));
    return (timing){stopwatch_time(w, queue_subsample, NULL, &s),
                    F32_BYTES * clip.rows * (8 * m->bins + width_of(m)), flops};
}

timing time_best_token(stopwatch *w, const speech_shape *m, gl_clip_span clip) {
    size_t count = (size_t)clip.rows * m->vocab;
    open_for(w, m, clip, F32_BYTES * (double)count);
    gl_best_token_op op = {.rows = clip.rows, .vocab = m->vocab};
    op.best = stopwatch_random(w, GL_F32, 2 * (size_t)clip.rows);
    op.logits = stopwatch_random(w, GL_F32, count);
    return (timing){stopwatch_time(w, queue_best_token, NULL, &op), F32_BYTES * (double)count, 0};
}
