/* commands.h: the commands, one to a file. argv[0] is the command's name, and each returns the exit
 * status. */
#ifndef GL_LAUNCH_COMMANDS_COMMANDS_H
#define GL_LAUNCH_COMMANDS_COMMANDS_H

int gl_serve_main(int argc, char **argv);
int gl_submit_main(int argc, char **argv);
int gl_chat_main(int argc, char **argv);
int gl_run_main(int argc, char **argv);
int gl_transcribe_main(int argc, char **argv);
int gl_status_main(int argc, char **argv);
int gl_plan_main(int argc, char **argv);
int gl_bench_main(int argc, char **argv);
int gl_synth_main(int argc, char **argv);

#endif
