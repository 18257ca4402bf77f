#include "launch/hub/repository.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"
#include "model/weights/locate.h"

enum { MOST_PAGE_BYTES = 32 << 20, MOST_PAGES = 100, TREE_FORMAT = 1 };

static bool is_hex(const char *text, size_t digits) {
    return text && strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

static void set_commit(gl_repository *repository, char *commit) {
    repository->commit = commit;
    repository->snapshot = gl_format("%s/snapshots/%s", repository->folder, commit);
}

static char *tree_path(const gl_repository *repository) {
    return gl_format("%s/trees/%s.json", repository->folder, repository->commit);
}

gl_repository gl_repository_open(const char *name) {
    gl_repository repository = {name, gl_hub_folder(name, ""), gl_hub_folder(name, ".locks/"),
                                .settings = gl_hub_read_settings()};
    char *commit = gl_hub_main_commit(repository.folder);
    if (!commit)
        return repository;
    set_commit(&repository, commit);
    char *path = tree_path(&repository);
    json_t *tree = json_load_file(path, 0, NULL);
    if (json_integer_value(json_object_get(tree, "format_version")) == TREE_FORMAT)
        repository.files = json_incref(json_object_get(tree, "files"));
    json_decref(tree);
    free(path);
    return repository;
}

void gl_repository_close(gl_repository *repository) {
    gl_hub_client_clear(&repository->client);
    json_decref(repository->files);
    free(repository->snapshot);
    free(repository->commit);
    free(repository->locks);
    free(repository->folder);
}

/* ---- The list. */

static gl_status collect(void *context, uint64_t offset, gl_text piece, gl_error *err) {
    if (offset + piece.size > MOST_PAGE_BYTES)
        return gl_fail(err, GL_DATA_LOSS, "the hub's list of files is too long");
    gl_text_append(context, piece);
    return GL_OK;
}

/* This frees `path`. */
static gl_status get_json(gl_repository *repository, char *path, json_type type, json_t **out,
                          gl_error *err) {
    gl_text_buffer body = {0};
    gl_hub_request request = {path, 0, repository->settings.listing_seconds, collect, &body};
    gl_status status = gl_hub_get(&repository->client, &request, err);
    *out = status == GL_OK ? json_loadb(body.bytes, body.size, 0, NULL) : NULL;
    if (status == GL_OK && (!*out || json_typeof(*out) != type))
        status = gl_fail(err, GL_DATA_LOSS, "%s does not answer as a Hugging Face hub does",
                         repository->client.host);
    free(body.bytes);
    free(path);
    return status;
}

static gl_status ask_for_commit(gl_repository *repository, gl_error *err) {
    json_t *model;
    gl_status status =
        get_json(repository, gl_format("api/models/%s/revision/main", repository->name),
                 JSON_OBJECT, &model, err);
    const char *commit = json_string_value(json_object_get(model, "sha"));
    if (status == GL_OK && is_hex(commit, 40))
        set_commit(repository, gl_format("%s", commit));
    else if (status == GL_OK)
        status = gl_fail(err, GL_DATA_LOSS, "the hub names no valid commit for its main branch");
    json_decref(model);
    return status;
}

static void add_entries(json_t *files, const json_t *page) {
    for (size_t i = 0; i < json_array_size(page); i++) {
        const json_t *entry = json_array_get(page, i), *large = json_object_get(entry, "lfs");
        const char *type = json_string_value(json_object_get(entry, "type"));
        if (type && strcmp(type, "file") == 0)
            json_object_set_new(
                files, json_string_value(json_object_get(entry, "path")),
                json_pack("{sO* sO* sO* sO* sO*}", "size", gl_json_field(entry, "size"), "blob_id",
                          gl_json_field(entry, "oid"), "lfs_sha256", gl_json_field(large, "oid"),
                          "lfs_size", gl_json_field(large, "size"), "xet_hash",
                          gl_json_field(entry, "xetHash")));
    }
}

gl_status gl_repository_list(gl_repository *repository, gl_error *err) {
    if (!repository->commit)
        GL_TRY(ask_for_commit(repository, err));
    json_t *files = json_object();
    gl_status status = GL_OK;
    char *query = gl_format("recursive=true&expand=false");
    for (int pages = 1; query; pages++) {
        char *path =
            gl_format("api/models/%s/tree/%s?%s", repository->name, repository->commit, query);
        json_t *page;
        status = get_json(repository, path, JSON_ARRAY, &page, err);
        add_entries(files, page);
        json_decref(page);
        free(query);
        if (status == GL_OK && pages == MOST_PAGES)
            status = gl_fail(err, GL_DATA_LOSS, "the hub's list of files is too long");
        query = status == GL_OK ? gl_hub_next_query(&repository->client) : NULL;
    }
    if (status == GL_OK)
        repository->files = json_incref(files);
    json_decref(files);
    return status;
}

/* No part may be empty or start with a dot, so none is "..". */
static bool is_safe_name(const char *name) {
    static const char ALLOWED[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=,./";
    return !strchr("./", *name) && !name[strspn(name, ALLOWED)] && !strstr(name, "/.") &&
           !strstr(name, "//");
}

static const char *hash_of(const json_t *entry) {
    const json_t *large = gl_json_field(entry, "lfs_sha256");
    const char *hash = json_string_value(large ? large : gl_json_field(entry, "blob_id"));
    return is_hex(hash, large ? 64 : 40) ? hash : NULL;
}

gl_status gl_repository_find(const gl_repository *repository, const char *name, gl_hub_file *file,
                             gl_error *err) {
    const json_t *entry = json_object_get(repository->files, name);
    const json_t *size = json_object_get(entry, "size");
    *file = (gl_hub_file){name, hash_of(entry), (uint64_t)json_integer_value(size)};
    if (!is_safe_name(name))
        return gl_fail(err, GL_DATA_LOSS, "'%s' is not a safe name for a file", name);
    if (!entry)
        return gl_fail(err, GL_NOT_FOUND, "it has no %s", name);
    if (!file->hash || !json_is_integer(size) || file->size >> 48)
        return gl_fail(err, GL_DATA_LOSS,
                       "the hub gives no valid hash and size for %s; if it is gated, set HF_TOKEN",
                       name);
    return GL_OK;
}

/* ---- The folder. */

bool gl_repository_holds(const gl_repository *repository, const char *name) {
    if (!repository->snapshot)
        return false;
    char *path = gl_format("%s/%s", repository->snapshot, name);
    bool held = access(path, F_OK) == 0;
    free(path);
    return held;
}

gl_status gl_fail_to_write(const char *path, gl_error *err) {
    return gl_fail(err, GL_FAILED_PRECONDITION, "cannot write %s: %s", path, strerror(errno));
}

gl_status gl_make_parents(const char *path, gl_error *err) {
    gl_status status = GL_OK;
    for (const char *end = path; status == GL_OK && (end = strchr(end + 1, '/'));) {
        char *folder = gl_format("%.*s", (int)(end - path), path);
        if (mkdir(folder, 0777) != 0 && errno != EEXIST)
            status = gl_fail_to_write(folder, err);
        free(folder);
    }
    return status;
}

/* Writes the file unless it exists, so that no other process sees a part of it. The draft lies in
 * the repository's own folder, where huggingface_hub does not take it for a branch. */
static gl_status publish(const gl_repository *repository, const char *path, const char *text,
                         gl_error *err) {
    struct stat existing;
    if (stat(path, &existing) == 0 && existing.st_size > 0)
        return GL_OK;
    GL_TRY(gl_make_parents(path, err));
    uint64_t random = 0;
    char *draft = NULL;
    if (getentropy(&random, sizeof random) == 0)
        draft = gl_format("%s/%llx.incomplete", repository->folder, (unsigned long long)random);
    FILE *file = draft ? fopen(draft, "wxe") : NULL;
    bool written = file && fputs(text, file) >= 0;
    written = file && fclose(file) == 0 && written && rename(draft, path) == 0;
    gl_status status = written ? GL_OK : gl_fail_to_write(path, err);
    if (file && !written)
        unlink(draft);
    free(draft);
    return status;
}

/* The hub hides the hashes of a gated model from those who may not read it. Such a list must not
 * outlive the token that got it. */
static bool has_every_hash(json_t *files) {
    const char *name;
    json_t *entry;
    json_object_foreach(files, name, entry) {
        if (!hash_of(entry))
            return false;
    }
    return true;
}

gl_status gl_repository_save(const gl_repository *repository, gl_error *err) {
    json_t *tree = json_pack("{si sO}", "format_version", TREE_FORMAT, "files", repository->files);
    char *text = json_dumps(tree, JSON_INDENT(1)), *path = tree_path(repository);
    char *reference = gl_format("%s/refs/main", repository->folder);
    gl_status status =
        text && has_every_hash(repository->files) ? publish(repository, path, text, err) : GL_OK;
    if (status == GL_OK)
        status = publish(repository, reference, repository->commit, err);
    free(reference);
    free(path);
    free(text);
    json_decref(tree);
    return status;
}
