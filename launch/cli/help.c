#include "launch/cli/help.h"

#include <stdlib.h>
#include <string.h>

#include "base/host/installed.h"
#include "base/memory.h"

enum { HELP_COLUMN = 30 };

#define SUMMARY "large language models on a grid of GPUs or CPUs"
static const char EXAMPLE[] =
    "gramline serve launch/demo/model --workers 4 --stages 2\n"
    "gramline submit --server 127.0.0.1:50051 --prompt 'Once upon a time'";

gl_help_form gl_help_wanted(const char *word) {
    if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0)
        return GL_HELP_TEXT;
    if (strcmp(word, "--help=man") == 0)
        return GL_HELP_MAN;
    return strcmp(word, "--help=bash") == 0 ? GL_HELP_BASH : GL_NO_HELP;
}

static char *usage_of(const char *name, const gl_command *command) {
    char line[512];
    int used = snprintf(line, sizeof line, "gramline %s", name);
    for (size_t i = 0; i < command->option_count && used < (int)sizeof line; i++) {
        const gl_option *option = &command->options[i];
        if (gl_option_is_operand(option))
            used += snprintf(line + used, sizeof line - (size_t)used,
                             option->optional ? " [%s]" : " %s", option->name);
        else if (option->required)
            used += snprintf(line + used, sizeof line - (size_t)used, " %s %s", option->name,
                             option->value);
    }
    return gl_format("%s [options]", line);
}

/* ---- Text. */

/* Examples name files of the source tree. An installation has them under the end of that path. */
static void print_word(FILE *to, const char *word, int length) {
    char *found = NULL;
    for (int at = 1; at < length - 1 && !found; at++)
        if (word[at] == '/') {
            char *relative = gl_format(GL_INSTALLED_DATA "%.*s", length - at, word + at);
            found = gl_find_from_program(relative);
            free(relative);
        }
    fprintf(to, "%.*s", found ? (int)strlen(found) : length, found ? found : word);
    free(found);
}

static void print_example(FILE *to, const char *text) {
    fputs("\nExample:\n  ", to);
    while (*text) {
        int length = (int)strcspn(text, " \n");
        print_word(to, text, length);
        text += length;
        if (*text)
            fputs(*text == ' ' ? " " : "\n  ", to);
        text += strspn(text, " \n");
    }
    fputc('\n', to);
}

static void command_as_text(const char *usage, const gl_command *command) {
    printf("Usage: %s\n\n%s\n\n", usage, command->summary);
    for (size_t i = 0; i < command->option_count; i++) {
        const gl_option *option = &command->options[i];
        int width = printf("  %s %s", option->name, option->value ? option->value : "");
        printf("%*s%s\n", GL_MAX(HELP_COLUMN - width, 1), "", option->help);
    }
    printf("%-*s%s\n", HELP_COLUMN, "  --help", "print this text");
    print_example(stdout, command->example);
}

void gl_help_list_commands(FILE *to, const gl_subcommand *commands, size_t count) {
    fprintf(to, "Usage: gramline COMMAND [options]\n\nRuns " SUMMARY ".\n\n");
    for (size_t i = 0; i < count; i++)
        if (commands[i].summary)
            fprintf(to, "  %-11s%s\n", commands[i].name, commands[i].summary);
    fprintf(to, "  --version  print the version\n"
                "  --help     print this text; each command has its own\n");
    print_example(to, EXAMPLE);
}

/* ---- The manual page. */

/* Lines of plain text, with nothing that roff would take as a request or would typeset. */
static void print_roff(const char *before, const char *text, const char *after) {
    printf("%s\\&", before);
    for (; *text; text++) {
        const char *escape = *text == '-'    ? "\\-"
                             : *text == '\\' ? "\\e"
                             : *text == '\'' ? "\\(aq"
                             : *text == '`'  ? "\\(ga"
                             : *text == '\n' ? "\n\\&"
                                             : NULL;
        printf("%.*s", escape ? (int)strlen(escape) : 1, escape ? escape : text);
    }
    printf("%s", after);
}

static void command_as_man(const char *usage, const gl_command *command) {
    print_roff(".SS\n", usage, "\n");
    print_roff("", command->summary, "\n");
    for (size_t i = 0; i < command->option_count; i++) {
        const gl_option *option = &command->options[i];
        print_roff(".TP\n\\fB", option->name, "\\fR");
        if (option->value)
            print_roff(" \\fI", option->value, "\\fR");
        print_roff("\n", option->help, "\n");
    }
    print_roff(".PP\nExample:\n.IP\n.EX\n", command->example, "\n.EE\n");
}

static const char MAN_START[] =
    ".TH GRAMLINE 1 \"\" \"gramline " GL_VERSION "\"\n.nh\n.ad l\n"
    ".SH NAME\ngramline \\- run " SUMMARY "\n"
    ".SH SYNOPSIS\n.B gramline\n.I COMMAND\n[options]\n.br\n"
    ".B gramline \\-\\-help\n|\n.B \\-\\-version\n"
    ".SH DESCRIPTION\nResults go to standard output, and logs to standard error.\n"
    "The examples name files of the source tree;\n"
    "each command's \\fB\\-\\-help\\fR gives them as they are installed.\n"
    ".SH COMMANDS\n";
static const char MAN_END[] =
    ".SH EXIT STATUS\n.TP\n0\nAll is well.\n.TP\n1\nSome requests failed, or the server did.\n"
    ".TP\n2\nBad usage, or failure to start.\n"
    ".SH FILES\nThese are under the installation's prefix, which is /usr for the Debian package.\n"
    ".TP\n.I share/doc/gramline/\nThe full manual.\n"
    ".TP\n.I share/gramline/demo/\nA small model, and a batch for it.\n"
    ".TP\n.I share/gramline/configs/\nThe configs of released models.\n"
    ".TP\n.I share/gramline/proto/\nThe gRPC services.\n"
    ".SH SEE ALSO\n.BR mpirun (1)\n";

/* ---- Completion. Where it offers nothing, the shell offers file names. */

static void command_as_bash(const char *name, const gl_command *command) {
    for (size_t i = 0; i < command->option_count; i++) {
        const gl_option *option = &command->options[i];
        if (!gl_option_is_operand(option) && !option->flag)
            printf("    '%s %s') words='%s' ;;\n", name, option->name,
                   option->choice ? option->value : "");
    }
    printf("    '%s '*) [[ $word == -* ]] && words='--help", name);
    for (size_t i = 0; i < command->option_count; i++)
        if (!gl_option_is_operand(&command->options[i]))
            printf(" %s", command->options[i].name);
    printf("' ;;\n");
}

static const char BASH_START[] =
    "# Completion for gramline, as `gramline --help=bash` prints it.\n"
    "_gramline() {\n"
    "    local word=${COMP_WORDS[COMP_CWORD]} before=${COMP_WORDS[COMP_CWORD - 1]} words=\n"
    "    [[ $before == = ]] && before=${COMP_WORDS[COMP_CWORD - 2]}\n"
    "    [[ $word == = ]] && word=\n"
    "    case \"${COMP_WORDS[1]} $before\" in\n";
static const char BASH_END[] =
    "    mapfile -t COMPREPLY < <(compgen -W \"${words//|/ }\" -- \"$word\")\n"
    "}\n"
    "complete -o default -F _gramline gramline\n";

static void end_bash(const gl_subcommand *commands, size_t count) {
    printf("    esac\n    ((COMP_CWORD == 1)) && words='--help --version");
    for (size_t i = 0; i < count; i++)
        if (commands[i].summary)
            printf(" %s", commands[i].name);
    printf("'\n%s", BASH_END);
}

void gl_help_print_command(gl_help_form form, const char *name, const gl_command *command) {
    char *usage = usage_of(name, command);
    if (form == GL_HELP_BASH)
        command_as_bash(name, command);
    else if (form == GL_HELP_MAN)
        command_as_man(usage, command);
    else
        command_as_text(usage, command);
    free(usage);
}

void gl_help_print_program(const char *word, const gl_subcommand *commands, size_t count) {
    gl_help_form form = gl_help_wanted(word);
    if (form == GL_HELP_TEXT) {
        gl_help_list_commands(stdout, commands, count);
        return;
    }
    fputs(form == GL_HELP_MAN ? MAN_START : BASH_START, stdout);
    for (size_t i = 0; i < count; i++)
        if (commands[i].summary)
            commands[i].main(2, (char *[]){(char *)commands[i].name, (char *)word, NULL});
    if (form == GL_HELP_MAN)
        fputs(MAN_END, stdout);
    else
        end_bash(commands, count);
}
