/* stage_time.h: what each worker was doing at each moment of a run. */
#ifndef GL_LAUNCH_BENCH_MEASURE_STAGE_TIME_H
#define GL_LAUNCH_BENCH_MEASURE_STAGE_TIME_H
#include "launch/bench/measure/recording.h"

typedef enum {
    GL_COMPUTING,
    GL_COMMUNICATING,
    GL_AWAITING_TABLE,
    GL_AWAITING_LANES, /* its stage is at work on the step, but another lane has more to do */
    GL_IDLE,
    GL_ACTIVITIES
} gl_activity;

typedef struct {
    const char *key, *title;
} gl_activity_name;
extern const gl_activity_name GL_ACTIVITY_NAMES[GL_ACTIVITIES];

typedef struct {
    double from, to;
} gl_interval;

typedef struct {
    gl_activity activity;
    gl_interval time;
} gl_segment;

enum { GL_STEP_SEGMENTS = 5 };

/* Writes the parts of a worker's step in which it was not idle, in order, and returns their count.
 * The exchanges of all layers come as one, after the compute. */
uint32_t gl_step_segments(const gl_recording *recording, uint32_t rank, size_t step,
                          gl_segment segments[GL_STEP_SEGMENTS]);

/* These shares of a worker's time add up to 1. */
typedef struct {
    double of[GL_ACTIVITIES];
} gl_time_shares;

/* The part of `window` for which the recording has the steps. */
gl_interval gl_recorded_part(const gl_recording *recording, gl_interval window);
/* Cuts a window of some length into `count` equal parts, and gives each the mean over the stage's
 * workers. */
void gl_stage_shares(const gl_recording *recording, uint32_t stage, gl_interval window,
                     gl_time_shares *shares, uint32_t count);

#endif
