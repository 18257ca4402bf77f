/* The NCCL links of a 2 x 2 grid on emulated GPUs, when a worker stays silent. Workers are threads.
 * `gramline` waits a quarter of an hour for a peer, so only this test can reach a time-out. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "tests/emulator/checks/thread_workers.h"

enum { WORKERS = 4, BYTES = 256 };

typedef struct {
    uint32_t rank, peer; /* the first waits for the second */
    gl_channel channel;
    bool in_graph;
    enum { ON_LINKS, ON_STREAM, ON_STAGING } waits;
} scene;

static gl_status wait_in_vain(thread_worker *self, gl_error *err) {
    const scene *play = self->all->context;
    gl_device *device = self->device;
    gl_links *links = self->links;
    if (self->rank != play->rank)
        return GL_OK;
    gl_transfer transfer = {play->peer, play->channel == GL_TO_STAGE, NULL, BYTES};
    GL_TRY(device->allocate(device, BYTES, &transfer.data, err));
    if (play->in_graph)
        device->begin_graph(device);
    links->start(links, play->channel, GL_STREAM_MAIN, &transfer, 1);
    links->join(links, play->channel, GL_STREAM_MAIN);
    if (play->in_graph)
        device->replay(device, device->end_graph(device));
    if (play->waits == ON_LINKS)
        return links->finish(links, GL_STREAM_MAIN, err);
    /* The copies queue behind the transfer, until no staging buffer is free. */
    for (int i = 0; play->waits == ON_STAGING && i < 16; i++)
        device->write(device, transfer.data, device->staging(device), BYTES);
    return device->finish(device, GL_STREAM_MAIN, err);
}

static void expect_time_out(scene play, const char *message) {
    thread_grid all = {.grid = {2, 2, 1}, .body = wait_in_vain, .context = &play};
    all.seconds[play.rank] = 1;
    run_thread_workers(&all);
    for (uint32_t rank = 0; rank < WORKERS; rank++)
        assert_string_equal(all.workers[rank].error.message, rank == play.rank ? message : "");
    assert_int_equal(all.workers[play.rank].error.status,
                     play.waits == ON_LINKS ? GL_UNAVAILABLE : GL_DEADLINE_EXCEEDED);
}

static void names_the_stage_before(void **state) {
    (void)state;
    expect_time_out((scene){.rank = 3, .peer = 1, .channel = GL_FROM_STAGE},
                    "timed out after 1 s waiting for worker 1");
}

static void names_the_stage_after_or_a_lane(void **state) {
    (void)state;
    expect_time_out((scene){.rank = 0, .peer = 2, .channel = GL_TO_STAGE},
                    "timed out after 1 s waiting for worker 1 or worker 2");
}

static void names_a_lane_and_aborts_within_a_graph(void **state) {
    (void)state;
    expect_time_out((scene){.rank = 2, .peer = 3, .channel = GL_AMONG_LANES, .in_graph = true},
                    "timed out after 1 s waiting for worker 3");
}

static void a_wait_for_a_stream_ends(void **state) {
    (void)state;
    expect_time_out((scene){.rank = 3, .peer = 1, .channel = GL_FROM_STAGE, .waits = ON_STREAM},
                    "GPU 3 timed out after 1 s while running a step");
}

static void a_wait_for_an_event_ends(void **state) {
    (void)state;
    expect_time_out((scene){.rank = 3, .peer = 1, .channel = GL_FROM_STAGE, .waits = ON_STAGING},
                    "GPU 3 timed out after 1 s while loading weights");
}

static void connecting_to_absent_workers_ends(void **state) {
    (void)state;
    thread_grid all = {.grid = {2, 2, 1}, .seconds = {1}, .present = 1};
    run_thread_workers(&all);
    assert_int_equal(all.workers[0].error.status, GL_UNAVAILABLE);
    assert_non_null(
        strstr(all.workers[0].error.message, "NCCL has not connected the workers in 1 s"));
    assert_null(all.workers[0].links);
}

int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(names_the_stage_before),
        cmocka_unit_test(names_the_stage_after_or_a_lane),
        cmocka_unit_test(names_a_lane_and_aborts_within_a_graph),
        cmocka_unit_test(a_wait_for_a_stream_ends),
        cmocka_unit_test(a_wait_for_an_event_ends),
        cmocka_unit_test(connecting_to_absent_workers_ends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
