#include "base/host/file_stamp.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "base/digest.h"

bool gl_file_stamps_differ(gl_file_stamp earlier, gl_file_stamp now) {
    return now.version != earlier.version ||
           (now.change != earlier.change && now.attributes == earlier.attributes);
}

gl_status gl_file_stamp_take(int descriptor, const char *path, gl_file_stamp *stamp,
                             gl_error *err) {
    struct statx now;
    /* A network file system would otherwise answer from a cache that can be a minute old. */
    if (statx(descriptor, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &now) != 0)
        return gl_fail(err, GL_DATA_LOSS, "cannot examine %s: %s", path, strerror(errno));
    uint64_t version[] = {now.stx_ino, now.stx_size, now.stx_mtime.tv_sec, now.stx_mtime.tv_nsec};
    uint64_t change[] = {now.stx_ctime.tv_sec, now.stx_ctime.tv_nsec};
    uint64_t attributes[] = {now.stx_mode, now.stx_uid, now.stx_gid, now.stx_nlink};
    *stamp = (gl_file_stamp){gl_digest_bytes(0, version, sizeof version),
                             gl_digest_bytes(0, change, sizeof change),
                             gl_digest_bytes(0, attributes, sizeof attributes)};
    return GL_OK;
}

gl_status gl_file_stamp_check(int descriptor, const char *path, gl_file_stamp *stamp,
                              gl_error *err) {
    gl_file_stamp now = {0};
    GL_TRY(gl_file_stamp_take(descriptor, path, &now, err));
    if (gl_file_stamps_differ(*stamp, now))
        return gl_fail(err, GL_DATA_LOSS, "%s has changed since it was opened", path);
    *stamp = now;
    return GL_OK;
}
