#include "coordinator/api/request/generation_config.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"
#include "coordinator/api/request/fields.h"
#include "coordinator/api/request/json.h"

/* Old releases of transformers wrote their default max_length into every config. */
enum { DEFAULT_MAX_TOKENS = 256, NEUTRAL_MAX_LENGTH = 20 };

typedef enum { ALWAYS, IF_SAMPLING, IF_GREEDY } condition;

/* These keys change the output of transformers' generate, and no field in gl_fields applies them.
 * Each does nothing while it is false, an empty list or its neutral number. The keys of beam search
 * are not listed, since they do nothing without num_beams. */
static const struct {
    const char *key;
    double neutral;
    condition when;
} refused[] = {
    {"num_beams", 1, ALWAYS},
    {"num_return_sequences", 1, ALWAYS},
    {"constraints", -1, ALWAYS},
    {"force_words_ids", -1, ALWAYS},
    {"penalty_alpha", 0, IF_GREEDY},
    {"dola_layers", -1, ALWAYS},
    {"guidance_scale", 1, ALWAYS},
    {"no_repeat_ngram_size", 0, ALWAYS},
    {"encoder_no_repeat_ngram_size", 0, ALWAYS},
    {"encoder_repetition_penalty", 1, ALWAYS},
    {"exponential_decay_length_penalty", -1, ALWAYS},
    {"forced_bos_token_id", -1, ALWAYS},
    {"force_bos_token_to_be_generated", 0, ALWAYS},
    {"forced_eos_token_id", -1, ALWAYS},
    {"max_time", -1, ALWAYS},
    {"token_healing", 0, ALWAYS},
    {"watermarking_config", -1, ALWAYS},
    {"typical_p", 1, IF_SAMPLING},
    {"top_h", -1, IF_SAMPLING},
    {"epsilon_cutoff", 0, IF_SAMPLING},
    {"eta_cutoff", 0, IF_SAMPLING},
};

static gl_status refuse(const char *what, gl_error *err) {
    return gl_fail(err, GL_UNIMPLEMENTED,
                   "%s would change the output, and is not supported; remove it to run without it",
                   what);
}

static bool is_neutral(const json_t *value, double neutral) {
    return !value || json_is_false(value) || (json_is_array(value) && !json_array_size(value)) ||
           (json_is_number(value) && json_number_value(value) == neutral);
}

static gl_status check_supported(const json_t *config, gl_error *err) {
    bool samples = false;
    GL_TRY(gl_json_optional_flag(config, "do_sample", &samples, err));
    for (size_t i = 0; i < GL_COUNT(refused); i++)
        if (refused[i].when != (samples ? IF_GREEDY : IF_SAMPLING) &&
            !is_neutral(gl_json_field(config, refused[i].key), refused[i].neutral))
            return refuse(refused[i].key, err);
    const char *cache = json_string_value(json_object_get(config, "cache_implementation"));
    if (cache && strcmp(cache, "quantized") == 0)
        return refuse("cache_implementation \"quantized\"", err);
    return GL_OK;
}

/* The id of a sequence that has one token, or else NULL. */
static json_t *lone_token(const json_t *sequence) {
    json_t *id = json_array_get(sequence, 0);
    return json_array_size(sequence) == 1 && json_is_integer(id) ? id : NULL;
}

static bool is_end_of_text(const json_t *config, const json_t *id) {
    const json_t *ends = json_object_get(config, "eos_token_id");
    bool found = json_equal(ends, id);
    for (size_t i = 0; i < json_array_size(ends); i++)
        found |= json_equal(json_array_get(ends, i), id);
    return found;
}

static gl_status add_bad_words(const json_t *config, json_t *fields, gl_error *err) {
    const json_t *words = gl_json_field(config, "bad_words_ids");
    if (words && !json_is_array(words))
        return gl_fail(err, GL_INVALID_ARGUMENT, "bad_words_ids must be a list of lists of ids");
    if (words && !json_object_get(fields, "suppress_tokens"))
        json_object_set_new(fields, "suppress_tokens", json_array());
    for (size_t i = 0; i < json_array_size(words); i++) {
        json_t *id = lone_token(json_array_get(words, i));
        if (!id)
            return refuse("an entry of bad_words_ids that is not one token", err);
        if (!is_end_of_text(config, id))
            json_array_append(json_object_get(fields, "suppress_tokens"), id);
    }
    return GL_OK;
}

/* save_pretrained writes it as a list of pairs, such as [[[17], -5.0]]. */
static gl_status add_sequence_bias(const json_t *config, json_t *fields, gl_error *err) {
    const json_t *pairs = gl_json_field(config, "sequence_bias");
    if (pairs && !json_is_array(pairs))
        return refuse("a sequence_bias that is not a list", err);
    if (pairs)
        json_object_set_new(fields, "logit_bias", json_object());
    for (size_t i = 0; i < json_array_size(pairs); i++) {
        const json_t *pair = json_array_get(pairs, i), *id = lone_token(json_array_get(pair, 0));
        json_t *bias = json_array_get(pair, 1);
        if (!id || !json_is_number(bias) || json_number_value(bias) < -100 ||
            json_number_value(bias) > 100)
            return refuse("an entry of sequence_bias that is not one token and a number from -100 "
                          "to 100",
                          err);
        char key[24];
        snprintf(key, sizeof key, "%" JSON_INTEGER_FORMAT, json_integer_value(id));
        json_object_set(json_object_get(fields, "logit_bias"), key, bias);
    }
    return GL_OK;
}

static gl_status check_fields(json_t *fields, gl_api_request **out, gl_error *err) {
    GL_TRY(gl_request_from_json(fields, out, err));
    return gl_fields_check(*out, err);
}

/* Each key is checked alone, so that a refusal can name the file's key as well as the field. */
static gl_status add_applied(const json_t *config, json_t *fields, gl_error *err) {
    for (const gl_field *row = gl_fields; row < gl_fields + gl_field_count; row++) {
        const char *key = row->config_key, *field = row->name;
        if (row->always_in_defaults)
            json_object_set_new(fields, field, json_real(row->sampling.neutral));
        json_t *value = key ? gl_json_field(config, key) : NULL;
        if (!value)
            continue;
        json_t *alone = json_pack("{sO}", field, value);
        gl_api_request *request;
        gl_status status = check_fields(alone, &request, err);
        gl_message_free(request);
        json_object_update_new(fields, alone);
        if (status != GL_OK)
            return strcmp(key, field) == 0 ? status : gl_fail_within(err, "%s", key);
    }
    return GL_OK;
}

/* Defaults are part of a model's identity, so what has no effect is left out. */
static void settle_lengths(json_t *fields) {
    if (json_object_get(fields, "max_tokens") ||
        is_neutral(json_object_get(fields, "max_length"), NEUTRAL_MAX_LENGTH))
        json_object_del(fields, "max_length");
    if (!json_object_get(fields, "max_tokens") && !json_object_get(fields, "max_length"))
        json_object_set_new(fields, "max_tokens", json_integer(DEFAULT_MAX_TOKENS));
    if (json_object_get(fields, "min_tokens") ||
        is_neutral(json_object_get(fields, "min_length"), 0))
        json_object_del(fields, "min_length");
    if (is_neutral(json_object_get(fields, "min_tokens"), 0))
        json_object_del(fields, "min_tokens");
}

static gl_status read_defaults(const json_t *config, json_t *fields, gl_api_request **out,
                               gl_error *err) {
    GL_TRY(check_supported(config, err));
    GL_TRY(add_applied(config, fields, err));
    GL_TRY(add_bad_words(config, fields, err));
    GL_TRY(add_sequence_bias(config, fields, err));
    settle_lengths(fields);
    if (json_is_false(json_object_get(config, "do_sample")))
        json_object_set_new(fields, "temperature", json_integer(0));
    return check_fields(fields, out, err);
}

gl_status gl_request_defaults_load(const char *folder, gl_api_request *defaults, gl_error *err) {
    char *path = gl_format("%s/generation_config.json", folder);
    json_t *config = NULL;
    gl_status status = gl_json_load(path, &config, err);
    if (status == GL_NOT_FOUND) {
        free(path);
        path = gl_format("%s/config.json", folder);
        status = gl_json_load(path, &config, err);
    }
    json_t *fields = json_object();
    gl_api_request *request = NULL;
    if (status == GL_OK || status == GL_NOT_FOUND) {
        status = read_defaults(config, fields, &request, err);
        if (status != GL_OK)
            gl_fail_within(err, "%s", path);
    }
    *defaults = status == GL_OK ? *request : (gl_api_request){0};
    if (status == GL_OK)
        free(request);
    else
        gl_message_free(request);
    json_decref(fields);
    json_decref(config);
    free(path);
    return status;
}

void gl_request_defaults_clear(gl_api_request *defaults) {
    if (defaults->base.descriptor)
        gl_message_free(gl_duplicate(defaults, 1, sizeof *defaults));
    *defaults = (gl_api_request){0};
}
