/* input.h: the requests of a batch file or pipe, a line at a time. */
#ifndef GL_LAUNCH_BATCH_INPUT_INPUT_H
#define GL_LAUNCH_BATCH_INPUT_INPUT_H
#include <stdbool.h>

#include "base/status.h"
#include "launch/batch/input/line.h"
#include "launch/batch/input/records.h"

typedef enum { GL_INPUT_LINE, GL_INPUT_PAUSED, GL_INPUT_ENDED, GL_INPUT_FAILED } gl_input_event;

/* Threads: one at a time, but any may interrupt. */
typedef struct gl_batch_input gl_batch_input;

/* "-" is standard input. The path must outlive the input. */
gl_status gl_batch_input_open(const char *path, gl_batch_input **out, gl_error *err);
/* Accepts NULL. */
void gl_batch_input_close(gl_batch_input *input);
int gl_batch_input_descriptor(const gl_batch_input *input);

/* Skips blank lines. Unless told to `wait`, it pauses where a pipe has no whole line yet. */
gl_input_event gl_batch_input_next(gl_batch_input *input, bool wait, gl_batch_line *line,
                                   gl_error *err);
/* What the latest line was parsed from. It lasts until the next is read. */
gl_record gl_batch_input_last_record(const gl_batch_input *input);
/* Makes the next read of the file fail, or the one that is waiting. */
void gl_batch_input_interrupt(gl_batch_input *input);

#endif
