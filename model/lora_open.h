/* lora_open.h: opens the folders that PEFT saves, and matches them with a model's tensors. */
#ifndef GL_MODEL_LORA_OPEN_H
#define GL_MODEL_LORA_OPEN_H
#include "model/family.h"

/* Opens the LoRAs in the model's options, checks every tensor's name and shape, and completes the
 * model's info. The model owns them, even after a failure. */
gl_status gl_lora_set_open(gl_model *model, gl_error *err);
/* transformers applies a LoRA that lies in the model's folder, but here requests choose theirs. So
 * this fails on such a folder, unless the options list it as a LoRA too. */
gl_status gl_refuse_lora_as_model(const gl_model_info *info, gl_error *err);

#endif
