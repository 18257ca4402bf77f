#include "coordinator/scheduler/clip_steps.h"

#include "base/memory.h"
#include "coordinator/scheduler/admission.h"
#include "coordinator/scheduler/clip.h"
#include "parallel/transport/links.h"

/* A step reads all weights however small it is, so work is not spread thinner than this part of the
 * largest. To fill a step, this many clips may be passed over. */
enum { SMALLEST_STEP_RATIO = 4, MOST_PASSED_OVER = 32 };

gl_sequence *gl_receive_clip(gl_scheduler *scheduler, const gl_submission *submission) {
    gl_sequence *clip = gl_clip_create(submission);
    gl_error err;
    scheduler->status.prompt_tokens += clip->length;
    if (clip->length == 0)
        gl_clip_finish(clip);
    else if (gl_clip_check_room(clip, &scheduler->config, &err) != GL_OK)
        gl_sequence_end(clip, GL_FINISH_ERROR, &err);
    else
        return clip;
    gl_sequence_destroy(clip);
    return NULL;
}

static gl_lane_step *next_step(const gl_lane_state *state) {
    return &state->steps.ring[state->steps.planned % state->steps.depth];
}

static double frames_in_flight(const gl_lane_state *state) {
    double frames = 0;
    for (uint32_t i = 0; i < state->steps.depth; i++)
        frames += state->steps.ring[i].prompt_cost;
    return frames;
}

/* Adds to the step a clip that the lane has admitted, or that clip's next piece. */
static void add_part(gl_scheduler *scheduler, gl_lane_state *state, gl_sequence *clip) {
    const gl_speech_info *speech = &scheduler->config.speech_model->speech;
    gl_clip_step_message *out = &scheduler->clip_step;
    gl_lane_step *step = next_step(state);
    uint32_t index = step->count++;
    gl_span_request *span_request = &step->span_requests[index];
    gl_clip_part part = gl_clip_next_part(clip, &scheduler->config, span_request);
    if (clip->admitted == 0)
        clip->admitted = scheduler->now;
    step->prompt_cost += span_request->end - span_request->first;
    state->ran_piece_last = part.piece_frames > 0;
    if (span_request->completes)
        gl_lane_suspend(clip);

    Gramline__Control__ClipPart *message = out->listed[index] = &out->parts[index];
    gramline__control__clip_part__init(message);
    message->mel_frames = part.mel_frames;
    message->mask = part.mask.kind;
    message->left = part.mask.left;
    message->right = part.mask.right;
    message->piece_start = part.piece_start;
    message->piece_frames = part.piece_frames;
    gl_frame_range frames = gl_frames_after(speech, part, 0), mel = gl_mel_frames_for(part, frames);
    float *features = clip->submitted.request.clip.features + (size_t)mel.first * speech->mel_bins;
    out->features[index] =
        (ProtobufCBinaryData){sizeof(float) * mel.count * speech->mel_bins, (uint8_t *)features};
    out->message.frames += frames.count;
}

/* Takes clips in turn until the step has about `level` frames. A lane is in the middle of at most
 * one clip, so another that would be cut waits without holding up those behind it. */
static void add_waiting(gl_scheduler *scheduler, gl_lane_state *state, double level) {
    const gl_scheduler_config *config = &scheduler->config;
    const gl_lane_step *step = next_step(state);
    bool mid_clip = !TAILQ_EMPTY(&state->lane.prefilling);
    gl_sequence *next = TAILQ_FIRST(&scheduler->waiting.queue);
    for (uint32_t passed = 0; next && passed < MOST_PASSED_OVER &&
                              step->count < config->max_sequences && step->prompt_cost < level;) {
        gl_sequence *clip = next;
        next = TAILQ_NEXT(clip, queue);
        bool fits = step->count == 0
                        ? !(mid_clip && gl_clip_needs_pieces(clip, config))
                        : step->prompt_cost + clip->length <= config->max_batch_tokens &&
                              step->prompt_cost + clip->length / 2.0 <= level;
        if (!fits || clip->spans_in_flight > 0) {
            passed += step->count > 0;
            continue;
        }
        if (clip == TAILQ_FIRST(&scheduler->waiting.queue))
            scheduler->waiting.round = GL_MAX(scheduler->waiting.round, clip->round);
        gl_waiting_remove(&scheduler->waiting, clip);
        gl_lane_admit(&state->lane, clip);
        add_part(scheduler, state, clip);
    }
}

/* A clip's pieces and the clips that wait take turns. Returns whether the step has any. */
static bool fill_step(gl_scheduler *scheduler, gl_lane_state *state, double level) {
    gl_sequence *begun = TAILQ_FIRST(&state->lane.prefilling);
    if (!begun || state->ran_piece_last)
        add_waiting(scheduler, state, level);
    if (begun && next_step(state)->count == 0)
        add_part(scheduler, state, begun);
    return next_step(state)->count > 0;
}

/* Returns the lane with the fewest frames in flight, among those that have room for a step and are
 * not `tried`. */
static gl_lane_state *lightest_lane(gl_scheduler *scheduler, const bool *tried) {
    gl_lane_state *best = NULL;
    for (uint32_t i = 0; i < scheduler->config.lanes; i++) {
        gl_lane_state *state = &scheduler->lanes[i];
        if (!tried[i] && state->steps.planned - state->steps.completed < state->steps.depth &&
            (!best || frames_in_flight(state) < frames_in_flight(best)))
            best = state;
    }
    return best;
}

/* Chooses a size for steps, then offers a step to each lane from the least busy up, and returns the
 * first that has work. */
gl_step_message *gl_plan_clips(gl_scheduler *scheduler) {
    const gl_scheduler_config *config = &scheduler->config;
    bool isolated = scheduler->has_suspects && gl_isolate_suspects(scheduler);
    double waiting = (double)scheduler->waiting.tokens, open = waiting;
    double lightest = frames_in_flight(scheduler->lanes);
    for (uint32_t i = 0; i < config->lanes; i++) {
        double frames = frames_in_flight(&scheduler->lanes[i]);
        open += frames;
        lightest = GL_MIN(lightest, frames);
    }
    /* The frames that wait or are in flight are shared evenly among the steps that the grid runs at
     * once. */
    double level = GL_MAX(open / (config->lanes * config->stages),
                          (double)config->max_batch_tokens / SMALLEST_STEP_RATIO);
    level = GL_MIN(level, config->max_batch_tokens);

    gl_clip_step_message *out = &scheduler->clip_step;
    gramline__control__clip_step__init(&out->message);
    bool tried[GL_MAX_LANES] = {false};
    for (gl_lane_state *state; (state = lightest_lane(scheduler, tried));) {
        out->message.lane = (uint32_t)(state - scheduler->lanes);
        tried[out->message.lane] = true;
        /* Clips are not put behind more work than another lane would take to get through them. */
        bool takes_more = !isolated && frames_in_flight(state) <= lightest + waiting;
        if (!fill_step(scheduler, state, takes_more ? level : 0))
            continue;
        out->message.n_parts = out->message.n_features = next_step(state)->count;
        out->message.parts = out->listed;
        out->message.features = out->features;
        scheduler->step.id = state->steps.planned++;
        scheduler->step.n_lanes = 0;
        scheduler->step.clips = &out->message;
        return &scheduler->step;
    }
    return NULL;
}

static bool matches_oldest_step(const gl_step_result *result, const gl_in_flight *steps) {
    uint64_t emissions = 0;
    for (size_t i = 0; i < result->n_emission_counts; i++)
        emissions += result->emission_counts[i];
    return steps->completed < steps->planned && result->id == steps->completed &&
           result->n_emission_counts == gl_in_flight_oldest(steps)->count &&
           result->emissions.len == emissions * sizeof(gl_emission);
}

gl_status gl_complete_clips(gl_scheduler *scheduler, uint32_t lane, const gl_step_result *result,
                            gl_error *err) {
    gl_in_flight *steps = &scheduler->lanes[lane].steps;
    if (!matches_oldest_step(result, steps))
        return gl_fail(err, GL_INTERNAL, "its result is not what the step asked for");
    const gl_lane_step *step = gl_in_flight_oldest(steps);
    const gl_emission *emissions = (const gl_emission *)result->emissions.data;
    for (size_t i = 0, first = 0; i < step->count; first += result->emission_counts[i++]) {
        const gl_span_request *span_request = &step->span_requests[i];
        gl_sequence *clip = span_request->sequence;
        if (clip->ended)
            continue;
        if (span_request->end >= clip->failed_end)
            clip->failures = 0;
        gl_clip_take_results(span_request, &scheduler->config.speech_model->speech,
                             emissions ? emissions + first : NULL, result->emission_counts[i]);
        if (clip->ended) {
            scheduler->status.completion_tokens += clip->emission_count;
            gl_waiting_remove(&scheduler->waiting, clip);
        }
    }
    gl_in_flight_drop_oldest(steps);
    return GL_OK;
}
