/* kernel_table.c: runs the table of cases on one back end.
 * Cases run in child processes, so that a crash, a hang or a GPU fault costs only its own row. */
#include <getopt.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/kernels/arguments.h"
#include "tests/kernels/judge.h"

enum { MAX_JOBS = 64, NAME_BYTES = 256, MODES = 4, EXIT_NO_DEVICE = 77 };

static const char usage[] =
    "usage: kernel_table --device cpu|cuda [options] [PATTERN...]\n"
    "Checks a back end against the reference, in bf16 and f32, fast and deterministic.\n"
    "  --large      adds cases of real size, too slow for the emulated GPU\n"
    "  --jobs N     runs N cases at a time\n"
    "  --no-fork    stays in this process, for a debugger or compute-sanitizer\n"
    "  --seconds N  fails a case that takes longer (default 120)\n"
    "  --verbose    also prints passes, with their error and time\n"
    "  PATTERN      keeps cases whose name contains it, such as 'matmul*gated*bf16 fast'\n"
    "Exits with 1 if a case failed, and 77 if this host lacks the device.\n";

typedef struct {
    gl_device_kind device;
    bool large, verbose, no_fork;
    unsigned long jobs, seconds;
    char **patterns;
} settings;

/* All processes share this. */
typedef struct {
    atomic_uint next, passed, failed;
    atomic_flag announced;
    char running[MAX_JOBS][NAME_BYTES];
} progress;

static void name_case(char *name, const kernel_case *row, const gl_device_options *options) {
    size_t length = (size_t)snprintf(name, NAME_BYTES, "%s ", row->kind);
    for (const char *c = row->arguments; *c && length + 1 < NAME_BYTES; c++)
        if (*c != '.' && *c != ' ')
            name[length++] = *c;
    snprintf(name + length, NAME_BYTES - length, " %s %s",
             options->dtype == GL_BF16 ? "bf16" : "f32",
             options->deterministic ? "deterministic" : "fast");
}

/* Also ends the process if the device cannot be opened. */
static bool has_fast_mode(const settings *s, progress *shared) {
    gl_device_options options = {.kind = s->device, .threads = 1, .host_workers = 1};
    gl_device *device = NULL;
    gl_error err;
    bool opened = gl_device_open(&options, &device, &err) == GL_OK;
    if (!atomic_flag_test_and_set(&shared->announced))
        printf("device: %s\n", opened ? device->name : err.message);
    if (!opened)
        exit(err.status == GL_FAILED_PRECONDITION ? EXIT_NO_DEVICE : 1);
    bool fast = !device->deterministic;
    device->close(device);
    return fast;
}

static void work(const settings *s, progress *shared, char *name) {
    alarm((unsigned)s->seconds);
    bool fast = has_fast_mode(s, shared);
    for (size_t unit; (unit = shared->next++) < kernel_case_count * MODES;) {
        const kernel_case *row = &kernel_cases[unit / MODES];
        gl_device_options options = {.kind = s->device,
                                     .dtype = unit % MODES < 2 ? GL_BF16 : GL_F32,
                                     .deterministic = unit % 2,
                                     .host_workers = 1};
        name_case(name, row, &options);
        if ((row->flags & LARGE && !s->large) || (!options.deterministic && !fast) ||
            (row->flags & BF16_ONLY && options.dtype != GL_BF16) || !is_selected(name, s->patterns))
            continue;
        alarm((unsigned)s->seconds);
        tally verdicts = judge_case(row, name, options, s->verbose);
        shared->passed += verdicts.passed;
        shared->failed += verdicts.failed;
    }
    name[0] = '\0';
}

static pid_t start_job(const settings *s, progress *shared, size_t job) {
    shared->running[job][0] = '\0';
    pid_t child = fork();
    if (child < 0) {
        perror("fork");
        exit(2);
    }
    if (child == 0) {
        work(s, shared, shared->running[job]);
        exit(0);
    }
    return child;
}

/* Returns false if there is no device. */
static bool supervise(const settings *s, progress *shared) {
    pid_t children[MAX_JOBS] = {0};
    for (size_t job = 0; job < s->jobs; job++)
        children[job] = start_job(s, shared, job);
    bool has_device = true;
    int status = 0;
    for (pid_t ended; (ended = wait(&status)) > 0;) {
        size_t job = 0;
        while (job < s->jobs && children[job] != ended)
            job++;
        if (status == 0 || job == s->jobs)
            continue;
        if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_NO_DEVICE) {
            has_device = false;
            continue;
        }
        const char *name = shared->running[job];
        shared->failed++;
        printf("FAIL %s: %s\n", *name ? name : "outside any case",
               WIFEXITED(status)             ? "see the error above"
               : WTERMSIG(status) == SIGALRM ? "out of time"
                                             : strsignal(WTERMSIG(status)));
        if (*name)
            children[job] = start_job(s, shared, job);
    }
    return has_device;
}

static bool parse_arguments(int argc, char **argv, settings *s) {
    static const struct option options[] = {{"device", required_argument, NULL, 'd'},
                                            {"large", no_argument, NULL, 'l'},
                                            {"jobs", required_argument, NULL, 'j'},
                                            {"seconds", required_argument, NULL, 's'},
                                            {"verbose", no_argument, NULL, 'v'},
                                            {"no-fork", no_argument, NULL, 'n'},
                                            {0}};
    *s = (settings){.jobs = 1, .seconds = 120};
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        if (option == 'd')
            s->device = device_named(optarg);
        else if (option == 'l')
            s->large = true;
        else if (option == 'j')
            s->jobs = strtoul(optarg, NULL, 10);
        else if (option == 's')
            s->seconds = strtoul(optarg, NULL, 10);
        else if (option == 'v')
            s->verbose = true;
        else if (option == 'n')
            s->no_fork = true;
        else
            return false;
    }
    s->patterns = argv + optind;
    return s->device != GL_DEVICE_AUTO && s->jobs >= 1 && s->jobs <= MAX_JOBS && s->seconds > 0;
}

int main(int argc, char **argv) {
    settings s;
    if (!parse_arguments(argc, argv, &s)) {
        fputs(usage, stderr);
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    progress *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED) {
        perror("mmap");
        return 2;
    }
    if (s.no_fork)
        work(&s, shared, shared->running[0]);
    bool has_device = s.no_fork || supervise(&s, shared);
    unsigned passed = shared->passed, failed = shared->failed;
    if (!has_device || passed + failed == 0)
        puts(has_device ? "no case matches" : "the device could not be opened");
    printf("%u passed, %u failed\n", passed, failed);
    return failed ? 1 : !has_device ? EXIT_NO_DEVICE : passed ? 0 : 2;
}
