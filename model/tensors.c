#include "model/tensors.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"

typedef struct {
    gl_model *model;
    bool *expected; /* of each stored tensor */
} tensor_check;

typedef struct {
    char text[GL_MAX_DIMS * 22 + 1];
} shape_text;

static shape_text format_shape(const uint64_t *shape, uint32_t dims) {
    shape_text out = {""};
    for (size_t i = 0, used = 0; i < dims; i++)
        used += (size_t)snprintf(out.text + used, sizeof out.text - used, "%s%" PRIu64,
                                 i ? ", " : "", shape[i]);
    return out;
}

/* NULL if the type will do, or else those that would. */
static const char *wanted_types(const gl_tensor *tensor, gl_stored_type type) {
    bool real = type == GL_STORED_BF16 || type == GL_STORED_F16 || type == GL_STORED_F32;
    if (tensor->integers)
        return type == GL_STORED_I64 ? NULL : "I64";
    if (tensor->vector || tensor->filter || tensor->f32 || tensor->scales)
        return real ? NULL : "BF16, F16 or F32";
    return real || type == GL_STORED_FP8 ? NULL : "BF16, F16, F32 or F8_E4M3";
}

gl_status gl_find_tensor(const gl_checkpoint *checkpoint, const gl_tensor *tensor,
                         const gl_stored_tensor **out, gl_error *err) {
    const gl_stored_tensor *stored = *out = gl_checkpoint_find(checkpoint, tensor->name);
    if (!stored) {
        gl_fail(err, GL_DATA_LOSS, "tensor %s is missing", tensor->name);
        return GL_DATA_LOSS;
    }
    const char *wanted = wanted_types(tensor, stored->type);
    if (wanted)
        return gl_fail(err, GL_UNIMPLEMENTED, "tensor %s is %s, but must be %s", tensor->name,
                       stored->type_name, wanted);
    uint64_t shape[GL_MAX_TENSOR_DIMS];
    uint32_t dims = gl_tensor_shape(tensor, shape);
    bool scalar = stored->dims == 0 && dims == 1 && shape[0] == 1;
    if (scalar || (stored->dims == dims && memcmp(stored->shape, shape, dims * sizeof *shape) == 0))
        return GL_OK;
    return gl_fail(err, GL_DATA_LOSS, "tensor %s has shape [%s], but the config needs [%s]",
                   tensor->name, format_shape(stored->shape, stored->dims).text,
                   format_shape(shape, dims).text);
}

gl_status gl_read_integers(const gl_checkpoint *checkpoint, const gl_tensor *tensor, int64_t *out,
                           gl_error *err) {
    const gl_stored_tensor *stored;
    GL_TRY(gl_find_tensor(checkpoint, tensor, &stored, err));
    return gl_checkpoint_read_bytes(stored, 0, stored->bytes, out, err);
}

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
    /* RoPE's frequencies follow from the config, a value head serves only training, and we round
     * neither activations nor the KV cache to FP8. */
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
