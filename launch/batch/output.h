/* output.h: where results go, with care for what is there already. */
#ifndef GL_LAUNCH_BATCH_OUTPUT_H
#define GL_LAUNCH_BATCH_OUTPUT_H
#include <stdbool.h>
#include <sys/types.h>

#include "base/status.h"
#include "base/text.h"

typedef struct {
    const char *name;
    int file;
    bool created, replaces; /* until the first write: we made the file, or it has old contents */
    bool is_named_file;     /* a regular file, and not standard output */
    off_t kept_bytes;       /* of the old contents; set it before the first write */

    /* During a rewrite, `file` is the draft. */
    char *draft_path;
    int old_file;
} gl_batch_output;

/* NULL or "-" is standard output. `input` is the descriptor of the file that it must not be. */
gl_status gl_batch_output_open(const char *path, bool overwrite, int input, gl_batch_output *output,
                               gl_error *err);
/* Fails if another process holds the same file for seconds, or has taken it over meanwhile. */
gl_status gl_batch_output_lock(gl_batch_output *output, gl_error *err);
/* Unbuffered. The first write, even an empty one, drops the old contents that are not kept. */
gl_status gl_batch_output_write(gl_batch_output *output, gl_text text, gl_error *err);
/* Removes a file that it created and never wrote. Closing twice is harmless. */
gl_status gl_batch_output_close(gl_batch_output *output, gl_error *err);

/* ---- Replacing lines in the middle. The file stays as it is until a draft beside it is whole, so
 * that a crash loses none of the results after them. Closing gives up an unfinished draft. */

/* Call it before the first write. */
gl_status gl_batch_output_begin_rewrite(gl_batch_output *output, gl_error *err);
/* Writes the old contents from `start` up to `end`. */
gl_status gl_batch_output_copy(gl_batch_output *output, off_t start, off_t end, gl_error *err);
/* Gives the draft the file's name. Later writes go on at its end. */
gl_status gl_batch_output_end_rewrite(gl_batch_output *output, gl_error *err);

/* The path .NAME.SUFFIX beside the file NAME that `path` leads to, or NULL. The caller frees it. */
char *gl_hidden_beside(const char *path, const char *suffix);
/* Opens a new file in the place of anything that has that name, and follows no link. */
int gl_create_anew(const char *path, mode_t mode);

#endif
