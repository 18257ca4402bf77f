/* tdt.h: greedy TDT decoding. All of a step's clips take their decisions together, so that the
 * weights are read once for all. The decisions are made on the device. */
#ifndef GL_MODEL_FAMILIES_PARAKEET_TDT_H
#define GL_MODEL_FAMILIES_PARAKEET_TDT_H
#include "model/blocks/head.h"
#include "model/families/parakeet/affine.h"
#include "model/families/parakeet/parakeet.h"

enum { GL_TDT_GRAPHS = 9 }; /* for 1, 2, 4 and so on to GL_MAX_CLIPS clips */

typedef struct {
    gl_embedding embedding;
    gl_affine lstm_inputs[GL_MAX_LSTM_LAYERS], lstm_states[GL_MAX_LSTM_LAYERS];
    gl_affine predictor, joint;
    const uint32_t *durations;
    const int32_t *no_tokens, *blanks; /* GL_MAX_CLIPS of each */
} gl_tdt;

/* These arrays have a row for each clip being decoded. */
typedef struct {
    uint32_t clips;
    void *hidden; /* these two for each LSTM layer */
    float *cells, *predicted;
    void *input;
    float *gates, *logits;
    int32_t *tokens;
    gl_tdt_cursor *cursors, *pinned_cursors;
    gl_graph *graphs[GL_TDT_GRAPHS];
} gl_tdt_batch;

typedef struct {
    float *encoded; /* the projected frames, which the caller writes */
    gl_emission *emissions, *pinned_emissions;
    gl_tdt_batch batch;
    uint32_t overshoot; /* of the last piece: frames past its end that its last token covers */
} gl_tdt_buffers;

/* This has the frames of each of a pass's parts. Their rows follow one another. */
typedef struct {
    const gl_speech_pass *pass;
    gl_frame_range frames[GL_MAX_CLIPS];
} gl_decoding;

gl_tdt gl_load_tdt(gl_loader *loader, const gl_parakeet_config *config);
gl_tdt_buffers gl_load_tdt_buffers(gl_loader *loader, const gl_parakeet_config *config,
                                   uint32_t frames, uint32_t clips);
/* Decodes until every clip has ended, and so waits for the device. */
gl_status gl_run_tdt(const gl_tdt *tdt, const gl_parakeet_config *config, gl_tdt_buffers *buffers,
                     const gl_decoding *decoding, gl_clip_tokens *heard, gl_error *err);

#endif
