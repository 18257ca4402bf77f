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

/* Returns the first of two variables that is set, or else `below` in huggingface_hub's home. */
static char *hub_path(const char *variable, const char *older_variable, const char *below) {
    const struct {
        const char *variable, *home;
    } places[] = {{variable, NULL},
                  {older_variable, NULL},
                  {"HF_HOME", ""},
                  {"XDG_CACHE_HOME", "/huggingface"},
                  {"HOME", "/.cache/huggingface"}};
    for (size_t i = 0; i < GL_COUNT(places); i++) {
        const char *value = places[i].variable ? getenv(places[i].variable) : NULL;
        if (!value || !*value)
            continue;
        char *start = expand(value);
        if (!places[i].home)
            return start;
        char *path = gl_format("%s%s/%s", start, places[i].home, below);
        free(start);
        return path;
    }
    return gl_format(".cache/huggingface/%s", below);
}

static char *cache_folder(void) {
    return hub_path("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "hub");
}

char *gl_hub_token_file(void) {
    return hub_path("HF_TOKEN_PATH", NULL, "token");
}

char *gl_hub_folder(const char *name, const char *within) {
    const char *slash = strchr(name, '/');
    char *cache = cache_folder();
    char *folder = slash ? gl_format("%s/%smodels--%.*s--%s", cache, within, (int)(slash - name),
                                     name, slash + 1)
                         : gl_format("%s/%smodels--%s", cache, within, name);
    free(cache);
    return folder;
}

char *gl_hub_main_commit(const char *repository) {
    char *reference = gl_format("%s/refs/main", repository);
    FILE *file = fopen(reference, "re");
    free(reference);
    if (!file)
        return NULL;
    char commit[65];
    bool named = fscanf(file, "%64[0-9a-f]", commit) == 1;
    fclose(file);
    return named ? gl_format("%s", commit) : NULL;
}

/* Returns the snapshot that the repository's main branch names, or NULL. */
static char *main_snapshot(const char *repository) {
    char *commit = gl_hub_main_commit(repository);
    if (!commit)
        return NULL;
    char *snapshot = gl_format("%s/snapshots/%s", repository, commit);
    char *path = realpath(snapshot, NULL);
    free(snapshot);
    free(commit);
    return path;
}

gl_status gl_locate_model(const char *name, char **path, gl_error *err) {
    *path = realpath(name, NULL);
    if (*path)
        return GL_OK;
    const char *slash = strchr(name, '/');
    bool hub_name = *name && *name != '.' && slash != name && slash == strrchr(name, '/');
    if ((errno != ENOENT && errno != ENOTDIR) || !hub_name)
        return gl_fail(err, GL_NOT_FOUND, "cannot open %s: %s", name, strerror(errno));
    char *cache = cache_folder(), *repository = gl_hub_folder(name, "");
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
