/* lora.h: the LoRAs that a model has opened, and their matrices. */
#ifndef GL_MODEL_WEIGHTS_LORA_H
#define GL_MODEL_WEIGHTS_LORA_H
#include "base/json.h"
#include "model/info.h"
#include "model/weights/checkpoint.h"
#include "model/weights/tensor.h"

/* One LoRA adds scale * up * down to one matrix. */
typedef struct {
    const gl_stored_tensor *down, *up; /* [rank, cols] and [rows, rank] */
    uint32_t rank;
    float scale;
} gl_lora;

/* This is one PEFT folder, which has a LoRA for each matrix that it targets. */
typedef struct {
    char *folder;
    json_t *config;
    gl_checkpoint *weights;
    json_t *places; /* in `loras`, by gl_module_key */
    gl_lora *loras;
} gl_lora_files;

/* A set has all that --lora names. lora_open.h fills it, and after that it does not change. */
typedef struct {
    uint32_t count;
    char *names[GL_MAX_LORAS];
    gl_lora_files items[GL_MAX_LORAS];
} gl_lora_set;

/* Returns the name of a tensor's module. A multimodal checkpoint and its text model name theirs
 * differently, and a LoRA may have been trained on either, so both give the same key. */
gl_tensor_name gl_module_key(const char *name);

/* Accepts NULL. */
void gl_lora_set_close(gl_lora_set *loras);

/* These two accept a NULL set, which is an empty one. */
uint32_t gl_lora_count(const gl_lora_set *loras);
/* Returns NULL if LoRA `index` leaves the matrix alone. */
const gl_lora *gl_find_lora(const gl_lora_set *loras, uint32_t index, const gl_tensor *matrix);

/* Reads both matrices in f32, with the scale multiplied into `up`. It fails unless all is
 * finite. */
gl_status gl_read_lora(const gl_lora *lora, float *down, float *up, gl_error *err);

#endif
