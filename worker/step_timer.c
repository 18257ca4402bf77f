#include "worker/step_timer.h"

#include <math.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/memory.h"

enum { STEP_MARK }; /* the waits' marks follow it */

struct gl_step_timer {
    gl_links links;
    gl_links *watched;
    gl_device *device;
    uint32_t stage_workers;

    double began, gather_seconds_before;
    double waited[GL_WAIT_KINDS];  /* on a device with no marks */
    uint32_t waits[GL_WAIT_KINDS]; /* each has two marks */
    uint32_t exchanges; /* the most in a step; a replayed graph repeats its marks unseen */

    gl_step_time *steps; /* a ring */
    uint64_t steps_run;
};

gl_step_timer *gl_step_timer_create(gl_device *device, uint32_t stage_workers) {
    gl_step_timer *timer = gl_alloc(1, sizeof *timer);
    timer->device = device;
    timer->stage_workers = stage_workers;
    timer->steps = gl_alloc(GL_STEPS_KEPT, sizeof *timer->steps);
    return timer;
}

void gl_step_timer_destroy(gl_step_timer *timer) {
    if (timer)
        free(timer->steps);
    free(timer);
}

static uint32_t first_mark(int kind, uint32_t wait) {
    return STEP_MARK + 1 + 2 * (wait * GL_WAIT_KINDS + kind);
}

void gl_step_timer_wait(gl_step_timer *timer, int kind, gl_stream stream) {
    if (timer->device->mark)
        timer->device->mark(timer->device, stream, first_mark(kind, timer->waits[kind]));
    else
        timer->waited[kind] -= gl_seconds();
}

void gl_step_timer_resume(gl_step_timer *timer, int kind, gl_stream stream) {
    if (timer->device->mark)
        timer->device->mark(timer->device, stream, first_mark(kind, timer->waits[kind]++) + 1);
    else
        timer->waited[kind] += gl_seconds();
}

static void start(gl_links *links, gl_channel channel, gl_stream stream,
                  const gl_transfer *transfers, size_t count) {
    gl_links *watched = ((gl_step_timer *)links)->watched;
    watched->start(watched, channel, stream, transfers, count);
}

static gl_status allocate_window(gl_links *links, size_t bytes, void **out, gl_error *err) {
    gl_links *watched = ((gl_step_timer *)links)->watched;
    return watched->allocate_window(watched, bytes, out, err);
}

static void start_all_to_all(gl_links *links, gl_stream stream, const gl_all_to_all *op) {
    gl_links *watched = ((gl_step_timer *)links)->watched;
    watched->start_all_to_all(watched, stream, op);
}

static void join(gl_links *links, gl_channel channel, gl_stream stream) {
    gl_step_timer *timer = (gl_step_timer *)links;
    bool has_peer = channel != GL_AMONG_LANES || timer->stage_workers > 1;
    if (has_peer)
        gl_step_timer_wait(timer, (int)channel, stream);
    timer->watched->join(timer->watched, channel, stream);
    if (has_peer)
        gl_step_timer_resume(timer, (int)channel, stream);
}

static void all_gather(gl_links *links, gl_stream stream, const gl_all_gather *op) {
    gl_links *watched = ((gl_step_timer *)links)->watched;
    watched->all_gather(watched, stream, op);
}

static void all_reduce(gl_links *links, const gl_all_reduce *op) {
    gl_links *watched = ((gl_step_timer *)links)->watched;
    watched->all_reduce(watched, op);
}

/* The links time their own gathers, which are too many to have two marks each. */
static double gather_seconds(gl_links *links) {
    gl_links *watched = ((gl_step_timer *)links)->watched;
    return watched->gather_seconds(watched);
}

static gl_status finish(gl_links *links, gl_stream stream, gl_error *err) {
    gl_links *watched = ((gl_step_timer *)links)->watched;
    return watched->finish(watched, stream, err);
}

static void close_links(gl_links *links) {
    gl_links *watched = ((gl_step_timer *)links)->watched;
    watched->close(watched);
}

gl_links *gl_step_timer_watch(gl_step_timer *timer, gl_links *links) {
    timer->watched = links;
    timer->links = (gl_links){.store_reach = links->store_reach,
                              .start = start,
                              .allocate_window = allocate_window,
                              .start_all_to_all = start_all_to_all,
                              .join = join,
                              .all_gather = all_gather,
                              .all_reduce = all_reduce,
                              .gather_seconds = gather_seconds,
                              .finish = finish,
                              .close = close_links};
    return &timer->links;
}

gl_links *gl_step_timer_unwatched(const gl_step_timer *timer) {
    return timer->watched;
}

/* Steps differ in how many exchanges they make, so the last marks may be an earlier step's. */
static uint32_t count_exchanges(gl_step_timer *timer) {
    gl_device *device = timer->device;
    uint32_t count = timer->waits[GL_AMONG_LANES];
    timer->exchanges = GL_MAX(timer->exchanges, count);
    while (count < timer->exchanges &&
           device->seconds_between(device, STEP_MARK, first_mark(GL_AMONG_LANES, count)) >= 0)
        count++;
    return count;
}

void gl_step_timer_begin(gl_step_timer *timer) {
    timer->began = gl_seconds();
    timer->gather_seconds_before = gather_seconds(&timer->links);
    if (timer->device->mark && timer->stage_workers > 1)
        timer->device->mark(timer->device, GL_STREAM_MAIN, STEP_MARK);
    memset(timer->waited, 0, sizeof timer->waited);
    memset(timer->waits, 0, sizeof timer->waits);
}

/* Takes one kind's waits out of `left`. They can exceed it only where two streams wait at once. */
static float take_waits(const gl_step_timer *timer, int kind, double *left) {
    double seconds = timer->waited[kind];
    for (uint32_t wait = 0; wait < timer->waits[kind]; wait++) {
        uint32_t mark = first_mark(kind, wait);
        seconds += timer->device->seconds_between(timer->device, mark, mark + 1);
    }
    seconds = fmin(fmax(seconds, 0), *left);
    *left -= seconds;
    return (float)seconds;
}

static void count_work(gl_step_time *time, const gl_step_message *step, uint32_t lane) {
    if (step->clips) {
        time->sequences = (uint32_t)step->clips->n_parts;
        time->tokens = step->clips->frames;
        return;
    }
    time->sequences = (uint32_t)step->lanes[lane]->n_spans;
    for (size_t i = 0; i < time->sequences; i++)
        time->tokens += (uint32_t)step->lanes[lane]->spans[i]->n_tokens;
}

const gl_step_time *gl_step_timer_end(gl_step_timer *timer, const gl_step_message *ran,
                                      uint32_t lane, double ended) {
    timer->waits[GL_AMONG_LANES] = count_exchanges(timer);
    timer->waited[GL_AMONG_LANES] += gather_seconds(&timer->links) - timer->gather_seconds_before;
    gl_step_time *step = &timer->steps[timer->steps_run++ % GL_STEPS_KEPT];
    gramline__v1__step_time__init(step);
    double left = ended - timer->began;
    step->began = timer->began;
    step->receive = take_waits(timer, GL_FROM_STAGE, &left);
    step->send = take_waits(timer, GL_TO_STAGE, &left);
    if (timer->device->kind == GL_DEVICE_CUDA) { /* a GPU awaits the previous step's send first */
        step->began += step->send;
        step->send = 0;
    }
    step->table = take_waits(timer, GL_WAIT_TABLE, &left);
    step->exchange = take_waits(timer, GL_AMONG_LANES, &left);
    step->compute = (float)left;
    count_work(step, ran, lane);
    return step;
}

gl_worker_times gl_step_timer_report(gl_step_timer *timer, const gl_step_times_request *request) {
    gl_worker_times times = GRAMLINE__V1__WORKER_TIMES__INIT;
    times.clock = gl_seconds();
    times.steps_run = timer->steps_run;
    uint64_t wanted = timer->steps_run - GL_MIN(request->first_step, timer->steps_run);
    times.n_steps = GL_MIN(wanted, GL_MIN(request->most_steps, GL_STEPS_KEPT));
    times.steps = gl_alloc(times.n_steps, sizeof *times.steps);
    for (size_t i = 0; i < times.n_steps; i++)
        times.steps[i] = &timer->steps[(timer->steps_run - times.n_steps + i) % GL_STEPS_KEPT];
    struct rusage usage;
    if (getrusage(RUSAGE_SELF, &usage) == 0) {
        times.minor_faults = (uint64_t)usage.ru_minflt;
        times.major_faults = (uint64_t)usage.ru_majflt;
        times.peak_resident_bytes = (uint64_t)usage.ru_maxrss * 1024;
    }
    return times;
}
