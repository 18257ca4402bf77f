/* linear.h: a projection, in whatever dtype it is held and with each row's LoRA, if any. */
#ifndef GL_MODEL_BLOCKS_LINEAR_H
#define GL_MODEL_BLOCKS_LINEAR_H
#include "model/blocks/split.h"

enum { GL_MAX_LINEAR_PARTS = 8 };

typedef struct {
    gl_matrix matrix;
    const float *bias; /* may be NULL, and must be if `matrix` is gated */
    /* These hold every LoRA for every part, side by side along their rank. */
    gl_matrix down, up;
    const int32_t *owners; /* of each row of `down`, as in a pass; NULL if there is no LoRA */
    bool gate_apart;       /* gated, though `matrix` is not */
    gl_lora_work work;
    gl_ranges rows; /* of the whole matrix, that this worker holds */
    gl_cut outputs; /* splits nothing unless the result is to be gathered */
    gl_cut inputs;  /* splits nothing unless the result is a partial sum */
} gl_linear;

/* Every worker holds all of this one. `parts` go one below another. With `gated` they are a gate
 * and its up projection. */
gl_linear gl_load_linear(gl_loader *loader, const gl_tensor *parts, size_t count, bool gated);
/* A worker holds some rows of this one, such as those of its heads, and gets only their outputs. */
gl_linear gl_load_own_linear(gl_loader *loader, const gl_tensor *parts, size_t count,
                             gl_ranges rows);
/* A lane's workers split this one by its outputs, and each gets the whole result in f32. */
gl_linear gl_load_split_linear(gl_loader *loader, const gl_tensor *parts, size_t count);
/* These load a split pair: a gate, and then the matrix that reads it. `hidden` is from
 * gl_cut_inputs. If it splits nothing, each worker gets all of the gate's outputs, or else its own.
 */
gl_linear gl_load_split_gate(gl_loader *loader, const gl_tensor parts[2], gl_cut hidden);
gl_linear gl_load_second_linear(gl_loader *loader, const gl_tensor *tensor, gl_cut hidden);
/* Loads a gate with biases. `sums` is f32 [rows, both parts' rows] of working memory. */
gl_linear gl_load_split_biased_gate(gl_loader *loader, const gl_tensor parts[2], gl_cut hidden,
                                    float *sums);
/* Loads the projection that reads an attention's heads. */
gl_linear gl_load_output_linear(gl_loader *loader, const gl_tensor *tensor, gl_cut heads);
/* Gives one that is not gated the biases of its `parts`. */
void gl_load_linear_biases(gl_loader *loader, gl_linear *linear, const gl_tensor *parts,
                           size_t count);
/* Returns whether, in this pass, it is one product with `matrix` and no more. */
static inline bool gl_linear_is_plain(const gl_linear *linear, const gl_pass *pass) {
    return !(linear->owners && pass->loras) && !linear->gate_apart && !linear->bias &&
           !gl_is_split(&linear->outputs) && !gl_is_split(&linear->inputs);
}
/* Multiplies the pass's rows of `in`, on the main stream. */
void gl_run_linear(const gl_linear *linear, const gl_pass *pass, const void *in,
                   gl_epilogue epilogue, void *out);
/* These two run a second matrix, with GL_STORE_F32 or GL_ADD_F32. If it is split by its inputs,
 * `in` has this worker's alone, and `partials` is act [rows, outputs] of working memory. */
void gl_run_second_linear(const gl_linear *linear, const gl_pass *pass, const void *in,
                          void *partials, gl_epilogue epilogue, float *out);
void gl_run_output_linear(const gl_linear *linear, const gl_pass *pass,
                          const gl_head_outputs *heads, gl_epilogue epilogue, float *out);

#endif
