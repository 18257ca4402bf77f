#include "model/tables.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "model/weights/quantize.h"

enum {
    CHUNK_ELEMENTS = 4096,
    SAMPLED_ELEMENTS = 16 << 10, /* of each part */
    /* FP8 spans 15 powers of two at full precision, so room for unsampled values costs little. */
    HEADROOM = 16,
};

gl_table_range gl_tables_of_layers(const gl_model_info *info, uint32_t first_layer,
                                   uint32_t end_layer) {
    gl_table_range range = {0};
    for (uint32_t i = 0; i < info->tables && info->table_layers[i] < end_layer; i++)
        *(info->table_layers[i] < first_layer ? &range.first : &range.count) += 1;
    return range;
}

gl_dtype gl_model_table_dtype(const gl_model *model, gl_dtype act) {
    return model->tables.held_in_fp8 ? GL_FP8 : model->tables.needs_f32 ? act : GL_BF16;
}

void gl_gather_table_rows(const gl_step_tables *tables, gl_device *device, uint32_t layer,
                          void *out) {
    const gl_model *model = tables->model;
    gl_table_range own = gl_tables_of_layers(&model->info, layer, layer + 1);
    size_t earlier = (size_t)(own.first - tables->first_table) * tables->tokens;
    if (tables->fetch && own.first == tables->first_table)
        tables->fetch(tables->context);
    device->gather(device, GL_STREAM_MAIN,
                   &(gl_gather_op){.out = out,
                                   .table = tables->rows,
                                   .index = tables->index + earlier,
                                   .out_dtype = device->dtype,
                                   .table_dtype = gl_model_table_dtype(model, device->dtype),
                                   .rows = tables->tokens * own.count,
                                   .width = model->info.table_width,
                                   .scale = model->tables.scales[own.first]});
}

bool gl_tables_are_quantized(const gl_model *model) {
    return model->checkpoint && model->tables.held_in_fp8 && !model->tables.stored_in_fp8;
}

void gl_convert_table_elements(const gl_model *model, gl_stored_type type, const void *raw,
                               size_t count, gl_dtype dtype, void *out) {
    if (!gl_tables_are_quantized(model)) {
        gl_convert_stored(type, raw, count, dtype, out);
        return;
    }
    float floats[CHUNK_ELEMENTS];
    for (size_t done = 0; done < count; done += CHUNK_ELEMENTS) {
        size_t chunk = GL_MIN(count - done, CHUNK_ELEMENTS);
        gl_convert_stored(type, (const char *)raw + done * gl_stored_size(type), chunk, GL_F32,
                          floats);
        gl_quantize_to_fp8(floats, chunk, model->tables.scales[0], (uint8_t *)out + done);
    }
}

gl_status gl_read_table_elements(const gl_model *model, const gl_tensor *part, uint64_t first,
                                 size_t count, gl_dtype dtype, void *out, gl_error *err) {
    if (!gl_tables_are_quantized(model))
        return gl_read_tensor(model->checkpoint, part, first, count, dtype, out, err);
    const gl_stored_tensor *stored = gl_checkpoint_find(model->checkpoint, part->name);
    size_t size = gl_stored_size(stored->type);
    float raw[4 * CHUNK_ELEMENTS];
    for (size_t done = 0; done < count; done += GL_COUNT(raw)) {
        size_t chunk = GL_MIN(count - done, GL_COUNT(raw));
        GL_TRY(gl_checkpoint_read_bytes(stored, (first + done) * size, chunk * size, raw, err));
        gl_convert_table_elements(model, stored->type, raw, chunk, dtype, (uint8_t *)out + done);
    }
    return GL_OK;
}

static bool starts_a_layer(const gl_model_info *info, uint32_t table) {
    return table == 0 || info->table_layers[table] != info->table_layers[table - 1];
}

static gl_tensor scale_tensor(const gl_model *model, uint32_t table) {
    gl_tensor scale = model->family->table_scale(model->config, model->info.table_layers[table]);
    scale.center = gl_random_scale(GL_FP8, model->family->table(model->config, 0).bound);
    scale.bound = 0;
    return scale;
}

static gl_status read_scales(gl_model *model, gl_error *err) {
    float *scales = model->tables.scales;
    for (uint32_t i = 0; i < model->info.tables; i++) {
        gl_tensor scale = scale_tensor(model, i);
        const gl_stored_tensor *stored;
        if (model->checkpoint)
            GL_TRY(gl_find_tensor(model->checkpoint, &scale, &stored, err));
        GL_TRY(gl_read_tensor(model->checkpoint, &scale, 0, 1, GL_F32, &scales[i], err));
        if (!isfinite(scales[i]) || scales[i] <= 0)
            return gl_fail(err, GL_DATA_LOSS, "tensor %s holds %g, but a scale must be positive",
                           scale.name, scales[i]);
    }
    return GL_OK;
}

/* No worker reads all of a table, and with rows on disk none reads much. So all take one scale from
 * the same sample: a power of two, which leaves each value's rounding to its own digits. */
static gl_status sample_scale(gl_model *model, float *sample, gl_error *err) {
    float largest = 0;
    for (uint32_t i = 0; i < model->info.table_parts; i++) {
        gl_tensor part = model->family->table(model->config, i);
        uint64_t elements = part.rows * part.cols, count = GL_MIN(elements, SAMPLED_ELEMENTS);
        GL_TRY(gl_read_tensor(model->checkpoint, &part, (elements - count) / 2, count, GL_F32,
                              sample, err));
        for (size_t j = 0; j < count; j++) {
            if (!isfinite(sample[j]))
                return gl_fail(err, GL_DATA_LOSS, "tensor %s holds %g", part.name, sample[j]);
            largest = fmaxf(largest, fabsf(sample[j]));
        }
    }
    int exponent = 0;
    frexpf(largest / GL_FP8_LARGEST * HEADROOM, &exponent);
    for (uint32_t i = 0; i < model->info.tables; i++)
        model->tables.scales[i] = ldexpf(1, exponent);
    return GL_OK;
}

static gl_status check_parts(gl_model *model, gl_error *err) {
    const gl_stored_tensor *first = NULL, *stored;
    for (uint32_t i = 0; i < model->info.table_parts; i++) {
        gl_tensor part = model->family->table(model->config, i);
        GL_TRY(gl_find_tensor(model->checkpoint, &part, &stored, err));
        first = first ? first : stored;
        bool fp8 = stored->type == GL_STORED_FP8;
        if (fp8 && !model->family->table_scale)
            return gl_fail(err, GL_UNIMPLEMENTED,
                           "tensor %s is %s, but this family's tables must be BF16, F16 or F32",
                           part.name, stored->type_name);
        if (fp8 != (first->type == GL_STORED_FP8))
            return gl_fail(err, GL_UNIMPLEMENTED,
                           "tensor %s is %s and %s is %s, but tables must be FP8 all or none",
                           first->name, first->type_name, part.name, stored->type_name);
        model->tables.stored_in_fp8 = fp8;
        model->tables.needs_f32 |= !fp8 && stored->type != GL_STORED_BF16;
    }
    return GL_OK;
}

static bool release_has_fp8_tables(const gl_model *model) {
    gl_source source = model->source;
    source.fp8.tensors = (const char *const[]){"*", NULL};
    gl_tensor part = model->family->table(model->config, 0);
    return gl_stored_in_fp8(&source, &part);
}

gl_status gl_open_tables(gl_model *model, gl_error *err) {
    gl_table_format *format = &model->tables;
    for (uint32_t i = 0; i < model->info.tables; i++)
        format->scales[i] = 1;
    if (model->checkpoint)
        GL_TRY(check_parts(model, err));
    if (model->info.tables == 0 || !model->family->table_scale)
        return GL_OK;
    if (!model->checkpoint)
        format->stored_in_fp8 = release_has_fp8_tables(model);
    format->held_in_fp8 = format->stored_in_fp8 || model->source.quantize == GL_QUANTIZE_FP8;
    if (!gl_tables_are_quantized(model))
        return format->held_in_fp8 ? read_scales(model, err) : GL_OK;
    float *sample = gl_alloc(SAMPLED_ELEMENTS, sizeof *sample);
    gl_status status = sample_scale(model, sample, err);
    free(sample);
    return status;
}

gl_status gl_list_table_tensors(const gl_model *model, gl_visit_tensor_fn *visit, void *context,
                                gl_error *err) {
    for (uint32_t i = 0; i < model->info.table_parts; i++) {
        gl_tensor part = model->family->table(model->config, i);
        part.fp8 = model->tables.stored_in_fp8;
        GL_TRY(visit(context, &part, err));
    }
    for (uint32_t i = 0; model->tables.stored_in_fp8 && i < model->info.tables; i++) {
        gl_tensor scale = scale_tensor(model, i);
        if (starts_a_layer(&model->info, i))
            GL_TRY(visit(context, &scale, err));
    }
    return GL_OK;
}
