/* A blocking MPI call spins, which starves the ranks that share its core. So all calls here are
 * nonblocking, and workers are an offset in the world rather than a split of it. */
#include "parallel/transport/mpi_job.h"

#include <glob.h>
#include <inttypes.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/host/cores.h"
#include "base/host/watchdog.h"
#include "base/memory.h"
#include "parallel/transport/mpi_internal.h"

static const double SHORTEST_PAUSE = 20e-6, LONGEST_PAUSE = 500e-6;

struct gl_job {
    uint64_t seconds; /* that a collective call may take */
    int rank, size;
    struct gl_mpi_peers peers;
    gl_worker_place place;
    uint32_t *hosts;
    bool spans_hosts;
};

double gl_poll_pause(double waited_seconds) {
    return fmin(fmax(waited_seconds / 16, SHORTEST_PAUSE), LONGEST_PAUSE);
}

static uint64_t number_in(const char *variable, uint64_t otherwise) {
    const char *text = getenv(variable);
    return text ? strtoull(text, NULL, 10) : otherwise;
}

bool gl_job_launched(void) {
    return getenv("OMPI_COMM_WORLD_SIZE") || getenv("PMIX_RANK") || getenv("PMI_RANK");
}

uint32_t gl_job_promised_rank(void) {
    return (uint32_t)number_in("OMPI_COMM_WORLD_RANK", 0);
}

uint32_t gl_job_number(void) {
    return (uint32_t)number_in("PMIX_NAMESPACE", 0);
}

void gl_job_sweep(uint32_t number) {
    char pattern[64];
    snprintf(pattern, sizeof pattern, "/dev/shm/vader_segment.*.%u.%x.*", geteuid(), number);
    glob_t found;
    if (number == 0 || glob(pattern, GLOB_NOSORT, NULL, &found) != 0)
        return;
    for (size_t i = 0; i < found.gl_pathc; i++)
        unlink(found.gl_pathv[i]);
    globfree(&found);
}

#ifdef __SANITIZE_ADDRESS__
/* Open MPI leaks from modules that it has unloaded, which no suppression can name. The coordinator
 * and a lone worker use no MPI when started by hand, so they are still checked. */
int __lsan_is_turned_off(void) {
    int started = 0;
    MPI_Initialized(&started);
    return started;
}
#endif

/* MPI's TCP transport and NCCL would listen on the network even where every peer is on this host.
 * The user's own settings win. */
static void keep_to_loopback_on_one_host(void) {
    uint64_t size = number_in("OMPI_COMM_WORLD_SIZE", 0);
    if (size ? size != number_in("OMPI_COMM_WORLD_LOCAL_SIZE", 0)
             : number_in("SLURM_STEP_NUM_NODES", 0) != 1)
        return;
    setenv("OMPI_MCA_pml", "ob1", 0);
    setenv("OMPI_MCA_btl", "self,vader", 0);
    setenv("NCCL_SOCKET_IFNAME", "lo", 0);
}

/* Open MPI maps a sparse file for each process, so a lack of room would come later, as SIGBUS. */
static gl_status check_shared_memory(gl_error *err) {
    const char *folder = getenv("OMPI_MCA_btl_vader_backing_directory");
    folder = folder ? folder : "/dev/shm";
    uint64_t processes = number_in("OMPI_COMM_WORLD_LOCAL_SIZE", 1);
    uint64_t needed = processes * number_in("OMPI_MCA_btl_vader_segment_size", 4 << 20);
    struct statvfs about;
    if (processes < 2 || access(folder, W_OK) != 0 || statvfs(folder, &about) != 0 ||
        about.f_blocks == 0 || about.f_bavail * about.f_frsize >= needed)
        return GL_OK;
    return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                   "%s is too full: it has %.1f MiB free, and MPI needs %.0f for %" PRIu64
                   " processes; make room there, or give a container a larger --shm-size",
                   folder, (double)(about.f_bavail * about.f_frsize) / 0x1p20,
                   (double)needed / 0x1p20, processes);
}

gl_status gl_job_start(uint64_t seconds, gl_job **out, gl_error *err) {
    *out = NULL;
    GL_TRY(check_shared_memory(err));
    keep_to_loopback_on_one_host();
    /* Our waits sleep instead of yielding, and their sleeps are short. */
    setenv("OMPI_MCA_mpi_yield_when_idle", "0", 0);
    prctl(PR_SET_TIMERSLACK, 1000);
    int provided = 0, rank = 0, size = 0;
    gl_watchdog *watchdog = gl_watchdog_start(seconds, "MPI_Init, which waits for every process,");
    int code = MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
    gl_watchdog_stop(watchdog);
    GL_TRY(gl_mpi_check(code, "MPI_Init_thread", err));
    if (provided < MPI_THREAD_MULTIPLE)
        return gl_fail(err, GL_FAILED_PRECONDITION, "this MPI lacks MPI_THREAD_MULTIPLE");
    GL_TRY_MPI(MPI_Comm_set_errhandler, MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    GL_TRY_MPI(MPI_Comm_rank, MPI_COMM_WORLD, &rank);
    GL_TRY_MPI(MPI_Comm_size, MPI_COMM_WORLD, &size);
    gl_job job = {.rank = rank, .size = size, .peers.tables = MPI_COMM_NULL, .seconds = seconds};
    *out = gl_duplicate(&job, 1, sizeof job);
    return GL_OK;
}

uint32_t gl_job_rank(const gl_job *job) {
    return (uint32_t)job->rank;
}

uint32_t gl_job_size(const gl_job *job) {
    return (uint32_t)job->size;
}

static gl_status await(MPI_Request *request, double seconds, gl_error *err) {
    for (double start = gl_seconds();; gl_sleep(gl_poll_pause(gl_seconds() - start))) {
        int done = 0;
        GL_TRY_MPI(MPI_Test, request, &done, MPI_STATUS_IGNORE);
        if (done)
            return GL_OK;
        if (gl_seconds() - start > seconds)
            return gl_fail(err, GL_DEADLINE_EXCEEDED,
                           "another process of the MPI job has not answered for %.0f s", seconds);
    }
}

gl_status gl_job_broadcast(gl_job *job, void *data, size_t bytes, gl_error *err) {
    if (job->size == 1)
        return GL_OK;
    MPI_Request request;
    GL_TRY_MPI(MPI_Ibcast, data, (int)bytes, MPI_BYTE, 0, MPI_COMM_WORLD, &request);
    return await(&request, job->rank == 0 ? (double)job->seconds : INFINITY, err);
}

typedef struct {
    char host[MPI_MAX_PROCESSOR_NAME];
    cpu_set_t cores;
} location;

static gl_status gather_locations(const gl_job *job, location *all, gl_error *err) {
    location *own = &all[job->rank];
    int length = 0;
    GL_TRY_MPI(MPI_Get_processor_name, own->host, &length);
    if (sched_getaffinity(0, sizeof own->cores, &own->cores) != 0)
        memset(&own->cores, 0xFF, sizeof own->cores);
    MPI_Request request;
    GL_TRY_MPI(MPI_Iallgather, MPI_IN_PLACE, 0, MPI_BYTE, all, sizeof *all, MPI_BYTE,
               MPI_COMM_WORLD, &request);
    return await(&request, (double)job->seconds, err);
}

static gl_worker_place find_place(const gl_job *job, const location *all) {
    const location *own = &all[job->rank];
    gl_worker_place place = {.rank = (uint32_t)(job->rank - job->peers.first_worker),
                             .workers = (uint32_t)(job->size - job->peers.first_worker)};
    for (int rank = job->peers.first_worker; rank < job->size; rank++) {
        if (strcmp(all[rank].host, own->host) != 0)
            continue;
        cpu_set_t common;
        CPU_AND(&common, &all[rank].cores, &own->cores);
        place.host_rank += rank < job->rank;
        place.host_workers++;
        place.core_rank += rank < job->rank && CPU_COUNT(&common) > 0;
        place.core_sharers += CPU_COUNT(&common) > 0;
    }
    place.crowded = place.core_sharers > gl_host_cores();
    return place;
}

static uint32_t *find_hosts(const location *workers, uint32_t count) {
    uint32_t *hosts = gl_alloc(count, sizeof *hosts);
    for (uint32_t rank = 0; rank < count; rank++)
        while (strcmp(workers[hosts[rank]].host, workers[rank].host) != 0)
            hosts[rank]++;
    return hosts;
}

gl_status gl_job_form_workers(gl_job *job, bool rank_0_coordinates, gl_worker_place *place,
                              gl_error *err) {
    job->peers.first_worker = rank_0_coordinates;
    location *all = gl_alloc((size_t)job->size, sizeof *all);
    gl_status status = gather_locations(job, all, err);
    if (status == GL_OK && job->rank >= job->peers.first_worker) {
        *place = job->place = find_place(job, all);
        job->hosts = find_hosts(all + job->peers.first_worker, place->workers);
    }
    for (int rank = 1; rank < job->size; rank++)
        job->spans_hosts |= strcmp(all[rank].host, all[0].host) != 0;
    free(all);
    GL_TRY(status);
    MPI_Request request;
    GL_TRY_MPI(MPI_Comm_idup, MPI_COMM_WORLD, &job->peers.tables, &request);
    return await(&request, (double)job->seconds, err);
}

const struct gl_mpi_peers *gl_job_peers(const gl_job *job) {
    return &job->peers;
}

const uint32_t *gl_job_hosts(const gl_job *job) {
    static const uint32_t alone = 0;
    return job ? job->hosts : &alone;
}

bool gl_job_spans_hosts(const gl_job *job) {
    return job->spans_hosts;
}

gl_worker_place gl_job_place(const gl_job *job) {
    return job ? job->place : (gl_worker_place){.workers = 1, .host_workers = 1, .core_sharers = 1};
}

void gl_job_abort(gl_job *job, int exit_status) {
    if (job) {
        gl_watchdog_start(job->seconds, "MPI_Abort");
        MPI_Abort(MPI_COMM_WORLD, exit_status);
    }
    _exit(exit_status);
}

void gl_job_finish(gl_job *job) {
    if (!job)
        return;
    gl_watchdog *watchdog =
        gl_watchdog_start(job->seconds, "MPI_Finalize, which waits for every process,");
    if (job->peers.tables != MPI_COMM_NULL)
        MPI_Comm_free(&job->peers.tables);
    MPI_Finalize();
    gl_watchdog_stop(watchdog);
    free(job->hosts);
    free(job);
}
