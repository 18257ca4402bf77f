/* config_keys.h: what every family does to read its config.json. Errors name the key. */
#ifndef GL_MODEL_CONFIG_KEYS_H
#define GL_MODEL_CONFIG_KEYS_H
#include "base/json.h"

enum {
    GL_MAX_VOCAB = 1 << 22,
    GL_MAX_LAYERS = 1024,
    GL_MAX_EXPERTS = 1 << 14,
    GL_MAX_CONTEXT = 1 << 30
};

typedef struct {
    const char *key;
    uint32_t low, high, *value;
} gl_size_key;

/* Reads each key into its `value`. A key may be absent if that already holds a default other than
 * 0. */
gl_status gl_read_size_keys(const json_t *json, const gl_size_key *keys, size_t count,
                            gl_error *err);
/* Returns whether the key is there, and is not null, false, 0 or empty. */
bool gl_key_is_set(const json_t *json, const char *key);
gl_status gl_refuse_set_keys(const json_t *json, const char *const *keys, size_t count,
                             gl_error *err);
/* These fail if the key has any other value than the one wanted. An absent key passes. */
gl_status gl_require_count(const json_t *json, const char *key, uint32_t wanted, gl_error *err);
gl_status gl_require_text(const json_t *json, const char *key, const char *wanted, gl_error *err);
/* Requires hidden_act to be SiLU, under either of its names. */
gl_status gl_require_silu(const json_t *json, gl_error *err);
/* Refuses sliding windows and attention that is not causal. transformers' masks and caches obey
 * those keys in every text model, whatever the model's own code reads. */
gl_status gl_require_full_attention(const json_t *json, uint32_t context, gl_error *err);

#endif
