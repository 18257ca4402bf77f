#include "tests/emulator/checks/thread_workers.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "kernels/backends.h"

static gl_status share(void *context, gl_ranks workers, void *all, size_t bytes, gl_error *err) {
    (void)err;
    thread_worker *self = context;
    thread_grid *grid = self->all;
    uint32_t own = (self->rank - workers.first) / workers.stride;
    char *entries = all;
    if (grid->present)
        return GL_OK;
    for (uint32_t i = 0; i < workers.count; i++)
        grid->offers[self->rank][workers.first + i * workers.stride] = entries + own * bytes;
    for (uint32_t i = 0; i < workers.count; i++) {
        uint32_t peer = workers.first + i * workers.stride;
        while (!grid->offers[peer][self->rank])
            gl_sleep(200e-6);
        memmove(entries + i * bytes, grid->offers[peer][self->rank], bytes);
        grid->offers[peer][self->rank] = NULL;
    }
    for (uint32_t i = 0; i < workers.count; i++)
        while (grid->offers[self->rank][workers.first + i * workers.stride])
            gl_sleep(200e-6);
    return GL_OK;
}

static gl_status open_worker(thread_worker *self, const uint32_t *hosts, gl_error *err) {
    const thread_grid *all = self->all;
    gl_device_options gpu = {.kind = GL_DEVICE_CUDA,
                             .dtype = all->dtype,
                             .host_rank = self->rank,
                             .host_workers = gl_grid_workers(all->grid)};
    GL_TRY(gl_device_open(&gpu, &self->device, err));
    void *open_links = NULL;
    GL_TRY(gl_cuda_module_symbol("gl_nccl_links_open", &open_links, err));
    double seconds = all->seconds[self->rank];
    gl_links_options options = {.device = self->device,
                                .rank = self->rank,
                                .grid = all->grid,
                                .experts = true,
                                .hosts = hosts,
                                .timeout_seconds = seconds > 0 ? seconds : PATIENT_SECONDS,
                                .share = share,
                                .context = self};
    GL_TRY(((gl_open_links_fn *)open_links)(&options, &self->links, err));
    self->reach = self->links->store_reach;
    memcpy(self->choice, self->links->choice, sizeof self->choice);
    return GL_OK;
}

static void *work(void *context) {
    thread_worker *self = context;
    thread_grid *all = self->all;
    uint32_t hosts[MOST_WORKERS] = {0};
    for (uint32_t rank = 0; all->host_workers && rank < MOST_WORKERS; rank++)
        hosts[rank] = rank - rank % all->host_workers;
    open_worker(self, hosts, &self->error);
    pthread_barrier_wait(&all->together);
    if (self->links && all->body)
        all->body(self, &self->error);
    pthread_barrier_wait(&all->together);
    if (self->links)
        self->links->close(self->links);
    if (self->device)
        self->device->close(self->device);
    return NULL;
}

void run_thread_workers(thread_grid *all) {
    uint32_t count = all->present ? all->present : gl_grid_workers(all->grid);
    pthread_barrier_init(&all->together, NULL, count);
    pthread_t threads[MOST_WORKERS];
    for (uint32_t rank = 0; rank < count; rank++) {
        all->workers[rank] = (thread_worker){.all = all, .rank = rank};
        if (pthread_create(&threads[rank], NULL, work, &all->workers[rank]) != 0)
            abort();
    }
    for (uint32_t rank = 0; rank < count; rank++)
        pthread_join(threads[rank], NULL);
    pthread_barrier_destroy(&all->together);
}
