#include "coordinator/scheduler/admission.h"

#include "base/memory.h"
#include "coordinator/scheduler/clip.h"
#include "kernels/ops.h"

/* In choosing a lane, a running sequence weighs as much as this many prompt tokens. */
enum { SEQUENCE_WEIGHT = 64 };
/* A sequence is a suspect once it has been in this many failures at one place. */
enum { SUSPECT_FAILURES = 2 };

/* Returns the sequence to preempt, in a lane that has any. While bulk calls have most of the lane
 * it is their youngest, and *surplus is how many they could give up. Otherwise it is the youngest
 * of all, and *surplus is 0. */
static gl_sequence *choose_victim(const gl_lane *lane, uint32_t *surplus) {
    gl_sequence *youngest[2] = {NULL, NULL}, *sequence; /* of all, and of bulk calls */
    uint32_t bulk = 0;
    TAILQ_FOREACH(sequence, &lane->running, queue) {
        bool is_bulk = sequence->submitted.request.share.bulk;
        bulk += is_bulk;
        for (int i = 0; i <= is_bulk; i++)
            if (!youngest[i] || sequence->submitted.number > youngest[i]->submitted.number)
                youngest[i] = sequence;
    }
    uint32_t kept = GL_CEIL_DIV(lane->running_count, 2);
    *surplus = bulk > kept ? bulk - kept : 0;
    return youngest[*surplus > 0];
}

static void admit_to_lane(gl_scheduler *scheduler, gl_lane *lane, gl_sequence *sequence) {
    gl_waiting_remove(&scheduler->waiting, sequence);
    gl_lane_admit(lane, sequence);
    if (sequence->admitted == 0)
        sequence->admitted = scheduler->now;
}

static void preempt(gl_scheduler *scheduler, gl_sequence *sequence) {
    gl_waiting_requeue(&scheduler->waiting, sequence);
    scheduler->status.preemptions++;
}

/* Gives each running sequence the page for its newest token, and preempts while there is none. Any
 * request fits a lane alone and the oldest is never preempted, so every request ends. */
static void grow_running(gl_scheduler *scheduler, gl_lane *lane) {
    gl_sequence *sequence;
    TAILQ_FOREACH(sequence, &lane->running, queue)
    gl_lane_rewind(sequence); /* drafts are worth no preemption */
    for (sequence = TAILQ_FIRST(&lane->running); sequence;) {
        gl_sequence *victim = gl_lane_grow(sequence) ? NULL : choose_victim(lane, &(uint32_t){0});
        if (!victim || victim == sequence)
            sequence = TAILQ_NEXT(sequence, queue);
        if (victim)
            preempt(scheduler, victim);
    }
}

static void add_backlog(const gl_scheduler *scheduler, gl_lane_state *state,
                        const gl_sequence *sequence) {
    uint32_t tokens = gl_sequence_unscheduled(sequence);
    state->backlog_tokens += tokens;
    state->backlog_cost += gl_chunk_cost(&scheduler->config.attention, sequence->scheduled, tokens);
}

static void measure_backlog(const gl_scheduler *scheduler, gl_lane_state *state) {
    gl_sequence *sequence;
    state->backlog_tokens = 0;
    state->backlog_cost = 0;
    TAILQ_FOREACH(sequence, &state->lane.prefilling, run_link)
    add_backlog(scheduler, state, sequence);
}

static bool has_room(const gl_scheduler_config *config, const gl_lane *lane,
                     const gl_sequence *sequence, uint32_t *reused) {
    return lane->running_count < config->max_sequences * config->stages &&
           gl_lane_has_room(lane, sequence, reused);
}

/* Returns the lane where a sequence would have the least work ahead of it, counting its own. If
 * none can take it now, it returns NULL, and *backlogged says whether one will once it has got
 * through its prompts. */
static gl_lane_state *choose_lane(gl_scheduler *scheduler, const gl_sequence *sequence,
                                  bool *backlogged) {
    const gl_scheduler_config *config = &scheduler->config;
    gl_lane_state *best = NULL;
    uint64_t least = UINT64_MAX;
    *backlogged = false;
    for (gl_lane_state *state = scheduler->lanes; state < scheduler->lanes + config->lanes;
         state++) {
        uint32_t reused;
        if (!has_room(config, &state->lane, sequence, &reused))
            continue;
        uint64_t work = state->backlog_tokens + gl_sequence_goal(sequence) - reused +
                        (uint64_t)state->lane.running_count * SEQUENCE_WEIGHT;
        if (state->backlog_tokens >= (uint64_t)config->max_batch_tokens * config->stages) {
            *backlogged = true;
        } else if (work < least) {
            least = work;
            best = state;
        }
    }
    return best;
}

/* Admits from the head of the queue. A preempted sequence waits there until the results of its last
 * spans are in. Returns whether the rest wait only because enough prompts are admitted already. */
static bool admit_in_turn(gl_scheduler *scheduler) {
    gl_sequence *sequence;
    while ((sequence = TAILQ_FIRST(&scheduler->waiting.queue)) && sequence->spans_in_flight == 0) {
        bool backlogged;
        gl_lane_state *state = choose_lane(scheduler, sequence, &backlogged);
        if (!state)
            return backlogged;
        scheduler->waiting.round = GL_MAX(scheduler->waiting.round, sequence->round);
        admit_to_lane(scheduler, &state->lane, sequence);
        add_backlog(scheduler, state, sequence);
    }
    return false;
}

/* Returns the lane where bulk calls have the most to give up, or NULL if they have nothing
 * anywhere. */
static gl_lane_state *choose_bulk_lane(gl_scheduler *scheduler) {
    gl_lane_state *best = NULL;
    for (uint32_t i = 0, most = 0, surplus; i < scheduler->config.lanes; i++) {
        choose_victim(&scheduler->lanes[i].lane, &surplus);
        if (surplus > most) {
            most = surplus;
            best = &scheduler->lanes[i];
        }
    }
    return best;
}

/* Preempts bulk calls' sequences to make room for a small call's. Each tries only once, or a prompt
 * that still did not fit would cause as many preemptions in every step. */
static void displace(gl_scheduler *scheduler, gl_lane_state *state, gl_sequence *sequence) {
    gl_lane *lane = &state->lane;
    uint32_t reused, surplus;
    gl_waiting_clear_displacer(&scheduler->waiting, sequence);
    for (choose_victim(lane, &surplus);
         surplus > 0 && !has_room(&scheduler->config, lane, sequence, &reused); surplus--)
        preempt(scheduler, choose_victim(lane, &(uint32_t){0}));
    if (has_room(&scheduler->config, lane, sequence, &reused))
        admit_to_lane(scheduler, lane, sequence);
    measure_backlog(scheduler, state);
}

/* Lets small calls displace bulk ones. Their turn is near anyway, but a batch of long requests may
 * make no room for minutes. Returns whether it changed anything. */
static bool admit_small_calls(gl_scheduler *scheduler) {
    uint32_t before = scheduler->waiting.displacers;
    for (gl_sequence *next = TAILQ_FIRST(&scheduler->waiting.queue);
         next && scheduler->waiting.displacers > 0;) {
        gl_sequence *sequence = next;
        next = TAILQ_NEXT(sequence, queue);
        if (!sequence->may_displace)
            continue;
        gl_lane_state *state = choose_bulk_lane(scheduler);
        if (!state)
            break;
        displace(scheduler, state, sequence);
    }
    return scheduler->waiting.displacers < before;
}

const gl_error gl_outgrown_error = {
    GL_FAILED_PRECONDITION, "the request does not fit the KV cache of the workers that are left"};

bool gl_fits_a_lane(const gl_scheduler *scheduler, const gl_sequence *sequence) {
    const gl_request *request = &sequence->submitted.request;
    if (scheduler->config.speech_model)
        return gl_clip_check_room(sequence, &scheduler->config, &(gl_error){0}) == GL_OK;
    return GL_CEIL_DIV(request->prompt_length + request->max_tokens, GL_PAGE_TOKENS) <=
           scheduler->config.pages;
}

/* Returns the suspect with the fewest failures, so that a run of unrelated failures does not all
 * fall on one. */
static gl_sequence *next_suspect(const gl_scheduler *scheduler) {
    gl_sequence *next = NULL;
    for (gl_sequence *each = TAILQ_FIRST(&scheduler->waiting.queue); each;
         each = TAILQ_NEXT(each, queue))
        if (each->failures >= SUSPECT_FAILURES && (!next || each->failures < next->failures))
            next = each;
    return next;
}

bool gl_isolate_suspects(gl_scheduler *scheduler) {
    gl_lane *lane = &scheduler->lanes[0].lane;
    gl_sequence *isolated = TAILQ_FIRST(&lane->running);
    if (isolated && isolated->failures >= SUSPECT_FAILURES)
        return true;
    gl_sequence *next = next_suspect(scheduler);
    scheduler->has_suspects = next != NULL;
    if (!next)
        return false;
    if (isolated)
        gl_waiting_requeue(&scheduler->waiting, isolated);
    if (gl_count_steps_in_flight(scheduler) == 0) {
        gl_waiting_remove(&scheduler->waiting, next);
        gl_lane_admit(lane, next);
    }
    return true;
}

bool gl_admit_sequences(gl_scheduler *scheduler) {
    bool isolated = scheduler->has_suspects && gl_isolate_suspects(scheduler);
    for (uint32_t i = 0; i < scheduler->config.lanes; i++) {
        gl_lane_state *state = &scheduler->lanes[i];
        if (state->short_of_pages)
            grow_running(scheduler, &state->lane);
        state->short_of_pages = false;
        measure_backlog(scheduler, state);
    }
    if (isolated)
        return false;
    bool backlogged = admit_in_turn(scheduler);
    return admit_small_calls(scheduler) ? admit_in_turn(scheduler) : backlogged;
}
