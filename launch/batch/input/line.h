/* line.h: what one record of a batch asks for, in Gramline's format or OpenAI's. */
#ifndef GL_LAUNCH_BATCH_INPUT_LINE_H
#define GL_LAUNCH_BATCH_INPUT_LINE_H
#include <stdbool.h>
#include <sys/types.h>

#include "coordinator/api/openai/request.h"

/* These numbers are part of the checksums that --resume compares. */
typedef enum { GL_FORMAT_NATIVE, GL_FORMAT_COMPLETION, GL_FORMAT_CHAT } gl_line_format;

typedef struct {
    char *id;        /* as JSON; its record's number if it has none that can be read */
    uint64_t number; /* of the line where it starts */
    uint64_t place;  /* among the batch's lines, from 1; blank ones do not count */
    gl_line_format format;
    /* What the line sends, without its id. A broken line has no requests, and a native line has
     * one. An OpenAI line's are those of `openai`, which owns them. */
    gl_api_request **requests;
    uint32_t request_count;
    gl_openai_request openai; /* zeroed in a native line */
    char *fault;              /* why it is broken, or NULL */
    uint32_t checksum;        /* of what it asks for, however that was spelled */
    uint64_t recording;       /* a digest of its audio file, once that has been read; else 0 */

    off_t old_start, old_end; /* of an earlier run's result in the output, which it replaces */
} gl_batch_line;

/* Drops the line's requests, and gives it a fault that names the line and `cause`. */
void gl_batch_line_break(gl_batch_line *line, const char *cause);
void gl_batch_line_clear(gl_batch_line *line);

#endif
