#include "launch/hub/blobs.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "launch/cli/progress.h"

enum {
    FRUITLESS_TRIES = 4,
    LOCK_TIMEOUTS = 30, /* of HF_HUB_DOWNLOAD_TIMEOUT, for which a lock's holder may be idle */
    READ_BYTES = 1 << 20,
};

typedef struct {
    gl_repository *repository;
    const gl_hub_file *file;
    char *path, *partial_path;
    int partial;
    uint64_t size; /* of the partial file, all of which `digest` has seen */
    EVP_MD_CTX *digest;
    gl_byte_progress *progress;
} blob;

static char *blob_path(const gl_repository *repository, const gl_hub_file *file, const char *end) {
    return gl_format("%s/blobs/%s%s", repository->folder, file->hash, end);
}

/* Returns -1 if there is no such file. */
static int64_t size_of(const char *path) {
    struct stat file;
    return stat(path, &file) == 0 ? file.st_size : -1;
}

/* ---- One blob's bytes. */

static void start_digest(blob *item) {
    bool is_git = strlen(item->file->hash) == 40;
    EVP_DigestInit_ex(item->digest, is_git ? EVP_sha1() : EVP_sha256(), NULL);
    char header[32];
    int length = snprintf(header, sizeof header, "blob %" PRIu64, item->file->size);
    if (is_git)
        EVP_DigestUpdate(item->digest, header, (size_t)length + 1);
    item->size = 0;
}

static bool digest_matches(blob *item) {
    unsigned char bytes[EVP_MAX_MD_SIZE];
    unsigned size = 0;
    EVP_DigestFinal_ex(item->digest, bytes, &size);
    char hex[2 * EVP_MAX_MD_SIZE + 1] = "";
    for (size_t i = 0; i < size; i++)
        snprintf(hex + 2 * i, 3, "%02x", bytes[i]);
    return strcmp(hex, item->file->hash) == 0;
}

static gl_status start_over(blob *item, gl_error *err) {
    start_digest(item);
    return ftruncate(item->partial, 0) == 0 ? GL_OK : gl_fail_to_write(item->partial_path, err);
}

static gl_status read_earlier_part(blob *item, gl_error *err) {
    start_digest(item);
    char *bytes = gl_alloc(READ_BYTES, 1);
    ssize_t got;
    while ((got = read(item->partial, bytes, READ_BYTES)) > 0) {
        EVP_DigestUpdate(item->digest, bytes, (size_t)got);
        item->size += (uint64_t)got;
    }
    free(bytes);
    return got < 0 || item->size > item->file->size ? start_over(item, err) : GL_OK;
}

static gl_status take_piece(void *context, uint64_t offset, gl_text piece, gl_error *err) {
    blob *item = context;
    if (offset != item->size)
        GL_TRY(start_over(item, err));
    if (item->size + piece.size > item->file->size)
        return gl_fail(err, GL_DATA_LOSS, "the hub sent more than its %" PRIu64 " bytes",
                       item->file->size);
    for (size_t done = 0; done < piece.size;) {
        ssize_t written = write(item->partial, piece.bytes + done, piece.size - done);
        if (written < 0)
            return gl_fail_to_write(item->partial_path, err);
        done += (size_t)written;
    }
    EVP_DigestUpdate(item->digest, piece.bytes, piece.size);
    item->size += piece.size;
    gl_byte_progress_show(item->progress, item->size, piece.size);
    return GL_OK;
}

/* A connection that breaks is made again, for as long as that gets further. */
static gl_status receive_rest(blob *item, gl_error *err) {
    gl_repository *repository = item->repository;
    char *path =
        gl_format("%s/resolve/%s/%s", repository->name, repository->commit, item->file->name);
    gl_status status = GL_OK;
    uint64_t furthest = item->size;
    for (int fruitless = 0; item->size < item->file->size && fruitless < FRUITLESS_TRIES;) {
        gl_sleep(0.25 * fruitless * fruitless);
        gl_hub_request request = {path, item->size, repository->settings.download_seconds,
                                  take_piece, item};
        status = gl_hub_get(&repository->client, &request, err);
        if (status == GL_OK && item->size < item->file->size)
            status = gl_fail(err, GL_UNAVAILABLE, "the hub sent %" PRIu64 " of %" PRIu64 " bytes",
                             item->size, item->file->size);
        if (status != GL_UNAVAILABLE)
            break;
        fruitless = item->size > furthest ? 0 : fruitless + 1;
        furthest = GL_MAX(furthest, item->size);
    }
    free(path);
    if (item->size < item->file->size || status == GL_DATA_LOSS)
        return status;
    return digest_matches(item) ? GL_OK : gl_fail(err, GL_DATA_LOSS, "it does not match its hash");
}

static gl_status complete_partial(blob *item, gl_error *err) {
    GL_TRY(read_earlier_part(item, err));
    bool resumed = item->size > 0;
    gl_status status = receive_rest(item, err);
    if (status == GL_DATA_LOSS && resumed) { /* The earlier part may be what is damaged. */
        GL_TRY(start_over(item, err));
        status = receive_rest(item, err);
    }
    if (status == GL_DATA_LOSS || (status != GL_OK && item->size == 0))
        unlink(item->partial_path);
    GL_TRY(status);
    return fsync(item->partial) == 0 && rename(item->partial_path, item->path) == 0
               ? GL_OK
               : gl_fail_to_write(item->path, err);
}

static gl_status download(blob *item, gl_error *err) {
    item->partial =
        open(item->partial_path, O_RDWR | O_APPEND | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (item->partial < 0)
        return gl_fail_to_write(item->partial_path, err);
    item->digest = EVP_MD_CTX_new();
    gl_status status = complete_partial(item, err);
    EVP_MD_CTX_free(item->digest);
    close(item->partial);
    return status;
}

/* ---- Its lock and its link. */

/* huggingface_hub puts a random word into the name of its own partial file. */
static int64_t bytes_under_way(const blob *item) {
    char *pattern = gl_format("%s*.incomplete", item->path);
    glob_t found = {0};
    int64_t bytes = 0;
    if (glob(pattern, GLOB_NOSORT, NULL, &found) == 0)
        for (size_t i = 0; i < found.gl_pathc; i++)
            bytes += size_of(found.gl_pathv[i]);
    globfree(&found);
    free(pattern);
    return bytes;
}

/* The caller closes *lock, unless it is negative. The wait ends if the holder gets nowhere. */
static gl_status take_lock(const blob *item, const char *path, int *lock, gl_error *err) {
    long patience = LOCK_TIMEOUTS * item->repository->settings.download_seconds;
    double until = 0;
    for (int64_t seen = 0;; gl_sleep(0.1)) {
        *lock = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0664);
        struct stat file;
        if (*lock >= 0 && flock(*lock, LOCK_EX | LOCK_NB) == 0) {
            if (fstat(*lock, &file) == 0 && file.st_nlink > 0) /* Python may remove its file. */
                return GL_OK;
        } else if (errno != EWOULDBLOCK) {
            return gl_fail(err, GL_FAILED_PRECONDITION, "cannot lock %s: %s", path,
                           strerror(errno));
        }
        close(*lock);
        *lock = -1;
        int64_t bytes = bytes_under_way(item);
        if (until == 0) {
            gl_byte_progress_hide(item->progress);
            gl_log("waiting for another process that is downloading %s", item->file->name);
        }
        if (until == 0 || bytes != seen)
            until = gl_seconds() + (double)patience;
        seen = bytes;
        if (gl_seconds() > until)
            return gl_fail(err, GL_DEADLINE_EXCEEDED,
                           "the process that holds %s has downloaded nothing for %ld s", path,
                           patience);
    }
}

/* The link is relative, so that the cache can be moved or mounted elsewhere. */
static gl_status link_to_blob(const blob *item, const char *link, gl_error *err) {
    gl_text_buffer target = {0};
    for (const char *part = item->file->name; part; part = strchr(part + 1, '/'))
        gl_text_append(&target, gl_text_of_string("../"));
    gl_text_append(&target, gl_text_of_string("../blobs/"));
    gl_text_append(&target, gl_text_of_string(item->file->hash));
    gl_status status = gl_make_parents(link, err);
    if (status == GL_OK && access(link, F_OK) != 0) {
        unlink(link); /* It may lead nowhere. */
        if (symlink(target.bytes, link) != 0)
            status = gl_fail_to_write(link, err);
    }
    free(target.bytes);
    return status;
}

static gl_status fetch(gl_repository *repository, const gl_hub_file *file,
                       gl_byte_progress *progress, gl_error *err) {
    blob item = {repository, file, blob_path(repository, file, ""),
                 blob_path(repository, file, ".incomplete"), .progress = progress};
    char *lock_path = gl_format("%s/%s.lock", repository->locks, file->hash);
    char *link = gl_format("%s/%s", repository->snapshot, file->name);
    int lock = -1;
    gl_status status = gl_make_parents(lock_path, err);
    if (status == GL_OK)
        status = take_lock(&item, lock_path, &lock, err);
    if (status == GL_OK && size_of(item.path) != (int64_t)file->size)
        status = download(&item, err);
    if (status == GL_OK)
        status = link_to_blob(&item, link, err);
    if (lock >= 0)
        close(lock);
    free(link);
    free(lock_path);
    free(item.partial_path);
    free(item.path);
    return status == GL_OK ? GL_OK : gl_fail_within(err, "%s", file->name);
}

/* ---- All the files. */

static uint64_t bytes_lacking(const gl_repository *repository, const gl_hub_file *file) {
    char *whole = blob_path(repository, file, ""),
         *part = blob_path(repository, file, ".incomplete");
    int64_t held = GL_MAX(size_of(whole), size_of(part));
    free(whole);
    free(part);
    return file->size - GL_MIN(file->size, (uint64_t)GL_MAX(held, 0));
}

static gl_status check_room(const gl_repository *repository, uint64_t bytes, gl_error *err) {
    char *folder = gl_format("%s/blobs/", repository->folder);
    struct statvfs disk;
    gl_status status = gl_make_parents(folder, err);
    /* Some network file systems report no size at all. */
    if (status == GL_OK && statvfs(folder, &disk) == 0 && disk.f_blocks > 0 &&
        disk.f_bavail * disk.f_frsize < bytes)
        status =
            gl_fail(err, GL_RESOURCE_EXHAUSTED,
                    "it needs %.1f MB more, and %s has %.1f MB free; make room, or set "
                    "HF_HOME to a folder on another disk",
                    (double)bytes / 1e6, folder, (double)(disk.f_bavail * disk.f_frsize) / 1e6);
    free(folder);
    return status;
}

gl_status gl_fetch_blobs(gl_repository *repository, const gl_hub_file *files, size_t count,
                         gl_error *err) {
    uint64_t total = 0, lacking = 0;
    for (size_t i = 0; i < count; i++) {
        total += files[i].size;
        lacking += bytes_lacking(repository, &files[i]);
    }
    GL_TRY(check_room(repository, lacking, err));
    gl_log("downloading %s%s of %s: %.1f MB", files[0].name, count > 1 ? " and more" : "",
           repository->name, (double)lacking / 1e6);
    gl_byte_progress progress = gl_byte_progress_start(total, repository->settings.hides_progress);
    gl_status status = GL_OK;
    for (size_t i = 0; i < count && status == GL_OK; i++) {
        status = fetch(repository, &files[i], &progress, err);
        progress.earlier_files += files[i].size;
    }
    gl_byte_progress_hide(&progress);
    return status;
}
