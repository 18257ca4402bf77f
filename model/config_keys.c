#include "model/config_keys.h"

#include <string.h>

#include "base/memory.h"

gl_status gl_read_size_keys(const json_t *json, const gl_size_key *keys, size_t count,
                            gl_error *err) {
    for (const gl_size_key *size = keys; size < keys + count; size++)
        if (*size->value == 0 || gl_json_field(json, size->key))
            GL_TRY(gl_json_count(json, size->key, size->low, size->high, size->value, err));
    return GL_OK;
}

bool gl_key_is_set(const json_t *json, const char *key) {
    const json_t *value = gl_json_field(json, key);
    if (json_is_number(value))
        return json_number_value(value) != 0;
    if (json_is_array(value) || json_is_object(value))
        return json_array_size(value) + json_object_size(value) > 0;
    return value && !json_is_false(value);
}

gl_status gl_refuse_set_keys(const json_t *json, const char *const *keys, size_t count,
                             gl_error *err) {
    for (size_t i = 0; i < count; i++)
        if (gl_key_is_set(json, keys[i]))
            return gl_fail(err, GL_UNIMPLEMENTED, "%s is set, which is not supported", keys[i]);
    return GL_OK;
}

gl_status gl_require_text(const json_t *json, const char *key, const char *wanted, gl_error *err) {
    const json_t *field = gl_json_field(json, key);
    if (field && (!json_is_string(field) || strcmp(json_string_value(field), wanted) != 0))
        return gl_fail(err, GL_UNIMPLEMENTED, "%s must be \"%s\"; no other is supported", key,
                       wanted);
    return GL_OK;
}

gl_status gl_require_count(const json_t *json, const char *key, uint32_t wanted, gl_error *err) {
    const json_t *field = gl_json_field(json, key);
    if (field && (!json_is_integer(field) || json_integer_value(field) != wanted))
        return gl_fail(err, GL_UNIMPLEMENTED, "%s must be %u; no other is supported", key, wanted);
    return GL_OK;
}

gl_status gl_require_silu(const json_t *json, gl_error *err) {
    const char *name = json_string_value(json_object_get(json, "hidden_act"));
    bool alias = name && strcmp(name, "swish") == 0;
    return alias ? GL_OK : gl_require_text(json, "hidden_act", "silu", err);
}

gl_status gl_require_full_attention(const json_t *json, uint32_t context, gl_error *err) {
    static const char *const windows[] = {"sliding_window", "attention_chunk_size"};
    if (json_is_false(json_object_get(json, "is_causal")))
        return gl_fail(err, GL_UNIMPLEMENTED, "is_causal is false, which is not supported");
    const json_t *types = gl_json_field(json, "layer_types");
    bool windowed = !types;
    for (size_t i = 0; i < json_array_size(types); i++) {
        const char *type = json_string_value(json_array_get(types, i));
        windowed |= type && (strstr(type, "sliding") || strstr(type, "chunked"));
    }
    for (size_t i = 0; windowed && i < GL_COUNT(windows); i++) {
        double window = json_number_value(gl_json_field(json, windows[i]));
        if (window > 0 && window < context)
            return gl_fail(err, GL_UNIMPLEMENTED,
                           "%s is %.0f, but no window under the context of %u is supported; remove "
                           "it, or lower max_position_embeddings to it",
                           windows[i], window, context);
    }
    return GL_OK;
}
