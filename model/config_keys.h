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

/* A key may be absent if its value is already other than 0. */
gl_status gl_read_size_keys(const json_t *json, const gl_size_key *keys, size_t count,
                            gl_error *err);
/* Whether it is there, and not null, false, 0 or empty. */
bool gl_key_is_set(const json_t *json, const char *key);
gl_status gl_refuse_set_keys(const json_t *json, const char *const *keys, size_t count,
                             gl_error *err);
/* These accept an absent key. */
gl_status gl_require_count(const json_t *json, const char *key, uint32_t wanted, gl_error *err);
gl_status gl_require_text(const json_t *json, const char *key, const char *wanted, gl_error *err);
/* Of hidden_act. */
gl_status gl_require_silu(const json_t *json, gl_error *err);
/* transformers' masks and caches obey some keys in every text model, whatever its own code reads.
 */
gl_status gl_require_full_attention(const json_t *json, uint32_t context, gl_error *err);

#endif
