/* Many reads at once, with io_uring and with it forbidden as a container forbids it. */
#include "tests/model/scratch.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/io_uring.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/worker/refuse_call.h"
#include "worker/tables/io.h"

enum { READS = 1000, WORDS = 16, READ_BYTES = WORDS * sizeof(uint32_t) };

/* A file whose words count up, and reads that cover it from the end. */
typedef struct {
    int file;
    gl_table_io *io;
    gl_io_read reads[READS];
    gl_io_job job;
    uint32_t times_taken[READS];
    atomic_uint yield;
    size_t taken, yield_after;
} bench;

static void take(void *context, size_t read, const char *bytes) {
    bench *b = context;
    uint32_t expected[WORDS];
    for (uint32_t i = 0; i < WORDS; i++)
        expected[i] = (uint32_t)(b->reads[read].offset / sizeof *expected) + i;
    assert_memory_equal(bytes, expected, b->reads[read].needed);
    b->times_taken[read]++;
    atomic_store(&b->yield, ++b->taken == b->yield_after || atomic_load(&b->yield));
}

static bench *open_bench(void) {
    static uint32_t words[READS * WORDS];
    for (uint32_t i = 0; i < GL_COUNT(words); i++)
        words[i] = i;
    write_bytes("words", words, sizeof words);
    bench *b = gl_alloc(1, sizeof *b);
    b->file = open("words", O_RDONLY | O_CLOEXEC);
    for (size_t i = 0; i < READS; i++)
        b->reads[i] = (gl_io_read){b->file, READ_BYTES, READ_BYTES, (READS - 1 - i) * READ_BYTES};
    b->job = (gl_io_job){b->reads, READS, take, b, .yield = &b->yield};
    gl_error err;
    assert_int_equal(gl_table_io_create(2 * READ_BYTES, &b->io, &err), GL_OK);
    return b;
}

static void close_bench(bench *b) {
    gl_table_io_destroy(b->io);
    close(b->file);
    free(b);
}

static void every_read_is_taken_once(void **state) {
    (void)state;
    bench *b = open_bench();
    b->reads[0].bytes = 2 * READ_BYTES; /* the file ends within it, after what is needed */
    gl_error err;
    assert_int_equal(gl_table_io_run(b->io, &b->job, &err), GL_OK);
    for (size_t i = 0; i < READS; i++)
        assert_int_equal(b->times_taken[i], 1);
    close_bench(b);
}

static void a_job_yields_once_its_started_reads_are_in(void **state) {
    (void)state;
    bench *b = open_bench();
    b->yield_after = 10;
    gl_error err;
    assert_int_equal(gl_table_io_run(b->io, &b->job, &err), GL_OK);
    assert_in_range(b->job.started, 10, 10 + GL_IO_MOST_DEPTH);
    assert_int_equal(b->taken, b->job.started);
    close_bench(b);
}

static void a_short_or_failed_read_is_an_error(void **state) {
    (void)state;
    bench *b = open_bench();
    int folder = open(".", O_RDONLY | O_CLOEXEC);
    const struct {
        gl_io_read read;
        const char *message;
    } cases[] = {
        {{b->file, READ_BYTES, READ_BYTES, READS * READ_BYTES - 1}, "the file ends too soon"},
        {{b->file, READ_BYTES, READ_BYTES, UINT64_C(1) << 33}, "the file ends too soon"},
        {{folder, READ_BYTES, READ_BYTES, 0}, "Is a directory"},
    };
    gl_io_read sound = b->reads[300];
    gl_error err;
    for (size_t i = 0; i < GL_COUNT(cases); i++) {
        b->reads[300] = cases[i].read;
        assert_int_equal(gl_table_io_run(b->io, &b->job, &err), GL_DATA_LOSS);
        assert_string_equal(err.message, cases[i].message);
        assert_int_equal(b->job.failed, 300);
        assert_int_equal(b->times_taken[300], 0);
    }
    b->reads[300] = sound;
    b->taken = 0;
    assert_int_equal(gl_table_io_run(b->io, &b->job, &err), GL_OK);
    assert_int_equal(b->taken, READS);
    close(folder);
    close_bench(b);
}

static void io_uring_is_used_where_the_system_allows_it(void **state) {
    (void)state;
    int ring = (int)syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){0});
    bench *b = open_bench();
    assert_string_equal(gl_table_io_method(b->io), ring >= 0 ? "io_uring" : "threads");
    close_bench(b);
    if (ring >= 0)
        close(ring);
}

static int forbid_io_uring(void **state) {
    (void)state;
    return refuse_call(SYS_io_uring_setup, 0, UINT32_MAX, EPERM) ||
           syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){0}) >= 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(io_uring_is_used_where_the_system_allows_it),
        SCRATCH_TEST(every_read_is_taken_once),
        SCRATCH_TEST(a_job_yields_once_its_started_reads_are_in),
        SCRATCH_TEST(a_short_or_failed_read_is_an_error),
    };
    int failed = cmocka_run_group_tests_name("allowed", tests, NULL, NULL);
    return failed + cmocka_run_group_tests_name("forbidden", tests, forbid_io_uring, NULL);
}
