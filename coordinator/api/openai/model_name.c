#include "coordinator/api/openai/model_name.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "coordinator/api/json_text.h"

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

static char *refuse(const char *name, const gl_served_model *served) {
    gl_text_buffer message = {0};
    gl_put(&message, "model is ");
    gl_put_string(&message, gl_text_of_string(name));
    gl_put(&message, ", but must be ");
    gl_put_string(&message, gl_text_of_string(*served->name ? served->name : served->path));
    gl_put(&message, " or an adapter that --lora loaded: ");
    for (size_t i = 0; i < served->n_adapters; i++) {
        gl_put_separator(&message, i);
        gl_put_string(&message, gl_text_of_string(served->adapters[i]));
    }
    return message.bytes;
}

char *gl_openai_choose_model(gl_openai_request *request, const gl_served_model *served) {
    const char *name = request->model;
    if (served->n_adapters == 0 || request->request_count == 0)
        return NULL;
    if (request->has_bad_model)
        return gl_format("model must be a string without NUL characters");
    if (!name)
        return NULL;
    bool is_lora = false;
    for (size_t i = 0; i < served->n_adapters; i++)
        is_lora |= strcmp(name, served->adapters[i]) == 0;
    if (!is_lora && !ends_path(name, served->name) && !ends_path(name, served->path) &&
        !is_hub_id(name, served->path))
        return refuse(name, served);
    for (uint32_t i = 0; is_lora && i < request->request_count; i++)
        if (!request->requests[i]->adapter.data)
            request->requests[i]->adapter =
                (ProtobufCBinaryData){strlen(name), (uint8_t *)gl_format("%s", name)};
    return NULL;
}
