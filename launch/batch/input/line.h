/* line.h: what one record of a batch asks for, in Gramline's format or OpenAI's. */
#ifndef GL_LAUNCH_BATCH_INPUT_LINE_H
#define GL_LAUNCH_BATCH_INPUT_LINE_H
#include <stdbool.h>
#include <sys/types.h>

#include "proto/inference.h"

typedef enum { GL_FORMAT_NATIVE, GL_FORMAT_COMPLETION, GL_FORMAT_CHAT } gl_line_format;

typedef struct {
    char *id;        /* as JSON; its record's number if it has none that can be read */
    uint64_t number; /* of the line where it starts */
    uint64_t place;  /* among the batch's lines, from 1; blank ones do not count */
    gl_line_format format;
    /* Without the id. A broken line has none, and an OpenAI line one for each choice. */
    gl_api_request **requests;
    uint32_t request_count;
    char *fault;        /* why it is broken */
    uint32_t checksum;  /* of what it asks for, however that was spelled */
    uint64_t recording; /* a digest of its audio file, once that has been read; else 0 */

    /* OpenAI's: */
    char *model;        /* may be NULL */
    bool has_bad_model; /* it is no string, or has a NUL */
    uint32_t choices_per_prompt;
    bool echo;

    off_t old_start, old_end; /* of an earlier run's result in the output, which it replaces */
} gl_batch_line;

/* Takes the request. */
void gl_batch_line_add(gl_batch_line *line, gl_api_request *request);
void gl_batch_line_drop_requests(gl_batch_line *line);
void gl_batch_line_clear(gl_batch_line *line);

#endif
