#include "launch/job/signals.h"

#include <math.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "launch/cli/exit_status.h"
#include "parallel/transport/mpi_job.h"

static const double OVERRUN_SECONDS = 15;

static atomic_bool caught, interrupted, serves, must_reload;
static sem_t arrived;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static gl_engine *signalled_engine;
static gl_server *signalled_server;
static uint32_t grace;

static void on_signal(int number) {
    if (number == SIGINT)
        interrupted = true;
    if (number == SIGHUP && serves)
        must_reload = true;
    else
        caught = true;
    sem_post(&arrived);
}

/* Call it with the lock. Returns the seconds that the engine may take. */
static double act(void) {
    if (signalled_engine && interrupted) {
        gl_engine_stop(signalled_engine);
    } else if (signalled_engine && gl_engine_get_phase(signalled_engine) < GL_ENGINE_DRAINING) {
        gl_log("draining: open requests have %u s to finish; SIGINT ends them now", grace);
        if (signalled_server)
            gl_server_drain(signalled_server);
        gl_engine_drain(signalled_engine, grace);
    }
    return interrupted ? 0 : grace;
}

static void *act_on_signals(void *unused) {
    (void)unused;
    while (!caught) {
        sem_wait(&arrived);
        pthread_mutex_lock(&lock);
        if (signalled_server && atomic_exchange(&must_reload, false))
            gl_server_reload(signalled_server);
        pthread_mutex_unlock(&lock);
    }
    for (double until = INFINITY; gl_seconds() < until;) {
        pthread_mutex_lock(&lock);
        until = fmin(until, gl_seconds() + act() + OVERRUN_SECONDS);
        pthread_mutex_unlock(&lock);
        struct timespec limit = {.tv_sec = (time_t)ceil(until)};
        sem_clockwait(&arrived, CLOCK_MONOTONIC, &limit);
    }
    gl_log("still busy %.0f s after it should have stopped; exiting anyway", OVERRUN_SECONDS);
    _exit(GL_EXIT_FAILED);
}

/* Returns whether signals have a thread to act on them. If not, one ends the process at once, and
 * the workers follow. */
static bool start_thread(void) {
    static bool started;
    pthread_t thread;
    if (!started && sem_init(&arrived, 0, 0) == 0 &&
        pthread_create(&thread, NULL, act_on_signals, NULL) == 0) {
        pthread_detach(thread);
        started = true;
    }
    return started;
}

static void catch_signal(int number) {
    sigaction(number, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESTART}, NULL);
}

void gl_signals_catch(void) {
    if (!start_thread())
        return;
    catch_signal(SIGINT);
    catch_signal(SIGTERM);
    catch_signal(SIGUSR1);
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) == 0 &&
        hangup.sa_handler != SIG_IGN) /* as nohup sets it */
        catch_signal(SIGHUP);
}

void gl_signals_direct_server(gl_server *server) {
    pthread_mutex_lock(&lock);
    signalled_server = server;
    pthread_mutex_unlock(&lock);
    serves = true;
    if (start_thread())
        catch_signal(SIGHUP);
}

bool gl_signals_caught(void) {
    return caught;
}

void gl_signals_direct(gl_engine *engine, uint32_t grace_seconds) {
    pthread_mutex_lock(&lock);
    signalled_engine = engine;
    grace = grace_seconds;
    if (caught)
        act();
    pthread_mutex_unlock(&lock);
}

/* mpirun forwards SIGUSR1, and Slurm sends every task SIGTERM some time before it kills them. A
 * service manager may send SIGHUP to every process. */
void gl_signals_leave(void) {
    signal(SIGUSR1, SIG_IGN);
    signal(SIGHUP, SIG_IGN);
    if (getenv("SLURM_STEP_ID") && gl_job_launched() && !getenv("OMPI_COMM_WORLD_SIZE"))
        signal(SIGTERM, SIG_IGN);
}
