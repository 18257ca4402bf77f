/* Two batches that start on one new file at the same moment, as the tasks of a job script may. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "launch/batch/output.h"
#include "tests/support/expect.h"

typedef struct {
    char folder[32], path[48];
    gl_batch_output maker, other;
} race;

static gl_error err;

static int open_both(void **state) {
    static race r;
    *state = &r;
    r = (race){.folder = "/tmp/gramline-output-XXXXXX"};
    assert_non_null(mkdtemp(r.folder));
    snprintf(r.path, sizeof r.path, "%s/results", r.folder);
    assert_int_equal(gl_batch_output_open(r.path, true, -1, &r.maker, &err), GL_OK);
    assert_int_equal(gl_batch_output_open(r.path, true, -1, &r.other, &err), GL_OK);
    return 0;
}

static int clean_up(void **state) {
    race *r = *state;
    gl_batch_output_close(&r->maker, &err);
    gl_batch_output_close(&r->other, &err);
    unlink(r->path);
    return rmdir(r->folder);
}

static void expect_maker_to_give_way(race *r) {
    assert_int_equal(gl_batch_output_lock(&r->maker, &err), GL_FAILED_PRECONDITION);
    assert_contains(err.message, "another process");
    assert_int_equal(gl_batch_output_close(&r->maker, &err), GL_OK);
    assert_int_equal(access(r->path, F_OK), 0);
}

static void the_maker_leaves_a_file_that_another_holds(void **state) {
    race *r = *state;
    assert_int_equal(gl_batch_output_lock(&r->other, &err), GL_OK);
    expect_maker_to_give_way(r);
}

static void the_maker_leaves_a_file_that_another_has_finished(void **state) {
    race *r = *state;
    assert_int_equal(gl_batch_output_lock(&r->other, &err), GL_OK);
    assert_int_equal(gl_batch_output_write(&r->other, (gl_text){"{}\n", 3}, &err), GL_OK);
    assert_int_equal(gl_batch_output_close(&r->other, &err), GL_OK);
    expect_maker_to_give_way(r);
}

static void nothing_is_written_to_a_file_that_its_maker_has_removed(void **state) {
    race *r = *state;
    assert_int_equal(gl_batch_output_lock(&r->maker, &err), GL_OK);
    assert_int_equal(gl_batch_output_close(&r->maker, &err), GL_OK);
    assert_int_equal(gl_batch_output_lock(&r->other, &err), GL_FAILED_PRECONDITION);
}

#define RACE(test) cmocka_unit_test_setup_teardown(test, open_both, clean_up)

int main(void) {
    const struct CMUnitTest tests[] = {
        RACE(the_maker_leaves_a_file_that_another_holds),
        RACE(the_maker_leaves_a_file_that_another_has_finished),
        RACE(nothing_is_written_to_a_file_that_its_maker_has_removed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
