/* decoder.h: greedy decoding of the encoder's output, under a CTC or a TDT head. */
#ifndef GL_MODEL_FAMILIES_PARAKEET_DECODER_H
#define GL_MODEL_FAMILIES_PARAKEET_DECODER_H
#include "model/blocks/head.h"
#include "model/families/parakeet/affine.h"
#include "model/families/parakeet/parakeet.h"

enum { GL_TDT_GRAPHS = 9 }; /* for 1, 2, 4 and so on to GL_MAX_CLIPS clips */

typedef struct {
    gl_embedding words;
    gl_affine lstm_inputs[GL_MAX_LSTM_LAYERS], lstm_states[GL_MAX_LSTM_LAYERS];
    gl_affine predictor, joint;
    const uint32_t *durations;
    const int32_t *no_tokens, *blanks; /* GL_MAX_CLIPS of each */
} gl_tdt;

typedef struct {
    const gl_parakeet_config *config;
    gl_affine projector; /* of a frame: into CTC's logits, or TDT's joint network */
    gl_tdt tdt;
    uint32_t tile_rows;
    void *narrowed; /* act [tile_rows, width] */
    float *logits;  /* CTC's, [tile_rows, vocab] */
} gl_decoder;

/* Arrays that have a row for each clip being decoded. */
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

/* For steps of one kind, so that others may come between a clip's pieces. */
typedef struct {
    gl_emission *pinned_emissions;
    gl_best_token *best, *pinned_best; /* CTC's; the rest are TDT's */
    float *encoded;
    gl_emission *emissions;
    gl_tdt_batch batch;
    uint32_t overshoot; /* of the last piece: frames past its end that its last token covers */
} gl_decoder_room;

/* The frames of each of a pass's parts. Their rows follow one another. */
typedef struct {
    const gl_speech_pass *pass;
    gl_frame_range frames[GL_MAX_CLIPS];
} gl_decoding;

gl_decoder gl_load_decoder(gl_loader *loader, const gl_parakeet_config *config, uint32_t tile_rows);
gl_decoder_room gl_load_decoder_room(gl_loader *loader, const gl_parakeet_config *config,
                                     uint32_t frames, uint32_t clips);
gl_status gl_run_decoder(const gl_decoder *decoder, gl_decoder_room *room,
                         const gl_decoding *decoding, gl_speech_rows rows, gl_heard *heard,
                         gl_error *err);

/* TDT's part of each. */
gl_tdt gl_load_tdt(gl_loader *loader, const gl_parakeet_config *config);
gl_tdt_batch gl_load_tdt_batch(gl_loader *loader, const gl_parakeet_config *config, uint32_t clips);
gl_status gl_run_tdt(const gl_decoder *decoder, gl_decoder_room *room, const gl_decoding *decoding,
                     gl_heard *heard, gl_error *err);

#endif
