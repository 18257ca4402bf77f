/* source.h: where a model's weights come from, and which of them are quantized. */
#ifndef GL_MODEL_WEIGHTS_SOURCE_H
#define GL_MODEL_WEIGHTS_SOURCE_H
#include "base/json.h"
#include "model/weights/lora.h"

/* This says what a family's FP8 release quantizes. --quantize fp8 does the same tensors. */
typedef struct {
    const char *const *tensors; /* patterns as in a shell, then NULL */
    bool f32_scales;            /* or else BF16 */
} gl_fp8_format;

/* A source borrows all that it points at from the model. */
typedef struct {
    const gl_checkpoint *checkpoint; /* checked already; NULL makes random weights */
    const gl_lora_set *loras;        /* may be NULL */
    gl_quantize quantize;
    bool fp8_activations;
    gl_fp8_format fp8;
    bool fp8_release;      /* config.json says so */
    const json_t *ignored; /* the modules that it says are unquantized; may be NULL */
} gl_source;

/* Reads config.json's quantization_config, and refuses any but FP8 in blocks of 128 by 128. */
gl_status gl_source_configure(gl_source *source, const json_t *config, gl_error *err);

/* Returns whether the checkpoint has it in FP8, or without one whether the config's release
 * would. */
bool gl_stored_in_fp8(const gl_source *source, const gl_tensor *tensor);
/* Returns the dtype in which a matrix is to be held: that of --quantize where it applies, or else
 * the one that it is stored in if that is quantized, or else `unquantized`. The n-gram tables are
 * apart: model/tables.c holds them in BF16 or FP8 alone. */
gl_dtype gl_held_dtype(const gl_source *source, const gl_tensor *tensor, gl_dtype unquantized);
/* Describes the stored scales of a matrix in FP8, one for each block of 128 by 128. */
gl_tensor gl_scale_tensor(const gl_tensor *matrix);

/* Finds a tensor, and fails unless it has the right shape and kind of type. */
gl_status gl_find_tensor(const gl_checkpoint *checkpoint, const gl_tensor *tensor,
                         const gl_stored_tensor **out, gl_error *err);
/* Fails unless all that a gl_scale_tensor holds are finite. */
gl_status gl_check_scales(const gl_checkpoint *checkpoint, const gl_tensor *scales, gl_error *err);
/* Checks an I64 vector, and reads it. */
gl_status gl_read_integers(const gl_checkpoint *checkpoint, const gl_tensor *tensor, int64_t *out,
                           gl_error *err);

/* Any thread may call the rest. */
bool gl_is_fp8(const gl_checkpoint *checkpoint, const gl_tensor *tensor);
/* Reads elements from `checkpoint`, or draws them if that is NULL. GL_FP8 gives the stored bytes,
 * and an unquantized dtype applies a matrix's scales. */
gl_status gl_read_tensor(const gl_checkpoint *checkpoint, const gl_tensor *tensor, uint64_t first,
                         size_t count, gl_dtype dtype, void *out, gl_error *err);
/* Reads whole rows of a matrix in FP8, and a scale for each group of each. */
gl_status gl_read_fp8_rows(const gl_checkpoint *checkpoint, const gl_tensor *matrix,
                           uint64_t first_row, size_t rows, void *out, float *scales,
                           gl_error *err);

#endif
