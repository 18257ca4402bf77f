#include "parallel/transport/mpi_links.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "kernels/backends.h"
#include "parallel/transport/mpi_progress.h"

/* After a longer wait, waking late costs little of it. */
static const double LONGEST_SPIN_SECONDS = 5e-3;

/* Links for a CPU. `start` posts a nonblocking MPI send or receive for each transfer, and `join`
 * polls until all are done; the device runs its work at once, so there is no stream to order. MPI
 * moves data only while it is called. An expert exchange is joined within its layer, but the send
 * to the next stage stays open while the next step computes, so a progress thread calls MPI for
 * that one. */
typedef struct {
    gl_links base;
    gl_device *device;
    gl_grid grid;
    gl_worker_place place;
    double timeout_seconds;
    double gather_seconds, cpu_seconds_at_last_gather;
    gl_exchange *channels[GL_CHANNEL_COUNT], *gathers;
    gl_mpi_progress *progress; /* of GL_TO_STAGE, which stays open while the next step computes */
    gl_error failure;          /* the first */
} mpi_links;

static void start(gl_links *base, gl_channel channel, gl_stream stream,
                  const gl_transfer *transfers, size_t count) {
    mpi_links *links = (mpi_links *)base;
    /* After a failure of the device, what it would send is not worth receiving. */
    if (links->failure.status == GL_OK)
        links->device->finish(links->device, stream, &links->failure);
    for (size_t i = 0; i < count && links->failure.status == GL_OK; i++)
        gl_exchange_add(links->channels[channel], transfers[i], &links->failure);
    if (channel == GL_TO_STAGE && links->failure.status == GL_OK)
        gl_mpi_progress_start(links->progress, &links->failure);
}

static void join(gl_links *base, gl_channel channel, gl_stream stream) {
    (void)stream;
    mpi_links *links = (mpi_links *)base;
    if (channel == GL_TO_STAGE && links->failure.status == GL_OK)
        gl_mpi_progress_stop(links->progress, &links->failure);
    if (links->failure.status == GL_OK)
        gl_exchange_wait(links->channels[channel], links->timeout_seconds, &links->failure);
}

static double thread_cpu_seconds(void) {
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return (double)used.tv_sec + 1e-9 * (double)used.tv_nsec;
}

static gl_status gather_parts(mpi_links *links, const gl_all_gather *op, gl_error *err) {
    uint32_t size = links->grid.tp_size, own = links->place.rank % size;
    size_t stride = op->starts[size], width = op->starts[own + 1] - op->starts[own];
    char *whole = op->whole;
    for (uint32_t distance = 1; distance < size; distance++) {
        uint32_t part = (own + distance) % size, peer = links->place.rank - own + part;
        gl_transfer in = {peer, false, whole + op->starts[part],
                          op->starts[part + 1] - op->starts[part]};
        gl_transfer out = {peer, true, (void *)op->own, width};
        GL_TRY(gl_exchange_add_rows(links->gathers, in, op->rows, stride, err));
        GL_TRY(gl_exchange_add_rows(links->gathers, out, op->rows, op->own_stride, err));
    }
    char *to = whole + op->starts[own];
    for (size_t row = 0; width > 0 && op->own != to && row < op->rows; row++)
        memcpy(to + row * stride, (const char *)op->own + row * op->own_stride, width);
    /* The peers have had the same work since the last gather, so they are seldom later than that
     * work is long. Spinning no longer than that at most doubles what this thread uses. */
    double worked = thread_cpu_seconds() - links->cpu_seconds_at_last_gather;
    if (!links->place.crowded)
        gl_exchange_set_spin(links->gathers, GL_MIN(worked, LONGEST_SPIN_SECONDS));
    return gl_exchange_wait(links->gathers, links->timeout_seconds, err);
}

static void all_gather(gl_links *base, gl_stream stream, const gl_all_gather *op) {
    mpi_links *links = (mpi_links *)base;
    if (op->rows == 0 || links->failure.status != GL_OK ||
        links->device->finish(links->device, stream, &links->failure) != GL_OK)
        return;
    double began = gl_seconds();
    gather_parts(links, op, &links->failure);
    links->gather_seconds += gl_seconds() - began;
    links->cpu_seconds_at_last_gather = thread_cpu_seconds();
}

static double gather_seconds(gl_links *base) {
    return ((mpi_links *)base)->gather_seconds;
}

static gl_status finish(gl_links *base, gl_stream stream, gl_error *err) {
    mpi_links *links = (mpi_links *)base;
    if (links->failure.status == GL_OK)
        return links->device->finish(links->device, stream, err);
    *err = links->failure;
    return err->status;
}

static void close_links(gl_links *base) {
    mpi_links *links = (mpi_links *)base;
    gl_mpi_progress_destroy(links->progress);
    for (size_t i = 0; i < GL_CHANNEL_COUNT; i++)
        gl_exchange_destroy(links->channels[i]);
    gl_exchange_destroy(links->gathers);
    free(links);
}

static gl_links *open_mpi_links(gl_job *job, gl_device *device, gl_grid grid,
                                double timeout_seconds) {
    mpi_links *links = gl_alloc(1, sizeof *links);
    links->base = (gl_links){.start = start,
                             .join = join,
                             .all_gather = all_gather,
                             .gather_seconds = gather_seconds,
                             .finish = finish,
                             .close = close_links};
    links->device = device;
    links->grid = grid;
    links->place = gl_job_place(job);
    links->gathers = gl_exchange_create(job, GL_TRAFFIC_GATHERS);
    links->timeout_seconds = timeout_seconds;
    for (size_t i = 0; i < GL_CHANNEL_COUNT; i++)
        links->channels[i] =
            gl_exchange_create(job, i == GL_AMONG_LANES ? GL_TRAFFIC_LANES : GL_TRAFFIC_STAGES);
    links->progress = gl_mpi_progress_create(links->channels[GL_TO_STAGE]);
    return &links->base;
}

typedef struct {
    gl_job *job;
    double timeout_seconds;
} sharer;

static gl_status share(void *context, gl_ranks workers, void *all, size_t bytes, gl_error *err) {
    const sharer *from = context;
    uint32_t own = (gl_job_place(from->job).rank - workers.first) / workers.stride;
    gl_exchange *exchange = gl_exchange_create(from->job, GL_TRAFFIC_START_UP);
    gl_status status = GL_OK;
    for (uint32_t i = 0; i < 2 * workers.count && status == GL_OK; i++) {
        uint32_t member = i / 2, peer = workers.first + member * workers.stride;
        bool send = i % 2;
        char *entry = (char *)all + (send ? own : member) * bytes;
        if (member != own)
            status = gl_exchange_add(exchange, (gl_transfer){peer, send, entry, bytes}, err);
    }
    if (status == GL_OK)
        status = gl_exchange_wait(exchange, from->timeout_seconds, err);
    gl_exchange_destroy(exchange);
    return status;
}

gl_status gl_links_open(gl_job *job, gl_device *device, gl_grid grid, bool experts,
                        double timeout_seconds, gl_links **out, gl_error *err) {
    if (device->kind != GL_DEVICE_CUDA) {
        *out = open_mpi_links(job, device, grid, timeout_seconds);
        return GL_OK;
    }
    void *open_nccl = NULL;
    GL_TRY(gl_cuda_module_symbol("gl_nccl_links_open", &open_nccl, err));
    gl_links_options options = {.device = device,
                                .rank = gl_job_place(job).rank,
                                .grid = grid,
                                .experts = experts,
                                .hosts = gl_job_hosts(job),
                                .timeout_seconds = timeout_seconds,
                                .share = share,
                                .context = &(sharer){job, timeout_seconds}};
    GL_TRY(((gl_open_links_fn *)open_nccl)(&options, out, err));
    if (*(*out)->choice)
        gl_log("%s", (*out)->choice);
    return GL_OK;
}
