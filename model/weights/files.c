#include "model/weights/files.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/memory.h"

#define SINGLE_FILE "model.safetensors"
#define CHOOSE_VARIANT "name it as transformers_weights in config.json"

/* A link to nothing counts, so that opening it reports what is wrong. */
static bool has_entry(const char *folder, const char *name) {
    char *path = gl_format("%s/%s", folder, name);
    struct stat entry;
    bool found = lstat(path, &entry) == 0;
    free(path);
    return found;
}

static bool stays_in_folder(const char *name) {
    return *name && *name != '/' && strncmp(name, "../", 3) != 0 && !strstr(name, "/../");
}

static gl_status list_indexed_files(json_t *index, json_t *files, gl_error *err) {
    json_t *map = json_object_get(index, "weight_map"), *value;
    if (json_object_size(map) == 0)
        return gl_fail(err, GL_DATA_LOSS, "it has no weight_map");
    const char *tensor;
    json_object_foreach(map, tensor, value) {
        const char *file = json_string_value(value);
        if (!file || !stays_in_folder(file))
            return gl_fail(err, GL_DATA_LOSS, "tensor %s must map to a file of this folder",
                           tensor);
        json_object_set_new(files, file, json_null());
    }
    return GL_OK;
}

static gl_status read_index(const char *folder, const char *name, json_t *files, gl_error *err) {
    char *path = gl_format("%s/%s", folder, name);
    json_t *index = NULL;
    gl_status status = gl_json_load(path, &index, err);
    if (status == GL_OK && list_indexed_files(index, files, err) != GL_OK)
        status = gl_fail_within(err, "%s", path);
    json_decref(index);
    free(path);
    return status;
}

/* Puts what the folder has in place of the wanted weights into `err`, if it has any such file. */
static bool name_other_weights(const char *folder, gl_error *err) {
    static const struct {
        const char *pattern, *remedy;
    } others[] = {
        {"model.safetensors.index.*.json", "the index of a variant; " CHOOSE_VARIANT},
        {"model.*.safetensors", "a variant; " CHOOSE_VARIANT},
        {"model-*.safetensors", "a shard without its index; was the download cut short?"},
        {"*_model*.bin", "a PyTorch pickle; load it and call save_pretrained, which writes "
                         "safetensors"},
        {"*.gguf", "in GGUF, which is not supported; use the safetensors release"},
    };
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, NULL, alphasort);
    bool found = false;
    for (size_t kind = 0; kind < GL_COUNT(others); kind++)
        for (int i = 0; i < count && !found; i++) {
            found = fnmatch(others[kind].pattern, entries[i]->d_name, 0) == 0;
            if (found)
                gl_fail(err, GL_NOT_FOUND, "%s is %s", entries[i]->d_name, others[kind].remedy);
        }
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free(entries);
    return found;
}

gl_status gl_list_weight_files(const char *folder, const char *name, json_t *files, gl_error *err) {
    if (name && !stays_in_folder(name))
        return gl_fail(err, GL_INVALID_ARGUMENT, "the weights '%s' must be a file of %s", name,
                       folder);
    if (name && !has_entry(folder, name) && name_other_weights(folder, err))
        return gl_fail_within(err, "%s has no %s", folder, name);
    /* The single file wins, as in transformers, which leaves the old index when it saves one. */
    if (!name)
        name = has_entry(folder, SINGLE_FILE)           ? SINGLE_FILE
               : has_entry(folder, GL_CHECKPOINT_INDEX) ? GL_CHECKPOINT_INDEX
                                                        : NULL;
    if (!name) {
        if (!name_other_weights(folder, err))
            gl_fail(err, GL_NOT_FOUND, "only --random-weights runs without them");
        return gl_fail_within(err, "%s has neither " SINGLE_FILE " nor " GL_CHECKPOINT_INDEX,
                              folder);
    }
    if (fnmatch("*.json", name, 0) == 0)
        return read_index(folder, name, files, err);
    json_object_set_new(files, name, json_null());
    return GL_OK;
}
