#include "model/weights/lora.h"

#include <math.h>
#include <stdlib.h>

gl_tensor_name gl_module_key(const char *name) {
    static const char INNER[] = "language_model.", SUFFIX[] = ".weight";
    const char *inner = strstr(name, INNER);
    gl_tensor_name key = inner ? gl_name("%.*s%s", (int)(inner - name), name, inner + strlen(INNER))
                               : gl_name("%s", name);
    char *suffix = strrchr(key.text, '.');
    if (suffix && strcmp(suffix, SUFFIX) == 0)
        *suffix = '\0';
    return key;
}

uint32_t gl_lora_count(const gl_lora_set *loras) {
    return loras ? loras->count : 0;
}

const gl_lora *gl_find_lora(const gl_lora_set *loras, uint32_t index, const gl_tensor *matrix) {
    if (!loras)
        return NULL;
    const gl_lora_files *item = &loras->items[index];
    const json_t *place = json_object_get(item->places, gl_module_key(matrix->name).text);
    return place ? &item->loras[json_integer_value(place)] : NULL;
}

void gl_lora_set_close(gl_lora_set *loras) {
    for (uint32_t i = 0; i < gl_lora_count(loras); i++) {
        gl_lora_files *item = &loras->items[i];
        free(loras->names[i]);
        free(item->folder);
        json_decref(item->config);
        gl_checkpoint_close(item->weights);
        json_decref(item->places);
        free(item->loras);
    }
    free(loras);
}

static gl_status read_scaled(const gl_stored_tensor *tensor, float scale, float *out,
                             gl_error *err) {
    size_t count = tensor->shape[0] * tensor->shape[1];
    GL_TRY(gl_checkpoint_read(tensor, 0, count, GL_F32, out, err));
    /* All LoRAs share one product, where zero times one's infinity would spoil the others' rows. */
    for (size_t i = 0; i < count; i++) {
        out[i] *= scale;
        if (!isfinite(gl_bf16_to_f32(gl_f32_to_bf16(out[i]))))
            return gl_fail(err, GL_DATA_LOSS, "%s: tensor %s holds a NaN or an infinity",
                           tensor->shard->path, tensor->name);
    }
    return GL_OK;
}

gl_status gl_read_lora(const gl_lora *lora, float *down, float *up, gl_error *err) {
    GL_TRY(read_scaled(lora->down, 1, down, err));
    return read_scaled(lora->up, lora->scale, up, err);
}
