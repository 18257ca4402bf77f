/* help.h: what a command's table says, as --help, as the manual page and as shell completion. */
#ifndef GL_LAUNCH_CLI_HELP_H
#define GL_LAUNCH_CLI_HELP_H
#include <stdio.h>

#include "launch/cli/command.h"

typedef enum { GL_NO_HELP, GL_HELP_TEXT, GL_HELP_MAN, GL_HELP_BASH } gl_help_form;

/* What an argument asks for: -h or --help, or the build's --help=man and --help=bash. */
gl_help_form gl_help_wanted(const char *word);
/* For man and bash, this is the command's part of the whole. */
void gl_help_print_command(gl_help_form form, const char *name, const gl_command *command);

typedef struct {
    const char *name;
    int (*main)(int argc, char **argv);
    const char *summary; /* NULL for one that users do not type */
} gl_subcommand;

void gl_help_list_commands(FILE *to, const gl_subcommand *commands, size_t count);
/* Prints the whole that `word` asks for. It runs each subcommand with `word` to get its part. */
void gl_help_print_program(const char *word, const gl_subcommand *commands, size_t count);

#endif
