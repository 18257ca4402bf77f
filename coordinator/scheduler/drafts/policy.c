#include "coordinator/scheduler/drafts/policy.h"

#include <math.h>

#include "base/memory.h"

/* The estimates are rough, and a draft that fails is a pure loss. So drafts are taken to cost this
 * much more than estimated, and each at least this part of a token's time. */
static const double CAUTION = 1.1, LEAST_PRICE = 0.08;

/* Returns the time of the step's decoding with drafts, as a multiple of that without. */
static double slowdown(const gl_undrafted_step *step, double rows, uint32_t passes) {
    gl_step_load load = step->whole;
    load.rows += rows;
    load.logits += rows;
    load.keys_attended += rows * step->decoding.keys_attended / step->decoding.rows;
    load.passes = passes;
    load.pass_rows = passes ? rows : 0;
    double added = gl_load_time(step->costs, &load) - step->whole_time;
    return 1 +
           fmax(CAUTION * added / step->decoding_time, LEAST_PRICE * rows / step->decoding.rows);
}

double gl_draft_price(const gl_undrafted_step *step) {
    return (slowdown(step, 1, 0) - 1) * step->decoding.rows;
}

/* Returns how many of the tally's first groups it is best to take. */
static uint32_t choose_groups(const gl_undrafted_step *step, const gl_guess_tally *tally,
                              bool with_passes) {
    double rows = 0, tokens = step->decoding.rows, best_rate = tokens;
    uint32_t best = 0;
    for (uint32_t group = 0; group < GL_CHANCE_LEVELS; group++) {
        if (tally->rows[group] == 0)
            continue;
        rows += tally->rows[group];
        tokens += tally->tokens[group];
        double rate = tokens / slowdown(step, rows, with_passes ? group + 1 : 0);
        if (rate > best_rate) {
            best_rate = rate;
            best = group + 1;
        }
    }
    return best;
}

static void count_guess(gl_guess_tally *tally, uint32_t group, float chance) {
    tally->rows[group]++;
    tally->tokens[group] += chance;
}

/* The likeliest are in the first group. */
void gl_tally_by_chance(gl_guess_tally *tally, const gl_guesses *guesses) {
    for (uint32_t i = 0; i < guesses->count; i++) {
        uint32_t level = (uint32_t)(guesses->chances[i] * GL_CHANCE_LEVELS);
        count_guess(tally, GL_CHANCE_LEVELS - 1 - GL_MIN(level, GL_CHANCE_LEVELS - 1),
                    guesses->chances[i]);
    }
}

float gl_choose_least_chance(const gl_undrafted_step *step, const gl_guess_tally *by_chance) {
    uint32_t groups = choose_groups(step, by_chance, false);
    return groups ? 1 - (float)groups / GL_CHANCE_LEVELS : INFINITY;
}

void gl_tally_by_place(gl_guess_tally *tally, const gl_guesses *guesses) {
    for (uint32_t i = 0; i < guesses->count; i++)
        count_guess(tally, i, guesses->chances[i]);
}

uint32_t gl_choose_passes(const gl_undrafted_step *step, const gl_guess_tally *by_place) {
    return choose_groups(step, by_place, true);
}

void gl_guesses_trim(gl_guesses *guesses, double least) {
    while (guesses->count > 0 && guesses->chances[guesses->count - 1] < least)
        guesses->count--;
}

double gl_guesses_profit(const gl_guesses *guesses, double price) {
    double profit = 0;
    for (uint32_t i = 0; i < guesses->count; i++)
        profit += fmax(guesses->chances[i] - price, 0);
    return profit;
}
