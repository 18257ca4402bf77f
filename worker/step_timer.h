/* step_timer.h: where the time of a worker's latest steps went.
 * Waits are timed on the device's streams and read once the step has ended, so that timing makes
 * the host wait for nothing. Threads: the stage's. */
#ifndef GL_WORKER_STEP_TIMER_H
#define GL_WORKER_STEP_TIMER_H
#include "parallel/control/messages.h"
#include "parallel/transport/links.h"
#include "proto/profiler.h"

/* The kinds of wait are the channels of gl_links, and then table rows. */
enum { GL_WAIT_TABLE = GL_CHANNEL_COUNT, GL_WAIT_KINDS };

typedef struct gl_step_timer gl_step_timer;

gl_step_timer *gl_step_timer_create(gl_device *device, uint32_t stage_workers);
/* Accepts NULL. */
void gl_step_timer_destroy(gl_step_timer *timer);
/* Returns links that time each join of `links`. They last as long as the timer. */
gl_links *gl_step_timer_watch(gl_step_timer *timer, gl_links *links);
/* Returns the links that it was given to watch. */
gl_links *gl_step_timer_unwatched(const gl_step_timer *timer);

void gl_step_timer_begin(gl_step_timer *timer);
/* What holds `stream` up between these two is a wait of that kind. */
void gl_step_timer_wait(gl_step_timer *timer, int kind, gl_stream stream);
void gl_step_timer_resume(gl_step_timer *timer, int kind, gl_stream stream);
/* Records a step. Call it once the device has finished the step, which it did at `ended`, in
 * gl_seconds. */
const gl_step_time *gl_step_timer_end(gl_step_timer *timer, const gl_step_message *ran,
                                      uint32_t lane, double ended);

/* Lists the latest steps. The caller frees the result's `steps`, whose items stay the timer's. */
gl_worker_times gl_step_timer_report(gl_step_timer *timer, const gl_step_times_request *request);

#endif
