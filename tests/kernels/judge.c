#include "tests/kernels/judge.h"

#include <assert.h>
#include <math.h>
#include <stdio.h>

#include "base/clock.h"

static double root_mean_square(const double *values, size_t count) {
    double squares = 0;
    for (size_t i = 0; i < count; i++)
        squares += isfinite(values[i]) ? values[i] * values[i] : 0;
    return sqrt(squares / (double)count);
}

static double relative_error(double got, double want, double row_size) {
    double error = got == want ? 0 : fabs(got - want) / (fabs(want) + row_size);
    return isnan(error) ? INFINITY : error;
}

static double compare_records(trial *t, const trial_record *got, const trial_record *want,
                              double tolerance) {
    assert(got->rows == want->rows && got->width == want->width);
    size_t width = want->width, wrong = 0, first = 0, worst_at = 0;
    double worst = 0;
    for (size_t r = 0; r < want->rows; r++) {
        double row_size = root_mean_square(want->values + r * width, width);
        for (size_t i = r * width; i < (r + 1) * width; i++) {
            double error = relative_error(got->values[i], want->values[i], row_size);
            if (error > tolerance && wrong++ == 0)
                first = i;
            if (error > worst) {
                worst = error;
                worst_at = i;
            }
        }
    }
    if (wrong)
        trial_fault(t,
                    "%s[%zu][%zu] is %.9g, not %.9g: error %.2g, tolerance %.2g; %zu of %zu "
                    "wrong, from [%zu][%zu]",
                    want->name, worst_at / width, worst_at % width, got->values[worst_at],
                    want->values[worst_at], worst, tolerance, wrong, want->rows * width,
                    first / width, first % width);
    return worst == 0 ? 0 : worst / tolerance;
}

/* The median of fewer rows than this could be that of one unlucky row. */
enum { MEDIAN_ROWS = 8 };

static void compare_medians(trial *t, const trial_record *got, const trial_record *want) {
    size_t width = want->width, counted = 0, over = 0;
    for (size_t r = 0; r < want->rows; r++) {
        double row_size = root_mean_square(want->values + r * width, width);
        for (size_t i = r * width; row_size > 0 && i < (r + 1) * width; i++, counted++)
            over +=
                relative_error(got->values[i], want->values[i], row_size) > got->median_tolerance;
    }
    if (counted >= MEDIAN_ROWS * width && 2 * over > counted)
        trial_fault(t, "%s: the median error is over %.2g; %zu of %zu are", want->name,
                    got->median_tolerance, over, counted);
}

double compare_trials(trial *got, const trial *want, bool same_bits) {
    assert(got->record_count == want->record_count && want->record_count > 0);
    if (want->fault[0] && !same_bits)
        trial_fault(got, "the reference: %s", want->fault);
    double share = 0;
    for (size_t i = 0; i < want->record_count; i++) {
        /* The tolerances are those of the device under test. */
        const trial_record *record = &got->records[i];
        share = fmax(share, compare_records(got, record, &want->records[i],
                                            same_bits ? 0 : record->tolerance));
        if (record->median_tolerance < record->tolerance)
            compare_medians(got, record, &want->records[i]);
    }
    return share;
}

static gl_device *open_device(gl_device_options options) {
    gl_device *device = NULL;
    gl_error err;
    trial_must(gl_device_open(&options, &device, &err), &err);
    return device;
}

typedef struct {
    const kernel_case *row;
    const char *name;
    bool verbose;
    tally verdicts;
} hearing;

static void hear(hearing *h, trial *got, gl_device_options options, trial_variant variant,
                 const trial *want) {
    static const char *const variants[] = {
        [TRIAL_WHOLE] = "", [TRIAL_SPLIT] = " same bits", [TRIAL_REPLAY] = " replayed"};
    double start = gl_seconds();
    trial_run(got, open_device(options), variant, h->row->run, h->row->parameters);
    double share = compare_trials(got, want, variant == TRIAL_SPLIT);
    if (got->fault[0]) {
        h->verdicts.failed++;
        printf("FAIL %s%s: %s\n", h->name, variants[variant], got->fault);
        return;
    }
    h->verdicts.passed++;
    if (h->verbose)
        printf("ok   %s%s: %.0f%% of tolerance, %.2f s\n", h->name, variants[variant], 100 * share,
               gl_seconds() - start);
}

tally judge_case(const kernel_case *row, const char *name, gl_device_options options,
                 bool verbose) {
    hearing h = {row, name, verbose, {0}};
    gl_device_options reference = options;
    reference.kind = GL_DEVICE_REFERENCE;
    trial want, whole, other;
    trial_run(&want, open_device(reference), TRIAL_WHOLE, row->run, row->parameters);
    options.threads = 3;
    hear(&h, &whole, options, TRIAL_WHOLE, &want);
    if (row->flags & REPLAY) {
        hear(&h, &other, options, TRIAL_REPLAY, &want);
        trial_free(&other);
    }
    if (options.deterministic && (row->flags & SPLIT || options.kind == GL_DEVICE_CPU)) {
        options.threads = 1;
        hear(&h, &other, options, TRIAL_SPLIT, &whole);
        trial_free(&other);
    }
    trial_free(&want);
    trial_free(&whole);
    return h.verdicts;
}
