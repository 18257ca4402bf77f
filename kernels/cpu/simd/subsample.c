/* subsample.c: the strided convolutions that subsample speech. A lane is a channel. */
#include "kernels/cpu/simd/rows.h"

enum {
    TAPS = 9,
    /* Two strided convolutions in a row read 7 times of the features, and 4n + 3 bins for n
     * outputs. */
    PATCH_TIMES = 7,
    PATCH_OUTPUTS = 32,
    PATCH_BINS = 4 * PATCH_OUTPUTS + 3,
};

/* A row of the output is one time, with all its bins and channels. */
typedef struct {
    const gl_subsample_conv_op *op;
    const gl_strip *strip;
    gl_dtype act;
    int64_t time;
    size_t bins;
    void *out;
} out_row;

typedef struct {
    vec weights[TAPS], bias;
} filter;

INLINE filter load_filter(gl_filters from, size_t channel, size_t channels) {
    filter loaded = {.bias = vec_read(from.bias, GL_F32, channel, channels)};
    for (size_t tap = 0; tap < TAPS; tap++)
        loaded.weights[tap] = vec_read(from.weights + tap * channels, GL_F32, channel, channels);
    return loaded;
}

INLINE bool is_within(int64_t index, int64_t count) {
    return index >= 0 && index < count;
}

static void subsample_channels(const out_row *row) {
    const gl_subsample_conv_op *op = row->op;
    size_t channels = op->channels;
    for (int64_t bin = 0; bin < (int64_t)row->bins; bin++) {
        const void *pixels[TAPS];
        const float *weights[TAPS];
        size_t taps = 0;
        for (int64_t tap = 0; tap < TAPS; tap++) {
            int64_t time = 2 * row->time + tap / 3 - 1, in_bin = 2 * bin + tap % 3 - 1;
            if (!is_within(time, row->strip->in_times) || !is_within(in_bin, op->bins))
                continue;
            size_t pixel = (row->strip->in_row + time) * op->bins + in_bin;
            pixels[taps] = element_at(op->in, row->act, pixel * channels);
            weights[taps++] = op->filters.weights + tap * channels;
        }
        for (size_t c = 0; c < channels; c += LANES) {
            vec sum = vec_read(op->filters.bias, GL_F32, c, channels);
            for (size_t i = 0; i < taps; i++)
                sum = vec_fma(vec_read(weights[i], GL_F32, c, channels),
                              vec_read(pixels[i], row->act, c, channels), sum);
            vec_write(element_at(row->out, row->act, bin * channels), row->act, c, channels, sum);
        }
    }
}

/* A patch is the features under some outputs, with zeros around the clip. */
typedef struct {
    float at[PATCH_TIMES][PATCH_BINS];
    int64_t first_output, outputs;
} patch;

static void fill_patch(patch *p, const out_row *row) {
    int64_t bins = row->op->bins, start = 4 * p->first_output - 3;
    int64_t first = GL_MAX(start, 0), end = GL_MIN(start + PATCH_BINS, bins);
    memset(p->at, 0, sizeof p->at);
    for (int64_t r = 0; r < PATCH_TIMES; r++) {
        int64_t time = 4 * row->time - 3 + r;
        if (is_within(time, row->strip->in_times))
            memcpy(&p->at[r][first - start],
                   (const float *)row->op->in + (row->strip->in_row + time) * bins + first,
                   (end - first) * sizeof(float));
    }
}

/* Computes three times of the patch's `column`th bin, in the image between the two convolutions.
 * That image has its own border of zeros. */
INLINE void spread_column(vec out[3], const patch *p, const out_row *row, const filter *spread,
                          int64_t column) {
    bool inside = is_within(2 * p->first_output - 1 + column, gl_subsampled_once(row->op->bins));
#pragma GCC unroll 3
    for (int64_t a = 0; a < 3; a++) {
        vec sum = spread->bias;
#pragma GCC unroll 9
        for (int64_t tap = 0; tap < TAPS; tap++)
            sum = vec_fma(spread->weights[tap],
                          vec_of(p->at[2 * a + tap / 3][2 * column + tap % 3]), sum);
        bool kept =
            inside && is_within(2 * row->time - 1 + a, gl_subsampled_once(row->strip->in_times));
        out[a] = kept ? vec_relu(sum) : vec_of(0);
    }
}

static void subsample_patch(const patch *p, const out_row *row, size_t channel) {
    size_t channels = row->op->channels;
    filter spread = load_filter(row->op->spread, channel, channels);
    filter second = load_filter(row->op->filters, channel, channels);
    vec columns[3][3];
    spread_column(columns[2], p, row, &spread, 0);
    for (int64_t i = 0; i < p->outputs; i++) {
        memcpy(columns[0], columns[2], sizeof columns[0]);
        spread_column(columns[1], p, row, &spread, 2 * i + 1);
        spread_column(columns[2], p, row, &spread, 2 * i + 2);
        vec sum = second.bias;
#pragma GCC unroll 9
        for (size_t tap = 0; tap < TAPS; tap++)
            sum = vec_fma(second.weights[tap], columns[tap % 3][tap / 3], sum);
        vec_write(element_at(row->out, row->act, (p->first_output + i) * channels), row->act,
                  channel, channels, sum);
    }
}

static void subsample_features(const out_row *row) {
    patch p;
    for (p.first_output = 0; p.first_output < (int64_t)row->bins; p.first_output += PATCH_OUTPUTS) {
        p.outputs = GL_MIN(PATCH_OUTPUTS, (int64_t)row->bins - p.first_output);
        fill_patch(&p, row);
        for (size_t channel = 0; channel < row->op->channels; channel += LANES)
            subsample_patch(&p, row, channel);
    }
}

static void subsample_row(const void *context, gl_dtype act, size_t index) {
    const gl_subsample_conv_op *op = context;
    const gl_strip *strip = op->strips;
    for (; index >= strip->count; strip++)
        index -= strip->count;
    size_t bins = gl_subsample_out_bins(op);
    void *out = element_at(op->out, act, (strip->out_row + index) * bins * op->channels);
    out_row row = {op, strip, act, (int64_t)(strip->first + index), bins, out};
    if (op->spread.weights)
        subsample_features(&row);
    else
        subsample_channels(&row);
}

void GL_PATH(subsample_conv)(gl_device *device, gl_stream stream, const gl_subsample_conv_op *op) {
    size_t times = 0;
    for (size_t i = 0; i < op->strip_count; i++)
        times += op->strips[i].count;
    GL_PATH(for_each_row)(device, times, (size_t)op->bins * op->channels, subsample_row, op);
}

/* BF16 bins go in pairs, which makes words to transpose. */
static void flatten_pairs(gl_bf16 *out, const gl_bf16 *in, size_t bins, size_t channels) {
    enum { PAIRS = 8 };
    vec words[PAIRS];
    for (size_t bin = 0; bin < bins; bin += 2 * (size_t)PAIRS)
        for (size_t c = 0; c < channels; c += LANES) {
            size_t pairs = GL_MIN(PAIRS, (bins - bin) / 2);
            for (size_t i = 0; i < pairs; i++) {
                const gl_bf16 *first = in + (bin + 2 * i) * channels;
                words[i] = (vec)((vec_u32)vec_read(first, GL_BF16, c, channels) >> 16 |
                                 (vec_u32)vec_read(first + channels, GL_BF16, c, channels));
            }
            GL_PATH(transpose)
            ((char *)(out + c * bins + bin), bins * sizeof *out, (const char *)words, sizeof(vec),
             pairs, GL_MIN(LANES, channels - c));
        }
    for (size_t c = 0; bins % 2 && c < channels; c++)
        out[c * bins + bins - 1] = in[(bins - 1) * channels + c];
}

static void flatten_row(const void *context, gl_dtype act, size_t row) {
    const gl_flatten_op *op = context;
    size_t bins = op->bins, channels = op->channels;
    void *out = element_at(op->out, act, row * bins * channels);
    const void *in = element_at(op->in, act, row * bins * channels);
    if (act == GL_BF16)
        flatten_pairs(out, in, bins, channels);
    else
        GL_PATH(transpose)(out, bins * WORD, in, channels * WORD, bins, channels);
}

void GL_PATH(flatten)(gl_device *device, gl_stream stream, const gl_flatten_op *op) {
    GL_PATH(for_each_row)(device, op->rows, (size_t)op->bins * op->channels, flatten_row, op);
}
