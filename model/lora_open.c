#include "model/lora_open.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "model/lora_config.h"
#include "model/tensors.h"
#include "model/weights/locate.h"

#define CONFIG_FILE "adapter_config.json"
#define WEIGHTS_FILE "adapter_model.safetensors"
#define PEFT_PREFIX "base_model.model."
#define DOWN_SUFFIX ".lora_A.weight"
#define UP_SUFFIX ".lora_B.weight"

enum { MAX_NAME_BYTES = 128, COMPARED_VALUES = 8192 };

/* Notes a tensor of the model under its gl_module_key, as [rows, cols, gl_lora_use]. */
static gl_status note_module(void *modules, const gl_tensor *tensor, gl_error *err) {
    (void)err;
    json_object_set_new(
        modules, gl_module_key(tensor->name).text,
        json_pack("[Iii]", (json_int_t)tensor->rows, (int)tensor->cols, (int)tensor->lora_use));
    return GL_OK;
}

static json_int_t module_field(const json_t *module, size_t field) {
    return json_integer_value(json_array_get(module, field));
}

static gl_lora_use lora_use_of(const json_t *module) {
    return (gl_lora_use)module_field(module, 2);
}

static gl_status refuse_target(const char *what, const char *name, gl_error *err) {
    return gl_fail(
        err, GL_UNIMPLEMENTED,
        "%s %s is not supported: a LoRA may target only this model's attention and dense "
        "projections",
        what, name);
}

static gl_status find_half(const gl_lora_files *item, const char *stem, const char *suffix,
                           uint64_t rows, uint32_t cols, const gl_stored_tensor **out,
                           gl_error *err) {
    gl_tensor half = gl_linear_tensor(rows, cols, 1, "%s%s", stem, suffix);
    half.f32 = true; /* any type but FP8 */
    return gl_find_tensor(item->weights, &half, out, err);
}

static bool has_suffix(const char *name, const char *suffix) {
    return strlen(name) >= strlen(suffix) &&
           strcmp(name + strlen(name) - strlen(suffix), suffix) == 0;
}

static const char *without_prefix(const char *name) {
    return strncmp(name, PEFT_PREFIX, strlen(PEFT_PREFIX)) == 0 ? name + strlen(PEFT_PREFIX) : name;
}

static bool is_real(const gl_stored_tensor *tensor) {
    return tensor->type == GL_STORED_BF16 || tensor->type == GL_STORED_F16 ||
           tensor->type == GL_STORED_F32;
}

static gl_status compare_values(const gl_stored_tensor *a, const gl_stored_tensor *b, bool *same,
                                gl_error *err) {
    *same = is_real(a) && is_real(b) && a->dims == b->dims &&
            memcmp(a->shape, b->shape, a->dims * sizeof *a->shape) == 0;
    uint64_t count = *same ? a->bytes / gl_stored_size(a->type) : 0;
    for (uint64_t first = 0; first < count && *same; first += COMPARED_VALUES) {
        _Alignas(float) char values[2][COMPARED_VALUES * sizeof(float)];
        size_t chunk = GL_MIN(count - first, COMPARED_VALUES);
        GL_TRY(gl_checkpoint_read(a, first, chunk, GL_F32, values[0], err));
        GL_TRY(gl_checkpoint_read(b, first, chunk, GL_F32, values[1], err));
        *same = memcmp(values[0], values[1], chunk * sizeof(float)) == 0;
    }
    return GL_OK;
}

/* PEFT may save the embedding and the head beside the LoRAs, and loads them over the model's. */
static gl_status check_saved_weight(const gl_model *model, const gl_stored_tensor *saved,
                                    gl_error *err) {
    gl_tensor_name key = gl_module_key(without_prefix(saved->name));
    bool head = strcmp(key.text, "lm_head") == 0, same = false;
    if (!model->checkpoint || (!head && strcmp(key.text, "model.embed_tokens") != 0))
        return refuse_target("tensor", saved->name, err);
    /* A head that the checkpoint lacks is tied to the embedding. */
    static const char *const names[] = {"lm_head.weight", "model.embed_tokens.weight",
                                        "model.language_model.embed_tokens.weight"};
    const gl_stored_tensor *own = NULL;
    for (size_t i = head ? 0 : 1; i < GL_COUNT(names) && !own; i++)
        own = gl_checkpoint_find(model->checkpoint, names[i]);
    if (own)
        GL_TRY(compare_values(saved, own, &same, err));
    if (same)
        return GL_OK;
    return gl_fail(err, GL_UNIMPLEMENTED,
                   "tensor %s differs from the model's, and replacing that is not supported; save "
                   "the result of PEFT's merge_and_unload, and run that",
                   saved->name);
}

/* Adds the LoRA of which `tensor` is one half, unless the other half did. */
static gl_status add_lora(gl_model *model, gl_lora_files *item, const json_t *modules,
                          const gl_stored_tensor *tensor, gl_error *err) {
    const char *name = tensor->name;
    /* A LoRA of the multimodal model may have tensors for the vision tower too. */
    if (gl_is_extra_tensor(model->family, without_prefix(name)))
        return GL_OK;
    if (!has_suffix(name, DOWN_SUFFIX) && !has_suffix(name, UP_SUFFIX))
        return check_saved_weight(model, tensor, err);
    gl_tensor_name stem = gl_name("%.*s", (int)(strlen(name) - strlen(DOWN_SUFFIX)), name);
    gl_tensor_name module = gl_name("%s", without_prefix(stem.text));
    gl_tensor_name key = gl_module_key(module.text);
    const json_t *target = json_object_get(modules, key.text);
    if (!target)
        return gl_fail(err, GL_INVALID_ARGUMENT, "it targets %s, which this model does not have",
                       module.text);
    if (lora_use_of(target) == GL_LORA_NONE)
        return refuse_target("the target", module.text, err);
    bool targeted = false;
    GL_TRY(gl_lora_targets(item->config, module.text, &targeted, err));
    if (!targeted)
        return GL_OK;
    const json_t *place = json_object_get(item->places, key.text);
    if (place) {
        const gl_lora *known = &item->loras[json_integer_value(place)];
        if (strcmp(known->down->name, name) != 0 && strcmp(known->up->name, name) != 0)
            return gl_fail(err, GL_INVALID_ARGUMENT, "it targets %s twice", key.text);
        return GL_OK;
    }
    size_t count = json_object_size(item->places);
    gl_lora *lora = &item->loras[count];
    GL_TRY(gl_lora_settings(item->config, module.text, &lora->rank, &lora->scale, err));
    GL_TRY(find_half(item, stem.text, DOWN_SUFFIX, lora->rank, (uint32_t)module_field(target, 1),
                     &lora->down, err));
    GL_TRY(find_half(item, stem.text, UP_SUFFIX, (uint64_t)module_field(target, 0), lora->rank,
                     &lora->up, err));
    json_object_set_new(item->places, key.text, json_integer((json_int_t)count));
    model->info.split_by_lora |= lora_use_of(target) == GL_LORA_MERGED;
    return GL_OK;
}

/* Returns the first of `modules` that a target names, or NULL. */
static const char *first_match(json_t *modules, const char *target) {
    for (void *next = json_object_iter(modules); next; next = json_object_iter_next(modules, next))
        if (gl_target_matches(target, json_object_iter_key(next)))
            return json_object_iter_key(next);
    return NULL;
}

/* PEFT passes over a listed target that the model lacks, so that one list serves many models. */
static gl_status check_listed_targets(const gl_lora_files *item, json_t *modules, gl_error *err) {
    const json_t *targets = json_object_get(item->config, "target_modules");
    for (size_t i = 0; i < json_array_size(targets); i++) {
        const char *listed = json_string_value(json_array_get(targets, i));
        if (!listed)
            return gl_fail(err, GL_INVALID_ARGUMENT, "target_modules must hold strings");
        gl_tensor_name target = gl_module_key(listed);
        const char *module =
            first_match(item->places, target.text) ? NULL : first_match(modules, target.text);
        if (module && lora_use_of(json_object_get(modules, module)) == GL_LORA_NONE)
            return refuse_target("the target", listed, err);
        if (module)
            return gl_fail(err, GL_DATA_LOSS, "target_modules lists %s, but it has no tensors",
                           listed);
    }
    return GL_OK;
}

static gl_status read_files(gl_lora_files *item, const char *folder, gl_error *err) {
    GL_TRY(gl_locate_model(folder, &item->folder, err));
    char *config = gl_format("%s/" CONFIG_FILE, item->folder);
    gl_status status = gl_json_load(config, &item->config, err);
    if (status == GL_OK && gl_check_lora_config(item->config, err) != GL_OK)
        status = gl_fail_within(err, "%s", config);
    free(config);
    GL_TRY(status);
    return gl_checkpoint_open(item->folder, WEIGHTS_FILE, &item->weights, err);
}

static gl_status open_lora(gl_model *model, gl_lora_files *item, const char *folder,
                           json_t *modules, gl_error *err) {
    GL_TRY(read_files(item, folder, err));
    item->places = json_object();
    item->loras = gl_alloc(item->weights->tensor_count, sizeof *item->loras);
    for (size_t i = 0; i < item->weights->tensor_count; i++)
        GL_TRY(add_lora(model, item, modules, &item->weights->tensors[i], err));
    if (!gl_targets_are_filtered(item->config))
        GL_TRY(check_listed_targets(item, modules, err));
    if (json_object_size(item->places) == 0)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "it has no LoRA that its target_modules apply to this model");
    return GL_OK;
}

static gl_status check_name(const gl_lora_set *loras, const char *name, gl_error *err) {
    json_t *text = json_string(name);
    bool is_text = text != NULL;
    json_decref(text);
    if (!is_text || !*name || strlen(name) > MAX_NAME_BYTES)
        return gl_fail(err, GL_INVALID_ARGUMENT, "an adapter's name must be 1 to %d bytes of UTF-8",
                       MAX_NAME_BYTES);
    for (uint32_t i = 0; i < loras->count; i++)
        if (strcmp(loras->names[i], name) == 0)
            return gl_fail(err, GL_INVALID_ARGUMENT, "two adapters are named %s", name);
    return GL_OK;
}

static gl_status open_each(gl_model *model, json_t *modules, gl_error *err) {
    gl_model_options *options = &model->info.options;
    GL_TRY(gl_model_list_tensors(model, note_module, modules, err));
    gl_lora_set *loras = model->loras = gl_alloc(1, sizeof *loras);
    for (uint32_t i = 0; i < options->lora_count; i++) {
        gl_lora_place *place = &options->loras[i];
        GL_TRY(check_name(loras, place->name, err));
        loras->names[loras->count++] = gl_format("%s", place->name);
        if (open_lora(model, &loras->items[i], place->folder, modules, err) != GL_OK)
            return gl_fail_within(err, "adapter %s", place->name);
        *place = (gl_lora_place){loras->names[i], loras->items[i].folder};
    }
    model->source.loras = loras;
    model->info.loras = loras->count;
    model->info.lora_names = (const char *const *)loras->names;
    return GL_OK;
}

gl_status gl_lora_set_open(gl_model *model, gl_error *err) {
    if (model->info.options.lora_count == 0)
        return GL_OK;
    json_t *modules = json_object();
    gl_status status = open_each(model, modules, err);
    json_decref(modules);
    return status;
}

static bool has_file(const char *folder, const char *name) {
    char *path = gl_format("%s/%s", folder, name);
    bool found = access(path, F_OK) == 0;
    free(path);
    return found;
}

static bool is_given_as_lora(const gl_model_info *info) {
    bool given = false;
    for (uint32_t i = 0; i < info->options.lora_count && !given; i++) {
        char *folder = NULL;
        gl_error ignored; /* opening the LoRA reports it */
        given = gl_locate_model(info->options.loras[i].folder, &folder, &ignored) == GL_OK &&
                strcmp(folder, info->folder) == 0;
        free(folder);
    }
    return given;
}

gl_status gl_refuse_lora_as_model(const gl_model_info *info, gl_error *err) {
    const char *folder = info->folder;
    if (!has_file(folder, CONFIG_FILE))
        return GL_OK;
    if (has_file(folder, "config.json")) {
        if (is_given_as_lora(info))
            return GL_OK;
        return gl_fail(err, GL_FAILED_PRECONDITION,
                       "%s also has an " CONFIG_FILE ", which transformers would apply; give the "
                       "folder again as --lora NAME=DIR, or remove that file if the weights are "
                       "merged",
                       folder);
    }
    char *path = gl_format("%s/" CONFIG_FILE, folder);
    json_t *config = NULL;
    if (gl_json_load(path, &config, err) == GL_OK) {
        const char *base = json_string_value(json_object_get(config, "base_model_name_or_path"));
        gl_fail(err, GL_INVALID_ARGUMENT,
                "%s is an adapter; give it as --lora NAME=DIR, and its base (%s) as the model",
                folder, base ? base : "which it does not name");
    }
    json_decref(config);
    free(path);
    return err->status;
}
