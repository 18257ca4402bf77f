/* files.h: the files that a batch reads and writes, and the options that name them. */
#ifndef GL_LAUNCH_BATCH_FILES_H
#define GL_LAUNCH_BATCH_FILES_H
#include <stdbool.h>

typedef struct {
    const char *input;  /* "-" is standard input */
    const char *output; /* NULL or "-" is standard output */
    bool overwrite, resume, retry_failed;
} gl_batch_files;

/* The rows of an option table that fill `files`. */
// clang-format off
#define GL_BATCH_OPTIONS(files, input_required)                                                    \
    {"--input", "FILE", "requests, one JSON object a line; - is standard input",                   \
     .required = (input_required), .text = &(files).input},                                        \
    {"--output", "FILE", "where results go (default: standard output)", .text = &(files).output},  \
    {"--overwrite", NULL, "replace the --output file if it exists", .flag = &(files).overwrite},   \
    {"--resume", NULL, "keep the results in the --output file, and do the rest",                   \
     .flag = &(files).resume},                                                                     \
    {"--retry-failed", NULL, "with --resume, run every failed line again, as the input has it now",\
     .flag = &(files).retry_failed}
// clang-format on

#endif
