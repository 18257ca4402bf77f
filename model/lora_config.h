/* lora_config.h: PEFT's adapter_config.json. */
#ifndef GL_MODEL_LORA_CONFIG_H
#define GL_MODEL_LORA_CONFIG_H
#include "base/json.h"

enum { GL_MAX_LORA_RANK = 4096 };

/* Refuses all but plain LoRA, with or without rank stabilisation. */
gl_status gl_check_lora_config(const json_t *config, gl_error *err);
/* Finds the rank and scale of a module such as "model.layers.0.mlp.up_proj", after rank_pattern and
 * alpha_pattern. */
gl_status gl_lora_settings(const json_t *config, const char *module, uint32_t *rank, float *scale,
                           gl_error *err);
/* Returns whether an entry of the list target_modules names the module. */
bool gl_target_matches(const char *target, const char *module);
/* Finds whether PEFT gives the module a LoRA. PEFT ignores the tensors of any other module. */
gl_status gl_lora_targets(const json_t *config, const char *module, bool *targeted, gl_error *err);
/* Returns whether other settings may leave out modules that target_modules names. */
bool gl_targets_are_filtered(const json_t *config);

#endif
