/* outputs.h: the files that a report is written to. */
#ifndef GL_LAUNCH_BENCH_REPORT_OUTPUTS_H
#define GL_LAUNCH_BENCH_REPORT_OUTPUTS_H
#include "launch/batch/output.h"
#include "launch/bench/report/report.h"

typedef struct {
    const char *path; /* NULL if it is not wanted */
    gl_report_writer *write;
    gl_batch_output file;
    bool is_open;
} gl_report_file;

/* Call it before the work starts, so that a bad path wastes none. `input` is a file that none may
 * replace, or NULL. Close them even after a failure. */
gl_status gl_report_files_open(gl_report_file *files, size_t count, bool overwrite,
                               const char *input, gl_error *err);
/* With a NULL report it leaves the files as they were. Returns the first failure. */
gl_status gl_report_files_close(gl_report_file *files, size_t count, const gl_bench_report *report,
                                gl_error *err);

#endif
