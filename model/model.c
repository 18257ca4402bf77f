#include "model/model.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "base/memory.h"
#include "model/audio_config.h"
#include "model/config_keys.h"
#include "model/families/registry.h"
#include "model/lora_open.h"
#include "model/tables.h"
#include "model/tensors.h"
#include "model/weights/locate.h"

/* A checkpoint that has no draft layer may be given one in this file. It is no part of the model's
 * fingerprint, since it changes no result. */
#define DRAFT_FILE "mtp.safetensors"

static gl_status add_eos_id(gl_model_info *info, const json_t *value, gl_error *err) {
    json_int_t id = json_is_integer(value) ? json_integer_value(value) : -1;
    if (id < 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "eos_token_id must hold whole numbers, from 0 up");
    /* A vocabulary that was cut short may leave such an id behind. The model can never sample
     * it. */
    if (id >= info->vocab)
        return GL_OK;
    for (uint32_t i = 0; i < info->eos_count; i++)
        if (info->eos_ids[i] == id)
            return GL_OK;
    if (info->eos_count == GL_MAX_EOS_IDS)
        return gl_fail(err, GL_INVALID_ARGUMENT, "eos_token_id has more than %d ids",
                       GL_MAX_EOS_IDS);
    info->eos_ids[info->eos_count++] = (int32_t)id;
    return GL_OK;
}

static gl_status add_eos_ids(gl_model *model, const json_t *json, gl_error *err) {
    const json_t *field = gl_json_field(json, "eos_token_id");
    if (field && !json_is_array(field))
        return add_eos_id(&model->info, field, err);
    for (size_t i = 0; i < json_array_size(field); i++)
        GL_TRY(add_eos_id(&model->info, json_array_get(field, i), err));
    return GL_OK;
}

/* Adds transformers' defaults for the keys that `json` lacks, and lets the family read it. */
static gl_status read_family_config(gl_model *model, json_t *json, gl_error *err) {
    static const char *const unsupported[] = {"per_layer_config", "configuration_files"};
    json_t *nested = gl_json_field(json, "text_config"), *text = nested ? nested : json;
    GL_TRY(gl_refuse_set_keys(json, unsupported, GL_COUNT(unsupported), err));
    GL_TRY(gl_refuse_set_keys(text, unsupported, GL_COUNT(unsupported), err));
    if (model->family->defaults)
        json_object_update_missing_new(text, json_loads(model->family->defaults, 0, NULL));
    GL_TRY(model->family->read_config(json, &model->config, &model->info, err));
    return gl_is_speech_model(&model->info)
               ? GL_OK
               : gl_require_full_attention(text, model->info.max_context, err);
}

static gl_status apply_config(gl_model *model, const json_t *json, gl_error *err) {
    model->json = json_deep_copy(json);
    GL_TRY(gl_choose_family(model, model->json, err));
    model->source.fp8 = model->family->fp8;
    GL_TRY(gl_source_configure(&model->source, model->json, err));
    json_t *completed = json_deep_copy(json);
    gl_status status = read_family_config(model, completed, err);
    json_decref(completed);
    GL_TRY(status);
    if (gl_is_speech_model(&model->info))
        return GL_OK;
    GL_TRY(add_eos_ids(model, json, err));
    return add_eos_ids(model, gl_json_field(json, "text_config"), err);
}

/* Loads a JSON file and applies it. This frees `path`. */
static gl_status apply_file(gl_model *model, char *path,
                            gl_status (*apply)(gl_model *, const json_t *, gl_error *),
                            gl_error *err) {
    json_t *json = NULL;
    gl_status status = gl_json_load(path, &json, err);
    if (status == GL_OK && apply(model, json, err) != GL_OK)
        status = gl_fail_within(err, "%s", path);
    json_decref(json);
    free(path);
    return status;
}

/* Reads the settings files beside config.json, any of which may be absent. */
static gl_status apply_settings(gl_model *model, gl_error *err) {
    const char *folder = model->info.folder;
    if (gl_is_speech_model(&model->info))
        return gl_read_audio_config(folder, &model->info.speech, err);
    gl_status status =
        apply_file(model, gl_format("%s/generation_config.json", folder), add_eos_ids, err);
    return status == GL_NOT_FOUND ? GL_OK : status;
}

static gl_status open_checkpoint(gl_model *model, gl_error *err) {
    const json_t *named = gl_json_field(model->json, "transformers_weights");
    if (named && !json_is_string(named))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "%s/config.json: transformers_weights must be a string", model->info.folder);
    GL_TRY(
        gl_checkpoint_open(model->info.folder, json_string_value(named), &model->checkpoint, err));
    gl_checkpoint *checkpoint = model->checkpoint;
    model->source.checkpoint = checkpoint;
    /* A model that was saved without its head has no such prefix, and transformers adds it. */
    if (!gl_is_speech_model(&model->info) && !gl_checkpoint_has_prefix(checkpoint, "model.")) {
        gl_checkpoint_rename(checkpoint, "", "model.");
        gl_checkpoint_rename(checkpoint, "model.lm_head.", "lm_head.");
    }
    gl_status status = model->family->inspect
                           ? model->family->inspect(model->config, checkpoint, &model->info, err)
                           : GL_OK;
    if (status == GL_OK)
        status = gl_open_tables(model, err);
    if (status == GL_OK)
        status = gl_check_tensors(model, err);
    return status == GL_OK ? GL_OK : gl_fail_within(err, "%s", model->info.folder);
}

static gl_status open_model(gl_model *model, const char *name, bool random_weights, gl_error *err) {
    char *path = NULL;
    GL_TRY(gl_locate_model(name, &path, err));
    model->info.path = path;
    struct stat file;
    if (stat(path, &file) == 0 && !S_ISDIR(file.st_mode)) {
        if (!random_weights)
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "%s is a file; give a checkpoint's folder, or a config.json with "
                           "--random-weights",
                           name);
        model->info.folder = gl_format("%.*s", (int)GL_MAX(strrchr(path, '/') - path, 1), path);
        return apply_file(model, gl_format("%s", path), apply_config, err);
    }
    model->info.folder = gl_format("%s", path);
    GL_TRY(gl_refuse_lora_as_model(&model->info, err));
    GL_TRY(apply_file(model, gl_format("%s/config.json", path), apply_config, err));
    GL_TRY(apply_settings(model, err));
    return random_weights ? GL_OK : open_checkpoint(model, err);
}

/* Opens the LoRAs, and finds the largest rank and width, which size every stage's buffers for
 * them. */
static gl_status add_loras(gl_model *model, gl_error *err) {
    if (gl_is_speech_model(&model->info) && model->info.options.lora_count > 0)
        return gl_fail(err, GL_UNIMPLEMENTED, "--lora does not apply to a speech model");
    GL_TRY(gl_lora_set_open(model, err));
    gl_loader loader = gl_model_loader(model, GL_F32);
    if (model->loras)
        GL_TRY(gl_model_count_whole(model, &loader, err));
    model->lora = (gl_lora_work){.rank = loader.lora.rank, .width = loader.lora.width};
    return GL_OK;
}

static gl_status check_fp8_activations(const gl_model *model, gl_error *err) {
    if (gl_is_speech_model(&model->info))
        return gl_fail(err, GL_UNIMPLEMENTED, "--activations fp8 does not apply to a speech model");
    gl_loader loader = gl_model_loader(model, GL_BF16);
    GL_TRY(gl_model_count_whole(model, &loader, err));
    if (loader.fp8_flops > 0)
        return GL_OK;
    gl_quantize quantize = model->info.options.quantize;
    if (quantize == GL_QUANTIZE_NONE)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "--activations fp8 needs FP8 weights, and %s has none; add --quantize fp8",
                       model->info.path);
    return gl_fail(err, GL_INVALID_ARGUMENT,
                   "--activations fp8 needs FP8 weights, and --quantize %s leaves none",
                   gl_quantize_name(quantize));
}

static gl_status find_draft_layer(gl_model *model, gl_error *err) {
    const gl_draft_family *draft = model->family->draft;
    if (!draft)
        return gl_fail(err, GL_UNIMPLEMENTED, "a %s has no draft layer", model->info.architecture);
    gl_source *source = &model->draft_source;
    *source = model->source;
    source->loras = NULL;
    if (model->checkpoint && !gl_checkpoint_has_prefix(model->checkpoint, draft->prefix)) {
        if (gl_checkpoint_open(model->info.folder, DRAFT_FILE, &model->draft_file, err) ==
            GL_NOT_FOUND)
            return gl_fail(err, GL_NOT_FOUND,
                           "the checkpoint has no tensor under %s* and no " DRAFT_FILE,
                           draft->prefix);
        if (!model->draft_file)
            return err->status;
        source->checkpoint = model->draft_file;
    }
    if (draft->inspect)
        GL_TRY(draft->inspect(model->config, model->json, source->checkpoint, err));
    return model->checkpoint ? gl_check_draft_tensors(model, err) : GL_OK;
}

/* The model runs just as well without a draft layer, so a fault in that is kept and not returned.
 * This comes last, since it copies the model. */
static void add_draft_layer(gl_model *model) {
    gl_model_info *info = &model->info;
    if (find_draft_layer(model, &model->draft_failure) != GL_OK) {
        info->no_draft_layer = model->draft_failure.message;
        return;
    }
    gl_model *without = gl_duplicate(model, 1, sizeof *model);
    without->info.options.draft_layer = false;
    model->without_draft_layer = without;
    info->draft_layer = true;
    info->draft_experts = model->family->draft->has_experts ? info->experts : 0;
}

gl_status gl_model_open(const char *name, const gl_model_options *options, gl_model **out,
                        gl_error *err) {
    *out = gl_alloc(1, sizeof **out);
    (*out)->info.options = *options;
    (*out)->source.quantize = options->quantize;
    (*out)->source.fp8_activations = options->fp8_activations;
    gl_error cause; /* a missing optional file must leave no trace in `err` */
    gl_status status = open_model(*out, name, options->random_weights, &cause);
    if (status == GL_OK && options->random_weights)
        status = gl_open_tables(*out, &cause);
    if (status == GL_OK)
        status = add_loras(*out, &cause);
    if (status == GL_OK && options->fp8_activations)
        status = check_fp8_activations(*out, &cause);
    if (status == GL_OK && options->draft_layer)
        add_draft_layer(*out);
    if (status != GL_OK) {
        *err = cause;
        gl_model_close(*out);
        *out = NULL;
    }
    return status;
}

void gl_model_close(gl_model *model) {
    if (!model)
        return;
    gl_lora_set_close(model->loras);
    gl_checkpoint_close(model->checkpoint);
    gl_checkpoint_close(model->draft_file);
    free(model->without_draft_layer);
    json_decref(model->json);
    free(model->config);
    free((char *)model->info.path);
    free((char *)model->info.folder);
    free(model);
}

const gl_model_info *gl_model_describe(const gl_model *model) {
    return &model->info;
}

const gl_model *gl_model_without_draft_layer(const gl_model *model) {
    return model->without_draft_layer ? model->without_draft_layer : model;
}
