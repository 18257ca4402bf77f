/* conformer.c: a speech encoder's norm, convolutions and attention. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/reference/reference.h"

void gl_reference_layer_norm(gl_device *device, gl_stream stream, const gl_layer_norm_op *op) {
    for (size_t r = 0; r < op->rows; r++) {
        const float *x = op->x + r * op->width;
        double mean = 0, variance = 0;
        for (size_t i = 0; i < op->width; i++)
            mean += (double)x[i] / op->width;
        for (size_t i = 0; i < op->width; i++)
            variance += (x[i] - mean) * (x[i] - mean) / op->width;
        for (size_t i = 0; i < op->width; i++)
            gl_store(
                op->out, op->out_dtype, r * op->width + i,
                (float)(op->weight[i] * (x[i] - mean) / sqrt(variance + op->eps) + op->bias[i]));
    }
}

void gl_reference_glu_convolve(gl_device *device, gl_stream stream, const gl_glu_convolve_op *op) {
    size_t width = op->width;
    for (const gl_clip_span *clip = op->clips; clip < op->clips + op->clip_count; clip++)
        for (int64_t t = 0; t < clip->rows; t++)
            for (size_t c = 0; c < width; c++) {
                double sum = op->bias[c];
                for (int64_t j = 0; j < op->taps; j++) {
                    int64_t time = t + j - op->taps / 2;
                    if (time < 0 || time >= clip->rows)
                        continue;
                    size_t at = (clip->first_row + time) * 2 * width + c;
                    sum += gl_reference_sigmoid(gl_load(op->in, device->dtype, at + width)) *
                           gl_load(op->in, device->dtype, at) * op->weights[j * width + c];
                }
                gl_store(op->out, device->dtype, (clip->first_row + t) * width + c,
                         (float)(sum * gl_reference_sigmoid(sum)));
            }
}

void gl_reference_sinusoids(gl_device *device, gl_stream stream, const gl_sinusoids_op *op) {
    for (int64_t n = 0; n < op->rows; n++)
        for (size_t c = 0; c < op->width; c++) {
            double angle = (float)(op->zero_row - n) * op->frequencies[c / 2];
            gl_store(op->out, device->dtype, n * op->width + c,
                     (float)(c % 2 ? cos(angle) : sin(angle)));
        }
}

/* Returns whether frame i sees frame j. It follows the masks' definitions and not gl_window_of, so
 * that the tests check that too. */
static bool sees(gl_key_mask mask, int64_t i, int64_t j) {
    int64_t chunk = (int64_t)mask.right + 1, behind = i / chunk - j / chunk;
    if (mask.kind == GL_MASK_CHUNKED)
        return behind >= 0 && behind <= mask.left / chunk;
    return mask.kind == GL_MASK_FULL || (j >= i - mask.left && j <= i + mask.right);
}

static double biased(float query, float bias, gl_dtype act) {
    return act == GL_BF16 ? gl_bf16_to_f32(gl_f32_to_bf16(query + bias)) : query + bias;
}

static double score_of(const gl_relative_attend_op *op, gl_dtype act, const gl_clip_span *clip,
                       size_t head, size_t i, size_t j) {
    size_t width = (size_t)op->heads * op->head_dim;
    double sum = 0;
    for (size_t c = head * op->head_dim; c < (head + 1) * op->head_dim; c++) {
        float query = gl_load(op->qkv, act, (clip->first_row + i) * 3 * width + c);
        sum += biased(query, op->content_bias[c], act) *
               gl_load(op->qkv, act, ((clip->first_row + j) * 3 + 1) * width + c);
        sum += biased(query, op->position_bias[c], act) *
               gl_load(op->positions, act, (op->zero_row + j - i) * width + c);
    }
    return op->scale * sum;
}

static void attend_head(const gl_relative_attend_op *op, gl_dtype act, const gl_clip_span *clip,
                        size_t head, uint32_t i) {
    size_t width = (size_t)op->heads * op->head_dim, first = head * op->head_dim;
    double *sums = gl_alloc(op->head_dim, sizeof *sums);
    double *scores = gl_alloc(clip->rows, sizeof *scores), largest = -INFINITY, total = 0;
    for (uint32_t j = 0; j < clip->rows; j++)
        if (sees(clip->mask, i, j)) {
            scores[j] = score_of(op, act, clip, head, i, j);
            largest = fmax(largest, scores[j]);
        }
    for (uint32_t j = 0; j < clip->rows; j++) {
        if (!sees(clip->mask, i, j))
            continue;
        double weight = exp(scores[j] - largest);
        size_t value = (((size_t)clip->first_row + j) * 3 + 2) * width + first;
        total += weight;
        for (size_t c = 0; c < op->head_dim; c++)
            sums[c] += weight * gl_load(op->qkv, act, value + c);
    }
    for (size_t c = 0; c < op->head_dim; c++)
        gl_store(op->out, act, (clip->first_row + i) * width + first + c, (float)(sums[c] / total));
    free(sums);
    free(scores);
}

void gl_reference_relative_attend(gl_device *device, gl_stream stream,
                                  const gl_relative_attend_op *op) {
    for (const gl_clip_span *clip = op->clips; clip < op->clips + op->clip_count; clip++)
        for (uint32_t i = 0; i < clip->rows; i++)
            for (size_t head = 0; head < op->heads; head++)
                attend_head(op, device->dtype, clip, head, i);
}

/* An image is one channel of one clip, at some depth of the convolutions. */
typedef struct {
    const gl_subsample_conv_op *op;
    const gl_strip *strip;
    gl_dtype act;
    size_t channel;
} image;

typedef double pixel_fn(const image *, int64_t time, int64_t bin);

static double filter(const image *of, gl_filters filters, pixel_fn *pixel, int64_t time,
                     int64_t bin) {
    double sum = filters.bias[of->channel];
    for (int64_t a = 0; a < 3; a++)
        for (int64_t b = 0; b < 3; b++)
            sum += filters.weights[(3 * a + b) * of->op->channels + of->channel] *
                   pixel(of, 2 * time + a - 1, 2 * bin + b - 1);
    return sum;
}

static double given_pixel(const image *of, int64_t time, int64_t bin) {
    const gl_subsample_conv_op *op = of->op;
    if (time < 0 || time >= of->strip->in_times || bin < 0 || bin >= op->bins)
        return 0;
    size_t at = (of->strip->in_row + time) * op->bins + bin;
    return op->spread.weights ? gl_load(op->in, GL_F32, at)
                              : gl_load(op->in, of->act, at * op->channels + of->channel);
}

static double spread_pixel(const image *of, int64_t time, int64_t bin) {
    if (time < 0 || time >= gl_subsampled_once(of->strip->in_times) || bin < 0 ||
        bin >= gl_subsampled_once(of->op->bins))
        return 0;
    return gl_reference_relu(filter(of, of->op->spread, given_pixel, time, bin));
}

void gl_reference_subsample_conv(gl_device *device, gl_stream stream,
                                 const gl_subsample_conv_op *op) {
    pixel_fn *pixel = op->spread.weights ? spread_pixel : given_pixel;
    uint32_t bins = gl_subsample_out_bins(op);
    for (const gl_strip *strip = op->strips; strip < op->strips + op->strip_count; strip++)
        for (int64_t t = 0; t < strip->count; t++)
            for (int64_t bin = 0; bin < bins; bin++)
                for (size_t c = 0; c < op->channels; c++) {
                    image of = {op, strip, device->dtype, c};
                    gl_store(op->out, device->dtype,
                             ((strip->out_row + t) * bins + bin) * op->channels + c,
                             (float)filter(&of, op->filters, pixel, strip->first + t, bin));
                }
}

void gl_reference_flatten(gl_device *device, gl_stream stream, const gl_flatten_op *op) {
    for (size_t r = 0; r < op->rows; r++)
        for (size_t b = 0; b < op->bins; b++)
            for (size_t c = 0; c < op->channels; c++)
                gl_store(op->out, device->dtype, (r * op->channels + c) * op->bins + b,
                         gl_load(op->in, device->dtype, (r * op->bins + b) * op->channels + c));
}
