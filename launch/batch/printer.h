/* printer.h: a line of the output, in the format of its request. */
#ifndef GL_LAUNCH_BATCH_PRINTER_H
#define GL_LAUNCH_BATCH_PRINTER_H
#include "coordinator/api/result.h"
#include "coordinator/api/served_model.h"
#include "launch/batch/input/line.h"

/* `results` has one for each of the line's requests, and all have ended. A native line needs no
 * `served`. Returns whether the line that it appends is an error. */
bool gl_batch_print(const gl_batch_line *line, const gl_api_result *results,
                    const gl_served_model *served, gl_text_buffer *out);

#endif
