/* resume.h: reads an earlier run's output beside its input, to find what is kept and what is run
 * again. Its memory does not grow with the batch. */
#ifndef GL_LAUNCH_BATCH_RESUME_H
#define GL_LAUNCH_BATCH_RESUME_H
#include <sys/types.h>

#include "coordinator/cluster/identity.h"
#include "launch/batch/checksum_file.h"
#include "launch/batch/input/input.h"

/* Starts zeroed. */
typedef struct {
    const char *input_path, *output_path;
    bool retry_failed;

    /* The output counts up to the end of its last kept result, and the rest is dropped. */
    uint64_t lines;
    off_t bytes;
    bool lacks_line_feed; /* after the last kept result */
    uint64_t gaps;        /* of those lines, the ones that are run again */
    /* The input's records for all that is run again, in a file with no name, since a pipe cannot
     * be read twice. */
    FILE *reruns;
    uint64_t reruns_left;

    uint64_t kept, failed, unconfirmed; /* kept results: all, errors, and those with no entry */
    json_t *models;                     /* as keys: the names that kept OpenAI answers asked for */
    char fingerprint[64];               /* of the last such answer that has no entry */
} gl_resumption;

/* Set the first three members of `resumption` first. This changes no file, and fails if the output
 * does not hold this input's results. */
gl_status gl_batch_resume(gl_resumption *resumption, gl_checksum_file *checksums,
                          gl_batch_input *input, gl_error *err);
/* Fails, naming what differs, if the kept results are of another model. */
gl_status gl_resumption_check_model(const gl_resumption *resumption,
                                    const gl_checksum_file *checksums, const gl_identity *now,
                                    gl_error *err);
/* Gives the next of the `reruns_left` lines. */
gl_status gl_resumption_next(gl_resumption *resumption, gl_batch_line *line, gl_error *err);
void gl_resumption_clear(gl_resumption *resumption);

#endif
