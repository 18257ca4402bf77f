/* exit_status.h: the subcommands, one to a file. argv[0] is the subcommand's name. */
#ifndef GL_LAUNCH_CLI_EXIT_STATUS_H
#define GL_LAUNCH_CLI_EXIT_STATUS_H

enum {
    GL_EXIT_OK = 0,
    GL_EXIT_FAILED = 1, /* some requests failed */
    GL_EXIT_USAGE = 2,  /* bad usage, or failure to start */
};

int gl_serve_main(int argc, char **argv);
int gl_submit_main(int argc, char **argv);
int gl_run_main(int argc, char **argv);
int gl_transcribe_main(int argc, char **argv);
int gl_status_main(int argc, char **argv);
int gl_plan_main(int argc, char **argv);
int gl_bench_main(int argc, char **argv);
int gl_synth_main(int argc, char **argv);
int gl_worker_main(int argc, char **argv);

#endif
