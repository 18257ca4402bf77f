/* printer.h: a line of the output, in the format of its request. */
#ifndef GL_LAUNCH_BATCH_PRINTER_H
#define GL_LAUNCH_BATCH_PRINTER_H
#include "coordinator/api/result.h"
#include "launch/batch/input/line.h"
#include "launch/batch/target.h"

/* `results` has one for each of the line's requests, and all have ended.
 * Returns whether the line that it appends is an error. */
bool gl_batch_print(const gl_batch_line *line, const gl_batch_result *results,
                    const gl_batch_target *target, gl_text_buffer *out);

#endif
