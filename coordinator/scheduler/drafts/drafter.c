#include "coordinator/scheduler/drafts/drafter.h"

#include <assert.h>
#include <math.h>

#include "base/memory.h"

/* Each of lookup's classes starts at a length of match, and each of the draft layer's at a
 * probability. Two more count all that layer's first guesses, and all its later ones. */
static const uint32_t MATCHES[] = {1, 2, 3, 4, 6, 10, 20};
static const float PROBABILITIES[] = {0, 0.35F, 0.6F, 0.85F};
enum { LAYER = GL_COUNT(MATCHES), FIRST = LAYER + GL_COUNT(PROBABILITIES), LATER };
static_assert(LATER + 1 == GL_GUESS_CLASSES, "every class has a record");

/* The chance of each class before anything is known. */
static const float PRIORS[GL_GUESS_CLASSES] = {0.12F, 0.4F, 0.5F, 0.6F,  0.75F, 0.85F, 0.93F,
                                               0.25F, 0.5F, 0.7F, 0.93F, 0.75F, 0.7F};
/* What is known from elsewhere weighs as much as this many tries. */
static const float OWN_PRIOR_TRIES = 4, ALL_PRIOR_TRIES = 16;
/* What is left of a record after one more try. */
static const float OWN_KEPT = 0.95F, ALL_KEPT = 0.995F;
/* What is left of the draft layer's after a round without it, so that it is tried again in time. */
static const float OWN_KEPT_IDLE = 0.99F, ALL_KEPT_IDLE = 0.999F;

static float blend(const gl_guess_record *record, uint32_t kind, float prior, float weight) {
    return (record->hits[kind] + weight * prior) / (record->tries[kind] + weight);
}

static float chance_of(const gl_drafter *drafter, const gl_guess_record *all, uint32_t kind) {
    float prior = blend(all, kind, PRIORS[kind], ALL_PRIOR_TRIES);
    return blend(&drafter->record, kind, prior, OWN_PRIOR_TRIES);
}

static void age(gl_guess_record *record, uint32_t kind, float kept, bool tried, bool hit) {
    record->hits[kind] = record->hits[kind] * kept + (float)hit;
    record->tries[kind] = record->tries[kind] * kept + (float)tried;
}

static void judge(gl_drafter *drafter, gl_guess_record *all, uint32_t kind, bool hit) {
    age(&drafter->record, kind, OWN_KEPT, true, hit);
    age(all, kind, ALL_KEPT, true, hit);
}

static void add_guess(gl_guesses *guesses, int32_t token, float chance) {
    uint32_t place = guesses->count++;
    guesses->tokens[place] = token;
    guesses->chances[place] = place ? chance * guesses->chances[place - 1] : chance;
}

static uint32_t class_of_match(uint32_t matched) {
    uint32_t kind = 0;
    while (kind + 1 < GL_COUNT(MATCHES) && matched >= MATCHES[kind + 1])
        kind++;
    return kind;
}

gl_guesses gl_drafter_look_up(gl_drafter *drafter, gl_guess_record *all, const int32_t *tokens,
                              uint32_t prompt_length, uint32_t length, uint32_t most) {
    gl_lookup_drafts *lookup = &drafter->lookup;
    if (lookup->length < prompt_length)
        gl_lookup_drafts_skip(lookup, tokens, prompt_length);
    while (lookup->length < length) {
        if (lookup->matched > 0)
            judge(drafter, all, class_of_match(lookup->matched),
                  tokens[lookup->source] == tokens[lookup->length]);
        gl_lookup_drafts_read(lookup, tokens);
    }
    gl_guesses guesses = {.copied = true};
    for (uint32_t i = 0; lookup->matched > 0 && i < most; i++)
        add_guess(&guesses, gl_lookup_drafts_guess(lookup, tokens, i),
                  chance_of(drafter, all, class_of_match(lookup->matched + i)));
    return guesses;
}

void gl_drafter_judge_layer(gl_drafter *drafter, gl_guess_record *all, const int32_t *followed,
                            uint32_t count) {
    bool hit = true;
    for (uint32_t i = 0; hit && i < GL_MIN(count, drafter->layer_count); i++) {
        hit = followed[i] == drafter->layer_tokens[i];
        judge(drafter, all, drafter->layer_classes[i], hit);
        judge(drafter, all, i ? LATER : FIRST, hit);
    }
    for (uint32_t kind = FIRST + GL_MIN(drafter->layer_count, 2); kind <= LATER; kind++) {
        age(&drafter->record, kind, OWN_KEPT_IDLE, false, false);
        age(all, kind, ALL_KEPT_IDLE, false, false);
    }
    drafter->layer_count = 0;
}

void gl_drafter_take_layer(gl_drafter *drafter, const int32_t *tokens, const float *logprobs,
                           uint32_t count) {
    drafter->layer_count = count;
    for (uint32_t i = 0; i < count; i++) {
        uint8_t sureness = 0;
        for (float probability = expf(logprobs[i]);
             sureness + 1U < GL_COUNT(PROBABILITIES) && probability >= PROBABILITIES[sureness + 1];)
            sureness++;
        drafter->layer_tokens[i] = tokens[i];
        drafter->layer_classes[i] = LAYER + sureness;
    }
}

gl_guesses gl_drafter_from_layer(const gl_drafter *drafter, const gl_guess_record *all,
                                 uint32_t most) {
    gl_guesses guesses = {0};
    for (uint32_t i = 0; i < GL_MIN(most, drafter->layer_count); i++)
        add_guess(&guesses, drafter->layer_tokens[i],
                  chance_of(drafter, all, drafter->layer_classes[i]));
    return guesses;
}

gl_guesses gl_drafter_expect_layer(const gl_drafter *drafter, const gl_guess_record *all,
                                   uint32_t count) {
    gl_guesses guesses = {0};
    float first = chance_of(drafter, all, FIRST), later = chance_of(drafter, all, LATER);
    for (uint32_t i = 0; i < count; i++)
        add_guess(&guesses, 0, i ? later : first);
    return guesses;
}
