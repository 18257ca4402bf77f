/* parser.h: reads one record of a batch. */
#ifndef GL_LAUNCH_BATCH_INPUT_PARSER_H
#define GL_LAUNCH_BATCH_INPUT_PARSER_H
#include "launch/batch/input/line.h"
#include "launch/batch/input/records.h"

/* A record that is not JSON is taken to have the format of the one before it, `usual`. */
gl_batch_line gl_batch_parse(const gl_record *record, gl_line_format usual);

#endif
