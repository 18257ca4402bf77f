/* The bound on the memory of all calls' features. */
#include "coordinator/audio/memory_budget.h"
#include "tests/support/expect.h"

static void nothing_grows_while_the_engine_has_too_much(void **state) {
    (void)state;
    gl_memory_budget_set_limit(100);
    gl_claim queued = {0}, next = {0};
    assert_true(gl_claim_grow(&queued, 90));
    gl_claim_complete(&queued, 90);
    assert_true(gl_claim_grow(&next, 10));
    assert_false(gl_claim_grow(&next, 11));
    gl_claim_release(&queued);
    assert_true(gl_claim_grow(&next, 11));
    gl_claim_release(&next);
}

static void one_goes_on_when_unfinished_ones_fill_the_limit(void **state) {
    (void)state;
    gl_memory_budget_set_limit(100);
    gl_claim first = {0}, second = {0};
    assert_true(gl_claim_grow(&first, 60));
    assert_true(gl_claim_grow(&second, 60));
    assert_false(gl_claim_grow(&first, 61));
    assert_true(gl_claim_grow(&second, 1000));
    gl_claim_complete(&second, 1000);
    assert_false(gl_claim_grow(&first, 61));
    gl_claim_release(&second);
    assert_true(gl_claim_grow(&first, 1000));
    assert_false(gl_claim_grow(&second, 0));
    gl_claim_release(&first); /* as when its file turns out to be damaged */
    assert_true(gl_claim_grow(&second, 1000));
    gl_claim_release(&second);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nothing_grows_while_the_engine_has_too_much),
        cmocka_unit_test(one_goes_on_when_unfinished_ones_fill_the_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
