#include "launch/job/spawn.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "launch/cli/exit_status.h"
#include "launch/cli/options.h"

/* The build embeds preload/loopback.c here, as a shared library. */
extern const unsigned char gl_loopback_library[];
extern const size_t gl_loopback_library_size;

static const double MPIRUN_EXIT_SECONDS = 2;
/* A killed worker can take long to give back its memory, and one in a driver may never end. */
static const double REAP_SECONDS = 60;
/* mpirun exits with this plus the signal that ended a worker. */
enum { SIGNAL_STATUS = 128 };

/* A list of owned strings that ends with NULL, as exec wants. */
typedef struct {
    char **items;
    size_t count;
} string_list;

static void add_owned(string_list *list, char *word) {
    list->items = gl_resize(list->items, list->count + 2, sizeof *list->items);
    list->items[list->count++] = word;
    list->items[list->count] = NULL;
}

static void add(string_list *list, const char *word) {
    add_owned(list, gl_format("%s", word));
}

static void free_list(string_list *list) {
    for (size_t i = 0; i < list->count; i++)
        free(list->items[i]);
    free(list->items);
}

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

/* Takes `entry`, which is NAME=VALUE. */
static void set_variable(string_list *environment, char *entry) {
    for (size_t i = 0; i < environment->count; i++)
        if (strncmp(environment->items[i], entry, strcspn(entry, "=") + 1) == 0) {
            free(environment->items[i]);
            environment->items[i] = entry;
            return;
        }
    add_owned(environment, entry);
}

/* These go in the environment, where the user's own settings win. */
static void add_mpi_defaults(string_list *environment, bool other_hosts) {
    static const struct {
        const char *name, *value;
        bool one_host_only;
    } defaults[] = {
        {"OMPI_MCA_odls_base_sigkill_timeout", "0", false}, /* end a job without a pause */
        {"OMPI_MCA_orte_execute_quiet", "1", false},        /* the coordinator names the cause */
        {"PMIX_MCA_gds", "hash", false},                    /* the others take 8 MB of TMPDIR */
        {"OMPI_MCA_oob_tcp_if_include", "lo", true},
        {"OMPI_MCA_plm_rsh_agent", "false", true}, /* or it insists on an ssh that it never runs */
    };
    for (size_t i = 0; i < GL_COUNT(defaults); i++)
        if (!getenv(defaults[i].name) && !(other_hosts && defaults[i].one_host_only))
            add_owned(environment, gl_format("%s=%s", defaults[i].name, defaults[i].value));
}

static void add_mpirun(string_list *command, const string_list *environment, uint32_t workers,
                       const char *hostfile) {
    static const char *const start[] = {
        "mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n"};
    /* A login to another host passes on nothing, so these name what Gramline, the GPU's libraries
     * and the network's read. mpirun passes on its own OMPI_ variables. */
    static const char *const exported[] = {"GRAMLINE_", "CUDA_",     "CUBLAS_", "NVIDIA_TF32_",
                                           "NCCL_",     "OFI_NCCL_", "FI_",     "UCX_",
                                           "UCC_",      "PSM2_",     "PSM3_",   "HCOLL_",
                                           "MLX5_",     "RDMAV_",    "IBV_",    "LD_LIBRARY_PATH="};
    for (size_t i = 0; i < GL_COUNT(start); i++)
        add(command, start[i]);
    add_owned(command, gl_format("%u", workers));
    if (hostfile) {
        add(command, "--hostfile");
        add(command, hostfile);
    }
    for (char **entry = environment->items; *entry; entry++)
        for (size_t i = 0; i < GL_COUNT(exported); i++)
            if (starts_with(*entry, exported[i])) {
                add(command, "-x");
                add_owned(command, gl_format("%.*s", (int)strcspn(*entry, "="), *entry));
            }
}

static void add_worker(string_list *command, gl_device_flags flags) {
    const gl_option options[] = {GL_DEVICE_OPTIONS(flags)};
    add(command, "worker");
    for (size_t i = 0; i < GL_COUNT(options); i++) {
        char *argument = gl_option_as_argument(&options[i]);
        if (argument)
            add_owned(command, argument);
    }
}

typedef struct {
    string_list command, environment;
    bool is_mpirun, is_probe;
    int preloaded; /* the descriptor of a library that the child inherits, or 0 */
    sem_t done;
    pid_t pid;
    int cause; /* 0, or the errno of the fork or the exec */
} exec_plan;

/* Runs in the child of a process with threads, so it allocates nothing. */
static _Noreturn void exec_in_child(const exec_plan *plan, pid_t parent, int report) {
    /* Ctrl-C is for the coordinator, which ends things in order. mpirun gives each worker a group
     * of its own, so it is by their session that they can be found once it has died. */
    if (plan->is_mpirun)
        setsid();
    else
        setpgid(0, 0);
    if (plan->preloaded)
        fcntl(plan->preloaded, F_SETFD, 0);
    signal(SIGINT, SIG_DFL);
    signal(SIGTERM, SIG_DFL);
    signal(SIGTTOU, SIG_IGN);
    /* A lone worker may be frozen. mpirun ends by itself once a worker finds its link closed, if it
     * is awake. It gets a death signal for each of our threads, and at a second SIGTERM would skip
     * its cleaning up. */
    prctl(PR_SET_PDEATHSIG, plan->is_mpirun ? SIGCONT : SIGKILL);
    int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    dup2(nothing, STDIN_FILENO);
    dup2(plan->is_probe ? nothing : STDERR_FILENO, STDOUT_FILENO);
    if (getppid() == parent)
        execvpe(plan->command.items[0], plan->command.items, plan->environment.items);
    int cause = errno;
    _exit(write(report, &cause, sizeof cause) > 0 ? GL_EXIT_USAGE : GL_EXIT_FAILED);
}

static pid_t fork_and_exec(const exec_plan *plan, int *cause) {
    int report[2];
    *cause = pipe2(report, O_CLOEXEC) != 0 ? errno : 0;
    if (*cause)
        return 0;
    prctl(PR_SET_CHILD_SUBREAPER, 1); /* mpirun exits without waiting for workers that it kills */
    pid_t parent = getpid(), pid = fork();
    if (pid == 0)
        exec_in_child(plan, parent, report[1]);
    *cause = pid < 0 ? errno : 0;
    close(report[1]);
    if (pid > 0 && read(report[0], cause, sizeof *cause) > 0)
        waitpid(pid, NULL, 0);
    close(report[0]);
    return *cause ? 0 : pid;
}

/* A child gets its parent's death signal when the thread that forked it ends, so this one stays. */
static void *fork_and_stay(void *context) {
    exec_plan *plan = context;
    pid_t pid = plan->pid = fork_and_exec(plan, &plan->cause);
    sem_post(&plan->done);
    siginfo_t ending;
    while (pid && waitid(P_PID, (id_t)pid, &ending, WEXITED | WNOWAIT) != 0 && errno == EINTR)
        continue;
    return NULL;
}

/* Frees the plan's lists. */
static gl_status start_process(gl_child *child, exec_plan *plan, gl_error *err) {
    pthread_t thread;
    sem_init(&plan->done, 0, 0);
    int cause = pthread_create(&thread, NULL, fork_and_stay, plan);
    if (cause == 0) {
        pthread_detach(thread);
        while (sem_wait(&plan->done) != 0)
            continue;
        cause = plan->cause;
    }
    sem_destroy(&plan->done);
    child->pid = plan->pid;
    child->session = child->is_mpirun ? plan->pid : 0;
    if (plan->preloaded)
        close(plan->preloaded);
    if (cause)
        gl_fail(err, GL_UNAVAILABLE, "cannot run %s: %s%s", plan->command.items[0], strerror(cause),
                child->is_mpirun ? "; several workers need Open MPI's mpirun on PATH" : "");
    free_list(&plan->command);
    free_list(&plan->environment);
    return cause ? GL_UNAVAILABLE : GL_OK;
}

/* The path is kept, since /proc changes it when the file is replaced. */
static gl_status find_program(const char **program, gl_error *err) {
    static char path[PATH_MAX];
    *program = path;
    if (!*path && readlink("/proc/self/exe", path, sizeof path - 1) < 0)
        return gl_fail(err, GL_NOT_FOUND, "cannot find this program's file: %s", strerror(errno));
    return GL_OK;
}

static gl_status open_loopback_library(int *descriptor, gl_error *err) {
    *descriptor = memfd_create("gramline-loopback", MFD_CLOEXEC);
    if (*descriptor >= 0 && write(*descriptor, gl_loopback_library, gl_loopback_library_size) ==
                                (ssize_t)gl_loopback_library_size)
        return GL_OK;
    gl_fail(err, GL_RESOURCE_EXHAUSTED, "cannot keep mpirun to loopback: %s", strerror(errno));
    if (*descriptor >= 0)
        close(*descriptor);
    return GL_RESOURCE_EXHAUSTED;
}

/* The library is for mpirun alone, so the workers get the user's own list back. */
static void preload_in_mpirun(exec_plan *plan) {
    const char *users = getenv("LD_PRELOAD") ? getenv("LD_PRELOAD") : "";
    set_variable(&plan->environment,
                 gl_format("LD_PRELOAD=%s /proc/self/fd/%d", users, plan->preloaded));
    add(&plan->command, "-x");
    add_owned(&plan->command, gl_format("LD_PRELOAD=%s", users));
}

/* Writes the environment, and the command up to this program's arguments. */
static gl_status begin_plan(gl_child *child, uint32_t workers, const gl_hosts *hosts,
                            const char *ticket, exec_plan *plan, gl_error *err) {
    bool other_hosts = gl_hosts_reach_out(hosts);
    *child = (gl_child){.is_mpirun = workers > 1 || other_hosts};
    const char *program;
    GL_TRY(find_program(&program, err));
    if (child->is_mpirun && getenv("OMPI_UNIVERSE_SIZE"))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "mpirun started one process, and cannot run inside itself to start the "
                       "workers; give it -n %u, or run gramline without it",
                       workers + 1);
    gl_hostfile hostfile = {0};
    if (hosts->count > 0)
        GL_TRY(gl_hostfile_write(hosts, &hostfile, err));
    child->hostfile = hostfile.descriptor;
    *plan = (exec_plan){.is_mpirun = child->is_mpirun, .is_probe = !*ticket};
    if (child->is_mpirun)
        GL_TRY(gl_session_folder_make(&child->folder, err));
    if (child->is_mpirun && !other_hosts)
        GL_TRY(open_loopback_library(&plan->preloaded, err));
    for (char **entry = environ; *entry; entry++)
        add(&plan->environment, *entry);
    set_variable(&plan->environment, gl_format(GL_TICKET_VARIABLE "=%s", ticket));
    if (child->is_mpirun) {
        set_variable(&plan->environment, gl_format("TMPDIR=%s", child->folder.path));
        add_mpi_defaults(&plan->environment, other_hosts);
        add_mpirun(&plan->command, &plan->environment, workers,
                   hosts->count > 0 ? hostfile.path : NULL);
    }
    if (plan->preloaded)
        preload_in_mpirun(plan);
    add(&plan->command, program);
    return GL_OK;
}

gl_status gl_child_start(gl_child *child, uint32_t workers, const gl_hosts *hosts,
                         const gl_device_flags *flags, const gl_ticket *ticket, gl_error *err) {
    exec_plan plan = {0};
    GL_TRY(begin_plan(child, workers, hosts, ticket->text, &plan, err));
    add_worker(&plan.command, *flags);
    if (!child->is_mpirun)
        add(&plan.command, "--alone");
    return start_process(child, &plan, err);
}

gl_status gl_child_start_probe(gl_child *child, gl_host host, gl_error *err) {
    exec_plan plan = {0};
    host.gone = false;
    GL_TRY(begin_plan(child, 1, &(gl_hosts){&host, 1}, "", &plan, err));
    add(&plan.command, "--version");
    return start_process(child, &plan, err);
}

gl_status gl_child_wait(gl_child *child, double seconds, gl_error *err) {
    if (!child->pid)
        return GL_OK;
    int status = 0;
    for (double until = gl_seconds() + seconds; waitpid(child->pid, &status, WNOHANG) == 0;
         gl_sleep(0.001))
        if (gl_seconds() >= until)
            return GL_OK;
    child->pid = 0;
    const char *name = child->is_mpirun ? "mpirun" : "the worker";
    int relayed = WIFEXITED(status) && child->is_mpirun ? WEXITSTATUS(status) - SIGNAL_STATUS : 0;
    child->signal = WIFSIGNALED(status)             ? WTERMSIG(status)
                    : relayed > 0 && relayed < NSIG ? relayed
                                                    : 0;
    if (child->signal)
        return gl_fail(err, GL_UNAVAILABLE, "%s was ended by signal %d (%s)",
                       WIFSIGNALED(status) ? name : "a worker", child->signal,
                       strsignal(child->signal));
    if (WEXITSTATUS(status) != 0)
        return gl_fail(err, GL_UNAVAILABLE, "%s exited with status %d", name, WEXITSTATUS(status));
    return GL_OK;
}

/* Returns the CLD_ code of a change of state among `events`, or 0, and leaves it to be read again.
 */
static int peek_at(const gl_child *child, int events) {
    siginfo_t state = {0};
    if (child->pid)
        waitid(P_PID, (id_t)child->pid, &state, events | WNOHANG | WNOWAIT);
    return state.si_pid ? state.si_code : 0;
}

bool gl_child_is_frozen(const gl_child *child) {
    return peek_at(child, WSTOPPED) == CLD_STOPPED;
}

bool gl_child_was_killed(const gl_child *child) {
    return peek_at(child, WEXITED) == CLD_KILLED;
}

/* Returns whether `pid` was a child of this process, and has yet to end or only just has. */
static bool kill_if_child(pid_t pid) {
    pid_t ended = waitpid(pid, NULL, WNOHANG);
    if (ended == 0)
        kill(pid, SIGKILL);
    return ended >= 0;
}

/* These are its workers on this host, joined or not, and its logins to others. Each becomes our
 * child when its parent ends. Returns whether it found any. */
static bool kill_session(pid_t session) {
    bool found = false;
    DIR *processes = session ? opendir("/proc") : NULL;
    for (const struct dirent *entry; processes && (entry = readdir(processes));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        found |= pid > 0 && getsid(pid) == session && kill_if_child(pid);
    }
    if (processes)
        closedir(processes);
    return found;
}

void gl_child_kill(gl_child *child) {
    gl_error expected;
    if (child->pid && child->is_mpirun) {
        kill(child->pid, SIGTERM); /* so that it ends its workers and removes their shared memory */
        kill(child->pid, SIGCONT);
        gl_child_wait(child, MPIRUN_EXIT_SECONDS, &expected);
    }
    if (child->pid) {
        kill(child->pid, SIGKILL);
        gl_child_wait(child, REAP_SECONDS, &expected);
    }
    double until = gl_seconds() + REAP_SECONDS;
    while (kill_session(child->session) && gl_seconds() < until)
        gl_sleep(0.002);
    gl_session_folder_remove(&child->folder);
    if (child->hostfile)
        close(child->hostfile);
    *child = (gl_child){0};
}
