/* The scheduler's steps for a speech model, against workers that emit one token in every frame. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "coordinator/scheduler/clip.h"
#include "coordinator/scheduler/scheduler.h"
#include "tests/support/testing.h"

enum { BINS = 8, STEP_FRAMES = 400, MOST_LANES = 2, MOST_STEPS = 8, MOST_CLIPS = 64, RUN = 7 };

static const gl_model_info MODEL = {.layers = 3, .speech = {.mel_bins = BINS, .filter_reach = 4}};
static const gl_key_mask FULL = {GL_MASK_FULL, 0, 0}, LOCAL = {GL_MASK_LOCAL, 30, 20};

typedef struct {
    uint32_t ends, frames;
    uint32_t results_before; /* steps that had been completed when it ended */
    gl_error error;
    gl_key_mask mask;
} outcome;

typedef struct {
    uint64_t id;
    uint32_t count, frames;
    gl_clip_part parts[MOST_CLIPS];
} sent_step;

static struct {
    gl_scheduler *scheduler;
    gl_scheduler_config config;
    sent_step steps[MOST_LANES][MOST_STEPS]; /* in flight, oldest first */
    uint32_t in_flight[MOST_LANES], results, clips;
    uint32_t nan_frames; /* a clip this long gives NaN */
    outcome outcomes[MOST_CLIPS];
} grid;

static void open_grid(uint32_t stages, uint32_t lanes) {
    memset(&grid, 0, sizeof grid);
    grid.config = (gl_scheduler_config){.stages = stages,
                                        .lanes = lanes,
                                        .pages = GL_MOST_FULL_FRAMES / GL_PAGE_TOKENS,
                                        .max_batch_tokens = STEP_FRAMES,
                                        .max_sequences = MOST_CLIPS,
                                        .speech_model = &MODEL};
    grid.scheduler = gl_scheduler_create(&grid.config);
}

static int close_grid(void **state) {
    (void)state;
    for (uint32_t i = 0; i < grid.clips; i++)
        assert_int_equal(grid.outcomes[i].ends, 1);
    gl_scheduler_destroy(grid.scheduler);
    return 0;
}

/* A transcript must have each run of RUN frames once, wherever the clip was cut. */
static void on_update(void *context, const gl_update *update) {
    outcome *out = context;
    const gl_transcript *transcript = update->transcript;
    out->ends++;
    out->results_before = grid.results;
    if (update->finish == GL_FINISH_ERROR) {
        out->error = *update->error;
        return;
    }
    out->mask = transcript->mask;
    assert_int_equal(transcript->clip_frames, out->frames);
    assert_int_equal(transcript->count, GL_CEIL_DIV(out->frames, RUN));
    for (uint32_t i = 0; i < transcript->count; i++) {
        assert_int_equal(transcript->tokens[i], i);
        assert_int_equal(transcript->frames[i], i * RUN);
        assert_int_equal(transcript->durations[i], GL_MIN(RUN, out->frames - i * RUN));
    }
}

/* Each feature is the number of its mel frame. `mask` may be NULL. */
static outcome *submit_until(uint32_t frames, const gl_key_mask *mask, double deadline) {
    uint32_t mel_frames = frames ? frames * GL_SUBSAMPLING - 3 : 1;
    gl_request request = {.clip = {gl_alloc(mel_frames, BINS * sizeof(float)), mel_frames,
                                   mask != NULL, mask ? *mask : FULL}};
    for (size_t i = 0; i < mel_frames; i++)
        request.clip.features[i * BINS] = (float)i;
    outcome *out = &grid.outcomes[grid.clips++];
    out->frames = frames;
    gl_scheduler_submit(grid.scheduler,
                        &(gl_submission){grid.clips, request, deadline, on_update, out});
    return out;
}

static outcome *submit(uint32_t frames, const gl_key_mask *mask) {
    return submit_until(frames, mask, 0);
}

static void take_part(sent_step *to, const Gramline__Control__ClipPart *sent,
                      ProtobufCBinaryData features) {
    gl_clip_part part = to->parts[to->count++] =
        (gl_clip_part){sent->mel_frames,
                       {(gl_mask_kind)sent->mask, sent->left, sent->right},
                       sent->piece_start,
                       sent->piece_frames};
    gl_frame_range mel = gl_mel_frames_for(part, gl_frames_after(&MODEL.speech, part, 0));
    assert_int_equal(features.len, sizeof(float) * BINS * mel.count);
    assert_true(mel.count == 0 || *(const float *)features.data == (float)mel.first);
}

static void plan(void) {
    for (const gl_step_message *step; (step = gl_scheduler_plan(grid.scheduler));) {
        const Gramline__Control__ClipStep *clips = step->clips;
        assert_true(grid.in_flight[clips->lane] < gl_scheduler_depth(&grid.config));
        assert_true(clips->frames <= STEP_FRAMES || clips->n_parts == 1);
        sent_step *sent = &grid.steps[clips->lane][grid.in_flight[clips->lane]++];
        *sent = (sent_step){.id = step->id, .frames = clips->frames};
        for (size_t i = 0; i < clips->n_parts; i++)
            take_part(sent, clips->parts[i], clips->features[i]);
    }
}

static void complete_step(uint32_t lane) {
    static gl_emission emissions[GL_MOST_FULL_FRAMES];
    const sent_step *step = grid.steps[lane];
    uint32_t counts[MOST_CLIPS], total = 0;
    for (uint32_t i = 0; i < step->count; i++) {
        gl_frame_range frames = gl_frames_after(&MODEL.speech, step->parts[i], MODEL.layers);
        float logprob = gl_frames_of(step->parts[i].mel_frames) == grid.nan_frames ? NAN : -1;
        counts[i] = frames.count;
        for (uint32_t frame = frames.first; frame < frames.first + frames.count; frame++)
            emissions[total++] = (gl_emission){(int32_t)(frame / RUN), logprob, frame, 1};
    }
    gl_step_result result = GRAMLINE__CONTROL__STEP_RESULT__INIT;
    result.id = step->id;
    result.n_emission_counts = step->count;
    result.emission_counts = counts;
    result.emissions = (ProtobufCBinaryData){total * sizeof *emissions, (uint8_t *)emissions};
    gl_error err;
    assert_int_equal(gl_scheduler_complete(grid.scheduler, lane, &result, &err), GL_OK);
    assert_int_equal(gl_scheduler_complete(grid.scheduler, lane, &result, &err), GL_INTERNAL);
    memmove(grid.steps[lane], step + 1, --grid.in_flight[lane] * sizeof *step);
    grid.results++;
    plan();
}

static void drain(void) {
    plan();
    for (uint32_t turn = 0; gl_scheduler_steps_in_flight(grid.scheduler) > 0; turn++)
        if (grid.in_flight[turn % MOST_LANES] > 0)
            complete_step(turn % MOST_LANES);
}

static void restart_workers(void) {
    gl_scheduler_abandon_steps(grid.scheduler, &(gl_error){GL_UNAVAILABLE, "it died"}, false);
    gl_scheduler_regrid(grid.scheduler, &grid.config);
    memset(grid.in_flight, 0, sizeof grid.in_flight);
    plan();
}

static void clips_are_shared_evenly_over_the_grid(void **state) {
    (void)state;
    open_grid(3, 2);
    uint32_t total = 0;
    for (uint32_t i = 0; i < 48; i++)
        total += submit(5 + i * 37 % 60, i % 2 ? &LOCAL : &FULL)->frames;
    plan();
    for (uint32_t lane = 0; lane < 2; lane++) {
        assert_true(grid.in_flight[lane] >= 3);
        for (uint32_t i = 0; i < 3; i++)
            assert_in_range(grid.steps[lane][i].frames, total / 6 * 85 / 100,
                            total / 6 * 115 / 100);
    }
    drain();
    assert_int_equal(gl_scheduler_status(grid.scheduler).prompt_tokens, total);
}

static void a_long_clip_fills_the_pipeline_and_lets_short_ones_pass(void **state) {
    (void)state;
    open_grid(3, 1);
    const outcome *first = submit(20 * STEP_FRAMES + 1, &LOCAL);
    const outcome *second = submit(STEP_FRAMES + 1, &LOCAL);
    plan();
    assert_int_equal(grid.in_flight[0], 4);
    const outcome *brief = submit(10, NULL);
    drain();
    assert_int_equal(brief->results_before, 4);
    assert_true(first->results_before < second->results_before);
}

static void a_short_clip_does_not_wait_behind_a_whole_long_one(void **state) {
    (void)state;
    open_grid(2, 2);
    submit(8000, NULL);
    for (int i = 0; i < 5; i++) {
        submit(10, NULL);
        plan();
    }
    assert_int_equal(grid.in_flight[0], 1);
    assert_int_equal(grid.in_flight[1], 3);
    drain();
}

static void length_chooses_the_mask_and_what_cannot_be_held_fails_alone(void **state) {
    (void)state;
    open_grid(1, 1);
    const outcome *empty = submit(0, NULL), *refused = submit(GL_MOST_FULL_FRAMES + 1, &FULL);
    assert_int_equal(empty->ends, 1);
    assert_int_equal(empty->error.status, GL_OK);
    assert_contains(refused->error.message, "room for 8192; ask for local:128,128");
    const outcome *full = submit(GL_MOST_FULL_FRAMES, NULL);
    const outcome *local = submit(GL_MOST_FULL_FRAMES + 1, NULL);
    const outcome *damaged = submit(grid.nan_frames = 13, NULL), *sound = submit(14, NULL);
    drain();
    assert_memory_equal(&full->mask, &FULL, sizeof FULL);
    assert_memory_equal(&local->mask, (&(gl_key_mask){GL_MASK_LOCAL, 128, 128}), sizeof FULL);
    assert_contains(damaged->error.message, "NaN");
    assert_int_equal(sound->error.status, GL_OK);
}

static void cancelled_and_overdue_clips_end_at_once(void **state) {
    (void)state;
    open_grid(2, 1);
    const outcome *cut = submit(100 * STEP_FRAMES, &LOCAL), *running = submit_until(9, NULL, 5);
    const outcome *next = submit(2 * STEP_FRAMES, &LOCAL);
    plan();
    const outcome *waiting = submit_until(9, NULL, 5);
    gl_scheduler_cancel(grid.scheduler, (uint64_t[]){1}, 1);
    assert_true(isinf(gl_scheduler_expire(grid.scheduler, 6)));
    assert_int_equal(cut->error.status, GL_CANCELLED);
    assert_int_equal(running->error.status, GL_DEADLINE_EXCEEDED);
    assert_int_equal(waiting->error.status, GL_DEADLINE_EXCEEDED);
    drain();
    assert_int_equal(next->error.status, GL_OK);
    assert_int_equal(grid.results, 3 + 3);
}

static void clips_start_again_on_new_workers(void **state) {
    (void)state;
    open_grid(2, 2);
    for (uint32_t i = 0; i < 12; i++)
        submit(i % 6 ? 90 : 9 * STEP_FRAMES, &LOCAL);
    plan();
    for (int i = 0; i < 3; i++)
        complete_step(0);
    grid.config.lanes = 1;
    restart_workers();
    drain();
    for (uint32_t i = 0; i < grid.clips; i++)
        assert_int_equal(grid.outcomes[i].error.status, GL_OK);
}

static void a_clip_that_kills_workers_fails_alone(void **state) {
    (void)state;
    open_grid(1, 1);
    const outcome *killer = submit(13, NULL), *bystander = submit(14, NULL);
    plan();
    for (int i = 0; i < GL_FATAL_FAILURES; i++) {
        assert_int_equal(grid.steps[0]->count, i < 2 ? 2 : 1);
        while (grid.steps[0]->parts[0].mel_frames > killer->frames * GL_SUBSAMPLING) {
            complete_step(0); /* it is the bystander's turn */
            plan();
        }
        restart_workers();
    }
    drain();
    assert_contains(killer->error.message, "it died");
    assert_int_equal(bystander->error.status, GL_OK);
}

int main(void) {
#define TEST(name) cmocka_unit_test_teardown(name, close_grid)
    const struct CMUnitTest tests[] = {
        TEST(clips_are_shared_evenly_over_the_grid),
        TEST(a_long_clip_fills_the_pipeline_and_lets_short_ones_pass),
        TEST(a_short_clip_does_not_wait_behind_a_whole_long_one),
        TEST(length_chooses_the_mask_and_what_cannot_be_held_fails_alone),
        TEST(cancelled_and_overdue_clips_end_at_once),
        TEST(clips_start_again_on_new_workers),
        TEST(a_clip_that_kills_workers_fails_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
