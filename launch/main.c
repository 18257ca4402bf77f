#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"
#include "launch/cli/exit_status.h"
#include "launch/cli/help.h"
#include "launch/commands/commands.h"
#include "launch/job/worker_process.h"

static const gl_subcommand COMMANDS[] = {
    {"serve", gl_serve_main, "serve a model over gRPC"},
    {"submit", gl_submit_main, "send a batch or one prompt to a server"},
    {"chat", gl_chat_main, "hold a conversation in the terminal"},
    {"run", gl_run_main, "run a batch with no server"},
    {"transcribe", gl_transcribe_main, "turn recordings into text or subtitles"},
    {"status", gl_status_main, "show a server's workers, queue and pages"},
    {"plan", gl_plan_main, "show whether a model fits, and what each worker would hold"},
    {"bench", gl_bench_main, "measure or predict throughput, latency and each stage's time"},
    {"synth", gl_synth_main, "write a random checkpoint of any config"},
    {"worker", gl_worker_main, NULL},
};

static int dispatch(int argc, char **argv) {
    for (size_t i = 0; i < GL_COUNT(COMMANDS); i++)
        if (strcmp(argv[0], COMMANDS[i].name) == 0)
            return COMMANDS[i].main(argc, argv);
    if (strcmp(argv[0], "--version") == 0) {
        printf("gramline %s\n", GL_VERSION);
    } else if (gl_help_wanted(argv[0]) != GL_NO_HELP) {
        gl_help_print_program(argv[0], COMMANDS, GL_COUNT(COMMANDS));
    } else {
        gl_log("unknown command '%s'; see 'gramline --help'", argv[0]);
        return GL_EXIT_USAGE;
    }
    return GL_EXIT_OK;
}

/* Or the next file or socket would take a closed stream's number, and get the log. Reading such an
 * input, or writing such an output, still fails. */
static void hold_standard_streams(void) {
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++)
        if (fcntl(stream, F_GETFD) < 0)
            open("/dev/null", stream == STDOUT_FILENO ? O_RDONLY : O_WRONLY);
}

int main(int argc, char **argv) {
    hold_standard_streams();
    if (argc < 2) {
        gl_help_list_commands(stderr, COMMANDS, GL_COUNT(COMMANDS));
        return GL_EXIT_USAGE;
    }
    int status = dispatch(argc - 1, argv + 1);
    if (status == GL_EXIT_OK && (fflush(stdout) != 0 || ferror(stdout))) {
        gl_log("cannot write to standard output: %s", strerror(errno));
        return GL_EXIT_FAILED;
    }
    return status;
}
