/* command.h: the table that describes a command's arguments. Parsing, --help, the manual page,
 * shell completion and a worker's command line all come from it, so a new flag is one row. */
#ifndef GL_LAUNCH_CLI_COMMAND_H
#define GL_LAUNCH_CLI_COMMAND_H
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

#endif
