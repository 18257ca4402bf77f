#include "model/families/registry.h"

#include "base/memory.h"
#include "model/config_keys.h"

/* This is the one list of families. The entry `llama` stands for gl_llama_family, which the folder
 * llama/ defines. */
// clang-format off
#define FAMILIES(X) \
    X(longcat)      \
    X(llama)        \
    X(qwen4)        \
    X(parakeet)
// clang-format on

#define DECLARE(name) extern const gl_family gl_##name##_family;
FAMILIES(DECLARE)
#define ADDRESS(name) &gl_##name##_family,
static const gl_family *const KNOWN[] = {FAMILIES(ADDRESS)};

/* Returns the name's index in the list, or -1. */
static int find_name(const char *const *names, const char *name) {
    for (int i = 0; name && names && names[i]; i++)
        if (strcmp(names[i], name) == 0)
            return i;
    return -1;
}

static bool take_family(gl_model *model, const char *name, bool is_type) {
    for (size_t i = 0; i < GL_COUNT(KNOWN); i++) {
        const gl_family *family = KNOWN[i];
        int place = find_name(is_type ? family->model_types : family->architectures, name);
        if (place >= 0) {
            model->family = family;
            model->info.architecture = family->architectures[place];
            return true;
        }
    }
    return false;
}

/* The architecture decides if it is known. Otherwise model_type does, as in transformers, which
 * saves the name of whatever class or wrapper held the weights. It cannot come first because
 * LongCat's releases have none, and it does not count beside auto_map, which stands for other
 * code. */
gl_status gl_choose_family(gl_model *model, const json_t *json, gl_error *err) {
    const char *name = json_string_value(json_array_get(json_object_get(json, "architectures"), 0));
    const char *type = json_string_value(json_object_get(json, "model_type"));
    bool custom = name && gl_key_is_set(json, "auto_map");
    if (take_family(model, name, false) || (!custom && take_family(model, type, true)))
        return GL_OK;
    if (!name && !type)
        return gl_fail(err, GL_INVALID_ARGUMENT, "architectures is missing");
    return gl_fail(err, GL_UNIMPLEMENTED,
                   "the %s %s is not supported; docs/reference/models.md lists those that are",
                   name ? "architecture" : "model_type", name ? name : type);
}
