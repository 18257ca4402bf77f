/* part.h: a run of a batch's lines, on its way through the target. It takes one call if all goes
 * well. Any later call asks again, from their start, for the requests that have no result. */
#ifndef GL_LAUNCH_BATCH_PART_H
#define GL_LAUNCH_BATCH_PART_H
#include "coordinator/api/result.h"
#include "launch/batch/input/line.h"
#include "launch/batch/target.h"
#include "launch/cli/progress.h"

/* Starts zeroed. Threads: one at a time. */
typedef struct gl_part {
    struct gl_part *next;
    gl_batch_line *lines;
    uint32_t line_count, lines_taken;
    size_t bytes;

    gl_api_request **requests; /* of all the lines, which own them */
    gl_api_result *results;
    uint32_t request_count, requests_taken, unanswered;

    void *stream; /* NULL between calls */
    gl_api_batch call;
    uint32_t *asked;          /* the place in `requests` of each of the call's */
    gl_error transient_error; /* the last that one of those got; see gl_transient_status */
} gl_part;

/* The part takes ownership of the line. */
void gl_part_add(gl_part *part, gl_batch_line line);
/* No call of the part may be open. */
void gl_part_destroy(gl_part *part);

/* Asks for up to `most` requests, and no more than fit a message. With none, it makes no call.
 * `ahead` counts the requests of earlier parts, which should go first. */
void gl_part_start_call(gl_part *part, const gl_batch_target *target, uint32_t most,
                        uint32_t ahead);
/* Waits for the call's next updates. Returns false once there are no more. */
bool gl_part_receive(gl_part *part, const gl_batch_target *target, gl_progress *progress);
/* Fails if a request of the call is left with no result. */
gl_status gl_part_finish_call(gl_part *part, const gl_batch_target *target, gl_error *err);
/* Gives up on the requests that have no result. */
void gl_part_fail(gl_part *part, gl_status status, const char *message);

/* Returns the next line, once it has all its results. */
gl_batch_line *gl_part_take(gl_part *part, gl_api_result **results);

#endif
