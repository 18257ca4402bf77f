#include "launch/bench/measure/stage_time.h"

#include <math.h>

#include "base/memory.h"

const gl_activity_name GL_ACTIVITY_NAMES[GL_ACTIVITIES] = {
    [GL_COMPUTING] = {"compute", "compute"},
    [GL_COMMUNICATING] = {"communication", "communication"},
    [GL_AWAITING_TABLE] = {"table_wait", "table wait"},
    [GL_AWAITING_LANES] = {"lane_wait", "lane wait"},
    [GL_IDLE] = {"idle", "idle"},
};

/* A receive is communication only once the sender has something to send. */
static double receiving_seconds(const gl_recording *recording, uint32_t rank, size_t step) {
    uint32_t workers = gl_stage_workers(recording->grid);
    if (rank < workers)
        return 0;
    const gl_step_time *own = &recording->workers[rank].steps[step];
    const gl_step_time *sender = &recording->workers[rank - workers].steps[step];
    double computed =
        sender->began + sender->table + sender->receive + sender->compute + sender->exchange;
    return fmin(fmax(own->began + own->table + own->receive - computed, 0), own->receive);
}

/* The slowest worker waits for nothing but the link. */
static double exchanging_seconds(const gl_recording *recording, uint32_t rank, size_t step) {
    uint32_t workers = gl_stage_workers(recording->grid);
    const gl_worker_record *stage = recording->workers + rank / workers * workers;
    double least = stage[0].steps[step].exchange;
    for (uint32_t i = 1; i < workers; i++)
        least = GL_MIN(least, stage[i].steps[step].exchange);
    return least;
}

uint32_t gl_step_segments(const gl_recording *recording, uint32_t rank, size_t step,
                          gl_segment segments[GL_STEP_SEGMENTS]) {
    const gl_step_time *own = &recording->workers[rank].steps[step];
    double receiving = receiving_seconds(recording, rank, step);
    double exchanging = exchanging_seconds(recording, rank, step);
    const struct {
        gl_activity activity;
        double seconds;
    } parts[] = {
        {GL_AWAITING_TABLE, own->table},
        {GL_IDLE, own->receive - receiving},
        {GL_COMMUNICATING, receiving},
        {GL_COMPUTING, own->compute},
        {GL_AWAITING_LANES, own->exchange - exchanging},
        {GL_COMMUNICATING, exchanging},
    };
    uint32_t count = 0;
    double at = own->began;
    for (size_t i = 0; i < GL_COUNT(parts); i++) {
        if (parts[i].activity != GL_IDLE && parts[i].seconds > 0)
            segments[count++] = (gl_segment){parts[i].activity, {at, at + parts[i].seconds}};
        at += parts[i].seconds;
    }
    return count;
}

gl_interval gl_recorded_part(const gl_recording *recording, gl_interval window) {
    for (uint32_t stage = 0; recording->steps_lost > 0 && stage < recording->grid.stages; stage++) {
        const gl_worker_record *worker =
            &recording->workers[stage * gl_stage_workers(recording->grid)];
        window.from = fmax(window.from, worker->count ? worker->steps[0].began : window.to);
    }
    return window;
}

static void add_segment(gl_segment segment, gl_interval window, gl_time_shares *shares,
                        uint32_t count) {
    double scale = count / (window.to - window.from);
    double from = fmax((segment.time.from - window.from) * scale, 0);
    double to = fmin((segment.time.to - window.from) * scale, count);
    for (uint32_t part = (uint32_t)fmin(from, count); part < to; part++)
        shares[part].of[segment.activity] += fmin(to, part + 1) - fmax(from, part);
}

void gl_stage_shares(const gl_recording *recording, uint32_t stage, gl_interval window,
                     gl_time_shares *shares, uint32_t count) {
    for (uint32_t part = 0; part < count; part++)
        shares[part] = (gl_time_shares){0};
    uint32_t workers = gl_stage_workers(recording->grid);
    for (uint32_t rank = stage * workers; rank < (stage + 1) * workers; rank++)
        for (size_t step = 0; step < recording->workers[rank].count; step++) {
            gl_segment segments[GL_STEP_SEGMENTS];
            uint32_t made = gl_step_segments(recording, rank, step, segments);
            for (uint32_t i = 0; i < made; i++)
                add_segment(segments[i], window, shares, count);
        }
    for (gl_time_shares *share = shares; share < shares + count; share++) {
        double idle = 1;
        for (gl_activity activity = 0; activity < GL_IDLE; activity++) {
            share->of[activity] /= workers;
            idle -= share->of[activity];
        }
        share->of[GL_IDLE] = fmax(idle, 0);
    }
}
