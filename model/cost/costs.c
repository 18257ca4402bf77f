/* costs.c: bytes and arithmetic, counted by loading parts of the model with no device. */
#include "model/cost/costs.h"

#include <stdlib.h>

#include "base/memory.h"
#include "model/tables.h"
#include "model/tensors.h"

gl_loader gl_planning_loader(const gl_model *model, gl_device_traits device) {
    gl_loader loader = gl_model_loader(model, device.dtype);
    loader.planned = (gl_device_options){.kind = device.gpu ? GL_DEVICE_CUDA : GL_DEVICE_CPU,
                                         .dtype = device.dtype,
                                         .deterministic = device.deterministic};
    return loader;
}

static gl_loader count(const gl_model *model, gl_device_traits device, gl_stage_plan plan) {
    gl_loader loader = gl_planning_loader(model, device);
    plan.lanes = GL_MAX(plan.lanes, 1);
    loader.limits.rows = plan.rows;
    free(gl_load_stage(model, &plan, &loader));
    return loader;
}

static gl_part_cost part_of(const gl_loader *loader) {
    return (gl_part_cost){loader->weight_bytes,
                          loader->flops,
                          loader->fp8_flops,
                          loader->quantized_bytes,
                          .quantized_flops = loader->quantized_flops,
                          .gathers = (uint32_t)loader->gathers,
                          .gathered_bytes = loader->gather_bytes,
                          .reduces = loader->reduces,
                          .reduced_values = loader->reduced_values};
}

static gl_layer_cost count_layer(const gl_model *model, gl_device_traits device, uint32_t tp_size,
                                 uint32_t number) {
    bool draft = number == model->info.layers;
    gl_stage_plan plan = {.draft_layer = draft,
                          .first_layer = number,
                          .end_layer = draft ? number : number + 1,
                          .tp_size = tp_size};
    gl_loader dense = count(model, device, plan);
    plan.expert_slots = GL_MIN(model->info.experts, 1);
    gl_loader expert = count(model, device, plan);
    expert.weight_bytes -= dense.weight_bytes;
    expert.flops -= dense.flops;
    expert.fp8_flops -= dense.fp8_flops;
    expert.quantized_bytes -= dense.quantized_bytes;
    expert.quantized_flops -= dense.quantized_flops;
    expert.gathers = expert.gather_bytes = expert.reduces = expert.reduced_values = 0;
    gl_layer_cost layer = {part_of(&dense), part_of(&expert),
                           .context = model->family->count_context(
                               model->config, number, device.dtype, gl_plan_tp(&plan))};
    if (model->family->schedule)
        layer.schedule = model->family->schedule(model->config, number);
    const gl_mla_shape *mla = &dense.limits.mla;
    double heads = 2.0 * layer.schedule.attentions * mla->heads;
    layer.absorbed_flops = heads * (2 * mla->kv_rank + mla->rope_dim);
    layer.expansion_flops = heads * mla->kv_rank * (mla->nope_dim + mla->v_dim);
    return layer;
}

static void count_draft_layer(const gl_model *model, gl_device_traits device, uint32_t tp_size,
                              gl_model_costs *costs) {
    costs->draft = count_layer(model, device, tp_size, model->info.layers);
    gl_part_cost *dense = &costs->draft.dense;
    gl_stage_plan last = {.head = true, .draft_layer = true, .tp_size = tp_size};
    costs->head_copy_bytes =
        count(model, device, last).weight_bytes - costs->head.bytes - dense->bytes;
    dense->bytes -= costs->lookup_bytes;
    double flops = 2 * model->family->draft->count_fill(model->config);
    double share = flops / count_layer(model, device, 1, model->info.layers).dense.flops;
    /* Filling runs no second matrix, so its gathers are the same on every device. */
    device.deterministic = true;
    gl_part_cost exact = count_layer(model, device, tp_size, model->info.layers).dense;
    costs->draft_fill = (gl_part_cost){(uint64_t)(share * (double)dense->bytes),
                                       share * dense->flops,
                                       share * dense->fp8_flops,
                                       (uint64_t)(share * (double)dense->quantized_bytes),
                                       share * dense->quantized_flops,
                                       .gathers = share * exact.gathers,
                                       .gathered_bytes = share * exact.gathered_bytes};
}

gl_model_costs *gl_model_count_share(const gl_model *model, gl_device_traits device,
                                     uint32_t tp_size) {
    const gl_model_info *info = &model->info;
    gl_model_costs *costs = gl_alloc(1, sizeof *costs + info->layers * sizeof *costs->layers);
    costs->info = info;
    gl_loader embedding =
        count(model, device, (gl_stage_plan){.embedding = true, .tp_size = tp_size});
    gl_loader head = count(model, device, (gl_stage_plan){.head = true, .tp_size = tp_size});
    costs->embedding = part_of(&embedding);
    costs->head = part_of(&head);
    if (!gl_is_speech_model(info))
        costs->lookup_bytes = embedding.lookup_bytes;
    costs->table_row_bytes =
        info->table_width * gl_dtype_size(gl_model_table_dtype(model, device.dtype));
    for (uint32_t i = 0; i < info->layers; i++)
        costs->layers[i] = count_layer(model, device, tp_size, i);
    if (info->draft_layer)
        count_draft_layer(model, device, tp_size, costs);
    return costs;
}

gl_model_costs *gl_model_count_costs(const gl_model *model, gl_dtype dtype) {
    return gl_model_count_share(model, (gl_device_traits){.dtype = dtype}, 1);
}

gl_cache_cost gl_worker_cache_cost(const gl_model *model, gl_dtype dtype,
                                   const gl_stage_plan *plan) {
    gl_cache_cost sum = {0};
    for (uint32_t i = plan->first_layer; i < plan->end_layer + plan->draft_layer; i++) {
        gl_context_cost layer =
            model->family->count_context(model->config, i, dtype, gl_plan_tp(plan));
        sum.kv_bytes += layer.kv_bytes;
        sum.state_bytes += layer.state_bytes;
    }
    return sum;
}

gl_cache_cost gl_model_cache_cost(const gl_model *model, gl_dtype dtype, uint32_t first_layer,
                                  uint32_t end_layer) {
    gl_stage_plan plan = {.first_layer = first_layer, .end_layer = end_layer, .tp_size = 1};
    plan.draft_layer = model->info.draft_layer && end_layer == model->info.layers;
    return gl_worker_cache_cost(model, dtype, &plan);
}

static gl_status add_tensor(void *context, const gl_tensor *tensor, gl_error *err) {
    (void)err;
    gl_release_size *size = context;
    size->tensors++;
    size->bytes += gl_tensor_release_bytes(tensor);
    /* Every family's releases have this in the names of their routed experts. */
    size->expert_bytes += strstr(tensor->name, ".experts.") ? gl_tensor_release_bytes(tensor) : 0;
    return GL_OK;
}

gl_release_size gl_model_release_size(const gl_model *model) {
    gl_release_size all = {0}, tables = {0};
    gl_error never; /* counting cannot fail */
    gl_model_list_tensors(model, add_tensor, &all, &never);
    if (model->info.draft_layer)
        gl_list_draft_tensors(model, add_tensor, &all, &never);
    gl_list_table_tensors(model, add_tensor, &tables, &never);
    all.table_bytes = tables.bytes;
    return all;
}
