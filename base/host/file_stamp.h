/* file_stamp.h: notices that an open file has been written to, without reading it. */
#ifndef GL_BASE_HOST_FILE_STAMP_H
#define GL_BASE_HOST_FILE_STAMP_H
#include <stdbool.h>
#include <stdint.h>

#include "base/status.h"

/* Each field is a hash of some of the file's metadata. */
typedef struct {
    uint64_t version;    /* the inode, the size and the time of the last write */
    uint64_t change;     /* the time of any change, which a writer cannot set back */
    uint64_t attributes; /* the mode, owner and links, which explain a change that is no write */
} gl_file_stamp;

/* Whether the file may have been written to in between. A change that nothing else explains counts,
 * since a writer can set the time of its write back. */
bool gl_file_stamps_differ(gl_file_stamp earlier, gl_file_stamp now);
/* `path` is only for messages. */
gl_status gl_file_stamp_take(int descriptor, const char *path, gl_file_stamp *stamp, gl_error *err);
/* Fails with GL_DATA_LOSS if the file may have been written to since *stamp, and renews that
 * otherwise. Linux sets the times before it writes, so call this after the reads that it covers. */
gl_status gl_file_stamp_check(int descriptor, const char *path, gl_file_stamp *stamp,
                              gl_error *err);

#endif
