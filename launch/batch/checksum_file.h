/* checksum_file.h: which model and which request each line of an output answers. Ids cannot tell,
 * since they default to line numbers. It is the hidden file .NAME.resume.
 *
 * Format 2 is the line "gramline resume 2", a line with the parts of the model's identity, and a
 * gl_checksum_entry for each line of the output. Format 1 is the entries alone, without
 * `recording`. An entry counts only if its `result` matches, so a torn or stale one is harmless. */
#ifndef GL_LAUNCH_BATCH_CHECKSUM_FILE_H
#define GL_LAUNCH_BATCH_CHECKSUM_FILE_H
#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>

#include "base/status.h"
#include "base/text.h"
#include "launch/batch/input/checksum.h"

typedef struct {
    uint32_t request, result; /* checksums */
    uint64_t recording;       /* a digest of the request's audio file; 0 if none was read */
} gl_checksum_entry;

/* A zeroed one keeps nothing, which suits an output that is no regular file. */
typedef struct {
    char *path;
    FILE *file;
    bool is_format_1;
    json_t *identity;    /* of the model that the file names; NULL if it names none */
    off_t first_entry;   /* in the file */
    uint64_t next_place; /* of the line whose entry is at the file's position, from 1 */
} gl_checksum_file;

/* `output` must exist. This creates and changes nothing. */
gl_checksum_file gl_checksum_file_open(const char *output);
/* Reads what an earlier run wrote before the entries. A missing file is no failure. */
gl_status gl_checksum_file_read_header(gl_checksum_file *checksums, gl_error *err);
/* Reads the entry of the output's next line. Returns whether it counts for `result`. */
bool gl_checksum_file_read_entry(gl_checksum_file *checksums, gl_text result,
                                 gl_checksum_entry *entry);

/* Replaces the file by one that has this identity and the first `kept` entries. A batch can do
 * without a checksum file, so these log a failure and go on. */
void gl_checksum_file_begin(gl_checksum_file *checksums, const char *identity, uint64_t kept);
void gl_checksum_file_note(gl_checksum_file *checksums, uint64_t place, gl_checksum_entry entry);
/* Call it before writing the results that were noted. */
void gl_checksum_file_flush(gl_checksum_file *checksums);
void gl_checksum_file_close(gl_checksum_file *checksums);

#endif
