/* Gathers, all-reduces and all-to-alls on emulated GPUs, by each of the links' ways, and how the
 * self-test chooses among those. The emulator reads its variables once, so each case has a process.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/clock.h"
#include "base/memory.h"
#include "tests/emulator/checks/thread_workers.h"

enum { REPLAYS = 3, RECORD_BYTES = 4104, MOST_RECORDS = 9, SENT_BYTES = 100 };

typedef struct {
    char *host, *device, *expected;
    size_t bytes, used;
} arena;

typedef struct {
    uint32_t rows;
    size_t widths[3];
    bool in_place;
    gl_stream stream;
} gather_case;

/* The last two fill more than the staging, the one by its rows and the other by a row's width. */
static const gather_case gathers[] = {
    {1, {64, 64, 64}, true, GL_STREAM_MAIN},         {5, {6, 0, 3}, false, GL_STREAM_EXPERTS},
    {7, {20, 12, 4}, true, GL_STREAM_MAIN},          {0, {16, 16, 16}, false, GL_STREAM_MAIN},
    {9, {8192, 8176, 16}, false, GL_STREAM_EXPERTS}, {3, {16, 1 << 20, 0}, false, GL_STREAM_MAIN},
    {1, {32, 16, 3 << 20}, true, GL_STREAM_MAIN},
};
enum { SMALL_GATHERS = 5 };

static size_t take(arena *memory, size_t bytes) {
    size_t at = memory->used;
    memory->used += GL_CEIL_DIV(bytes, 16) * 16 + 16; /* what lies between must stay as it is */
    return at;
}

static void fill(char *to, size_t bytes, uint32_t key) {
    for (uint32_t i = 0; i < bytes; i++)
        to[i] = (char)((key * 7919U + i) * 2246822519U >> 24);
}

/* Writes bytes that are there at first, and stay. */
static void give(arena *memory, size_t at, size_t bytes, uint32_t key) {
    fill(memory->host + at, bytes, key);
    fill(memory->expected + at, bytes, key);
}

static gl_all_gather plan_gather(const thread_worker *self, arena *memory, const gather_case *shape,
                                 uint32_t key) {
    uint32_t size = self->all->grid.tp_size, own = self->rank % size;
    gl_all_gather op = {.rows = shape->rows};
    for (uint32_t part = 0; part < size; part++)
        op.starts[part + 1] = op.starts[part] + shape->widths[part];
    size_t stride = op.starts[size], whole = take(memory, shape->rows * stride);
    op.own_stride = shape->in_place ? stride : shape->widths[own] + 32;
    size_t mine =
        shape->in_place ? whole + op.starts[own] : take(memory, shape->rows * op.own_stride);
    key += 1000 * (self->rank - own);
    for (uint32_t row = 0; row < shape->rows; row++) {
        for (uint32_t part = 0; part < size; part++)
            fill(memory->expected + whole + row * stride + op.starts[part], shape->widths[part],
                 key + 10 * row + part);
        give(memory, mine + row * op.own_stride, shape->widths[own], key + 10 * row + own);
    }
    op.whole = memory->device + whole;
    op.own = memory->device + mine;
    return op;
}

/* The last fills more than the staging. Its slices, like the second's, are not all whole packs. */
static const gl_all_reduce reduces[] = {
    {.rows = 2, .width = 21, .adds = true},
    {.rows = 17, .width = 11},
    {.rows = 17, .width = 1, .adds = true},
    {.rows = 0, .width = 8},
    {.rows = 3, .width = 4000},
    {.rows = 17, .width = 123401, .adds = true},
};
enum { SMALL_REDUCES = 5 };

/* The values are exact in BF16, and so unlike in size that their sum depends on its order. */
static float term_of(uint32_t key, size_t index) {
    uint32_t hash = (key * 7919U + (uint32_t)index) * 2246822519U;
    return (float)((int)(hash >> 25) - 64) * (float)(1U << (hash >> 16 & 31));
}

static gl_all_reduce plan_reduce(const thread_worker *self, arena *memory, gl_all_reduce op,
                                 uint32_t key) {
    uint32_t size = self->all->grid.tp_size, own = self->rank % size;
    gl_dtype act = self->device->dtype;
    size_t count = (size_t)op.rows * op.width;
    size_t out = take(memory, count * sizeof(float));
    size_t partials = take(memory, count * gl_dtype_size(act));
    key += 1000 * (self->rank - own);
    for (size_t i = 0; i < count; i++) {
        float sum = op.adds ? term_of(key + size, i) : 0;
        for (uint32_t part = 0; part < size; part++)
            sum += term_of(key + part, i);
        gl_store(memory->host + out, GL_F32, i, term_of(key + size, i));
        gl_store(memory->expected + out, GL_F32, i, sum);
        gl_store(memory->host + partials, act, i, term_of(key + own, i));
        gl_store(memory->expected + partials, act, i, term_of(key + own, i));
    }
    op.out = (float *)(memory->device + out);
    op.partials = memory->device + partials;
    return op;
}

static bool can_store(const thread_worker *self, uint32_t peer) {
    uint32_t per_host = self->all->host_workers ? self->all->host_workers : MOST_WORKERS;
    return self->reach == GL_STORES_IN_STAGE ||
           (self->reach == GL_STORES_IN_HOST && peer / per_host == self->rank / per_host);
}

/* Each worker has a region for what it sends to each peer, and then one for what it receives. */
static gl_all_to_all plan_all_to_all(const thread_worker *self, arena *memory, gl_leg *legs,
                                     uint32_t key) {
    uint32_t workers = gl_stage_workers(self->all->grid), own = self->rank;
    gl_all_to_all op = {.region_bytes = (size_t)MOST_RECORDS * RECORD_BYTES,
                        .record_bytes = RECORD_BYTES,
                        .most_records = MOST_RECORDS,
                        .legs = legs};
    size_t regions = take(memory, op.region_bytes * 2 * workers);
    size_t counts = take(memory, sizeof(uint32_t) * 2 * workers);
    for (uint32_t region = 0; region < 2 * workers; region++) {
        bool send = region < workers;
        uint32_t peer = send ? region : region - workers;
        if (peer == own || !can_store(self, peer))
            continue;
        legs[op.leg_count++] = (gl_leg){peer, send, region, send ? workers + own : own};
        uint32_t message = key + (send ? 3 * own + peer : 3 * peer + own);
        uint32_t count = message % (MOST_RECORDS + 1);
        size_t at = regions + region * op.region_bytes;
        if (send) /* past the count too, which must not be sent */
            give(memory, at, op.region_bytes, message);
        fill(memory->expected + at, (size_t)count * RECORD_BYTES, message);
        ((uint32_t *)(memory->expected + counts))[region] = count;
        ((uint32_t *)(memory->host + counts))[region] = send ? count : 77;
    }
    op.regions = memory->device + regions;
    op.counts = (uint32_t *)(memory->device + counts);
    return op;
}

/* Plans a step, and unless `queue` is false queues it too: a ring of plain transfers and two
 * all-to-alls on EXPERTS, with gathers on both streams and all-reduces meanwhile. */
static void make_step(const thread_worker *self, arena *memory, uint32_t key, size_t gather_count,
                      bool queue) {
    gl_links *links = self->links;
    uint32_t workers = gl_stage_workers(self->all->grid);
    memory->used = 0;
    gl_leg legs[2][2 * MOST_WORKERS];
    gl_all_to_all out = plan_all_to_all(self, memory, legs[0], key);
    gl_all_to_all back = plan_all_to_all(self, memory, legs[1], key + 4);
    size_t sent = take(memory, SENT_BYTES), received = take(memory, SENT_BYTES);
    uint32_t before = (self->rank + workers - 1) % workers;
    give(memory, sent, SENT_BYTES, key + self->rank);
    fill(memory->expected + received, SENT_BYTES, key + before);
    gl_transfer ring[] = {{(self->rank + 1) % workers, true, memory->device + sent, SENT_BYTES},
                          {before, false, memory->device + received, SENT_BYTES}};
    if (queue) {
        self->device->order(self->device, GL_STREAM_MAIN, GL_STREAM_EXPERTS);
        links->start(links, GL_AMONG_LANES, GL_STREAM_EXPERTS, ring, GL_COUNT(ring));
    }
    for (size_t i = 0; i < gather_count; i++) {
        gl_all_gather op = plan_gather(self, memory, &gathers[i], key + 100 * (uint32_t)i);
        if (queue)
            links->all_gather(links, gathers[i].stream, &op);
    }
    for (size_t i = 0; i < (gather_count > SMALL_GATHERS ? GL_COUNT(reduces) : SMALL_REDUCES);
         i++) {
        gl_all_reduce op = plan_reduce(self, memory, reduces[i], key + 100 * (uint32_t)i);
        if (queue)
            links->all_reduce(links, &op);
    }
    if (!queue)
        return;
    links->join(links, GL_AMONG_LANES, GL_STREAM_EXPERTS);
    for (int i = 0; i < 2 && self->reach != GL_STORES_NOWHERE; i++) {
        links->start_all_to_all(links, GL_STREAM_EXPERTS, i ? &back : &out);
        links->join(links, GL_AMONG_LANES, GL_STREAM_EXPERTS);
    }
    self->device->order(self->device, GL_STREAM_EXPERTS, GL_STREAM_MAIN);
}

static gl_status check_step(thread_worker *self, arena *memory, uint32_t key, size_t gather_count,
                            gl_graph *graph, gl_error *err) {
    gl_device *device = self->device;
    make_step(self, memory, key, gather_count, false);
    size_t bytes = memory->used;
    memset(memory->host, 0, bytes);
    memset(memory->expected, 0, bytes);
    make_step(self, memory, key, gather_count, false);
    device->upload(device, GL_STREAM_MAIN, memory->device, memory->host, bytes);
    GL_TRY(device->finish(device, GL_STREAM_MAIN, err));
    pthread_barrier_wait(&self->all->together); /* so that no store comes before an upload */
    if (graph)
        device->replay(device, graph);
    else
        make_step(self, memory, key, gather_count, true);
    device->download(device, GL_STREAM_MAIN, memory->host, memory->device, bytes);
    GL_TRY(self->links->finish(self->links, GL_STREAM_MAIN, err));
    if (memcmp(memory->host, memory->expected, bytes) != 0 && err->status == GL_OK)
        gl_fail(err, GL_DATA_LOSS, "step %u has left wrong bytes", key);
    return GL_OK;
}

static gl_status run_steps(thread_worker *self, gl_error *err) {
    gl_device *device = self->device;
    gl_links *links = self->links;
    bool large = self->all->grid.tp_size == 3;
    arena memory = {.bytes = large ? 28 << 20 : 2 << 20};
    GL_TRY(device->allocate_pinned(device, memory.bytes, (void **)&memory.host, err));
    GL_TRY(device->allocate_pinned(device, memory.bytes, (void **)&memory.expected, err));
    GL_TRY(self->reach == GL_STORES_NOWHERE
               ? device->allocate(device, memory.bytes, (void **)&memory.device, err)
               : links->allocate_window(links, memory.bytes, (void **)&memory.device, err));
    double began = gl_seconds(), gathered_before = links->gather_seconds(links);
    GL_TRY(check_step(self, &memory, 0, large ? GL_COUNT(gathers) : SMALL_GATHERS, NULL, err));
    gathered_before = GL_MAX(gathered_before, links->gather_seconds(links));
    device->begin_graph(device);
    make_step(self, &memory, 0, SMALL_GATHERS, true);
    gl_graph *graph = device->end_graph(device);
    for (uint32_t replay = 1; replay <= REPLAYS; replay++)
        GL_TRY(check_step(self, &memory, replay, SMALL_GATHERS, graph, err));
    double gathered = links->gather_seconds(links) - gathered_before;
    if (!(gathered > 0 && gathered < 2 * (gl_seconds() - began)))
        return gl_fail(err, GL_INTERNAL, "the replays' gathers are said to take %g s", gathered);
    return GL_OK;
}

/* Runs the workers in a process with these variables, and returns what they have left. */
static const thread_grid *run_with(thread_grid wanted, const char *variables) {
    static thread_grid *shared;
    if (!shared)
        shared =
            mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    *shared = wanted;
    fflush(NULL);
    pid_t child = fork();
    if (child == 0) {
        alarm(PATIENT_SECONDS);
        char *rest = gl_format("GRAMLINE_EMU_SMS=16 GRAMLINE_EMU_HOST_GPUS=%u %s",
                               wanted.host_workers ? wanted.host_workers : MOST_WORKERS, variables);
        while (rest && *rest)
            putenv(strsep(&rest, " "));
        run_thread_workers(shared);
        _exit(0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    assert_int_equal(status, 0);
    return shared;
}

static void assert_has(const char *text, const char *part) {
    if (!strstr(text, part))
        fail_msg("\"%s\" lacks \"%s\"", text, part);
}

static void expect_steps(thread_grid wanted, const char *variables, gl_store_reach reach,
                         const char *choice) {
    wanted.body = run_steps;
    const thread_grid *all = run_with(wanted, variables);
    for (uint32_t rank = 0; rank < gl_grid_workers(all->grid); rank++) {
        assert_string_equal(all->workers[rank].error.message, "");
        assert_int_equal(all->workers[rank].reach, reach);
    }
    assert_has(all->workers[0].choice, choice);
}

static const thread_grid one_lane = {.grid = {1, 1, 3}},
                         one_host = {.grid = {1, 2, 2}, .dtype = GL_BF16},
                         two_hosts = {.grid = {1, 2, 2}, .host_workers = 2};

static void by_send_and_receive(void **state) {
    (void)state;
    expect_steps(one_lane, "GRAMLINE_NCCL_DEVICE=0", GL_STORES_NOWHERE,
                 "GRAMLINE_NCCL_DEVICE is 0");
    expect_steps(one_host, "NCCL_WIN_ENABLE=0 GRAMLINE_EMU_STREAMS=eager", GL_STORES_NOWHERE,
                 "send and receive; its device API is unused: on worker 0: NCCL failed while"
                 " letting the GPUs map");
}

static void with_an_old_nccl(void **state) {
    (void)state;
    expect_steps(one_host, "GRAMLINE_EMU_NCCL=21805", GL_STORES_NOWHERE, "but this is NCCL 2.18.5");
}

static void by_peer_stores(void **state) {
    (void)state;
    expect_steps(one_lane, "GRAMLINE_NCCL_DEVICE=1", GL_STORES_IN_STAGE,
                 "workers 0 to 2 exchange by peer stores: the self-test has passed");
    expect_steps(one_host, "GRAMLINE_EMU_THREADS=reversed GRAMLINE_EMU_STREAMS=eager",
                 GL_STORES_IN_STAGE, "peer stores: ");
}

static void by_peer_stores_and_gin(void **state) {
    (void)state;
    expect_steps(two_hosts, "", GL_STORES_IN_STAGE, "peer stores and GIN");
    /* The second lane is on both hosts, and no two GPUs are near in NCCL's eyes. */
    expect_steps((thread_grid){.grid = {1, 2, 2}, .host_workers = 3}, "", GL_STORES_IN_STAGE,
                 "peer stores and GIN");
}

static void within_hosts_where_gin_fails(void **state) {
    (void)state;
    expect_steps((thread_grid){.grid = {1, 2, 2}, .host_workers = 3}, "NCCL_GIN_ENABLE=0",
                 GL_STORES_IN_HOST, "GIN is unused: on worker 0: NCCL failed while letting");
    expect_steps(two_hosts, "GRAMLINE_EMU_FAULT=wrong_puts", GL_STORES_IN_HOST,
                 "on worker 1: the self-test received wrong bytes");
}

static void wrong_stores_leave_the_plain_way(void **state) {
    (void)state;
    expect_steps(two_hosts, "GRAMLINE_EMU_FAULT=wrong_stores", GL_STORES_NOWHERE,
                 "on worker 1: the self-test received wrong bytes");
}

static void a_self_test_that_hangs_is_given_up(void **state) {
    (void)state;
    thread_grid apart = {.grid = {1, 1, 2}, .host_workers = 1, .seconds = {4, 4}};
    expect_steps(apart, "GRAMLINE_EMU_FAULT=lost_puts", GL_STORES_NOWHERE,
                 "the self-test waited 2 s");
    thread_grid near = {.grid = {1, 1, 2}, .seconds = {4, 4}};
    expect_steps(near, "GRAMLINE_EMU_FAULT=lost_stores", GL_STORES_NOWHERE,
                 "the self-test waited 2 s");
}

static void expect_failure(thread_grid wanted, const char *variables, const char *message) {
    const thread_grid *all = run_with(wanted, variables);
    for (uint32_t rank = 0; rank < gl_grid_workers(all->grid); rank++)
        assert_has(all->workers[rank].error.message, message);
}

static void what_cannot_fall_back_is_a_clear_error(void **state) {
    (void)state;
    expect_failure((thread_grid){.grid = {1, 2, 1}, .seconds = {2, 2}},
                   "GRAMLINE_EMU_FAULT=stuck_window",
                   "GRAMLINE_NCCL_DEVICE=0 leaves unused, cannot go on: it has been stuck for 2 s");
    expect_failure(two_hosts, "GRAMLINE_NCCL_DEVICE=1 NCCL_GIN_ENABLE=0",
                   "GRAMLINE_NCCL_DEVICE is 1, but NCCL's device API does not work");
    expect_failure(one_host, "GRAMLINE_NCCL_DEVICE=yes", "must be auto, 0 or 1");
}

static gl_status gather_alone(thread_worker *self, gl_error *err) {
    gl_all_gather op = {.own_stride = 32, .rows = 1, .starts = {0, 16, 32}};
    GL_TRY(self->device->allocate(self->device, 32, &op.whole, err));
    op.own = op.whole;
    if (self->rank > 0)
        return GL_OK;
    self->links->all_gather(self->links, GL_STREAM_MAIN, &op);
    if (!self->all->context)
        return GL_OK;
    /* The kernel's own deadline then comes well before the host's. */
    gl_sleep(self->all->seconds[0] / 2);
    return self->links->finish(self->links, GL_STREAM_MAIN, err);
}

static void a_kernel_gives_up_on_a_silent_peer(void **state) {
    (void)state;
    thread_grid pair = {.grid = {1, 1, 2}, .seconds = {2}, .body = gather_alone, .context = ""};
    assert_string_equal(run_with(pair, "")->workers[0].error.message,
                        "timed out after 2 s waiting for worker 1");
}

/* If closing could not end the kernel, it would give up after 30 s and leave the links open. */
static void closing_ends_a_kernel_that_waits(void **state) {
    (void)state;
    double began = gl_seconds();
    thread_grid pair = {.grid = {1, 1, 2}, .body = gather_alone};
    assert_string_equal(run_with(pair, "")->workers[0].error.message, "");
    assert_true(gl_seconds() - began < 30);
}

int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(by_send_and_receive),
        cmocka_unit_test(with_an_old_nccl),
        cmocka_unit_test(by_peer_stores),
        cmocka_unit_test(by_peer_stores_and_gin),
        cmocka_unit_test(within_hosts_where_gin_fails),
        cmocka_unit_test(wrong_stores_leave_the_plain_way),
        cmocka_unit_test(a_self_test_that_hangs_is_given_up),
        cmocka_unit_test(what_cannot_fall_back_is_a_clear_error),
        cmocka_unit_test(a_kernel_gives_up_on_a_silent_peer),
        cmocka_unit_test(closing_ends_a_kernel_that_waits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
