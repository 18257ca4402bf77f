/* repository.h: one model on the hub, the list of its files, and its folder in the cache.
 *
 * The folder is huggingface_hub's. refs/main names a commit, trees/COMMIT.json lists that commit's
 * files, blobs/HASH holds a file's bytes, and snapshots/COMMIT/NAME is a link to the blob. */
#ifndef GL_LAUNCH_HUB_REPOSITORY_H
#define GL_LAUNCH_HUB_REPOSITORY_H
#include "base/json.h"
#include "launch/hub/client.h"
#include "launch/hub/settings.h"

typedef struct {
    const char *name; /* ORG/NAME */
    char *folder, *locks;
    char *commit, *snapshot; /* NULL until the commit is known */
    json_t *files;           /* by name, as trees/ has them; NULL until they are known */
    gl_hub_settings settings;
    gl_hub_client client;
} gl_repository;

/* One file of the list. Its strings belong to that. */
typedef struct {
    const char *name;
    const char *hash; /* SHA-256 of a large file, and otherwise git's SHA-1 */
    uint64_t size;
} gl_hub_file;

/* Reads what the cache knows, and makes no request. */
gl_repository gl_repository_open(const char *name);
void gl_repository_close(gl_repository *repository);
/* Asks the hub for the files. A commit that the cache names is kept, so that a model never changes
 * unasked. */
gl_status gl_repository_list(gl_repository *repository, gl_error *err);
/* Writes the commit and the list into the cache, unless it has them. */
gl_status gl_repository_save(const gl_repository *repository, gl_error *err);
/* Fails unless the file is listed, with a name and a hash that are safe in a path and a URL. */
gl_status gl_repository_find(const gl_repository *repository, const char *name, gl_hub_file *file,
                             gl_error *err);
/* Returns whether the snapshot has the file. */
bool gl_repository_holds(const gl_repository *repository, const char *name);

/* Makes the folders that lead to a file. */
gl_status gl_make_parents(const char *path, gl_error *err);
/* Fails with errno's cause. */
gl_status gl_fail_to_write(const char *path, gl_error *err);

#endif
