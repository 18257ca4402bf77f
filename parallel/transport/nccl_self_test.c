/* The test runs the kernels that steps will, on known bytes. It has phases, after each of which the
 * workers compare outcomes through MPI, so that none enters a call of NCCL that a peer will not. */
#include "parallel/transport/nccl_self_test.h"

#include <math.h>
#include <stdlib.h>

/* A phase may take the first, and one wait of a kernel the second. */
static const double PHASE_SECONDS = 120, WAIT_SECONDS = 20;
/* The third round uses the first one's flags and staging again. */
enum { ROUNDS = 3, RECORD_BYTES = 128, MOST_RECORDS = 16, REGION_BYTES = 2048 };
enum { GATHER_ROWS = 3, PART_BYTES = 1040 };

/* The test's memory has the all-to-all's regions, the rows that are gathered, and the counts. */
typedef struct {
    size_t region_bytes, gather_bytes, bytes;
} layout;

static layout lay_out(const gl_nccl_self_test *test) {
    size_t regions = (size_t)ROUNDS * 2 * test->workers->members.count;
    size_t rows = (size_t)ROUNDS * GATHER_ROWS * test->gather->lane->members.count * PART_BYTES;
    return (layout){regions * REGION_BYTES, rows,
                    regions * (REGION_BYTES + sizeof(uint32_t)) + rows};
}

static uint32_t region_of(const gl_nccl_stores *stores, uint32_t round, uint32_t member,
                          bool send) {
    return (round * stores->group.members.count + member) * 2 + send;
}

static void write_pattern(char *to, size_t bytes, uint32_t key) {
    for (uint32_t i = 0; i < bytes; i++)
        to[i] = (char)((key * 40503U + i + 1) * 2654435761U >> 24);
}

/* Writes what the test's memory holds at first, or else once everything has `arrived`. */
static void imagine(const gl_nccl_self_test *test, char *memory, bool arrived) {
    const gl_nccl_stores *stores = test->stores;
    const gl_nccl_group *lane = test->gather->lane;
    layout at = lay_out(test);
    memset(memory, 0, at.bytes);
    uint32_t *counts = (uint32_t *)(memory + at.region_bytes + at.gather_bytes);
    uint32_t own = stores->group.own, members = stores->group.members.count;
    for (uint32_t region = 0; region < ROUNDS * 2 * members; region++) {
        bool send = region % 2;
        uint32_t peer = region / 2 % members, round = region / 2 / members;
        uint32_t key = (send ? own * 257 + peer : peer * 257 + own) * ROUNDS + round;
        if (peer == own || !(send || arrived))
            continue;
        counts[region] = key % (MOST_RECORDS + 1);
        write_pattern(memory + (size_t)region * REGION_BYTES, (size_t)counts[region] * RECORD_BYTES,
                      key);
    }
    for (uint32_t part = 0; part < at.gather_bytes / PART_BYTES; part++)
        if (part % lane->members.count == lane->own || (arrived && test->gather->stores))
            write_pattern(memory + at.region_bytes + (size_t)part * PART_BYTES, PART_BYTES, part);
}

static size_t window_bytes(const gl_nccl_self_test *test, gl_window_use use) {
    if (use == GL_WINDOW_FLAGS)
        return GL_ALL_TO_ALL_FLAG_BYTES + lay_out(test).bytes;
    return use == GL_WINDOW_GATHERS && test->gather->lane->members.count > 1
               ? GL_GATHER_WINDOW_BYTES
               : 0;
}

static void clear(gl_cuda *cuda, void *memory, size_t bytes) {
    if (memory && gl_cuda_ready(cuda, GL_STREAM_MAIN))
        gl_cuda_check(cuda, cudaMemsetAsync(memory, 0, bytes, cuda->streams[GL_STREAM_MAIN]),
                      "clearing memory");
}

static char *test_memory(const gl_nccl_self_test *test) {
    return test->stores->windows[GL_WINDOW_FLAGS].memory + GL_ALL_TO_ALL_FLAG_BYTES;
}

static gl_status open_stores(gl_nccl_self_test *test, gl_error *err) {
    return gl_nccl_stores_open(test->stores, err);
}

static gl_status fill_windows(gl_nccl_self_test *test, gl_error *err) {
    gl_nccl_stores *stores = test->stores;
    gl_cuda *cuda = stores->group.cuda;
    for (gl_window_use use = 0; use < GL_WINDOW_COUNT; use++)
        if (window_bytes(test, use))
            GL_TRY(gl_nccl_window_allocate(&stores->windows[use], window_bytes(test, use), err));
    clear(cuda, stores->windows[GL_WINDOW_FLAGS].memory, GL_ALL_TO_ALL_FLAG_BYTES);
    clear(cuda, stores->windows[GL_WINDOW_GATHERS].memory, GL_GATHER_FLAG_BYTES);
    clear(cuda, stores->limit.failed, sizeof *stores->limit.failed);
    clear(cuda, test->all_to_all->state, sizeof *test->all_to_all->state);
    clear(cuda, test->gather->states, GL_GATHER_STREAMS * sizeof *test->gather->states);
    imagine(test, test->pinned, false);
    cuda->device.upload(&cuda->device, GL_STREAM_MAIN, test_memory(test), test->pinned,
                        lay_out(test).bytes);
    return cuda->device.finish(&cuda->device, GL_STREAM_MAIN, err);
}

static gl_status register_windows(gl_nccl_self_test *test, gl_error *err) {
    gl_nccl_stores *stores = test->stores;
    gl_nccl_gather *gather = test->gather;
    for (gl_window_use use = 0; use < GL_WINDOW_COUNT; use++)
        if (window_bytes(test, use))
            GL_TRY(gl_nccl_window_register(stores, &stores->windows[use], window_bytes(test, use),
                                           err));
    gl_ranks lane = gather->lane->members;
    uint32_t first_near = stores->group.members.first + stores->first_near;
    if (lane.count == 1 || lane.first < first_near ||
        lane.first + lane.count > first_near + stores->near)
        return GL_OK;
    gather->stores = stores;
    gl_nccl_window_locate(stores, &stores->windows[GL_WINDOW_GATHERS],
                          lane.first - stores->group.members.first, lane.count, gather->windows);
    gl_device *device = &stores->group.cuda->device;
    return device->finish(device, GL_STREAM_MAIN, err);
}

static void queue_round(gl_nccl_self_test *test, uint32_t round) {
    const gl_nccl_stores *stores = test->stores;
    const gl_nccl_group *group = &stores->group, *lane = test->gather->lane;
    layout at = lay_out(test);
    char *memory = test_memory(test);
    gl_leg legs[2 * GL_MAX_STAGE_WORKERS];
    /* Allowing for more records than there are brings in a second block for each leg. */
    gl_all_to_all exchange = {.regions = memory,
                              .region_bytes = REGION_BYTES,
                              .record_bytes = RECORD_BYTES,
                              .counts = (uint32_t *)(memory + at.region_bytes + at.gather_bytes),
                              .most_records = 16 * MOST_RECORDS,
                              .legs = legs};
    for (uint32_t i = 0; i < 2 * group->members.count; i++)
        if (i / 2 != group->own)
            legs[exchange.leg_count++] = (gl_leg){group->members.first + i / 2, i % 2,
                                                  region_of(stores, round, i / 2, i % 2),
                                                  region_of(stores, round, group->own, i % 2 == 0)};
    gl_nccl_all_to_all_start(test->all_to_all, GL_STREAM_MAIN, &stores->windows[GL_WINDOW_FLAGS],
                             &exchange);
    gl_nccl_all_to_all_join(test->all_to_all, GL_STREAM_MAIN);

    char *rows = memory + at.region_bytes + round * at.gather_bytes / ROUNDS;
    gl_all_gather gather = {.whole = rows,
                            .own = rows + (size_t)lane->own * PART_BYTES,
                            .own_stride = (size_t)lane->members.count * PART_BYTES,
                            .rows = GATHER_ROWS};
    for (size_t part = 0; part <= lane->members.count; part++)
        gather.starts[part] = part * PART_BYTES;
    if (test->gather->stores)
        gl_nccl_gather_run(test->gather, GL_STREAM_MAIN, &gather);
}

static gl_status move_bytes(gl_nccl_self_test *test, gl_error *err) {
    gl_wait_limit *limit = &test->stores->limit;
    gl_device *device = &test->stores->group.cuda->device;
    size_t bytes = lay_out(test).bytes;
    double timeout = test->workers->options->timeout_seconds;
    double seconds = fmin(WAIT_SECONDS, timeout / 2);
    limit->nanoseconds = (uint64_t)(seconds * 1e9);
    for (uint32_t round = 0; round < ROUNDS; round++)
        queue_round(test, round);
    limit->nanoseconds = (uint64_t)(timeout * 1e9);
    device->download(device, GL_STREAM_MAIN, test->pinned, test_memory(test), bytes);
    GL_TRY(device->finish(device, GL_STREAM_MAIN, err));
    uint64_t gave_up = limit->board->gave_up;
    limit->board->gave_up = 0;
    if (gave_up)
        return gl_fail(err, GL_DEADLINE_EXCEEDED, "the self-test waited %g s for worker %u",
                       seconds, (uint32_t)gave_up - 1);
    char *expected = gl_alloc(bytes, 1);
    imagine(test, expected, true);
    bool right = memcmp(expected, test->pinned, bytes) == 0;
    free(expected);
    return right ? GL_OK : gl_fail(err, GL_DATA_LOSS, "the self-test received wrong bytes");
}

static gl_status close_stores(gl_nccl_self_test *test, gl_error *err) {
    (void)err;
    test->gather->stores = NULL;
    gl_nccl_stores_close(test->stores);
    return GL_OK;
}

/* Gives every worker the first failure among their outcomes, if there is one. */
static gl_status agree(gl_nccl_self_test *test, gl_error *err) {
    const gl_nccl_group *workers = test->workers;
    const gl_links_options *options = workers->options;
    gl_error *all = gl_alloc(workers->members.count, sizeof *all);
    all[workers->own] = test->outcome;
    gl_status status = options->share(options->context, workers->members, all, sizeof *all, err);
    uint32_t first = 0;
    while (first < workers->members.count && all[first].status == GL_OK)
        first++;
    if (first < workers->members.count) {
        test->outcome = all[first];
        gl_fail_within(&test->outcome, "on worker %u", workers->members.first + first);
    }
    free(all);
    return status;
}

static void call_phase(void *context) {
    gl_nccl_self_test *test = context;
    test->phase(test, &test->outcome);
}

static gl_status run_phase(gl_nccl_self_test *test, gl_test_phase *phase, gl_error *err) {
    gl_cuda *cuda = test->workers->cuda;
    double seconds = fmin(PHASE_SECONDS, test->workers->options->timeout_seconds);
    test->phase = phase;
    if (!gl_cuda_run_within(cuda, seconds, call_phase, test))
        gl_fail(err, GL_DEADLINE_EXCEEDED, "it has been stuck for %g s", seconds);
    else if (gl_cuda_status(cuda, err) == GL_OK)
        return GL_OK;
    return gl_fail_within(err, "the self-test of NCCL's device API, which GRAMLINE_NCCL_DEVICE=0 "
                               "leaves unused, cannot go on");
}

/* A worker that is alone among its `members` only hears how the others fare. */
static gl_status try_stores(gl_nccl_self_test *test, gl_ranks members, gl_store_reach reach,
                            gl_error *err) {
    static gl_test_phase *const phases[] = {open_stores, fill_windows, register_windows,
                                            move_bytes};
    test->stores->group = gl_nccl_group_of(test->workers->options, members);
    test->outcome = (gl_error){GL_OK, ""};
    if (members.count > 1)
        GL_TRY(gl_nccl_group_connect(&test->stores->group, err));
    for (size_t i = 0; i < GL_COUNT(phases) && test->outcome.status == GL_OK; i++) {
        if (members.count > 1)
            GL_TRY(run_phase(test, phases[i], err));
        GL_TRY(agree(test, err));
    }
    if (test->outcome.status == GL_OK) {
        test->reach = reach;
        return GL_OK;
    }
    test->why_no_further = test->outcome;
    return run_phase(test, close_stores, err);
}

/* Finds the workers of this one's host. Returns whether stores within hosts are worth a try: there
 * are several hosts, not all with one worker, and each has consecutive ranks. */
static bool find_host(const gl_nccl_group *workers, gl_ranks *host) {
    const uint32_t *hosts = workers->options->hosts + workers->members.first;
    uint32_t count = workers->members.count, runs = 0;
    *host = (gl_ranks){.stride = 1};
    for (uint32_t i = 0; i < count; i++) {
        if (hosts[i] == hosts[workers->own] && host->count++ == 0)
            host->first = workers->members.first + i;
        if (i > 0 && hosts[i] == hosts[i - 1])
            continue;
        runs++;
        for (uint32_t earlier = 0; earlier < i; earlier++)
            if (hosts[earlier] == hosts[i])
                return false;
    }
    return runs > 1 && runs < count;
}

/* The lane's workers must launch as many blocks as each other, though their GPUs may differ. */
static gl_status count_waiting_blocks(gl_nccl_gather *gather, gl_error *err) {
    const gl_nccl_group *lane = gather->lane;
    uint32_t sizes[GL_MAX_TP_SIZE] = {0};
    sizes[lane->own] = lane->cuda->multiprocessors;
    GL_TRY(lane->options->share(lane->options->context, lane->members, sizes, sizeof *sizes, err));
    gather->waiting_blocks = GL_GATHER_BLOCKS;
    for (uint32_t i = 0; i < lane->members.count; i++)
        gather->waiting_blocks = GL_MIN(gather->waiting_blocks, GL_CEIL_DIV(sizes[i], 4));
    return GL_OK;
}

static gl_status allocate(gl_nccl_self_test *test, gl_error *err) {
    gl_cuda *cuda = test->workers->cuda;
    gl_device *device = &cuda->device;
    gl_wait_limit *limit = &test->stores->limit;
    limit->failed = gl_cuda_scratch(cuda, 1, sizeof *limit->failed);
    test->all_to_all->stores = test->stores;
    test->all_to_all->state = gl_cuda_scratch(cuda, 1, sizeof *test->all_to_all->state);
    GL_TRY(device->allocate_pinned(device, lay_out(test).bytes, &test->pinned, err));
    void *board = NULL;
    GL_TRY(device->allocate_pinned(device, sizeof *limit->board, &board, err));
    limit->board = memset(board, 0, sizeof *limit->board);
    return count_waiting_blocks(test->gather, err);
}

gl_status gl_nccl_self_test_run(gl_nccl_self_test *test, gl_error *err) {
    const char *wanted = getenv("GRAMLINE_NCCL_DEVICE");
    if (!wanted || !*wanted)
        wanted = "auto";
    if (strcmp(wanted, "auto") != 0 && strcmp(wanted, "0") != 0 && strcmp(wanted, "1") != 0)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "GRAMLINE_NCCL_DEVICE is \"%s\", but must be auto, 0 or 1", wanted);
    if (*wanted == '0')
        gl_fail(&test->outcome, GL_CANCELLED, "GRAMLINE_NCCL_DEVICE is 0");
    else if (test->workers->cuda->sharers > 1)
        gl_fail(&test->outcome, GL_FAILED_PRECONDITION, "the GPU is shared");
    else
        gl_nccl_stores_supported(&test->outcome);
    GL_TRY(agree(test, err));
    test->why_no_further = test->outcome;
    if (test->outcome.status == GL_OK) {
        GL_TRY(allocate(test, err));
        GL_TRY(try_stores(test, test->workers->members, GL_STORES_IN_STAGE, err));
        gl_ranks host;
        if (test->reach == GL_STORES_NOWHERE && find_host(test->workers, &host))
            GL_TRY(try_stores(test, host, GL_STORES_IN_HOST, err));
    }
    if (*wanted == '1' && test->reach != GL_STORES_IN_STAGE)
        return gl_fail(err, GL_FAILED_PRECONDITION,
                       "GRAMLINE_NCCL_DEVICE is 1, but NCCL's device API does not work: %s",
                       test->why_no_further.message);
    return GL_OK;
}
