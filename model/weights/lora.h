/* lora.h: LoRA adapters as PEFT saves them, matched with a model's tensors. */
#ifndef GL_MODEL_WEIGHTS_LORA_H
#define GL_MODEL_WEIGHTS_LORA_H
#include "base/json.h"
#include "model/model.h"
#include "model/weights/checkpoint.h"
#include "model/weights/tensor.h"

/* What one adapter adds to one matrix: scale * up * down. */
typedef struct {
    const gl_stored_tensor *down, *up; /* [rank, cols] and [rows, rank] */
    uint32_t rank;
    float scale;
} gl_lora;

/* A model's adapters. Immutable once open. */
typedef struct gl_lora_set gl_lora_set;

/* Opens those of the model's options, checks every tensor's name and shape, and completes the
 * model's info. The model owns them, even after a failure. */
gl_status gl_lora_set_open(gl_model *model, gl_error *err);
/* transformers applies an adapter that lies in the model's folder, but here requests choose theirs.
 * So this fails on one, unless the options list it. */
gl_status gl_refuse_lora_as_model(const gl_model_info *info, gl_error *err);
/* Accepts NULL. */
void gl_lora_set_close(gl_lora_set *loras);

/* These two accept NULL, which is none. */
uint32_t gl_lora_count(const gl_lora_set *loras);
/* NULL if adapter `index` leaves the matrix alone. */
const gl_lora *gl_find_lora(const gl_lora_set *loras, uint32_t index, const gl_tensor *matrix);

const gl_checkpoint *gl_lora_files(const gl_lora_set *loras, uint32_t index, const json_t **config);

/* Reads both matrices in f32, `up` times the scale. All values must be finite. */
gl_status gl_read_lora(const gl_lora *lora, float *down, float *up, gl_error *err);

#endif
