#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "base/clock.h"
#include "base/pool.h"

enum { THREADS = 5, MOST_TASKS = 40 };

typedef struct {
    int runs[MOST_TASKS];
    atomic_bool in_use[THREADS];
    atomic_int clashes, arrived;
} record;

static gl_pool *create(uint32_t threads) {
    gl_pool *pool = NULL;
    gl_error err;
    assert_int_equal(gl_pool_create(threads, &pool, &err), GL_OK);
    return pool;
}

static void count_run(void *context, size_t task, uint32_t thread) {
    record *seen = context;
    seen->clashes += atomic_exchange(&seen->in_use[thread], true);
    seen->runs[task]++;
    seen->in_use[thread] = false;
}

static void runs_each_task_once(void **state) {
    (void)state;
    for (uint32_t threads = 0; threads <= THREADS; threads++) {
        gl_pool *pool = create(threads);
        assert_int_equal(gl_pool_threads(pool), threads ? threads : 1);
        for (size_t loop = 0; loop < 5000; loop++) {
            record seen = {0};
            size_t tasks = loop % MOST_TASKS;
            gl_pool_run(pool, tasks, count_run, &seen);
            for (size_t task = 0; task < MOST_TASKS; task++)
                assert_int_equal(seen.runs[task], task < tasks);
            assert_int_equal(seen.clashes, 0);
        }
        gl_pool_destroy(pool);
    }
}

/* Ends only if every thread takes a task. The caller's ends first, so it too has to sleep. */
static void meet(void *context, size_t task, uint32_t thread) {
    record *seen = context;
    for (seen->arrived++; seen->arrived < THREADS;)
        gl_sleep(1e-4);
    gl_sleep(thread ? 0.005 : 0);
    seen->runs[task]++;
}

static double cpu_seconds(void) {
    return (double)clock() / CLOCKS_PER_SEC;
}

static void sleeps_when_idle_and_wakes(void **state) {
    (void)state;
    gl_pool *pool = create(THREADS);
    for (int round = 0; round < 3; round++) {
        double before = cpu_seconds();
        gl_sleep(0.1);
        assert_true(cpu_seconds() - before < 0.02);
        record seen = {0};
        gl_pool_run(pool, THREADS, meet, &seen);
        for (size_t task = 0; task < THREADS; task++)
            assert_int_equal(seen.runs[task], 1);
    }
    gl_pool_destroy(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(runs_each_task_once),
                                       cmocka_unit_test(sleeps_when_idle_and_wakes)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
