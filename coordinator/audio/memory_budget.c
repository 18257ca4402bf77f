#include "coordinator/audio/memory_budget.h"

#include "base/clock.h"
#include "base/host/free_memory.h"
#include "base/memory.h"

enum { LEAST_LIMIT = 64 << 20 };
static const double WAIT_SECONDS = 0.05;

static struct {
    pthread_mutex_t lock;
    pthread_cond_t released;
    size_t limit, claimed, completed; /* the last is a part of `claimed` */
    const gl_claim *overdrawn;        /* the one claim that may grow past the limit, or NULL */
} all = {.lock = PTHREAD_MUTEX_INITIALIZER, .released = PTHREAD_COND_INITIALIZER};

void gl_memory_budget_set_limit(size_t bytes) {
    pthread_mutex_lock(&all.lock);
    all.limit = bytes;
    pthread_mutex_unlock(&all.lock);
}

static void resize(gl_claim *claim, size_t bytes) {
    all.claimed = all.claimed - claim->bytes + bytes;
    claim->bytes = bytes;
}

/* If growing claims fill the limit among them, nothing would ever be released. So one goes on. */
static bool may_grow(const gl_claim *claim) {
    if (all.claimed > all.limit && all.completed == 0 && !all.overdrawn)
        all.overdrawn = claim;
    return all.claimed <= all.limit || all.overdrawn == claim;
}

void gl_wait_briefly(pthread_cond_t *condition, pthread_mutex_t *lock) {
    struct timespec until = gl_timespec(gl_seconds() + WAIT_SECONDS);
    pthread_cond_clockwait(condition, lock, CLOCK_MONOTONIC, &until);
}

bool gl_claim_grow(gl_claim *claim, size_t bytes) {
    pthread_mutex_lock(&all.lock);
    if (all.limit == 0) {
        uint64_t quarter = gl_host_free_bytes() / 4;
        all.limit = GL_MAX(quarter, LEAST_LIMIT);
    }
    resize(claim, bytes);
    bool granted = may_grow(claim);
    if (!granted)
        gl_wait_briefly(&all.released, &all.lock);
    pthread_mutex_unlock(&all.lock);
    return granted;
}

static void stop_growing(const gl_claim *claim) {
    if (all.overdrawn == claim)
        all.overdrawn = NULL;
}

void gl_claim_complete(gl_claim *claim, size_t bytes) {
    pthread_mutex_lock(&all.lock);
    resize(claim, bytes);
    stop_growing(claim);
    claim->is_complete = true;
    all.completed += bytes;
    pthread_mutex_unlock(&all.lock);
}

void gl_claim_release(gl_claim *claim) {
    pthread_mutex_lock(&all.lock);
    all.completed -= claim->is_complete ? claim->bytes : 0;
    resize(claim, 0);
    stop_growing(claim);
    claim->is_complete = false;
    pthread_cond_broadcast(&all.released);
    pthread_mutex_unlock(&all.lock);
}
