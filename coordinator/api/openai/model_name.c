#include "coordinator/api/openai/model_name.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "coordinator/api/json_text.h"

typedef struct {
    const char *typed, *path;
    const char *const *adapters;
    size_t lora_count;
} choices;

static choices choices_of(const gl_batch_target *target) {
    const Gramline__V1__ModelInfo *remote = target->model;
    if (remote)
        return (choices){remote->name, remote->path, (const char *const *)remote->adapters,
                         remote->n_adapters};
    const gl_engine_info *engine = target->rules.engine;
    return (choices){engine->name, engine->model->path, engine->model->lora_names,
                     engine->model->loras};
}

static gl_text without_last_slashes(const char *path) {
    gl_text text = gl_text_of_string(path);
    while (text.size > 0 && text.bytes[text.size - 1] == '/')
        text.size--;
    return text;
}

/* Whether the name is the whole path, or its last components. */
static bool ends_path(const char *name, const char *path) {
    gl_text end = without_last_slashes(name), whole = without_last_slashes(path);
    if (end.size == 0 || end.size > whole.size)
        return false;
    const char *start = whole.bytes + whole.size - end.size;
    return (start == whole.bytes || start[-1] == '/') && memcmp(start, end.bytes, end.size) == 0;
}

/* The hub's cache keeps org/name in models--org--name/snapshots/. */
static bool is_hub_id(const char *name, const char *path) {
    const char *slash = strchr(name, '/');
    char *folder =
        slash ? gl_format("/models--%.*s--%s/snapshots/", (int)(slash - name), name, slash + 1)
              : gl_format("/models--%s/snapshots/", name);
    bool found = strstr(path, folder);
    free(folder);
    return found;
}

static void refuse(gl_batch_line *line, choices known) {
    gl_text_buffer message = {0};
    gl_put_format(&message, "line %" PRIu64 ": model is ", line->number);
    gl_put_string(&message, gl_text_of_string(line->model));
    gl_put(&message, ", but must be ");
    gl_put_string(&message, gl_text_of_string(*known.typed ? known.typed : known.path));
    gl_put(&message, " or an adapter that --lora loaded: ");
    for (size_t i = 0; i < known.lora_count; i++) {
        gl_put_separator(&message, i);
        gl_put_string(&message, gl_text_of_string(known.adapters[i]));
    }
    line->fault = message.bytes;
    gl_batch_line_drop_requests(line);
}

void gl_batch_choose_model(gl_batch_line *line, const gl_batch_target *target) {
    const char *name = line->model;
    choices known = choices_of(target);
    if (known.lora_count == 0 || line->request_count == 0)
        return;
    if (line->has_bad_model) {
        line->fault = gl_format("line %" PRIu64 ": model must be a string without NUL characters",
                                line->number);
        gl_batch_line_drop_requests(line);
    }
    if (!name || line->fault)
        return;
    bool is_adapter = false;
    for (size_t i = 0; i < known.lora_count; i++)
        is_adapter |= strcmp(name, known.adapters[i]) == 0;
    if (!is_adapter && !ends_path(name, known.typed) && !ends_path(name, known.path) &&
        !is_hub_id(name, known.path))
        refuse(line, known);
    for (uint32_t i = 0; is_adapter && i < line->request_count; i++)
        if (!line->requests[i]->adapter.data)
            line->requests[i]->adapter =
                (ProtobufCBinaryData){strlen(name), (uint8_t *)gl_format("%s", name)};
}
