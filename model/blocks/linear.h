/* linear.h: a projection, in whatever dtype it is held and with each row's LoRA, if any. */
#ifndef GL_MODEL_BLOCKS_LINEAR_H
#define GL_MODEL_BLOCKS_LINEAR_H
#include "model/pass.h"
#include "model/weights/loader.h"

enum { GL_MAX_LINEAR_PARTS = 8 };

typedef struct {
    gl_matrix matrix;
    const float *bias; /* may be NULL, and must be if `matrix` is gated */
    /* These hold every LoRA for every part, side by side along their rank. */
    gl_matrix down, up;
    const int32_t *owners; /* of each row of `down`, as in a pass; NULL if there is no LoRA */
    bool gate_apart;       /* gated, though `matrix` is not */
    gl_lora_work work;
} gl_linear;

/* `parts` go one below another. With `gated` they are a gate and its up projection. */
gl_linear gl_load_linear(gl_loader *loader, const gl_tensor *parts, size_t count, bool gated);
/* Returns whether, in this pass, it is one product with `matrix` and no more. */
static inline bool gl_linear_is_plain(const gl_linear *linear, const gl_pass *pass) {
    return !(linear->owners && pass->loras) && !linear->gate_apart && !linear->bias;
}
/* Multiplies the pass's rows of `in`, on the main stream. */
void gl_run_linear(const gl_linear *linear, const gl_pass *pass, const void *in,
                   gl_epilogue epilogue, void *out);

#endif
