#include "launch/hub/download.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/log.h"
#include "base/memory.h"
#include "launch/hub/blobs.h"
#include "model/model.h"
#include "model/weights/files.h"

#define SINGLE_FILE "model.safetensors"

/* These are all the files that Gramline reads, but for the shards that an index names. Weights come
 * last, so that a snapshot which has them has the rest. */
static const struct {
    const char *name;
    gl_hub_need need;
    bool required;
    const char *unless; /* a file that makes this one needless */
} FILES[] = {
    {"config.json", .need = GL_NEED_CONFIG, .required = true},
    {"generation_config.json", .need = GL_NEED_CONFIG},
    {"preprocessor_config.json", .need = GL_NEED_CONFIG},
    {"processor_config.json", .need = GL_NEED_CONFIG},
    {"adapter_config.json", .need = GL_NEED_CONFIG},
    {"tokenizer_config.json", .need = GL_NEED_TOKENIZER},
    {"special_tokens_map.json", .need = GL_NEED_TOKENIZER},
    {"added_tokens.json", .need = GL_NEED_TOKENIZER},
    {"chat_template.jinja", .need = GL_NEED_TOKENIZER},
    {"chat_template.json", .need = GL_NEED_TOKENIZER},
    {"additional_chat_templates/tool_use.jinja", .need = GL_NEED_TOKENIZER},
    {"merges.txt", .need = GL_NEED_TOKENIZER, .unless = "tokenizer.json"},
    {"vocab.json", .need = GL_NEED_TOKENIZER, .unless = "tokenizer.json"},
    {"tokenizer.json", .need = GL_NEED_TOKENIZER},
    {"mtp.safetensors", .need = GL_NEED_WEIGHTS},
    {"adapter_config.json", .need = GL_NEED_LORA, .required = true},
    {"adapter_model.safetensors", .need = GL_NEED_LORA, .required = true},
};

/* These are the hub's own rules for a name. */
static bool is_hub_name(const char *name) {
    static const char ALLOWED[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
    size_t org = strspn(name, ALLOWED);
    if (org == 0 || name[org] != '/' || strstr(name, "--") || strstr(name, ".."))
        return false;
    const char *model = name + org + 1;
    size_t size = strspn(model, ALLOWED);
    return size > 0 && !model[size] && GL_MAX(org, size) <= 96 && !strchr("-.", name[0]) &&
           !strchr("-.", name[org - 1]) && !strchr("-.", model[0]) &&
           !strchr("-.", model[size - 1]);
}

static bool is_listed(const gl_repository *repository, const char *name) {
    return name && json_object_get(repository->files, name);
}

/* Fetches those keys of `names` that the snapshot lacks, and releases `names`. */
static gl_status fetch_lacking(gl_repository *repository, json_t *names, gl_error *err) {
    gl_hub_file *files = gl_alloc(json_object_size(names), sizeof *files);
    size_t count = 0;
    gl_status status = GL_OK;
    const char *name;
    json_t *unused;
    json_object_foreach(names, name, unused) {
        if (status == GL_OK && !gl_repository_holds(repository, name))
            status = gl_repository_find(repository, name, &files[count++], err);
    }
    if (status == GL_OK && count > 0)
        status = gl_fetch_blobs(repository, files, count, err);
    if (status == GL_OK && count > 0)
        status = gl_repository_save(repository, err);
    free(files);
    json_decref(names);
    return status;
}

static json_t *files_for(const gl_repository *repository, gl_hub_need need) {
    json_t *names = json_object();
    for (size_t i = 0; i < GL_COUNT(FILES); i++)
        if (FILES[i].need == need && (FILES[i].required || is_listed(repository, FILES[i].name)) &&
            !is_listed(repository, FILES[i].unless))
            json_object_set_new(names, FILES[i].name, json_null());
    return names;
}

/* Returns the file of weights, or their index, that a model is loaded from. Release it with free.
 */
static char *first_weight_file(const gl_repository *repository) {
    char *path = gl_format("%s/config.json", repository->snapshot);
    json_t *config = NULL;
    gl_error ignored; /* Opening the model reports it. */
    gl_json_load(path, &config, &ignored);
    const char *named = json_string_value(json_object_get(config, "transformers_weights"));
    bool is_sharded = repository->files ? is_listed(repository, GL_CHECKPOINT_INDEX) &&
                                              !is_listed(repository, SINGLE_FILE)
                                        : !gl_repository_holds(repository, SINGLE_FILE);
    char *name = gl_format("%s", named ? named : is_sharded ? GL_CHECKPOINT_INDEX : SINGLE_FILE);
    json_decref(config);
    free(path);
    return name;
}

static bool holds_all(const gl_repository *repository, json_t *names) {
    const char *name;
    json_t *unused;
    json_object_foreach(names, name, unused) {
        if (!gl_repository_holds(repository, name))
            return false;
    }
    return true;
}

static bool holds_weights(const gl_repository *repository) {
    char *first = first_weight_file(repository);
    json_t *names = json_object();
    gl_error ignored;
    bool held = gl_list_weight_files(repository->snapshot, first, names, &ignored) == GL_OK &&
                holds_all(repository, names);
    json_decref(names);
    free(first);
    return held;
}

/* Returns whether the snapshot has the files without which nothing can start. */
static bool holds_essentials(const gl_repository *repository, gl_hub_need need) {
    if (need == GL_NEED_LORA)
        return gl_repository_holds(repository, "adapter_config.json") &&
               gl_repository_holds(repository, "adapter_model.safetensors");
    return gl_repository_holds(repository, "config.json") &&
           (need != GL_NEED_WEIGHTS || holds_weights(repository));
}

/* Older versions of huggingface_hub keep no list of files. Their snapshot counts as whole once it
 * has a tokenizer too. */
static bool is_whole(const gl_repository *repository, gl_hub_need need) {
    bool whole = holds_essentials(repository, need);
    if (need == GL_NEED_LORA)
        return whole;
    if (!repository->files)
        return whole && (need == GL_NEED_CONFIG || gl_repository_holds(repository, "vocab.json") ||
                         gl_repository_holds(repository, "tokenizer.json"));
    for (gl_hub_need part = GL_NEED_CONFIG; part <= need; part++) {
        json_t *names = files_for(repository, part);
        whole = whole && holds_all(repository, names);
        json_decref(names);
    }
    return whole;
}

static gl_status check_config(const gl_repository *repository, gl_error *err) {
    gl_model *model;
    GL_TRY(gl_model_open(repository->snapshot, &(gl_model_options){.random_weights = true}, &model,
                         err));
    gl_model_close(model);
    return GL_OK;
}

static gl_status fetch_weights(gl_repository *repository, gl_error *err) {
    char *first = first_weight_file(repository);
    const char *extension = strrchr(first, '.');
    json_t *names = files_for(repository, GL_NEED_WEIGHTS);
    gl_status status = GL_OK;
    if (!is_listed(repository, first))
        status = gl_fail(err, GL_NOT_FOUND, "it has no %s; only safetensors are supported", first);
    else if (extension && strcmp(extension, ".json") == 0)
        status = fetch_lacking(repository, json_pack("{sn}", first), err);
    else
        json_object_set_new(names, first, json_null());
    if (status == GL_OK && !json_object_get(names, first))
        status = gl_list_weight_files(repository->snapshot, first, names, err);
    if (status == GL_OK)
        status = fetch_lacking(repository, json_incref(names), err);
    json_decref(names);
    free(first);
    return status;
}

static gl_status fetch_needed(gl_repository *repository, gl_hub_need need, gl_error *err) {
    if (need == GL_NEED_LORA)
        return fetch_lacking(repository, files_for(repository, need), err);
    GL_TRY(fetch_lacking(repository, files_for(repository, GL_NEED_CONFIG), err));
    GL_TRY(check_config(repository, err));
    if (need >= GL_NEED_TOKENIZER)
        GL_TRY(fetch_lacking(repository, files_for(repository, GL_NEED_TOKENIZER), err));
    return need == GL_NEED_WEIGHTS ? fetch_weights(repository, err) : GL_OK;
}

/* A slip in a path must neither tell the hub of it, nor run a stranger's model of that name. */
static gl_status refuse_mistyped_path(const gl_repository *repository, gl_error *err) {
    char *org = gl_format("%.*s", (int)strcspn(repository->name, "/"), repository->name);
    struct stat entry;
    gl_status status = GL_OK;
    if (!repository->commit && stat(org, &entry) == 0 && S_ISDIR(entry.st_mode))
        status = gl_fail(err, GL_NOT_FOUND,
                         "cannot open %s: the folder %s has no such entry; to download a model of "
                         "that name, start from another folder",
                         repository->name, org);
    free(org);
    return status;
}

static gl_status complete(gl_repository *repository, gl_hub_need need, gl_error *err) {
    if (is_whole(repository, need))
        return GL_OK;
    GL_TRY(refuse_mistyped_path(repository, err));
    bool could_start = holds_essentials(repository, need);
    if (repository->settings.offline) {
        if (could_start)
            return GL_OK;
        return gl_fail(err, GL_NOT_FOUND,
                       "%s is neither a folder nor whole in the Hugging Face cache, and "
                       "HF_HUB_OFFLINE forbids a download; unset it, or give a folder of "
                       "%s/snapshots",
                       repository->name, repository->folder);
    }
    gl_status status = repository->files ? GL_OK : gl_repository_list(repository, err);
    if (status == GL_OK)
        status = fetch_needed(repository, need, err);
    /* This also spares the next start its request, if no file was lacking after all. */
    if (status == GL_OK)
        status = gl_repository_save(repository, err);
    if (status == GL_OK)
        return GL_OK;
    if (!could_start)
        return gl_fail_within(err, "%s is neither a folder nor a model that can be downloaded",
                              repository->name);
    gl_log("%s may lack files, but starts from the cache as it is: %s", repository->name,
           err->message);
    return GL_OK;
}

gl_status gl_hub_download(const char *name, gl_hub_need need, gl_error *err) {
    struct stat entry;
    if (!is_hub_name(name) || lstat(name, &entry) == 0 || (errno != ENOENT && errno != ENOTDIR))
        return GL_OK;
    gl_repository repository = gl_repository_open(name);
    gl_status status = complete(&repository, need, err);
    gl_repository_close(&repository);
    return status;
}
