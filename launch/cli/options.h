/* options.h: a command's arguments, parsed and explained from one table. */
#ifndef GL_LAUNCH_CLI_OPTIONS_H
#define GL_LAUNCH_CLI_OPTIONS_H
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint32_t count;
    uint32_t items[16];
} gl_number_list;

typedef struct {
    uint32_t count;
    const char *items[64];
} gl_text_list;

/* The caller frees `items`, even if parsing fails. */
typedef struct {
    size_t count;
    const char **items;
} gl_operand_list;

/* A name that starts with "--" is an option; any other, such as "MODEL", is a required operand.
 * Exactly one of the targets is set, and keeps its value unless the argument is given. */
typedef struct {
    const char *name;
    const char *value; /* as --help shows it, such as "FILE"; for a choice, "a|b|c" */
    const char *help;
    bool required;
    bool optional;  /* of an operand */
    uint32_t least; /* of a number, or of each in a list */

    bool *flag;
    const char **text;
    gl_text_list *texts;       /* one each time that it is given */
    gl_operand_list *operands; /* all that follow the earlier operands */
    uint32_t *number;
    uint64_t *size;          /* in bytes, given as 48G or 1.5T: powers of 1024 */
    gl_number_list *numbers; /* separated by commas */
    int *choice;             /* the index among the alternatives of `value` */
} gl_option;

static inline bool gl_option_is_operand(const gl_option *option) {
    return option->name[0] != '-';
}

typedef struct {
    const char *summary; /* one or more whole sentences */
    const char *example; /* whole command lines */
    const gl_option *options;
    size_t option_count;
} gl_command;

/* Returns whether to go on. If not, it has printed the help or what is wrong, and *exit_status is
 * what to return. Takes "--name value" and "--name=value"; after "--" all are operands.
 * It adds --log-format to every command. Call it before starting threads. */
bool gl_parse_options(const gl_command *command, int argc, char **argv, int *exit_status);
/* Whether no option has changed a struct that started as zeros, with its padding. */
bool gl_flags_are_unset(const void *flags, size_t size);
/* Logs a mistake in the arguments of subcommand `name`, and returns GL_EXIT_USAGE. */
int gl_usage_error(const char *name, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
