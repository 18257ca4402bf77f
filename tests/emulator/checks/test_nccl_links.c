/* The NCCL links of a 2 x 2 grid on emulated GPUs, when a worker stays silent. Workers are threads.
 * `gramline` waits a quarter of an hour for a peer, so only this test can reach a time-out. */
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "kernels/backends.h"
#include "parallel/transport/links.h"

enum { WORKERS = 4, LANES = 2, BYTES = 256, PATIENT_SECONDS = 60 };

typedef struct {
    uint32_t rank, peer; /* the first waits for the second */
    gl_channel channel;
    bool in_graph;
    enum { ON_LINKS, ON_STREAM, ON_STAGING } waits;
    pthread_barrier_t all;
    char shared[WORKERS * 1024];
    gl_error error;
} scene;

typedef struct {
    scene *scene;
    uint32_t rank;
    gl_error start;
} worker;

static gl_status share(void *context, void *all, size_t bytes, gl_error *err) {
    (void)err;
    worker *self = context;
    memcpy(self->scene->shared + self->rank * bytes, (char *)all + self->rank * bytes, bytes);
    pthread_barrier_wait(&self->scene->all);
    memcpy(all, self->scene->shared, WORKERS * bytes);
    pthread_barrier_wait(&self->scene->all);
    return GL_OK;
}

static gl_status wait_in_vain(scene *play, gl_device *device, gl_links *links) {
    gl_transfer transfer = {play->peer, play->channel == GL_TO_STAGE, NULL, BYTES};
    GL_TRY(device->allocate(device, BYTES, &transfer.data, &play->error));
    if (play->in_graph)
        device->begin_graph(device);
    links->start(links, play->channel, GL_STREAM_MAIN, &transfer, 1);
    links->join(links, play->channel, GL_STREAM_MAIN);
    if (play->in_graph)
        device->replay(device, device->end_graph(device));
    if (play->waits == ON_LINKS)
        return links->finish(links, GL_STREAM_MAIN, &play->error);
    /* The copies queue behind the transfer, until no staging buffer is free. */
    for (int i = 0; play->waits == ON_STAGING && i < 16; i++)
        device->write(device, transfer.data, device->staging(device), BYTES);
    return device->finish(device, GL_STREAM_MAIN, &play->error);
}

static gl_status open_worker(worker *self, gl_device **device, gl_links **links) {
    gl_device_options gpu = {
        .kind = GL_DEVICE_CUDA, .host_rank = self->rank, .host_workers = WORKERS};
    GL_TRY(gl_device_open(&gpu, device, &self->start));
    void *open_links = NULL;
    GL_TRY(gl_cuda_module_symbol("gl_nccl_links_open", &open_links, &self->start));
    double seconds = self->rank == self->scene->rank ? 1 : PATIENT_SECONDS;
    static const uint32_t hosts[WORKERS];
    gl_grid grid = {WORKERS / LANES, LANES, 1};
    gl_links_options options = {*device, self->rank, grid, hosts, seconds, share, self};
    return ((gl_open_links_fn *)open_links)(&options, links, &self->start);
}

static void *work(void *context) {
    worker *self = context;
    gl_device *device = NULL;
    gl_links *links = NULL;
    gl_status status = open_worker(self, &device, &links);
    pthread_barrier_wait(&self->scene->all);
    if (status == GL_OK && self->rank == self->scene->rank)
        wait_in_vain(self->scene, device, links);
    pthread_barrier_wait(&self->scene->all);
    if (links)
        links->close(links);
    if (device)
        device->close(device);
    return NULL;
}

static void expect_time_out(scene play, const char *message) {
    pthread_barrier_init(&play.all, NULL, WORKERS);
    pthread_t threads[WORKERS];
    worker workers[WORKERS];
    for (uint32_t rank = 0; rank < WORKERS; rank++) {
        workers[rank] = (worker){.scene = &play, .rank = rank};
        assert_int_equal(pthread_create(&threads[rank], NULL, work, &workers[rank]), 0);
    }
    for (uint32_t rank = 0; rank < WORKERS; rank++)
        pthread_join(threads[rank], NULL);
    pthread_barrier_destroy(&play.all);
    for (uint32_t rank = 0; rank < WORKERS; rank++)
        assert_string_equal(workers[rank].start.message, "");
    assert_int_equal(play.error.status,
                     play.waits == ON_LINKS ? GL_UNAVAILABLE : GL_DEADLINE_EXCEEDED);
    assert_string_equal(play.error.message, message);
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
    scene play = {.rank = 0};
    pthread_barrier_init(&play.all, NULL, 1);
    worker alone = {.scene = &play};
    gl_device *device = NULL;
    gl_links *links = NULL;
    assert_int_equal(open_worker(&alone, &device, &links), GL_UNAVAILABLE);
    assert_non_null(strstr(alone.start.message, "NCCL has not connected the workers in 1 s"));
    assert_null(links);
    device->close(device);
    pthread_barrier_destroy(&play.all);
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
