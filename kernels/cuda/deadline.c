/* deadline.c: time limits for waits on the GPU, and for library calls that have none. */
#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "kernels/cuda/ops.h"

/* A decode step ends within the spin; a longer wait can afford to sleep between looks. */
#define SPIN_SECONDS 0.02
#define NAP_SECONDS 50e-6

void gl_cuda_pause(double waited_seconds) {
    if (waited_seconds > SPIN_SECONDS)
        gl_sleep(NAP_SECONDS);
}

bool gl_cuda_keep_waiting(gl_cuda *cuda, cudaError_t answer, double began, const char *doing) {
    if (answer != cudaErrorNotReady) {
        gl_cuda_check(cuda, answer, doing);
        return false;
    }
    double waited = gl_seconds() - began;
    if (waited > cuda->timeout_seconds) {
        gl_error failure;
        gl_fail(&failure, GL_DEADLINE_EXCEEDED, "GPU %d timed out after %g s while %s",
                cuda->ordinal, cuda->timeout_seconds, doing);
        gl_cuda_fail(cuda, &failure);
    }
    gl_cuda_pause(waited);
    return gl_cuda_status(cuda, NULL) == GL_OK;
}

typedef struct {
    int ordinal;
    void (*run)(void *);
    void *context;
} call;

static void *make_call(void *opaque) {
    call own = *(call *)opaque;
    free(opaque);
    cudaSetDevice(own.ordinal);
    own.run(own.context);
    return NULL;
}

bool gl_cuda_run_within(gl_cuda *cuda, double seconds, void (*run)(void *), void *context) {
    if (cuda->abandoned)
        return false;
    call *wanted = gl_alloc(1, sizeof *wanted);
    *wanted = (call){cuda->ordinal, run, context};
    pthread_t thread;
    if (pthread_create(&thread, NULL, make_call, wanted) != 0) {
        make_call(wanted);
        return true;
    }
    double deadline = gl_seconds() + seconds;
    struct timespec until = {(time_t)deadline, (long)((deadline - floor(deadline)) * 1e9)};
    if (pthread_clockjoin_np(thread, NULL, CLOCK_MONOTONIC, &until) == 0)
        return true;
    pthread_detach(thread);
    cuda->abandoned = true;
    return false;
}
