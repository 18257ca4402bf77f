/* subsampling.h: a step's features on their way to the device, and into the encoder's rows. */
#ifndef GL_MODEL_FAMILIES_PARAKEET_SUBSAMPLING_H
#define GL_MODEL_FAMILIES_PARAKEET_SUBSAMPLING_H
#include "kernels/subsample.h"
#include "model/families/parakeet/affine.h"
#include "model/families/parakeet/parakeet.h"

/* This struct points into itself, so it must not be copied once it is loaded. */
typedef struct {
    gl_subsampler subsampler;
    gl_affine pointwise[2], linear;
    uint32_t rows;            /* of a step */
    float *pinned, *uploaded; /* the features of that many frames, and of one more */
} gl_subsampling;

void gl_load_subsampling(gl_subsampling *self, gl_loader *loader, const gl_parakeet_config *config,
                         uint32_t rows);
/* Writes the pass's frames to `x`. */
gl_status gl_run_subsampling(const gl_subsampling *self, const gl_speech_pass *pass,
                             const gl_speech_info *speech, float *x, gl_error *err);

#endif
