/* judge.h: the verdicts on one case in one mode. */
#ifndef GL_TESTS_KERNELS_JUDGE_H
#define GL_TESTS_KERNELS_JUDGE_H
#include "tests/kernels/cases.h"

typedef struct {
    unsigned passed, failed;
} tally;

/* Compares the device with the reference and, if deterministic, with itself. Prints each failure,
 * and each pass too if `verbose`. */
tally judge_case(const kernel_case *, const char *name, gl_device_options, bool verbose);

/* Returns the largest error as a share of its tolerance. A share over 1, a NaN, or with
 * `same_bits` any difference, becomes a fault of `got`. */
double compare_trials(trial *got, const trial *want, bool same_bits);

#endif
