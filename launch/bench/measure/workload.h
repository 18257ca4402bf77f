/* workload.h: the requests of one run, and when each is sent. */
#ifndef GL_LAUNCH_BENCH_MEASURE_WORKLOAD_H
#define GL_LAUNCH_BENCH_MEASURE_WORKLOAD_H
#include <stdbool.h>

#include "base/status.h"
#include "launch/cli/options.h"
#include "proto/inference.h"

enum { GL_MOST_CASES = sizeof((gl_number_list){0}).items / sizeof(uint32_t) };

/* One load, as the user asks for it. */
typedef struct {
    uint32_t prompt_tokens, output_tokens; /* 0 with a batch file */
    uint32_t spread;                       /* lengths vary evenly by up to this percentage */
    uint32_t audio_seconds;                /* in place of those two, for a speech model */
    const char *attention;                 /* of those clips, or NULL */
    uint32_t requests;
    uint32_t concurrency; /* requests kept open; 0 with a rate */
    double rate;          /* Poisson arrivals a second; 0 with a concurrency */
    /* Only a simulation takes this: the prompts cost nothing, and every step is at their length. */
    bool decode_only;
} gl_bench_case;

typedef struct {
    gl_api_request **requests;
    uint32_t count;
} gl_request_list;

/* Fails on the first broken line, and on an empty file. Free the list even then. */
gl_status gl_request_list_read(const char *path, gl_request_list *list, gl_error *err);
void gl_request_list_free(gl_request_list *list);

/* Where requests come from. Each random prompt is new, so no cache of prefixes or rows can help. */
typedef struct {
    const gl_request_list *file; /* or NULL for random prompts */
    uint32_t vocab;
    uint64_t seed;        /* of lengths and arrivals, which are the same in each run of a case */
    uint64_t next_prompt; /* the key of the next prompt's ids */
} gl_request_source;

typedef struct {
    gl_request_list list;
    bool owns_requests;
    uint32_t concurrency;
    uint32_t context; /* of every step of a case that only decodes, whose prompts are stand-ins */
    double *arrivals; /* with a rate: seconds from the start, rising from 0 */
} gl_workload;

gl_workload gl_workload_make(gl_request_source *source, const gl_bench_case *shape);
void gl_workload_free(gl_workload *workload);
/* When request `index` is due, in seconds from the start, given that all before it have been sent
 * and `ended` of them have ended by `now`. It is INFINITY until another ends. */
double gl_workload_due(const gl_workload *workload, uint32_t index, uint32_t ended, double now);
/* The seconds of the case's longest clip. */
double gl_bench_case_longest_clip(const gl_bench_case *shape);
/* The most tokens that a request of the case can have. */
uint64_t gl_bench_case_longest(const gl_bench_case *shape);

#endif
