/* cases.h: the loads and layouts that the user's flags ask for. */
#ifndef GL_LAUNCH_BENCH_CASES_H
#define GL_LAUNCH_BENCH_CASES_H
#include "launch/bench/measure/target.h"

typedef struct {
    gl_number_list prompt_tokens, output_tokens, audio_seconds, concurrency, requests, context;
    const char *rates, *attention;
    uint32_t spread;
} gl_load_flags;

typedef struct {
    gl_bench_case items[GL_MOST_CASES];
    uint32_t count;
    bool must_run_at_once;     /* so that their time parts into prefill and decode */
    bool for_text, for_speech; /* by the flags that were given */
    bool sweeps;               /* the one case stands for each load that the target has room for */
    const char *attention;
} gl_case_list;

/* Case i takes item i of each list. There are none if no flag was given and `file` is NULL. */
gl_status gl_list_cases(const gl_load_flags *flags, const gl_request_list *file,
                        gl_case_list *cases, gl_error *err);
/* Gives an empty list its defaults, and refuses a case that the target cannot run. */
gl_status gl_fit_cases(gl_case_list *cases, const gl_bench_target *target, gl_error *err);

typedef struct {
    gl_grid items[GL_MOST_CASES];
    uint32_t count;
} gl_grid_list;

/* Such as "4x8,2x4x4". */
gl_status gl_parse_grids(const char *text, gl_grid_list *grids, gl_error *err);

#endif
