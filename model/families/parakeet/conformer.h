/* conformer.h: one block of the encoder. Attention and the convolution look at other frames, and
 * so cut it into three parts that take each row alone. */
#ifndef GL_MODEL_FAMILIES_PARAKEET_CONFORMER_H
#define GL_MODEL_FAMILIES_PARAKEET_CONFORMER_H
#include "model/families/parakeet/affine.h"
#include "model/families/parakeet/parakeet.h"

typedef struct {
    const float *weight, *bias;
} gl_layer_norm;

typedef struct {
    gl_layer_norm norm;
    gl_affine up, down;
} gl_half_ffn;

typedef struct {
    gl_half_ffn first_ffn, last_ffn;
    gl_layer_norm attention_norm, convolution_norm, out_norm;
    gl_affine qkv, attention_out, convolution_in, convolution_out;
    gl_matrix relative_keys;
    const float *content_bias, *position_bias;
    const float *taps, *taps_bias; /* with the batch norm folded in */
} gl_conformer;

/* Rows are taken a tile at a time, so these buffers do not grow with a clip. */
typedef struct {
    const gl_parakeet_config *config;
    gl_device *device;
    uint32_t tile_rows;
    void *normed, *hidden;
} gl_conformer_work;

/* These are projected sinusoids, as relative_attend takes them. */
typedef struct {
    const void *rows;
    uint32_t zero_row;
} gl_positions;

gl_conformer gl_load_conformer(gl_loader *loader, const gl_parakeet_config *config, uint32_t layer);
gl_conformer_work gl_load_conformer_work(gl_loader *loader, const gl_parakeet_config *config,
                                         uint32_t tile_rows);

/* A block calls these five in order. `open` is the first feed-forward network and the projection to
 * queries, keys and values. `gate` adds attention's result and projects for the convolution.
 * `close` adds that one's result, and has the second network and the last norm.
 *
 * `x` is f32 [rows, width] and the rest are act: `qkv` three widths a row, `glu` two, and `mixed`
 * one. */
void gl_conformer_open(const gl_conformer *block, const gl_conformer_work *work, float *x,
                       void *qkv, uint32_t rows);
void gl_conformer_attend(const gl_conformer *block, const gl_conformer_work *work, void *mixed,
                         const void *qkv, gl_positions positions, const gl_clip_span *clips,
                         uint32_t clip_count);
void gl_conformer_gate(const gl_conformer *block, const gl_conformer_work *work, float *x,
                       const void *mixed, void *glu, uint32_t rows);
void gl_conformer_convolve(const gl_conformer *block, const gl_conformer_work *work, void *mixed,
                           const void *glu, const gl_clip_span *clips, uint32_t clip_count);
void gl_conformer_close(const gl_conformer *block, const gl_conformer_work *work, float *x,
                        const void *mixed, uint32_t rows);

#endif
