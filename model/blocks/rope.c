#include "model/blocks/rope.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "model/config_keys.h"

/* RoPE's keys are in an object of parameters, or at the top of config.json. */
typedef struct {
    const json_t *config, *parameters;
    uint32_t context; /* max_position_embeddings */
} rope_keys;

/* Returns the parameters if they have the key, and otherwise the top of the config. */
static const json_t *holder_of(rope_keys keys, const char *key) {
    return gl_json_field(keys.parameters, key) ? keys.parameters : keys.config;
}

static gl_status read_factor(rope_keys keys, gl_rope *rope, gl_error *err) {
    return gl_json_number(keys.parameters, "factor", 1e-3, 1e6, &rope->factor, err);
}

/* Unlike with the other keys, transformers prefers the one at the top of the config. */
static gl_status read_original_context(rope_keys keys, gl_rope *rope, gl_error *err) {
    static const char KEY[] = "original_max_position_embeddings";
    rope->original_context = keys.context;
    GL_TRY(gl_json_optional_number(keys.parameters, KEY, 1, 1e9, &rope->original_context, err));
    return gl_json_optional_number(keys.config, KEY, 1, 1e9, &rope->original_context, err);
}

static double yarn_gain(const gl_rope *rope, double mscale) {
    return rope->factor > 1 ? 1 + 0.1 * mscale * log(rope->factor) : 1;
}

static gl_status read_yarn(rope_keys keys, gl_rope *rope, gl_error *err) {
    const json_t *json = keys.parameters;
    rope->kind = GL_ROPE_YARN;
    GL_TRY(read_original_context(keys, rope, err));
    rope->factor = keys.context / rope->original_context;
    if (!json_is_null(json_object_get(json, "factor")))
        GL_TRY(read_factor(keys, rope, err));
    if (gl_key_is_set(json, "beta_fast"))
        GL_TRY(gl_json_number(json, "beta_fast", 1e-6, 1e6, &rope->beta_fast, err));
    if (gl_key_is_set(json, "beta_slow"))
        GL_TRY(gl_json_number(json, "beta_slow", 1e-6, 1e6, &rope->beta_slow, err));
    rope->truncate = !json_object_get(json, "truncate");
    GL_TRY(gl_json_optional_flag(json, "truncate", &rope->truncate, err));
    double mscale = 0;
    GL_TRY(gl_json_optional_number(json, "mscale", 0, 100, &mscale, err));
    rope->amplitude = mscale > 0 && rope->mscale_all_dim > 0
                          ? yarn_gain(rope, mscale) / yarn_gain(rope, rope->mscale_all_dim)
                          : yarn_gain(rope, 1);
    return gl_json_optional_number(json, "attention_factor", 1e-3, 1e3, &rope->amplitude, err);
}

static gl_status read_llama3(rope_keys keys, gl_rope *rope, gl_error *err) {
    const json_t *json = keys.parameters;
    rope->kind = GL_ROPE_LLAMA3;
    GL_TRY(read_factor(keys, rope, err));
    GL_TRY(read_original_context(keys, rope, err));
    GL_TRY(gl_json_number(json, "low_freq_factor", 1e-6, 1e6, &rope->beta_slow, err));
    return gl_json_number(json, "high_freq_factor", rope->beta_slow, 1e6, &rope->beta_fast, err);
}

static gl_status read_scaling(rope_keys keys, gl_rope *rope, gl_error *err) {
    if (!json_is_object(keys.parameters))
        return gl_fail(err, GL_INVALID_ARGUMENT, "it must be an object");
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)keys.parameters, key, value) {
        if (json_is_object(value))
            return gl_fail(err, GL_UNIMPLEMENTED,
                           "%s has parameters of its own, but all layers must share theirs", key);
    }
    const json_t *field = gl_json_field(keys.parameters, "rope_type");
    if (!field)
        field = gl_json_field(keys.parameters, "type");
    const char *type = field ? json_string_value(field) : "default";
    if (!type)
        return gl_fail(err, GL_INVALID_ARGUMENT, "rope_type must be a string");
    if (strcmp(type, "default") == 0)
        return GL_OK;
    GL_TRY(gl_json_optional_number(keys.parameters, "mscale_all_dim", 0, 100, &rope->mscale_all_dim,
                                   err));
    if (strcmp(type, "yarn") == 0 || strcmp(type, "deepseek_yarn") == 0)
        return read_yarn(keys, rope, err);
    if (strcmp(type, "llama3") == 0)
        return read_llama3(keys, rope, err);
    if (strcmp(type, "linear") != 0 && strcmp(type, "dynamic") != 0)
        return gl_fail(err, GL_UNIMPLEMENTED,
                       "rope_type %s is not supported, only yarn, llama3, linear and dynamic",
                       type);
    /* Dynamic scaling begins past max_position_embeddings, where no sequence of ours goes. */
    rope->kind = strcmp(type, "linear") == 0 ? GL_ROPE_LINEAR : GL_ROPE_PLAIN;
    return read_factor(keys, rope, err);
}

/* transformers drops all of rope_parameters for a rope_scaling, and so runs with a base or a share
 * that the file's author can hardly have meant. */
static gl_status refuse_lost_keys(rope_keys keys, const gl_rope *rope, gl_error *err) {
    const struct {
        const char *key;
        double value;
    } used[] = {{"rope_theta", rope->theta}, {"partial_rotary_factor", rope->share}};
    for (size_t i = 0; i < GL_COUNT(used); i++) {
        const json_t *stated =
            gl_json_field(gl_json_field(keys.config, "rope_parameters"), used[i].key);
        if (stated && json_number_value(stated) != used[i].value &&
            !gl_json_field(keys.parameters, used[i].key))
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "rope_scaling replaces rope_parameters, whose %s would be lost; move "
                           "its keys into rope_parameters",
                           used[i].key);
    }
    return GL_OK;
}

gl_status gl_rope_read(const json_t *config, bool partial, gl_rope *rope, uint32_t *context,
                       gl_error *err) {
    *rope = (gl_rope){.theta = rope->theta,
                      .share = 1,
                      .factor = 1,
                      .amplitude = 1,
                      .beta_fast = 32,
                      .beta_slow = 1};
    GL_TRY(gl_json_count(config, "max_position_embeddings", 1, GL_MAX_CONTEXT, context, err));
    const char *key = gl_key_is_set(config, "rope_scaling") ? "rope_scaling" : "rope_parameters";
    rope_keys keys = {config, gl_json_field(config, key), *context};
    GL_TRY(gl_json_optional_number(holder_of(keys, "rope_theta"), "rope_theta", 1.001, 1e15,
                                   &rope->theta, err));
    GL_TRY(gl_json_optional_number(holder_of(keys, "partial_rotary_factor"),
                                   "partial_rotary_factor", 0, 1, &rope->share, err));
    if (keys.parameters && read_scaling(keys, rope, err) != GL_OK)
        return gl_fail_within(err, "%s", key);
    GL_TRY(refuse_lost_keys(keys, rope, err));
    /* Such a model ignores the share while nothing is scaled, and otherwise fails on it. */
    if (!partial && rope->share != 1 && rope->factor != 1)
        return gl_fail(err, GL_UNIMPLEMENTED, "partial_rotary_factor must be 1 for this model");
    /* The recipes for YaRN leave max_position_embeddings at the trained length. */
    if (rope->kind == GL_ROPE_YARN)
        *context = (uint32_t)fmax(
            *context, fmin(round(rope->factor * rope->original_context), GL_MAX_CONTEXT));
    return GL_OK;
}

/* Returns the pair that turns `turns` times over the original context. */
static double pair_turning(const gl_rope *rope, uint32_t dims, double turns) {
    return dims * log(rope->original_context / (2 * M_PI * turns)) / (2 * log(rope->theta));
}

/* Returns how much of the stretch a pair gets, before that is clamped to [0, 1]. */
static double stretch_share(const gl_rope *rope, uint32_t dims, uint32_t pair, double frequency) {
    if (rope->kind == GL_ROPE_PLAIN || rope->kind == GL_ROPE_LINEAR)
        return rope->kind == GL_ROPE_LINEAR;
    if (rope->kind == GL_ROPE_LLAMA3) {
        double turns = rope->original_context * frequency / (2 * M_PI);
        return (rope->beta_fast - turns) / (rope->beta_fast - rope->beta_slow);
    }
    double low = pair_turning(rope, dims, rope->beta_fast);
    double high = pair_turning(rope, dims, rope->beta_slow);
    low = fmax(rope->truncate ? floor(low) : low, 0);
    high = fmin(rope->truncate ? ceil(high) : high, dims - 1);
    return (pair - low) / (high == low ? 0.001 : high - low);
}

void gl_rope_frequencies(const gl_rope *rope, uint32_t dims, float *frequencies) {
    for (uint32_t pair = 0; pair < dims / 2; pair++) {
        double plain = pow(rope->theta, -2.0 * pair / dims);
        double share = fmin(fmax(stretch_share(rope, dims, pair, plain), 0), 1);
        frequencies[pair] = (float)(plain * (1 - share + share / rope->factor));
    }
}

double gl_rope_score_gain(const gl_rope *rope) {
    double gain = yarn_gain(rope, rope->mscale_all_dim);
    return gain * gain;
}
