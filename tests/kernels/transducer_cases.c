/* transducer_cases.c: the steps of greedy CTC and TDT decoding. */
#include <math.h>

#include "tests/kernels/cases.h"

/* Logits are whole numbers, so ties are common. With `nan`, every other row has one, or only
 * those. */
void run_best_token(trial *t, const void *parameters) {
    const best_token_case *c = parameters;
    size_t count = (size_t)c->rows * c->vocab;
    trial_reserve(t, (gl_work_limits){.rows = c->rows});
    float *values = trial_host(t, count, sizeof *values);
    for (size_t i = 0; i < count; i++) {
        size_t row = i / c->vocab;
        bool spoilt = c->nan && row % 2 && (row % 4 == 1 || i % c->vocab == c->vocab / 2);
        values[i] = spoilt ? NAN : roundf(trial_uniform(t, 200));
    }
    const float *logits = trial_input(t, values, count * sizeof *values);
    gl_best_token *out = trial_output(t, NULL, c->rows * sizeof *out);
    for (trial_piece p = {0}; trial_next(t, c->rows, &p);) {
        gl_best_token_op op = {out + p.first, logits + (size_t)p.first * c->vocab, p.rows,
                               c->vocab};
        t->device->best_token(t->device, GL_STREAM_MAIN, &op);
    }
    const gl_best_token *best = trial_fetch(t, out, c->rows * sizeof *out);
    double *tokens = trial_add_record(t, "token", c->rows, 1, 0);
    double *logprobs = trial_add_record(t, "logprob - 1", c->rows, 1, 1e-5);
    for (size_t r = 0; r < c->rows; r++) {
        if (!c->nan || r % 2 == 0) {
            tokens[r] = best[r].token;
            logprobs[r] = best[r].logprob - 1.0;
        } else if ((uint32_t)best[r].token >= c->vocab || !isnan(best[r].logprob)) {
            trial_fault(t, "NaN logits gave token %d and logprob %g", best[r].token,
                        best[r].logprob);
        }
    }
}

void run_lstm(trial *t, const void *parameters) {
    const lstm_case *c = parameters;
    size_t count = (size_t)c->rows * c->width;
    trial_reserve(t, (gl_work_limits){.rows = c->rows});
    int32_t *values = trial_host(t, c->rows, sizeof *values);
    for (uint32_t r = 0; r < c->rows; r++)
        values[r] = r % 3 == 1 ? -1 : (int32_t)r;
    const int32_t *tokens = trial_input(t, values, c->rows * sizeof *values);
    const float *gates = trial_random_input(t, GL_F32, 4 * count, c->wild ? 200 : 4);
    float *cell = trial_output(t, trial_random(t, GL_F32, count, 2), count * sizeof *cell);
    void *hidden =
        trial_output(t, trial_random(t, t->act, count, 1), count * gl_dtype_size(t->act));
    for (trial_piece p = {0}; trial_next(t, c->rows, &p);) {
        size_t first = (size_t)p.first * c->width;
        gl_lstm_op op = {element_at(hidden, t->act, first),
                         cell + first,
                         gates + 4 * first,
                         tokens + p.first,
                         p.rows,
                         c->width};
        t->device->lstm(t->device, GL_STREAM_MAIN, &op);
    }
    trial_record_array(t, "cell", cell, GL_F32, c->rows, c->width, rounding_tolerance(GL_F32));
    trial_record_array(t, "hidden", hidden, t->act, c->rows, c->width, rounding_tolerance(t->act));
}

enum { TDT_STEPS = 7, TDT_SYMBOLS = 2, TDT_DURATIONS = 3, MOST_FRAMES = 9 };

/* Half the decisions are blanks, and half the durations 0. */
static const float *random_decisions(trial *t, const tdt_case *c) {
    size_t width = c->vocab + TDT_DURATIONS, rows = (size_t)TDT_STEPS * c->rows;
    float *logits = trial_random(t, GL_F32, rows * width, 4);
    for (size_t r = 0; r < rows; r++) {
        logits[r * width + c->vocab - 1] += (float)trial_below(t, 2) * 8;
        logits[r * width + c->vocab] += (float)trial_below(t, 2) * 8;
    }
    return trial_input(t, logits, rows * width * sizeof *logits);
}

static void record_decoding(trial *t, const gl_tdt_advance_op *op, size_t room) {
    enum { CURSOR_FIELDS = 3, EMISSION_FIELDS = 3 };
    const gl_tdt_cursor *cursors = trial_fetch(t, op->cursors, op->rows * sizeof *cursors);
    const gl_emission *emissions = trial_fetch(t, op->emissions, room * sizeof *emissions);
    const int32_t *tokens = trial_fetch(t, op->tokens, sizeof *tokens * TDT_STEPS * op->rows);
    double *places = trial_add_record(t, "frame, symbols, emitted", op->rows, CURSOR_FIELDS, 0);
    double *emitted = trial_add_record(t, "token, frame, duration", room, EMISSION_FIELDS, 0);
    double *logprobs = trial_add_record(t, "logprob - 1", room, 1, 1e-5);
    double *steps = trial_add_record(t, "tokens", TDT_STEPS, op->rows, 0);
    for (const gl_tdt_cursor *at = cursors; at < cursors + op->rows; at++) {
        *places++ = at->frame;
        *places++ = at->symbols;
        *places++ = at->emitted;
        for (size_t i = at->first_emission; i < GL_MIN(at->first_emission + at->emitted, room);
             i++) {
            emitted[EMISSION_FIELDS * i] = emissions[i].token;
            emitted[EMISSION_FIELDS * i + 1] = emissions[i].frame;
            emitted[EMISSION_FIELDS * i + 2] = emissions[i].duration;
            logprobs[i] = emissions[i].logprob - 1.0;
        }
    }
    for (size_t i = 0; i < (size_t)TDT_STEPS * op->rows; i++)
        steps[i] = tokens[i];
}

/* Several steps on given logits, during which clips end. */
void run_tdt(trial *t, const void *parameters) {
    const tdt_case *c = parameters;
    static const uint32_t durations[TDT_DURATIONS] = {0, 1, 3};
    trial_reserve(t, (gl_work_limits){.rows = c->rows});
    gl_tdt_cursor *cursors = trial_host(t, c->rows, sizeof *cursors);
    uint32_t frames = 0;
    for (uint32_t r = 0; r < c->rows; frames += cursors[r++].frames)
        cursors[r] = (gl_tdt_cursor){frames, MOST_FRAMES - r % (MOST_FRAMES + 1),
                                     .first_emission = frames * TDT_SYMBOLS};
    size_t count = (size_t)c->rows * c->width, room = (size_t)frames * TDT_SYMBOLS;
    gl_tdt_advance_op whole = {.rows = c->rows,
                               .vocab = c->vocab,
                               .duration_count = TDT_DURATIONS,
                               .max_symbols = TDT_SYMBOLS,
                               .blank = (int32_t)c->vocab - 1};
    whole.cursors = trial_output(t, cursors, c->rows * sizeof *cursors);
    whole.emissions = trial_output(t, NULL, room * sizeof(gl_emission));
    whole.tokens = trial_output(t, NULL, sizeof(int32_t) * TDT_STEPS * c->rows);
    whole.logits = random_decisions(t, c);
    whole.durations = trial_input(t, durations, sizeof durations);
    const float *encoded = trial_random_input(t, GL_F32, (size_t)frames * c->width, 2);
    const float *predicted = trial_random_input(t, GL_F32, count, 2);
    void *joined = trial_output(t, NULL, TDT_STEPS * count * gl_dtype_size(t->act));
    for (trial_piece p = {0}; trial_next(t, c->rows, &p);)
        for (size_t step = 0; step < TDT_STEPS; step++) {
            size_t first = step * c->rows + p.first;
            gl_tdt_advance_op op = whole;
            op.cursors += p.first;
            op.tokens += first;
            op.logits += first * (c->vocab + TDT_DURATIONS);
            op.rows = p.rows;
            gl_tdt_join_op join = {element_at(joined, t->act, first * c->width),
                                   encoded,
                                   predicted + (size_t)p.first * c->width,
                                   op.cursors,
                                   p.rows,
                                   c->width};
            t->device->tdt_join(t->device, GL_STREAM_MAIN, &join);
            t->device->tdt_advance(t->device, GL_STREAM_MAIN, &op);
        }
    trial_record_array(t, "joined", joined, t->act, (size_t)TDT_STEPS * c->rows, c->width, 0);
    record_decoding(t, &whole, room);
}
