/* writer.h: the forms of a transcript, and where each recording's goes. */
#ifndef GL_LAUNCH_TRANSCRIBE_WRITER_H
#define GL_LAUNCH_TRANSCRIBE_WRITER_H
#include "coordinator/api/result.h"
#include "launch/batch/output.h"
#include "launch/cli/options.h"

#define GL_TRANSCRIPT_FORMATS "text|json|srt|vtt"
typedef enum { GL_AS_TEXT, GL_AS_JSON, GL_AS_SRT, GL_AS_VTT } gl_transcript_format;

/* The caller sets the members from `files` to `overwrite`, and zeroes the rest. */
typedef struct {
    gl_operand_list files;
    int format; /* a gl_transcript_format */
    const char *output, *folder;
    bool overwrite;

    char **paths;           /* in the folder, by file */
    gl_batch_output shared; /* without a folder */
} gl_transcript_writer;

/* Refuses outputs that exist or would clash, before any work is done. Close it even then. */
gl_status gl_transcript_writer_open(gl_transcript_writer *writer, gl_error *err);
/* Writes a result that has ended. An error is written only in JSON, as a line among the others. */
gl_status gl_transcript_write(gl_transcript_writer *writer, size_t file, gl_api_request *request,
                              const gl_api_result *result, gl_error *err);
gl_status gl_transcript_writer_close(gl_transcript_writer *writer, gl_error *err);

#endif
