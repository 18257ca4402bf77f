/* nccl_links.c: links between GPUs. `start` makes the link stream wait for the caller's stream,
 * queues the transfers on it as one NCCL group, and records an event. `join` makes the caller's
 * stream wait for that event. The host waits for neither, so an expert exchange overlaps other
 * kernels and can be recorded in a graph; only `finish` blocks, and it watches for a dead peer
 * meanwhile.
 *
 * A worker has a communicator for its pipeline, one for its stage and one for its lane. NCCL is
 * free of deadlock only if their kernels start in one order on all GPUs. The first two share the
 * link stream. Gathers run beside that stream, so NCCL is told to start all kernels in the order of
 * the calls; one that is too old for that has the gathers on the link stream too. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "parallel/transport/nccl_gather.h"

enum { PIPELINE, STAGE, LANE, GROUP_COUNT };
enum { FIRST_NCCL_WITH_LAUNCH_ORDER = 22602 };

typedef struct {
    gl_links links;
    gl_links_options options;
    gl_cuda *cuda;
    gl_nccl_group groups[GROUP_COUNT];
    gl_nccl_gather gather;
    char *warm_up_bytes; /* a byte of device memory for each worker */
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

static void join(gl_links *links, gl_channel channel, gl_stream stream) {
    nccl_links *self = (nccl_links *)links;
    gl_cuda *cuda = self->cuda;
    if (self->open[channel] && gl_cuda_ready(cuda, stream))
        gl_cuda_check(cuda, cudaStreamWaitEvent(cuda->streams[stream], self->done[channel], 0),
                      "awaiting an exchange");
    self->open[channel] = false;
}

static void all_gather(gl_links *links, gl_stream stream, const gl_all_gather *op) {
    gl_nccl_gather_run(&((nccl_links *)links)->gather, stream, op);
}

static double gather_seconds(gl_links *links) {
    return gl_nccl_gather_seconds(&((nccl_links *)links)->gather);
}

/* An exchange among lanes may be inside a graph, where its event cannot be queried. So the stage's
 * other workers are named unless this one is still receiving from the stage before. */
static void name_awaited_peers(const nccl_links *self, char *text, size_t size) {
    const gl_nccl_group *stage = &self->groups[STAGE];
    bool receiving = cudaEventQuery(self->done[GL_FROM_STAGE]) == cudaErrorNotReady;
    bool sending = cudaEventQuery(self->done[GL_TO_STAGE]) == cudaErrorNotReady;
    size_t length = 0;
    for (uint32_t peer = 0; peer < gl_grid_workers(self->options.grid) && length < size; peer++)
        if ((receiving && peer == self->stage_peer[GL_FROM_STAGE]) ||
            (sending && peer == self->stage_peer[GL_TO_STAGE]) ||
            (!receiving && peer != self->options.rank && peer - stage->first < stage->size))
            length += (size_t)snprintf(text + length, size - length, "%sworker %u",
                                       length ? " or " : "", peer);
    if (length == 0)
        snprintf(text, size, "its own GPU");
}

static bool is_connected(const nccl_links *self) {
    return self->groups[PIPELINE].comm || self->groups[STAGE].comm || self->groups[LANE].comm;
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
}

static void abort_links(nccl_links *self) {
    if (!self->cuda->abandoned && is_connected(self))
        gl_cuda_run_within(self->cuda, gl_cuda_closing_seconds(self->cuda), abort_communicators,
                           self);
}

static void check_peers(nccl_links *self, double waited) {
    ncclResult_t state = ncclSuccess;
    for (int i = 0; i < GROUP_COUNT && state == ncclSuccess; i++)
        if (self->groups[i].comm)
            gl_nccl_check(self->cuda, ncclCommGetAsyncError(self->groups[i].comm, &state),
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
        if (idle)
            return GL_OK;
        double waited = gl_seconds() - began;
        if (is_connected(self))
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

/* NCCL connects two workers at their first transfer, which blocks the host and takes memory. So
 * each worker exchanges one byte with its peers now. In a pipeline those are its neighbours. */
static void warm_up(nccl_links *self, const gl_nccl_group *group, bool pipeline) {
    gl_transfer *transfers = gl_alloc(2 * (size_t)group->size, sizeof *transfers);
    char *bytes = self->warm_up_bytes;
    size_t count = 0;
    for (uint32_t member = 0; member < group->size; member++) {
        uint32_t peer = group->first + member * group->stride;
        if (pipeline ? member == group->own + 1 : member != group->own)
            transfers[count++] = (gl_transfer){peer, true, bytes + group->own, 1};
        if (pipeline ? member + 1 == group->own : member != group->own)
            transfers[count++] = (gl_transfer){peer, false, bytes + member, 1};
    }
    gl_nccl_transfer(group, GL_STREAM_MAIN, transfers, count);
    free(transfers);
}

/* These calls block until the peers have made theirs. A non-blocking communicator would allow a
 * deadline too, but would let NCCL hand every later transfer to a thread. */
static void init_communicators(void *context) {
    nccl_links *self = context;
    for (gl_nccl_group *group = self->groups; group < self->groups + GROUP_COUNT; group++)
        if (group->size > 1 && gl_cuda_ready(self->cuda, GL_STREAM_MAIN))
            gl_nccl_check(
                self->cuda,
                ncclCommInitRank(&group->comm, (int)group->size, group->id, (int)group->own),
                "connecting the workers");
    for (int i = 0; i < GROUP_COUNT; i++)
        warm_up(self, &self->groups[i], i == PIPELINE);
}

static gl_status share_ids(nccl_links *self, gl_error *err) {
    const gl_links_options *options = &self->options;
    ncclUniqueId(*ids)[GROUP_COUNT] = gl_alloc(gl_grid_workers(options->grid), sizeof *ids);
    for (int i = 0; i < GROUP_COUNT; i++)
        if (self->groups[i].size > 1 && self->groups[i].own == 0)
            gl_nccl_check(self->cuda, ncclGetUniqueId(&ids[options->rank][i]), "starting");
    gl_status status = gl_cuda_status(self->cuda, err);
    if (status == GL_OK)
        status = options->share(options->context, ids, sizeof *ids, err);
    for (int i = 0; i < GROUP_COUNT; i++)
        self->groups[i].id = ids[self->groups[i].first][i];
    free(ids);
    return status;
}

static void form_groups(nccl_links *self) {
    gl_grid grid = self->options.grid;
    uint32_t rank = self->options.rank, width = gl_stage_workers(grid);
    const uint32_t strides[] = {[PIPELINE] = width, [STAGE] = 1, [LANE] = 1};
    const uint32_t sizes[] = {[PIPELINE] = grid.stages, [STAGE] = width, [LANE] = grid.tp_size};
    for (int i = 0; i < GROUP_COUNT; i++) {
        uint32_t own = rank / strides[i] % sizes[i];
        self->groups[i] = (gl_nccl_group){.cuda = self->cuda,
                                          .first = rank - own * strides[i],
                                          .stride = strides[i],
                                          .size = sizes[i],
                                          .own = own};
    }
    self->gather.lane = &self->groups[LANE];
}

static void prepare_gathers(nccl_links *self) {
    int version = 0;
    gl_nccl_check(self->cuda, ncclGetVersion(&version), "starting");
    self->gather.on_link_stream = version < FIRST_NCCL_WITH_LAUNCH_ORDER;
    setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 0);
    gl_nccl_gather_open(&self->gather);
}

static gl_status connect_workers(nccl_links *self, gl_error *err) {
    const gl_links_options *options = &self->options;
    if (self->cuda->sharers > 1) {
        /* NCCL refuses two ranks on one GPU unless it takes them for different hosts. */
        char host[48];
        snprintf(host, sizeof host, "gramline-%u-%ld", options->rank, (long)getpid());
        setenv("NCCL_HOSTID", host, 1);
    }
    if (options->grid.tp_size > 1)
        prepare_gathers(self);
    self->warm_up_bytes = gl_cuda_scratch(self->cuda, gl_grid_workers(options->grid), 1);
    GL_TRY(share_ids(self, err));
    if (!gl_cuda_run_within(self->cuda, options->timeout_seconds, init_communicators, self))
        return gl_fail(err, GL_UNAVAILABLE,
                       "NCCL has not connected the workers in %g s; NCCL_DEBUG=INFO shows which "
                       "interface it tries, and NCCL_SOCKET_IFNAME names another",
                       options->timeout_seconds);
    return finish(&self->links, GL_STREAM_MAIN, err);
}

gl_status gl_nccl_links_open(const gl_links_options *options, gl_links **out, gl_error *err) {
    nccl_links *self = gl_alloc(1, sizeof *self);
    self->links = (gl_links){.start = start,
                             .join = join,
                             .all_gather = all_gather,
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
