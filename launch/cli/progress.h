/* progress.h: the live line on a terminal for a batch or a download, and a batch's summary. */
#ifndef GL_LAUNCH_CLI_PROGRESS_H
#define GL_LAUNCH_CLI_PROGRESS_H
#include <stdbool.h>
#include <stdint.h>

#include "proto/inference.h"

typedef struct {
    uint64_t read, ended, failed; /* requests */
    bool all_read;
    uint64_t prompt_tokens, completion_tokens;
    uint64_t drafted_tokens, accepted_tokens; /* known only of an engine in this process */
    double audio_seconds;
    double started, drawn; /* in gl_seconds */
    bool on_terminal, visible;
} gl_progress;

gl_progress gl_progress_start(void);
void gl_progress_count_tokens(gl_progress *progress, const gl_api_update *update);
void gl_progress_count_end(gl_progress *progress, bool failed);
/* Draws the line at most ten times a second. */
void gl_progress_show(gl_progress *progress);
/* Call before writing anything that may go to the same terminal. */
void gl_progress_hide(gl_progress *progress);
void gl_progress_summarise(gl_progress *progress);

typedef struct {
    uint64_t total, earlier_files, received; /* bytes */
    double started, drawn;
    bool is_off, on_terminal, visible;
} gl_byte_progress;

gl_byte_progress gl_byte_progress_start(uint64_t total, bool is_off);
/* Counts `received` more bytes, after which the current file has `file_size`. Where there is no
 * terminal, it logs a line every ten seconds. */
void gl_byte_progress_show(gl_byte_progress *progress, uint64_t file_size, uint64_t received);
void gl_byte_progress_hide(gl_byte_progress *progress);

#endif
