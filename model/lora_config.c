#include "model/lora_config.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <math.h>
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

enum { DEFAULT_RANK = 8, DEFAULT_ALPHA = 8 };

static bool is_set(const json_t *value) {
    if (json_is_array(value) || json_is_object(value))
        return json_array_size(value) + json_object_size(value) > 0;
    return value && !json_is_false(value);
}

/* PEFT changes the base weights when it loads a LoRA that was initialised in one of these ways. */
static bool rewrites_base(const char *initialization) {
    static const char *const ways[] = {"pissa", "olora", "corda", "loftq", "lora_ga", "astra"};
    for (size_t i = 0; initialization && i < GL_COUNT(ways); i++)
        if (strncasecmp(initialization, ways[i], strlen(ways[i])) == 0)
            return true;
    return false;
}

gl_status gl_check_lora_config(const json_t *config, gl_error *err) {
    static const char *const variants[] = {"use_dora",
                                           "lora_bias",
                                           "modules_to_save",
                                           "target_parameters",
                                           "trainable_token_indices",
                                           "layer_replication",
                                           "alora_invocation_tokens",
                                           "use_qalora",
                                           "use_bdlora",
                                           "arrow_config",
                                           "kasa_config"};
    const char *type = json_string_value(json_object_get(config, "peft_type"));
    if (!type || strcmp(type, "LORA") != 0)
        return gl_fail(err, GL_UNIMPLEMENTED, "peft_type is %s, but only LORA is supported",
                       type ? type : "missing");
    for (size_t i = 0; i < GL_COUNT(variants); i++)
        if (is_set(gl_json_field(config, variants[i])))
            return gl_fail(err, GL_UNIMPLEMENTED, "%s is set, but only plain LoRA is supported",
                           variants[i]);
    const char *start = json_string_value(json_object_get(config, "init_lora_weights"));
    if (rewrites_base(start))
        return gl_fail(err, GL_UNIMPLEMENTED,
                       "init_lora_weights is %s, which changes the base weights; have PEFT convert "
                       "it to a plain LoRA",
                       start);
    return GL_OK;
}

/* Finds whether `pattern`, put between `before` and `after`, matches `module`. */
static gl_status pattern_matches(const char *before, const char *pattern, const char *after,
                                 const char *module, bool *matches, gl_error *err) {
    char *whole = gl_format("^%s(?:%s)%s", before, pattern, after);
    int code;
    PCRE2_SIZE offset;
    pcre2_code *compiled =
        pcre2_compile((PCRE2_SPTR)whole, PCRE2_ZERO_TERMINATED, 0, &code, &offset, NULL);
    free(whole);
    if (!compiled)
        return gl_fail(err, GL_INVALID_ARGUMENT, "'%s' is not a regular expression", pattern);
    pcre2_match_data *found = pcre2_match_data_create_from_pattern(compiled, NULL);
    code = pcre2_match(compiled, (PCRE2_SPTR)module, PCRE2_ZERO_TERMINATED, 0, 0, found, NULL);
    pcre2_match_data_free(found);
    pcre2_code_free(compiled);
    *matches = code >= 0;
    if (code < 0 && code != PCRE2_ERROR_NOMATCH)
        return gl_fail(err, GL_INVALID_ARGUMENT, "'%s' takes too long to match", pattern);
    return GL_OK;
}

/* Moves `holder` and `key` to the first entry of `patterns` that matches the module, if any. */
static gl_status find_override(const json_t **holder, const char **key, const char *patterns,
                               const char *module, gl_error *err) {
    json_t *table = gl_json_field(*holder, patterns);
    if (table && !json_is_object(table))
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s must be an object", patterns);
    for (void *entry = json_object_iter(table); entry;
         entry = json_object_iter_next(table, entry)) {
        bool matches = false;
        if (pattern_matches("(.*\\.)?", json_object_iter_key(entry), "$", module, &matches, err) !=
            GL_OK)
            return gl_fail_within(err, "%s", patterns);
        if (matches) {
            *holder = table;
            *key = json_object_iter_key(entry);
            break;
        }
    }
    return GL_OK;
}

gl_status gl_lora_settings(const json_t *config, const char *module, uint32_t *rank, float *scale,
                           gl_error *err) {
    const json_t *ranks = config, *alphas = config;
    const char *rank_key = "r", *alpha_key = "lora_alpha";
    double alpha = DEFAULT_ALPHA;
    *rank = DEFAULT_RANK;
    bool stabilized = false;
    GL_TRY(find_override(&ranks, &rank_key, "rank_pattern", module, err));
    GL_TRY(find_override(&alphas, &alpha_key, "alpha_pattern", module, err));
    if (json_object_get(ranks, rank_key) &&
        gl_json_count(ranks, rank_key, 1, GL_MAX_LORA_RANK, rank, err) != GL_OK)
        return ranks == config ? err->status : gl_fail_within(err, "rank_pattern");
    if (json_object_get(alphas, alpha_key) &&
        gl_json_number(alphas, alpha_key, -1e9, 1e9, &alpha, err) != GL_OK)
        return alphas == config ? err->status : gl_fail_within(err, "alpha_pattern");
    GL_TRY(gl_json_optional_flag(config, "use_rslora", &stabilized, err));
    *scale = (float)(alpha / (stabilized ? sqrt(*rank) : *rank));
    return GL_OK;
}

bool gl_target_matches(const char *target, const char *module) {
    size_t length = strlen(target), all = strlen(module);
    return length <= all && strcmp(module + all - length, target) == 0 &&
           (length == all || module[all - length - 1] == '.');
}

/* `modules` is a regular expression, or a list of the ends of names. */
static gl_status names_module(const json_t *modules, const char *module, bool *named,
                              gl_error *err) {
    *named = false;
    if (json_is_string(modules))
        return pattern_matches("", json_string_value(modules), "$", module, named, err);
    for (size_t i = 0; i < json_array_size(modules); i++) {
        const char *end = json_string_value(json_array_get(modules, i));
        if (!end)
            return gl_fail(err, GL_INVALID_ARGUMENT, "it must hold strings");
        *named |= gl_target_matches(end, module);
    }
    return GL_OK;
}

/* With another layers_pattern the numbers are not those of layers, and the tensors decide. */
static bool counts_layers(const json_t *config) {
    const json_t *pattern = gl_json_field(config, "layers_pattern");
    const char *word =
        json_string_value(json_array_size(pattern) == 1 ? json_array_get(pattern, 0) : pattern);
    return !is_set(pattern) || (word && (!*word || gl_target_matches("layers", word)));
}

/* PEFT transforms a module that the list names in full, whatever its layer. */
static bool is_in_chosen_layer(const json_t *config, const char *module) {
    const json_t *layers = gl_json_field(config, "layers_to_transform");
    const json_t *targets = gl_json_field(config, "target_modules");
    if (!is_set(layers) || json_is_string(targets) || !counts_layers(config))
        return true;
    for (size_t i = 0; i < json_array_size(targets); i++)
        if (strcmp(json_string_value(json_array_get(targets, i)), module) == 0)
            return true;
    const char *layer = strstr(module, "layers.");
    json_int_t number = layer ? strtol(layer + strlen("layers."), NULL, 10) : -1;
    bool chosen = json_is_integer(layers) && json_integer_value(layers) == number;
    for (size_t i = 0; i < json_array_size(layers); i++)
        chosen |= json_integer_value(json_array_get(layers, i)) == number;
    return chosen;
}

gl_status gl_lora_targets(const json_t *config, const char *module, bool *targeted, gl_error *err) {
    const json_t *targets = gl_json_field(config, "target_modules");
    const char *text = json_string_value(targets);
    bool excluded = false;
    *targeted = !targets || (text && strcasecmp(text, "all-linear") == 0);
    if (!*targeted && names_module(targets, module, targeted, err) != GL_OK)
        return gl_fail_within(err, "target_modules");
    if (names_module(gl_json_field(config, "exclude_modules"), module, &excluded, err) != GL_OK)
        return gl_fail_within(err, "exclude_modules");
    *targeted = *targeted && !excluded && is_in_chosen_layer(config, module);
    return GL_OK;
}

bool gl_targets_are_filtered(const json_t *config) {
    return is_set(gl_json_field(config, "exclude_modules")) ||
           is_set(gl_json_field(config, "layers_to_transform"));
}
