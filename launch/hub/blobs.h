/* blobs.h: brings files from the hub into a snapshot. */
#ifndef GL_LAUNCH_HUB_BLOBS_H
#define GL_LAUNCH_HUB_BLOBS_H
#include "launch/hub/repository.h"

/* Checks the room on the disk, and then fetches the files in order. Each is written as
 * blobs/HASH.incomplete under huggingface_hub's lock for that hash, goes on from what an earlier
 * try left there, and takes its name only once its size and hash are right. */
gl_status gl_fetch_blobs(gl_repository *repository, const gl_hub_file *files, size_t count,
                         gl_error *err);

#endif
