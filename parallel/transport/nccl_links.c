/* nccl_links.c: links between GPUs. `start` makes the link stream wait for the caller's stream,
 * queues the transfers on it as one NCCL group, and records an event. `join` makes the caller's
 * stream wait for that event. The host waits for neither, so an expert exchange overlaps other
 * kernels and can be recorded in a graph; only `finish` blocks, and it watches for a dead peer
 * meanwhile.
 *
 * A worker has a communicator for its pipeline, one for its stage and one for its lane. NCCL is
 * free of deadlock only if their kernels start in one order on all GPUs. The first two share the
 * link stream. Gathers run beside that stream, so NCCL is told to start all kernels in the order of
 * the calls; one that is too old for that has the gathers on the link stream too.
 *
 * Where NCCL's device API passes its self-test, gathers and all-to-alls are kernels of their own on
 * the caller's stream, which store into the peers' memory. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "parallel/transport/nccl_self_test.h"

enum { PIPELINE, STAGE, LANE, GROUP_COUNT };
enum { FIRST_NCCL_WITH_LAUNCH_ORDER = 22602 };

typedef struct {
    gl_links links;
    gl_links_options options;
    gl_cuda *cuda;
    gl_nccl_group groups[GROUP_COUNT];
    gl_nccl_gather gather;
    gl_nccl_stores stores;
    gl_nccl_all_to_all all_to_all;
    gl_nccl_self_test test;
    size_t window_bytes;
    cudaEvent_t done[GL_CHANNEL_COUNT];
    bool open[GL_CHANNEL_COUNT];
    uint32_t stage_peer[GL_CHANNEL_COUNT]; /* of the last exchange with another stage */
} nccl_links;

static void start(gl_links *links, gl_channel channel, gl_stream stream,
                  const gl_transfer *transfers, size_t count) {
    nccl_links *self = (nccl_links *)links;
    gl_cuda *cuda = self->cuda;
    if (count == 0 || !gl_cuda_ready(cuda, stream))
        return;
    cuda->device.order(&cuda->device, stream, GL_STREAM_LINK);
    gl_nccl_transfer(&self->groups[channel == GL_AMONG_LANES ? STAGE : PIPELINE], GL_STREAM_LINK,
                     transfers, count);
    self->stage_peer[channel] = transfers[0].peer;
    self->open[channel] =
        gl_cuda_check(cuda, cudaEventRecord(self->done[channel], cuda->streams[GL_STREAM_LINK]),
                      "marking an exchange");
}

static void register_window(void *context) {
    nccl_links *self = context;
    gl_nccl_window *window = &self->stores.windows[GL_WINDOW_REGIONS];
    gl_error failure;
    if (gl_nccl_window_register(&self->stores, window, self->window_bytes, &failure) == GL_OK)
        return;
    gl_fail_within(&failure, "sharing %.1f MiB with the peers, which GRAMLINE_NCCL_DEVICE=0 avoids",
                   (double)self->window_bytes / 0x1p20);
    gl_cuda_fail(self->cuda, &failure);
}

static gl_status allocate_window(gl_links *links, size_t bytes, void **out, gl_error *err) {
    nccl_links *self = (nccl_links *)links;
    gl_nccl_window *window = &self->stores.windows[GL_WINDOW_REGIONS];
    double seconds = self->options.timeout_seconds;
    self->window_bytes = bytes;
    GL_TRY(gl_nccl_window_allocate(window, bytes, err));
    *out = window->memory;
    /* A worker that is alone on its host has nobody to let in. */
    if (self->stores.group.comm && !gl_cuda_run_within(self->cuda, seconds, register_window, self))
        return gl_fail(err, GL_UNAVAILABLE,
                       "the stage's workers have not shared their memory in %g s", seconds);
    return gl_cuda_status(self->cuda, err);
}

static void start_all_to_all(gl_links *links, gl_stream stream, const gl_all_to_all *op) {
    nccl_links *self = (nccl_links *)links;
    gl_nccl_all_to_all_start(&self->all_to_all, stream, &self->stores.windows[GL_WINDOW_REGIONS],
                             op);
}

static void join(gl_links *links, gl_channel channel, gl_stream stream) {
    nccl_links *self = (nccl_links *)links;
    gl_cuda *cuda = self->cuda;
    if (channel == GL_AMONG_LANES)
        gl_nccl_all_to_all_join(&self->all_to_all, stream);
    if (self->open[channel] && gl_cuda_ready(cuda, stream))
        gl_cuda_check(cuda, cudaStreamWaitEvent(cuda->streams[stream], self->done[channel], 0),
                      "awaiting an exchange");
    self->open[channel] = false;
}

static void all_gather(gl_links *links, gl_stream stream, const gl_all_gather *op) {
    gl_nccl_gather_run(&((nccl_links *)links)->gather, stream, op);
}

static void all_reduce(gl_links *links, const gl_all_reduce *op) {
    gl_nccl_gather_reduce(&((nccl_links *)links)->gather, op);
}

static double gather_seconds(gl_links *links) {
    return gl_nccl_gather_seconds(&((nccl_links *)links)->gather);
}

/* An exchange among lanes may be inside a graph, where its event cannot be queried. So the stage's
 * other workers are named unless this one is still receiving from the stage before. */
static void name_awaited_peers(const nccl_links *self, char *text, size_t size) {
    gl_ranks stage = self->groups[self->options.experts ? STAGE : LANE].members;
    bool receiving = cudaEventQuery(self->done[GL_FROM_STAGE]) == cudaErrorNotReady;
    bool sending = cudaEventQuery(self->done[GL_TO_STAGE]) == cudaErrorNotReady;
    size_t length = 0;
    for (uint32_t peer = 0; peer < gl_grid_workers(self->options.grid) && length < size; peer++)
        if ((receiving && peer == self->stage_peer[GL_FROM_STAGE]) ||
            (sending && peer == self->stage_peer[GL_TO_STAGE]) ||
            (!receiving && peer != self->options.rank && peer - stage.first < stage.count))
            length += (size_t)snprintf(text + length, size - length, "%sworker %u",
                                       length ? " or " : "", peer);
    if (length == 0)
        snprintf(text, size, "its own GPU");
}

/* An abort waits for the communicator's kernels, which may be queued behind another's. Within a
 * group, NCCL ends them all together. */
static void abort_communicators(void *context) {
    nccl_links *self = context;
    /* An abort does not return while a graph holds one of the communicator's transfers. */
    gl_cuda_destroy_graphs(self->cuda);
    ncclGroupStart();
    for (gl_nccl_group *group = self->groups; group < self->groups + GROUP_COUNT; group++) {
        if (group->comm)
            ncclCommAbort(group->comm);
        group->comm = NULL;
    }
    ncclGroupEnd();
    gl_nccl_stores_close(&self->stores);
}

static void abort_links(nccl_links *self) {
    if (self->stores.limit.board)
        __atomic_store_n(&self->stores.limit.board->stop, 1, __ATOMIC_RELEASE);
    if (gl_grid_workers(self->options.grid) > 1)
        gl_cuda_run_within(self->cuda, gl_cuda_closing_seconds(self->cuda), abort_communicators,
                           self);
}

/* A kernel that has given up on a peer ends as if it had not, so an idle stream proves nothing. */
static void check_kernels(nccl_links *self) {
    gl_wait_board *board = self->stores.limit.board;
    uint64_t gave_up = board ? __atomic_load_n(&board->gave_up, __ATOMIC_ACQUIRE) : 0;
    if (gave_up == 0)
        return;
    gl_error failure;
    gl_fail(&failure, GL_UNAVAILABLE, "timed out after %g s waiting for worker %u",
            self->options.timeout_seconds, (uint32_t)gave_up - 1);
    gl_cuda_fail(self->cuda, &failure);
}

static void check_peers(nccl_links *self, double waited) {
    ncclResult_t state = ncclSuccess;
    ncclComm_t comms[] = {self->groups[PIPELINE].comm, self->groups[STAGE].comm,
                          self->groups[LANE].comm, self->stores.group.comm};
    for (size_t i = 0; i < GL_COUNT(comms) && state == ncclSuccess; i++)
        if (comms[i])
            gl_nccl_check(self->cuda, ncclCommGetAsyncError(comms[i], &state),
                          "asking for its state");
    if (state == ncclSuccess && waited <= self->options.timeout_seconds)
        return;
    char peers[256];
    name_awaited_peers(self, peers, sizeof peers);
    gl_error failure;
    if (state == ncclSuccess)
        gl_fail(&failure, GL_UNAVAILABLE, "timed out after %g s waiting for %s",
                self->options.timeout_seconds, peers);
    else
        gl_fail(&failure, GL_UNAVAILABLE, "NCCL failed while waiting for %s: %s", peers,
                ncclGetErrorString(state));
    gl_cuda_fail(self->cuda, &failure);
}

static gl_status finish(gl_links *links, gl_stream stream, gl_error *err) {
    nccl_links *self = (nccl_links *)links;
    gl_device *device = &self->cuda->device;
    if (gl_grid_workers(self->options.grid) == 1)
        return device->finish(device, stream, err);
    gl_nccl_gather_read_clocks(&self->gather, stream);
    double began = gl_seconds();
    bool idle = false;
    while (device->poll(device, stream, &idle, err) == GL_OK) {
        check_kernels(self);
        if (idle && gl_cuda_status(self->cuda, err) == GL_OK)
            return GL_OK;
        double waited = gl_seconds() - began;
        check_peers(self, waited);
        gl_cuda_pause(waited);
    }
    abort_links(self);
    return err->status;
}

static void close_links(gl_links *links) {
    nccl_links *self = (nccl_links *)links;
    abort_links(self);
    if (self->cuda->abandoned)
        return;
    for (int channel = 0; channel < GL_CHANNEL_COUNT; channel++)
        if (self->done[channel])
            cudaEventDestroy(self->done[channel]);
    free(self);
}

static void form_groups(nccl_links *self) {
    gl_grid grid = self->options.grid;
    uint32_t rank = self->options.rank, width = gl_stage_workers(grid);
    const gl_ranks members[] = {[PIPELINE] = {rank % width, width, grid.stages},
                                [STAGE] = {rank - rank % width, 1, width},
                                [LANE] = {rank - rank % grid.tp_size, 1, grid.tp_size}};
    for (int i = 0; i < GROUP_COUNT; i++)
        self->groups[i] = gl_nccl_group_of(&self->options, members[i]);
    self->gather.lane = &self->groups[LANE];
}

static gl_status connect_group(nccl_links *self, int which, gl_error *err) {
    gl_nccl_group *group = &self->groups[which];
    if (group->members.count == 1)
        return GL_OK;
    GL_TRY(gl_nccl_group_connect(group, err));
    GL_TRY(gl_nccl_group_warm_up(group, which == PIPELINE, err));
    return finish(&self->links, GL_STREAM_MAIN, err);
}

static void describe_choice(nccl_links *self) {
    const gl_nccl_self_test *test = &self->test;
    gl_ranks workers = test->workers->members;
    const char *const ways[] = {
        [GL_STORES_NOWHERE] = "NCCL's send and receive; its device API is unused",
        [GL_STORES_IN_HOST] = "peer stores within a host, and NCCL's send and receive between "
                              "hosts; GIN is unused",
        [GL_STORES_IN_STAGE] =
            gl_nccl_stores_use_gin(&self->stores) ? "peer stores and GIN" : "peer stores"};
    if (test->workers->own == 0)
        snprintf(self->links.choice, sizeof self->links.choice,
                 "workers %u to %u exchange by %s: %s", workers.first,
                 workers.first + workers.count - 1, ways[test->reach],
                 test->reach == GL_STORES_IN_STAGE ? "the self-test has passed"
                                                   : test->why_no_further.message);
}

/* Without experts, only a lane's workers have anything to store into each other. */
static gl_status choose_stores(nccl_links *self, gl_error *err) {
    self->test = (gl_nccl_self_test){.workers = &self->groups[self->options.experts ? STAGE : LANE],
                                     .stores = &self->stores,
                                     .all_to_all = &self->all_to_all,
                                     .gather = &self->gather};
    if (self->test.workers->members.count == 1)
        return GL_OK;
    GL_TRY(gl_nccl_self_test_run(&self->test, err));
    self->links.store_reach = self->options.experts ? self->test.reach : GL_STORES_NOWHERE;
    describe_choice(self);
    return GL_OK;
}

/* Peers wait for the experts' stream, whose short kernels would otherwise queue behind MAIN's long
 * ones, and leave the exchange nothing to overlap. A stream's priority is fixed when it is made. */
static void prioritize_experts(gl_cuda *cuda) {
    int greatest = 0;
    cudaStream_t urgent = NULL;
    gl_cuda_check(cuda, cudaDeviceGetStreamPriorityRange(NULL, &greatest), "making a stream");
    if (!gl_cuda_check(cuda, cudaStreamCreateWithPriority(&urgent, cudaStreamNonBlocking, greatest),
                       "making a stream"))
        return;
    cudaStreamDestroy(cuda->streams[GL_STREAM_EXPERTS]);
    cuda->streams[GL_STREAM_EXPERTS] = urgent;
}

static gl_status connect_workers(nccl_links *self, gl_error *err) {
    const gl_links_options *options = &self->options;
    if (self->cuda->sharers > 1) {
        /* NCCL refuses two ranks on one GPU unless it takes them for different hosts. */
        char host[48];
        snprintf(host, sizeof host, "gramline-%u-%ld", options->rank, (long)getpid());
        setenv("NCCL_HOSTID", host, 1);
    }
    if (options->grid.tp_size > 1) {
        setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 0);
        gl_nccl_gather_open(&self->gather);
    }
    if (options->experts && gl_stage_workers(options->grid) > 1)
        prioritize_experts(self->cuda);
    GL_TRY(connect_group(self, PIPELINE, err));
    if (options->experts)
        GL_TRY(connect_group(self, STAGE, err));
    GL_TRY(choose_stores(self, err));
    if (options->grid.tp_size == 1 || self->gather.stores)
        return GL_OK;
    int version = 0;
    gl_nccl_check(self->cuda, ncclGetVersion(&version), "starting");
    self->gather.on_link_stream = version < FIRST_NCCL_WITH_LAUNCH_ORDER;
    self->gather.staging = gl_cuda_scratch(self->cuda, GL_GATHER_STREAMS, GL_GATHER_STAGING_BYTES);
    return connect_group(self, LANE, err);
}

gl_status gl_nccl_links_open(const gl_links_options *options, gl_links **out, gl_error *err) {
    nccl_links *self = gl_alloc(1, sizeof *self);
    self->links = (gl_links){.start = start,
                             .allocate_window = allocate_window,
                             .start_all_to_all = start_all_to_all,
                             .join = join,
                             .all_gather = all_gather,
                             .all_reduce = all_reduce,
                             .gather_seconds = gather_seconds,
                             .finish = finish,
                             .close = close_links};
    self->options = *options;
    self->cuda = gl_cuda_of(options->device);
    self->cuda->timeout_seconds = options->timeout_seconds;
    form_groups(self);
    for (int channel = 0; channel < GL_CHANNEL_COUNT; channel++)
        gl_cuda_check(self->cuda,
                      cudaEventCreateWithFlags(&self->done[channel], cudaEventDisableTiming),
                      "making an event");
    gl_status status = gl_cuda_status(self->cuda, err);
    if (status == GL_OK && gl_grid_workers(options->grid) > 1)
        status = connect_workers(self, err);
    *out = status == GL_OK ? &self->links : NULL;
    if (status != GL_OK)
        close_links(&self->links);
    return status;
}
