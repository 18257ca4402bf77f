/* decoder.h: greedy decoding of the encoder's output, under a CTC or a TDT head. */
#ifndef GL_MODEL_FAMILIES_PARAKEET_DECODER_H
#define GL_MODEL_FAMILIES_PARAKEET_DECODER_H
#include "model/families/parakeet/tdt.h"

typedef struct {
    const gl_parakeet_config *config;
    gl_affine projector; /* of a frame: into CTC's logits, or TDT's joint network */
    gl_tdt tdt;
    uint32_t tile_rows;
    void *rounded; /* act [tile_rows, width] */
    float *logits; /* CTC's, [tile_rows, vocab] */
} gl_decoder;

/* Each kind of step has its own buffers, so that other steps may come between a clip's pieces. */
typedef struct {
    gl_emission *pinned_emissions; /* these three are CTC's */
    gl_best_token *best, *pinned_best;
    gl_tdt_buffers tdt;
} gl_decoder_buffers;

gl_decoder gl_load_decoder(gl_loader *loader, const gl_parakeet_config *config, uint32_t tile_rows);
gl_decoder_buffers gl_load_decoder_buffers(gl_loader *loader, const gl_parakeet_config *config,
                                           uint32_t frames, uint32_t clips);
gl_status gl_run_decoder(const gl_decoder *decoder, gl_decoder_buffers *buffers,
                         const gl_decoding *decoding, gl_speech_rows rows, gl_clip_tokens *heard,
                         gl_error *err);

#endif
