#include "coordinator/cluster/identity.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/digest.h"
#include "base/memory.h"

static json_t *as_hex(uint64_t digest) {
    return json_sprintf("%016" PRIx64, digest);
}

static uint64_t digest_chat(const gl_chat *chat) {
    json_t *config = chat ? json_loads(gl_chat_config(chat), JSON_ALLOW_NUL, NULL) : NULL;
    uint64_t digest = gl_digest_json(0, config);
    json_decref(config);
    return digest;
}

static uint64_t digest_defaults(const gl_model_info *model, const gl_api_request *defaults) {
    uint8_t *packed = gl_alloc(protobuf_c_message_get_packed_size(&defaults->base), 1);
    uint64_t digest = gl_digest_bytes(0, packed, protobuf_c_message_pack(&defaults->base, packed));
    free(packed);
    return gl_digest_bytes(digest, model->eos_ids, model->eos_count * sizeof *model->eos_ids);
}

gl_identity gl_identity_of(const gl_model_info *model, const gl_fingerprint *files,
                           const gl_tokenizer *tokenizer, const gl_chat *chat,
                           const gl_api_request *defaults, gl_dtype dtype) {
    json_t *parts = json_object(), *adapters = json_object();
    for (uint32_t i = 0; i < model->loras; i++)
        json_object_set_new(adapters, model->lora_names[i],
                            as_hex(gl_fingerprint_of_part(files, GL_PART_LORAS + i)));
    json_object_set_new(parts, "weights", as_hex(gl_fingerprint_of_part(files, GL_PART_WEIGHTS)));
    json_object_set_new(parts, "config", as_hex(gl_fingerprint_of_part(files, GL_PART_CONFIG)));
    json_object_set_new(parts, "tokenizer",
                        as_hex(gl_tokenizer_digest(tokenizer, gl_chat_token_guards(chat))));
    json_object_set_new(parts, "chat_template", as_hex(digest_chat(chat)));
    json_object_set_new(parts, "sampling_defaults", as_hex(digest_defaults(model, defaults)));
    json_object_set_new(parts, "adapters", adapters);
    json_object_set_new(parts, "dtype", json_string(dtype == GL_F32 ? "f32" : "bf16"));
    json_object_set_new(parts, "quantize", json_string(gl_quantize_name(model->options.quantize)));
    /* The default is left out, so that it has the fingerprint that result files hold for it. */
    if (model->options.fp8_activations)
        json_object_set_new(parts, "activations", json_string("fp8"));

    gl_identity identity = {.parts = json_dumps(parts, JSON_COMPACT | JSON_SORT_KEYS)};
    snprintf(identity.fingerprint, sizeof identity.fingerprint, "fp_%016" PRIx64,
             gl_digest_json(0, parts));
    json_decref(parts);
    return identity;
}

/* Takes `item`. */
static void add_to_list(gl_text_buffer *list, char *item) {
    gl_text_append(list, gl_text_of_string(list->size ? "; " : ""));
    gl_text_append(list, gl_text_of_string(item));
    free(item);
}

static void list_adapters(gl_text_buffer *list, json_t *earlier, json_t *now) {
    const char *name;
    json_t *digest;
    json_object_foreach(earlier, name, digest) {
        if (!json_equal(digest, json_object_get(now, name)))
            add_to_list(list, gl_format("the adapter %s%s", name,
                                        json_object_get(now, name) ? "" : " (now missing)"));
    }
    json_object_foreach(now, name, digest) {
        if (!json_object_get(earlier, name))
            add_to_list(list, gl_format("the adapter %s (new)", name));
    }
}

static const char *part_of(const json_t *parts, const char *key) {
    const char *value = json_string_value(json_object_get(parts, key));
    return !value && strcmp(key, "activations") == 0 ? "auto" : value;
}

gl_status gl_identity_compare(const json_t *earlier, const json_t *now, gl_error *err) {
    static const struct {
        const char *key, *phrase;
    } parts[] = {
        {"weights", "the weights"},
        {"config", "config.json"},
        {"tokenizer", "the tokenizer"},
        {"chat_template", "the chat template"},
        {"sampling_defaults", "the sampling defaults (generation_config.json)"},
        {"dtype", "--dtype"},
        {"quantize", "--quantize"},
        {"activations", "--activations"},
    };
    if (json_equal(earlier, now))
        return GL_OK;
    gl_text_buffer list = {0};
    for (size_t i = 0; i < GL_COUNT(parts); i++) {
        const char *was = part_of(earlier, parts[i].key), *is = part_of(now, parts[i].key);
        if (was && is && strcmp(was, is) != 0)
            add_to_list(&list, parts[i].phrase[0] == '-'
                                   ? gl_format("%s (%s, now %s)", parts[i].phrase, was, is)
                                   : gl_format("%s", parts[i].phrase));
    }
    list_adapters(&list, json_object_get(earlier, "adapters"), json_object_get(now, "adapters"));
    gl_fail(err, GL_FAILED_PRECONDITION, "%s",
            list.size ? list.bytes : "a part that this release does not know");
    free(list.bytes);
    return GL_FAILED_PRECONDITION;
}
