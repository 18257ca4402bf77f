#include "model/tensors.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "base/memory.h"
#include "model/tables.h"

typedef struct {
    const gl_source *source;
    gl_visit_tensor_fn *visit;
    void *context;
    json_t *seen; /* names come again for slices, and for a head that is tied to the embedding */
} listing;

static gl_status list_once(void *context, const gl_tensor *tensor, gl_error *err) {
    const listing *list = context;
    if (json_object_get(list->seen, tensor->name))
        return GL_OK;
    json_object_set_new(list->seen, tensor->name, json_null());
    gl_tensor stored = *tensor;
    stored.fp8 = gl_stored_in_fp8(list->source, tensor);
    GL_TRY(list->visit(list->context, &stored, err));
    if (!stored.fp8)
        return GL_OK;
    gl_tensor scales = gl_scale_tensor(tensor);
    scales.f32 = list->source->fp8.f32_scales;
    return list->visit(list->context, &scales, err);
}

gl_status gl_model_count_whole(const gl_model *model, gl_loader *loader, gl_error *err) {
    gl_stage_plan whole = {.tp_size = 1,
                           .embedding = true,
                           .head = true,
                           .end_layer = model->info.layers,
                           .expert_slots = model->info.experts,
                           .lanes = 1};
    free(model->family->load_stage(model->config, &whole, loader));
    if (!gl_loader_ok(loader))
        *err = loader->error;
    return loader->error.status;
}

gl_status gl_model_list_tensors(const gl_model *model, gl_visit_tensor_fn *visit, void *context,
                                gl_error *err) {
    listing list = {&model->source, visit, context, json_object()};
    gl_loader loader = {.source = model->source, .visit = list_once, .context = &list};
    gl_status status = gl_model_count_whole(model, &loader, err);
    json_decref(list.seen);
    GL_TRY(status);
    return gl_list_table_tensors(model, visit, context, err);
}

gl_status gl_list_draft_tensors(const gl_model *model, gl_visit_tensor_fn *visit, void *context,
                                gl_error *err) {
    gl_stage_plan plan = {
        .tp_size = 1, .draft_layer = true, .expert_slots = model->info.experts, .lanes = 1};
    gl_loader loader = gl_model_loader(model, GL_BF16);
    void *stage = model->family->load_stage(model->config, &plan, &loader);
    listing list = {&model->draft_source, visit, context, json_object()};
    loader.source = model->draft_source;
    loader.visit = list_once;
    loader.context = &list;
    model->family->draft->load(stage, &loader);
    free(stage);
    json_decref(list.seen);
    if (!gl_loader_ok(&loader))
        *err = loader.error;
    return loader.error.status;
}

/* Scales are small, so they are checked before any worker starts. */
static gl_status check_draft_tensor(void *checkpoint, const gl_tensor *tensor, gl_error *err) {
    const gl_stored_tensor *stored;
    GL_TRY(gl_find_tensor(checkpoint, tensor, &stored, err));
    return tensor->scales ? gl_check_scales(checkpoint, tensor, err) : GL_OK;
}

gl_status gl_check_draft_tensors(const gl_model *model, gl_error *err) {
    return gl_list_draft_tensors(model, check_draft_tensor, (void *)model->draft_source.checkpoint,
                                 err);
}

typedef struct {
    gl_model *model;
    bool *expected; /* of each stored tensor */
} tensor_check;

static bool is_table(const gl_model *model, const char *name) {
    for (uint32_t i = 0; i < model->info.table_parts; i++)
        if (strcmp(model->family->table(model->config, i).name, name) == 0)
            return true;
    return false;
}

static gl_status check_tensor(void *context, const gl_tensor *tensor, gl_error *err) {
    tensor_check *check = context;
    gl_model *model = check->model;
    const gl_stored_tensor *stored;
    GL_TRY(gl_find_tensor(model->checkpoint, tensor, &stored, err));
    check->expected[stored - model->checkpoint->tensors] = true;
    if ((stored->type == GL_STORED_F16 || stored->type == GL_STORED_F32) && !tensor->vector &&
        !tensor->filter && !tensor->f32 && !tensor->scales)
        model->needs_f32_weights |= !is_table(model, tensor->name);
    return GL_OK;
}

static bool matches_any(const char *const *patterns, const char *name) {
    for (; *patterns; patterns++)
        if (fnmatch(*patterns, name, 0) == 0)
            return true;
    return false;
}

bool gl_is_extra_tensor(const gl_family *family, const char *name) {
    /* Every family may have these. RoPE's frequencies follow from the config, a value head serves
     * only training, FP8 activations get their scales as they come, and the KV cache has none. */
    static const char *const common[] = {"*.rotary_emb.inv_freq",
                                         "v_head.*",
                                         "*.input_scale",
                                         "*.activation_scale",
                                         "*.[kv]_scale",
                                         "*.kv_scale",
                                         NULL};
    return matches_any(common, name) || matches_any(family->extras, name);
}

gl_status gl_check_tensors(gl_model *model, gl_error *err) {
    const gl_checkpoint *checkpoint = model->checkpoint;
    tensor_check check = {model, gl_alloc(checkpoint->tensor_count, sizeof(bool))};
    gl_status status = gl_model_list_tensors(model, check_tensor, &check, err);
    for (size_t i = 0; i < checkpoint->tensor_count && status == GL_OK; i++)
        if (!check.expected[i] && !gl_is_extra_tensor(model->family, checkpoint->tensors[i].name))
            status = gl_fail(err, GL_DATA_LOSS, "tensor %s is unknown to a %s with this config",
                             checkpoint->tensors[i].name, model->info.architecture);
    free(check.expected);
    return status;
}
