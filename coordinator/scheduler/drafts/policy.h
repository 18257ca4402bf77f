/* policy.h: how many drafts pay. A draft is worth its chance of being accepted, and costs the time
 * that its row adds to the step. The choice is the one that gives the most tokens in a given time,
 * for all sequences together. */
#ifndef GL_COORDINATOR_SCHEDULER_DRAFTS_POLICY_H
#define GL_COORDINATOR_SCHEDULER_DRAFTS_POLICY_H
#include "coordinator/scheduler/drafts/drafter.h"
#include "coordinator/scheduler/drafts/row_cost.h"

/* A step before it has drafts. */
typedef struct {
    const gl_row_costs *costs;
    gl_step_load decoding;            /* one row of each span that samples; there must be some */
    gl_step_load whole;               /* with the prompts, which make a row dearer or cheaper */
    double decoding_time, whole_time; /* of those two, by gl_load_time */
} gl_undrafted_step;

/* Returns the chance that the step's first draft needs in order to pay. */
double gl_draft_price(const gl_undrafted_step *step);

enum { GL_CHANCE_LEVELS = 32 };

/* Counts guesses, in groups: by their level of chance, or by their place. Zero it to start. */
typedef struct {
    double rows[GL_CHANCE_LEVELS], tokens[GL_CHANCE_LEVELS];
} gl_guess_tally;

void gl_tally_by_chance(gl_guess_tally *tally, const gl_guesses *guesses);
/* Returns the least chance at which a guess is to be verified. It may be above 1. */
float gl_choose_least_chance(const gl_undrafted_step *step, const gl_guess_tally *by_chance);

void gl_tally_by_place(gl_guess_tally *tally, const gl_guesses *guesses);
/* Returns how many passes the draft layer is to make, counting the time that they take too. */
uint32_t gl_choose_passes(const gl_undrafted_step *step, const gl_guess_tally *by_place);

/* Drops the guesses whose chance is less than `least`. */
void gl_guesses_trim(gl_guesses *guesses, double least);
/* Returns how much the guesses are worth beyond their price, in tokens. */
double gl_guesses_profit(const gl_guesses *guesses, double price);

#endif
