/* plan_report.h: a layout, as `plan` prints it. */
#ifndef GL_LAUNCH_COMMANDS_PLAN_REPORT_H
#define GL_LAUNCH_COMMANDS_PLAN_REPORT_H
#include "coordinator/cluster/sizing.h"
#include "launch/job/described_machine.h"

typedef struct {
    const gl_machine *machine;
    const gl_sizing *sizing;
    const gl_layout_speeds *speeds;
    gl_layout layout;
    /* The rest is for a layout that does not fit. */
    gl_layout_verdict verdict;
    bool fits_quantized;
} gl_plan;

void gl_plan_print_text(const gl_plan *plan);
void gl_plan_print_json(const gl_plan *plan);

#endif
