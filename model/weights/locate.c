#include "model/weights/locate.h"

#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"

/* Replaces a leading ~, $NAME and ${NAME}, as huggingface_hub does in its variables. A container's
 * or a service's settings reach us with no shell to have done it. An unset name stays as it is. */
static char *expand(const char *text) {
    static const char NAME[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
    bool home = text[0] == '~' && (text[1] == '/' || !text[1]) && getenv("HOME");
    char *whole = gl_format("%s", home ? getenv("HOME") : "");
    for (text += home; *text;) {
        size_t braced = text[0] == '$' && text[1] == '{';
        size_t length = text[0] == '$' ? strspn(text + 1 + braced, NAME) : 0;
        char *name = gl_format("%.*s", (int)length, text + 1 + braced);
        const char *value = length && (!braced || text[2 + length] == '}') ? getenv(name) : NULL;
        char *longer = value ? gl_format("%s%s", whole, value) : gl_format("%s%c", whole, *text);
        text += value ? 1 + length + 2 * braced : 1;
        free(name);
        free(whole);
        whole = longer;
    }
    return whole;
}

static char *cache_folder(void) {
    static const struct {
        const char *variable, *below;
    } places[] = {{"HF_HUB_CACHE", ""},
                  {"HUGGINGFACE_HUB_CACHE", ""},
                  {"HF_HOME", "/hub"},
                  {"XDG_CACHE_HOME", "/huggingface/hub"},
                  {"HOME", "/.cache/huggingface/hub"}};
    for (size_t i = 0; i < GL_COUNT(places); i++) {
        const char *value = getenv(places[i].variable);
        if (!value || !*value)
            continue;
        char *start = expand(value), *folder = gl_format("%s%s", start, places[i].below);
        free(start);
        return folder;
    }
    return gl_format(".cache/huggingface/hub");
}

/* Returns the snapshot that the repository's main branch names, or NULL. */
static char *main_snapshot(const char *repository) {
    char *reference = gl_format("%s/refs/main", repository);
    FILE *file = fopen(reference, "re");
    free(reference);
    if (!file)
        return NULL;
    char commit[65];
    bool named = fscanf(file, "%64[0-9a-f]", commit) == 1;
    fclose(file);
    if (!named)
        return NULL;
    char *snapshot = gl_format("%s/snapshots/%s", repository, commit);
    char *path = realpath(snapshot, NULL);
    free(snapshot);
    return path;
}

gl_status gl_locate_model(const char *name, char **path, gl_error *err) {
    *path = realpath(name, NULL);
    if (*path)
        return GL_OK;
    const char *slash = strchr(name, '/');
    bool hub_name = *name && *name != '.' && slash != name && slash == strrchr(name, '/');
    if (errno != ENOENT || !hub_name)
        return gl_fail(err, GL_NOT_FOUND, "cannot open %s: %s", name, strerror(errno));
    char *cache = cache_folder();
    char *repository =
        slash ? gl_format("%s/models--%.*s--%s", cache, (int)(slash - name), name, slash + 1)
              : gl_format("%s/models--%s", cache, name);
    *path = main_snapshot(repository);
    if (!*path && access(repository, F_OK) == 0)
        gl_fail(err, GL_NOT_FOUND,
                "the Hugging Face cache has no snapshot of the main branch of %s; download that, "
                "or give a folder of %s/snapshots",
                name, repository);
    else if (!*path)
        gl_fail(err, GL_NOT_FOUND, "%s is neither a folder nor in the Hugging Face cache at %s",
                name, cache);
    free(repository);
    free(cache);
    return *path ? GL_OK : GL_NOT_FOUND;
}
