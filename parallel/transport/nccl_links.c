/* nccl_links.c: links between GPUs. `start` makes the link stream wait for the caller's stream,
 * queues the transfers on it as one NCCL group, and records an event. `join` makes the caller's
 * stream wait for that event. The host waits for neither, so an expert exchange overlaps other
 * kernels and can be recorded in a graph; only `finish` blocks, and it watches for a dead peer
 * meanwhile. All traffic takes one communicator and one stream, so every worker's transfers run in
 * the order in which it starts them. */
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "kernels/cuda/ops.h"
#include "parallel/transport/links.h"

typedef struct {
    gl_links links;
    gl_links_options options;
    gl_cuda *cuda;
    ncclUniqueId id;
    char *warm_up_bytes; /* a byte of device memory for each lane */
    ncclComm_t comm;     /* NULL for a single worker, and once aborted */
    cudaEvent_t done[GL_CHANNEL_COUNT];
    bool open[GL_CHANNEL_COUNT];
    uint32_t stage_peer[GL_CHANNEL_COUNT]; /* of the last exchange with another stage */
} nccl_links;

static bool check(nccl_links *self, ncclResult_t result, const char *doing) {
    if (result == ncclSuccess)
        return true;
    gl_error failure;
    gl_fail(&failure, GL_UNAVAILABLE, "NCCL failed while %s: %s (%s)", doing,
            ncclGetErrorString(result), ncclGetLastError(NULL));
    gl_cuda_fail(self->cuda, &failure);
    return false;
}

static void start(gl_links *links, gl_channel channel, gl_stream stream,
                  const gl_transfer *transfers, size_t count) {
    nccl_links *self = (nccl_links *)links;
    gl_cuda *cuda = self->cuda;
    cudaStream_t link_stream = cuda->streams[GL_STREAM_LINK];
    if (count == 0 || !gl_cuda_ready(cuda, stream))
        return;
    cuda->device.order(&cuda->device, stream, GL_STREAM_LINK);
    check(self, ncclGroupStart(), "starting an exchange");
    for (const gl_transfer *t = transfers; t < transfers + count; t++) {
        if (t->bytes == 0)
            continue;
        int peer = (int)t->peer;
        check(self,
              t->send ? ncclSend(t->data, t->bytes, ncclUint8, peer, self->comm, link_stream)
                      : ncclRecv(t->data, t->bytes, ncclUint8, peer, self->comm, link_stream),
              "queuing a transfer");
    }
    check(self, ncclGroupEnd(), "starting an exchange");
    self->stage_peer[channel] = transfers[0].peer;
    self->open[channel] = gl_cuda_check(cuda, cudaEventRecord(self->done[channel], link_stream),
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

/* An exchange among lanes may be inside a graph, where its event cannot be queried. So the other
 * lanes are named unless the worker is still receiving from the stage before. */
static void name_awaited_peers(const nccl_links *self, char *text, size_t size) {
    uint32_t lanes = self->options.lanes;
    uint32_t first_lane = self->options.rank / lanes * lanes;
    bool receiving = cudaEventQuery(self->done[GL_FROM_STAGE]) == cudaErrorNotReady;
    bool sending = cudaEventQuery(self->done[GL_TO_STAGE]) == cudaErrorNotReady;
    size_t length = 0;
    for (uint32_t peer = 0; peer < self->options.workers && length < size; peer++)
        if ((receiving && peer == self->stage_peer[GL_FROM_STAGE]) ||
            (sending && peer == self->stage_peer[GL_TO_STAGE]) ||
            (!receiving && peer != self->options.rank && peer - first_lane < lanes))
            length += (size_t)snprintf(text + length, size - length, "%sworker %u",
                                       length ? " or " : "", peer);
    if (length == 0)
        snprintf(text, size, "its own GPU");
}

static void abort_communicator(void *context) {
    nccl_links *self = context;
    /* An abort does not return while a graph holds one of the communicator's transfers. */
    gl_cuda_destroy_graphs(self->cuda);
    ncclCommAbort(self->comm);
    self->comm = NULL;
}

static void abort_links(nccl_links *self) {
    if (!self->cuda->abandoned && self->comm)
        gl_cuda_run_within(self->cuda, gl_cuda_closing_seconds(self->cuda), abort_communicator,
                           self);
}

static void check_peers(nccl_links *self, double waited) {
    ncclResult_t state = ncclSuccess;
    check(self, ncclCommGetAsyncError(self->comm, &state), "asking for its state");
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
    if (self->options.workers == 1)
        return device->finish(device, stream, err);
    double began = gl_seconds();
    bool idle = false;
    while (device->poll(device, stream, &idle, err) == GL_OK) {
        if (idle)
            return GL_OK;
        double waited = gl_seconds() - began;
        if (self->comm)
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
 * each worker exchanges one byte with its neighbours now, in the order of a step. */
static void warm_up_links(nccl_links *self) {
    uint32_t rank = self->options.rank;
    uint32_t lanes = self->options.lanes;
    char *bytes = self->warm_up_bytes;
    gl_transfer *transfers = gl_alloc(2 * (size_t)lanes, sizeof *transfers);
    size_t count = 0;
    for (uint32_t peer = rank / lanes * lanes; peer < (rank / lanes + 1) * lanes; peer++)
        if (peer != rank) {
            transfers[count++] = (gl_transfer){peer, true, bytes + rank % lanes, 1};
            transfers[count++] = (gl_transfer){peer, false, bytes + peer % lanes, 1};
        }
    gl_links *links = &self->links;
    if (rank >= lanes)
        start(links, GL_FROM_STAGE, GL_STREAM_MAIN, &(gl_transfer){rank - lanes, false, bytes, 1},
              1);
    start(links, GL_AMONG_LANES, GL_STREAM_MAIN, transfers, count);
    if (rank + lanes < self->options.workers)
        start(links, GL_TO_STAGE, GL_STREAM_MAIN, &(gl_transfer){rank + lanes, true, bytes, 1}, 1);
    free(transfers);
    for (int channel = 0; channel < GL_CHANNEL_COUNT; channel++)
        join(links, (gl_channel)channel, GL_STREAM_MAIN);
}

/* Both calls block until the peers have made theirs. A non-blocking communicator would allow a
 * deadline too, but would let NCCL hand every later transfer to a thread. */
static void init_communicator(void *context) {
    nccl_links *self = context;
    const gl_links_options *options = &self->options;
    if (check(self,
              ncclCommInitRank(&self->comm, (int)options->workers, self->id, (int)options->rank),
              "connecting the workers"))
        warm_up_links(self);
}

static gl_status connect_workers(nccl_links *self, gl_error *err) {
    const gl_links_options *options = &self->options;
    if (self->cuda->sharers > 1) {
        /* NCCL refuses two ranks on one GPU unless it takes them for different hosts. */
        char host[48];
        snprintf(host, sizeof host, "gramline-%u-%ld", options->rank, (long)getpid());
        setenv("NCCL_HOSTID", host, 1);
    }
    self->warm_up_bytes = gl_cuda_scratch(self->cuda, options->lanes, 1);
    if (options->rank == 0)
        check(self, ncclGetUniqueId(&self->id), "starting");
    GL_TRY(gl_cuda_status(self->cuda, err));
    GL_TRY(options->broadcast(options->context, &self->id, sizeof self->id, err));
    if (!gl_cuda_run_within(self->cuda, options->timeout_seconds, init_communicator, self))
        return gl_fail(err, GL_UNAVAILABLE,
                       "NCCL has not connected the workers in %g s; NCCL_DEBUG=INFO shows which "
                       "interface it tries, and NCCL_SOCKET_IFNAME names another",
                       options->timeout_seconds);
    return finish(&self->links, GL_STREAM_MAIN, err);
}

gl_status gl_nccl_links_open(const gl_links_options *options, gl_links **out, gl_error *err) {
    nccl_links *self = gl_alloc(1, sizeof *self);
    self->links = (gl_links){.start = start, .join = join, .finish = finish, .close = close_links};
    self->options = *options;
    self->cuda = gl_cuda_of(options->device);
    self->cuda->timeout_seconds = options->timeout_seconds;
    for (int channel = 0; channel < GL_CHANNEL_COUNT; channel++)
        gl_cuda_check(self->cuda,
                      cudaEventCreateWithFlags(&self->done[channel], cudaEventDisableTiming),
                      "making an event");
    gl_status status = gl_cuda_status(self->cuda, err);
    if (status == GL_OK && options->workers > 1)
        status = connect_workers(self, err);
    *out = status == GL_OK ? &self->links : NULL;
    if (status != GL_OK)
        close_links(&self->links);
    return status;
}
