#include "base/pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"

/* Bridges the gaps between the operations of one step, where waking a sleeper would cost more. */
static const double spin_seconds = 300e-6;
/* Most gaps are shorter than this, and a system call would be much of their length. */
static const double unyielding_seconds = 30e-6;

/* Where threads wait for a condition that another thread makes true without the lock. */
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t wake;
    atomic_uint sleepers;
} wait_queue;

typedef struct {
    gl_pool *pool;
    pthread_t handle;
} member;

struct gl_pool {
    /* The loop. It is read only while holding a task, which keeps it from being replaced. */
    gl_task_fn *run;
    void *context;
    size_t tasks;

    atomic_size_t unclaimed, unfinished;
    atomic_bool closing;
    wait_queue for_work, for_end;
    uint32_t threads;
    member members[]; /* by thread; the first stands for the caller */
};

static bool has_work(const gl_pool *pool) {
    return pool->unclaimed || pool->closing;
}

static bool has_ended(const gl_pool *pool) {
    return !pool->unfinished;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Spins, and then sleeps. It soon yields as it spins, because workers often outnumber cores. */
static void await(gl_pool *pool, wait_queue *queue, bool (*ready)(const gl_pool *)) {
    double start = gl_seconds(), waited = 0;
    while (waited < spin_seconds) {
        if (ready(pool))
            return;
        if (waited < unyielding_seconds)
            relax();
        else
            sched_yield();
        waited = gl_seconds() - start;
    }
    pthread_mutex_lock(&queue->lock);
    queue->sleepers++;
    if (!ready(pool))
        pthread_cond_wait(&queue->wake, &queue->lock);
    queue->sleepers--;
    pthread_mutex_unlock(&queue->lock);
}

static void wake_all(wait_queue *queue) {
    if (!queue->sleepers)
        return;
    pthread_mutex_lock(&queue->lock);
    pthread_cond_broadcast(&queue->wake);
    pthread_mutex_unlock(&queue->lock);
}

static void take_tasks(gl_pool *pool, uint32_t thread) {
    size_t left = pool->unclaimed;
    while (left) {
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1))
            continue;
        pool->run(pool->context, pool->tasks - left, thread);
        if (--pool->unfinished == 0)
            wake_all(&pool->for_end);
        left = pool->unclaimed;
    }
}

static void *serve(void *argument) {
    member *self = argument;
    gl_pool *pool = self->pool;
    while (!pool->closing) {
        take_tasks(pool, (uint32_t)(self - pool->members));
        await(pool, &pool->for_work, has_work);
    }
    return NULL;
}

gl_status gl_pool_create(uint32_t threads, gl_pool **out, gl_error *err) {
    *out = NULL;
    gl_pool *pool = gl_alloc(1, sizeof *pool + (size_t)threads * sizeof(member));
    pool->for_work = (wait_queue){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};
    pool->for_end = (wait_queue){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        member *next = &pool->members[pool->threads];
        next->pool = pool;
        int failure = pthread_create(&next->handle, NULL, serve, next);
        if (failure) {
            gl_pool_destroy(pool);
            return gl_fail(err, GL_RESOURCE_EXHAUSTED, "cannot start %u threads: %s", threads,
                           strerror(failure));
        }
    }
    *out = pool;
    return GL_OK;
}

uint32_t gl_pool_threads(const gl_pool *pool) {
    return pool->threads;
}

void gl_pool_run(gl_pool *pool, size_t tasks, gl_task_fn *run, void *context) {
    if (tasks == 1) {
        run(context, 0, 0);
        return;
    }
    pool->run = run;
    pool->context = context;
    pool->tasks = tasks;
    atomic_store_explicit(&pool->unfinished, tasks, memory_order_relaxed); /* published below */
    pool->unclaimed = tasks;
    wake_all(&pool->for_work);
    take_tasks(pool, 0);
    while (!has_ended(pool))
        await(pool, &pool->for_end, has_ended);
}

void gl_pool_destroy(gl_pool *pool) {
    if (!pool)
        return;
    pool->closing = true;
    wake_all(&pool->for_work);
    for (uint32_t thread = 1; thread < pool->threads; thread++)
        pthread_join(pool->members[thread].handle, NULL);
    free(pool);
}
