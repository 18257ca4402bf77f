#include "parallel/transport/mpi_links.h"

#include <stdlib.h>

#include "base/memory.h"
#include "kernels/backends.h"
#include "parallel/transport/mpi_progress.h"

/* Links for a CPU. `start` posts a nonblocking MPI send or receive for each transfer, and `join`
 * polls until all are done; the device runs its work at once, so there is no stream to order. MPI
 * moves data only while it is called. An expert exchange is joined within its layer, but the send
 * to the next stage stays open while the next step computes, so a progress thread calls MPI for
 * that one. */
typedef struct {
    gl_links base;
    gl_device *device;
    double timeout_seconds;
    gl_exchange *channels[GL_CHANNEL_COUNT];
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
    free(links);
}

static gl_links *open_mpi_links(gl_job *job, gl_device *device, double timeout_seconds) {
    mpi_links *links = gl_alloc(1, sizeof *links);
    links->base = (gl_links){.start = start, .join = join, .finish = finish, .close = close_links};
    links->device = device;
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
} broadcaster;

static gl_status broadcast(void *context, void *data, size_t bytes, gl_error *err) {
    const broadcaster *from = context;
    gl_worker_place place = gl_job_place(from->job);
    gl_exchange *exchange = gl_exchange_create(from->job, GL_TRAFFIC_START_UP);
    gl_status status = GL_OK;
    if (place.rank > 0)
        status = gl_exchange_add(exchange, (gl_transfer){0, false, data, bytes}, err);
    for (uint32_t peer = 1; place.rank == 0 && peer < place.workers && status == GL_OK; peer++)
        status = gl_exchange_add(exchange, (gl_transfer){peer, true, data, bytes}, err);
    if (status == GL_OK)
        status = gl_exchange_wait(exchange, from->timeout_seconds, err);
    gl_exchange_destroy(exchange);
    return status;
}

gl_status gl_links_open(gl_job *job, gl_device *device, uint32_t lanes, double timeout_seconds,
                        gl_links **out, gl_error *err) {
    if (device->kind != GL_DEVICE_CUDA) {
        *out = open_mpi_links(job, device, timeout_seconds);
        return GL_OK;
    }
    void *open_nccl = NULL;
    GL_TRY(gl_cuda_module_symbol("gl_nccl_links_open", &open_nccl, err));
    gl_worker_place place = gl_job_place(job);
    gl_links_options options = {.device = device,
                                .rank = place.rank,
                                .workers = place.workers,
                                .lanes = lanes,
                                .timeout_seconds = timeout_seconds,
                                .broadcast = broadcast,
                                .context = &(broadcaster){job, timeout_seconds}};
    return ((gl_open_links_fn *)open_nccl)(&options, out, err);
}
