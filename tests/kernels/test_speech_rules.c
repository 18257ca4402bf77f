/* test_speech_rules.c: the rules that every back end shares, which the table cannot check. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/memory.h"
#include "kernels/ops_speech.h"

static void expect_keys(gl_key_mask mask, uint32_t frame, uint32_t first, uint32_t end) {
    gl_key_window window = gl_window_of((gl_clip_span){.rows = 20, .mask = mask});
    assert_int_equal(gl_first_key(window, frame), first);
    assert_int_equal(gl_end_key(window, frame, 20), end);
}

static void windows_end_where_the_masks_say(void **state) {
    (void)state;
    expect_keys((gl_key_mask){GL_MASK_FULL, 1, 1}, 7, 0, 20);
    expect_keys((gl_key_mask){GL_MASK_LOCAL, 3, 2}, 7, 4, 10);
    expect_keys((gl_key_mask){GL_MASK_LOCAL, 0, 0}, 19, 19, 20);
    expect_keys((gl_key_mask){GL_MASK_CHUNKED, 7, 2}, 10, 3, 12);
    expect_keys((gl_key_mask){GL_MASK_CHUNKED, 2, 2}, 19, 18, 20);
    expect_keys((gl_key_mask){GL_MASK_CHUNKED, INT32_MAX, 2}, 19, 0, 20);
    expect_keys((gl_key_mask){GL_MASK_CHUNKED, 0, INT32_MAX}, 19, 0, 20);
}

static void a_frame_ends_on_a_duration_a_blank_or_the_cap(void **state) {
    (void)state;
    enum { BLANK = 9 };
    static const struct {
        int32_t token;
        uint32_t duration, frame_after;
    } steps[] = {{4, 0, 0}, {4, 0, 1}, {BLANK, 0, 2}, {5, 0, 2},
                 {6, 3, 5}, {7, 0, 5}, {BLANK, 2, 7}};
    static const gl_emission expected[] = {
        {4, -1, 0, 0}, {4, -1, 0, 0}, {5, -1, 2, 0}, {6, -1, 2, 3}, {7, -1, 5, 0}};
    gl_tdt_cursor cursor = {.frames = 10, .first_emission = 1};
    gl_emission emissions[1 + GL_COUNT(steps)];
    int32_t token = 0;
    gl_tdt_advance_op op = {&cursor, emissions, &token, .max_symbols = 2, .blank = BLANK};
    for (size_t i = 0; i < GL_COUNT(steps); i++) {
        gl_tdt_decide(&op, 0, (gl_best_token){steps[i].token, -1}, steps[i].duration);
        assert_int_equal(cursor.frame, steps[i].frame_after);
        assert_int_equal(token, steps[i].token == BLANK ? -1 : steps[i].token);
    }
    assert_int_equal(cursor.emitted, GL_COUNT(expected));
    assert_memory_equal(emissions + 1, expected, sizeof expected);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(windows_end_where_the_masks_say),
        cmocka_unit_test(a_frame_ends_on_a_duration_a_blank_or_the_cap),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
