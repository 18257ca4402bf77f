/* ops_speech.h: the operations of a conformer encoder, and of greedy CTC and TDT decoding.
 * The rules at the top of ops.h hold, and all of these run on MAIN only. On every device a clip's
 * results have the same bits whatever other clips there are. */
#ifndef GL_KERNELS_OPS_SPEECH_H
#define GL_KERNELS_OPS_SPEECH_H
#include "kernels/key_mask.h"
#include "kernels/ops.h"

/* A clip's span is the consecutive rows that hold all its frames: fewer than 2^30, and maybe
 * none. */
typedef struct {
    uint32_t first_row, rows;
    gl_key_mask mask;
} gl_clip_span;

/* With a local mask, a row keeps its bits when frames that it does not see are cut off: any number
 * at the clip's end, and a multiple of this many at its start. So a long clip can be run in
 * pieces. */
enum { GL_CLIP_GRAIN = 128 };

/* A window is a mask of any kind, cut down to its clip. With s = i / chunk * chunk, frame i sees
 * those of the clip's frames that are from s - before to s + after. */
typedef struct {
    uint32_t chunk, before, after;
} gl_key_window;

GL_INLINE gl_key_window gl_window_of(gl_clip_span clip) {
    uint32_t last = clip.rows ? clip.rows - 1 : 0;
    bool full = clip.mask.kind == GL_MASK_FULL;
    gl_key_window window = {1, full || clip.mask.left > last ? last : clip.mask.left,
                            full || clip.mask.right > last ? last : clip.mask.right};
    if (clip.mask.kind == GL_MASK_CHUNKED) {
        window.chunk = window.after + 1;
        window.before -= window.before % window.chunk;
    }
    return window;
}

GL_INLINE uint32_t gl_first_key(gl_key_window window, uint32_t frame) {
    uint32_t start = frame - frame % window.chunk;
    return start > window.before ? start - window.before : 0;
}

/* Returns one past the last key that the frame sees. */
GL_INLINE uint32_t gl_end_key(gl_key_window window, uint32_t frame, uint32_t frames) {
    uint32_t end = frame - frame % window.chunk + window.after + 1;
    return end < frames ? end : frames;
}

/* out = weight * (x - mean(x)) / sqrt(variance(x) + eps) + bias. In f32, `out` may be `x`. */
typedef struct {
    void *out;
    gl_dtype out_dtype;
    const float *x, *weight, *bias;
    uint32_t rows, width;
    float eps;
} gl_layer_norm_op;

/* With g = in[t][c] * sigmoid(in[t][width + c]), which is zero outside the row's clip:
 * out[t][c] = silu(bias[c] + the sum over j of weights[j][c] * g[t + j - taps / 2][c]).
 * A batch norm is folded into the weights and the bias. */
typedef struct {
    void *out;            /* act [rows, width] */
    const void *in;       /* act [rows, 2 * width] */
    const float *weights; /* [taps, width] */
    const float *bias;
    uint32_t width, taps;      /* an odd number of taps */
    const gl_clip_span *clips; /* host */
    uint32_t clip_count;
} gl_glu_convolve_op;

/* Row n is for the offset r = zero_row - n. It has the sine of the f32 product r * frequencies[m]
 * in column 2m, and the cosine in column 2m + 1. */
typedef struct {
    void *out; /* act [rows, width], of an even width */
    const float *frequencies;
    uint32_t rows, width, zero_row;
} gl_sinusoids_op;

/* In each head, frame i takes the softmax over the frames j that its clip's mask shows, of
 *   scale * ((q_i + content_bias) . k_j + (q_i + position_bias) . positions[zero_row + j - i]).
 * Both biased queries are rounded to act. `positions` has each clip's gl_mask_reach: `past` rows
 * before zero_row, and `future` rows after it. No others are read. */
typedef struct {
    void *out;             /* act [rows, heads, head_dim] */
    const void *qkv;       /* act [rows, 3, heads, head_dim] */
    const void *positions; /* act [offsets, heads, head_dim]: projected sinusoids */
    const float *content_bias, *position_bias; /* [heads, head_dim] */
    uint32_t heads, head_dim, zero_row;
    float scale;               /* positive */
    const gl_clip_span *clips; /* host */
    uint32_t clip_count;
} gl_relative_attend_op;

/* Returns the length that a convolution of stride 2 leaves. */
GL_INLINE uint32_t gl_subsampled_once(uint32_t length) {
    return length - length / 2;
}

/* Each channel has a 3 x 3 filter, with stride 2 and zeros around the image:
 * out[t][f][c] = bias[c] + the sum of weights[3a + b][c] * in[2t + a - 1][2f + b - 1][c]. */
typedef struct {
    const float *weights, *bias; /* [9, channels] and [channels] */
} gl_filters;

/* A strip is the times from `first` to first + count - 1 of one clip's output, which go to
 * consecutive rows from out_row on. Time t of its input, which has in_times in all, is in row
 * in_row + t. Only the times that the filters touch are read, so in_row may be negative. */
typedef struct {
    int64_t in_row;
    uint32_t in_times, first, count, out_row;
} gl_strip;

enum { GL_MOST_STRIPS = 32 };

/* Applies `filters` to act [rows, bins, channels]. With `spread`, the input is instead f32 [rows,
 * bins], which those filters and a ReLU first turn into all the channels, in f32 and never stored.
 * So time and bins are subsampled by 2, or by 4. kernels/subsample.h puts this to use. */
typedef struct {
    void *out; /* act [rows, gl_subsample_out_bins, channels] */
    const void *in;
    gl_filters spread, filters; /* spread.weights may be NULL */
    uint32_t bins, channels, strip_count;
    gl_strip strips[GL_MOST_STRIPS];
} gl_subsample_conv_op;

GL_INLINE uint32_t gl_subsample_out_bins(const gl_subsample_conv_op *op) {
    return gl_subsampled_once(op->spread.weights ? gl_subsampled_once(op->bins) : op->bins);
}

/* out[r][c][b] = in[r][b][c], in act. */
typedef struct {
    void *out;
    const void *in;
    uint32_t rows, bins, channels;
} gl_flatten_op;

/* The best token has the largest logit, and the lowest id on a tie. It stays in range even if the
 * logits are NaN; `logprob` is then NaN. */
typedef struct {
    int32_t token;
    float logprob;
} gl_best_token;

typedef struct {
    gl_best_token *best;
    const float *logits; /* [rows, vocab] */
    uint32_t rows, vocab;
} gl_best_token_op;

/* Takes one step of an LSTM layer, for the rows whose token is not negative. Others keep their
 * state.
 *   cell = sigmoid(f) * cell + sigmoid(i) * tanh(g);  hidden = sigmoid(o) * tanh(cell) */
typedef struct {
    void *hidden;       /* act [rows, width] */
    float *cell;        /* [rows, width] */
    const float *gates; /* [rows, 4, width]: i, f, g and o */
    const int32_t *tokens;
    uint32_t rows, width;
} gl_lstm_op;

/* A cursor says where TDT decoding stands in one clip, which has ended once frame >= frames. */
typedef struct {
    uint32_t first_row, frames; /* of the clip's encoder output */
    uint32_t first_emission;    /* with room for frames * max_symbols */
    uint32_t frame, symbols;    /* tokens emitted at this frame; these three start at 0 */
    uint32_t emitted;
} gl_tdt_cursor;

typedef struct {
    int32_t token;
    float logprob;
    uint32_t frame, duration; /* as predicted, so possibly 0 */
} gl_emission;

/* out[r] = relu(encoded[cursor r's row] + predicted[r]), or zeros if the clip has ended. */
typedef struct {
    void *out; /* act [rows, width] */
    const float *encoded, *predicted;
    const gl_tdt_cursor *cursors;
    uint32_t rows, width;
} gl_tdt_join_op;

/* Takes one greedy decision for each clip that has not ended. It finds the best token, and likewise
 * the best duration. A token other than the blank is emitted. The cursor moves on by the duration,
 * and by at least 1 after a blank or a frame's last allowed symbol. */
typedef struct {
    gl_tdt_cursor *cursors;
    gl_emission *emissions;
    int32_t *tokens;           /* what each row emitted, or -1: for `gather` and `lstm` */
    const float *logits;       /* [rows, vocab + duration_count] */
    const uint32_t *durations; /* each below 2^30 */
    uint32_t rows, vocab, duration_count, max_symbols; /* the last three are at least 1 */
    int32_t blank;
} gl_tdt_advance_op;

/* Emits the best token and moves the cursor. All back ends share this part of tdt_advance. */
GL_INLINE void gl_tdt_decide(const gl_tdt_advance_op *op, size_t row, gl_best_token best,
                             uint32_t duration) {
    gl_tdt_cursor *cursor = op->cursors + row;
    bool emits = best.token != op->blank;
    op->tokens[row] = emits ? best.token : -1;
    if (emits) {
        gl_emission emission = {best.token, best.logprob, cursor->frame, duration};
        op->emissions[(size_t)cursor->first_emission + cursor->emitted++] = emission;
        cursor->symbols++;
    }
    if (duration || !emits || cursor->symbols >= op->max_symbols) {
        cursor->frame += duration ? duration : 1;
        cursor->symbols = 0;
    }
}

#endif
