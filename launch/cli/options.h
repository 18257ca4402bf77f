/* options.h: parses a command's arguments by its table, and writes them back. */
#ifndef GL_LAUNCH_CLI_OPTIONS_H
#define GL_LAUNCH_CLI_OPTIONS_H
#include "launch/cli/command.h"

/* Returns whether to go on. If not, it has printed the help or what is wrong, and *exit_status is
 * what to return. Takes "--name value" and "--name=value"; after "--" all are operands.
 * It adds --log-format to every command. Call it before starting threads. */
bool gl_parse_options(const gl_command *command, int argc, char **argv, int *exit_status);
/* Returns the argument that would give a flag, number or choice the value that it has, such as
 * "--threads=2", for the caller to free. It returns NULL for an unset flag or a number of 0. */
char *gl_option_as_argument(const gl_option *option);
/* Whether no option has changed a struct that started as zeros, with its padding. */
bool gl_flags_are_unset(const void *flags, size_t size);
/* Logs a mistake in the arguments of subcommand `name`, and returns GL_EXIT_USAGE. */
int gl_usage_error(const char *name, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
