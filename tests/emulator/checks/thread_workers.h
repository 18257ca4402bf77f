/* thread_workers.h: a grid of workers that are threads, each with an emulated GPU and its links. */
#ifndef GL_EMU_THREAD_WORKERS_H
#define GL_EMU_THREAD_WORKERS_H
#include <pthread.h>

#include "parallel/transport/links.h"

enum { MOST_WORKERS = 8, PATIENT_SECONDS = 120 };

typedef struct thread_grid thread_grid;

typedef struct {
    thread_grid *all;
    uint32_t rank;
    gl_device *device;
    gl_links *links; /* NULL if they did not open */
    gl_error error;
    gl_store_reach reach;
    char choice[sizeof((gl_links *)0)->choice];
} thread_worker;

struct thread_grid {
    gl_grid grid;
    gl_dtype dtype;
    uint32_t host_workers;        /* 0 puts all on one host; GRAMLINE_EMU_HOST_GPUS must agree */
    double seconds[MOST_WORKERS]; /* each worker's time-out; 0 is PATIENT_SECONDS */
    uint32_t present;             /* how many of the workers start; 0 is all */
    /* This runs once all have opened their links or failed to, on those that have them. None closes
     * its links until it has ended on all. */
    gl_status (*body)(thread_worker *, gl_error *);
    const void *context;

    thread_worker workers[MOST_WORKERS];
    pthread_barrier_t together;
    const char *_Atomic offers[MOST_WORKERS][MOST_WORKERS]; /* by sender and receiver */
};

void run_thread_workers(thread_grid *);

#endif
