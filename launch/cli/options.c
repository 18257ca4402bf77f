#include "launch/cli/options.h"

#include <assert.h>
#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/status.h"
#include "launch/cli/exit_status.h"
#include "launch/cli/help.h"

/* --log-format is kept in the environment, so that workers inherit it, on other hosts too. */
#define LOG_FORMAT_VARIABLE "GRAMLINE_LOG_FORMAT"

/* Reads digits, and moves *text past them. */
static bool read_number(const char **text, uint32_t least, uint32_t *number) {
    if (!isdigit((unsigned char)**text))
        return false;
    char *end;
    unsigned long long value = strtoull(*text, &end, 10);
    *text = end;
    *number = (uint32_t)value;
    return value >= least && value <= INT32_MAX;
}

static bool read_numbers(const char *text, uint32_t least, gl_number_list *list) {
    for (list->count = 0; list->count < GL_COUNT(list->items); text++) {
        if (!read_number(&text, least, &list->items[list->count++]))
            return false;
        if (*text != ',')
            return *text == '\0';
    }
    return false;
}

static bool read_size(const char *text, uint64_t *bytes) {
    static const char UNITS[] = "KMGT";
    char *end;
    double value = strtod(text, &end);
    if (!isdigit((unsigned char)*text) || end != text + strspn(text, "0123456789."))
        return false;
    const char *unit = *end ? strchr(UNITS, toupper((unsigned char)*end)) : NULL;
    if (unit) {
        value *= (double)(UINT64_C(1024) << (10 * (unit - UNITS)));
        end += strcasecmp(end + 1, "iB") == 0 ? 3 : strcasecmp(end + 1, "B") == 0 ? 2 : 1;
    }
    if (*end || value < 1 || value > 0x1p50)
        return false;
    *bytes = (uint64_t)value;
    return true;
}

static bool read_choice(const char *text, const char *alternatives, int *choice) {
    for (*choice = 0;; ++*choice) {
        size_t length = strcspn(alternatives, "|");
        if (strlen(text) == length && strncmp(text, alternatives, length) == 0)
            return true;
        if (alternatives[length] == '\0')
            return false;
        alternatives += length + 1;
    }
}

static gl_status store(const gl_option *option, const char *value, gl_error *err) {
    const char *rest = value;
    if (option->text)
        *option->text = value;
    if (option->texts && option->texts->count == GL_COUNT(option->texts->items))
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s may be given at most %u times", option->name,
                       option->texts->count);
    if (option->texts)
        option->texts->items[option->texts->count++] = value;
    gl_operand_list *list = option->operands;
    if (list) {
        list->items = gl_make_room(list->items, list->count, sizeof *list->items);
        list->items[list->count++] = value;
    }
    if (option->number && (!read_number(&rest, option->least, option->number) || *rest))
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s takes a whole number from %u to %d, not '%s'",
                       option->name, option->least, INT32_MAX, value);
    if (option->size && !read_size(value, option->size))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "%s takes a size from 1 byte to 1024T, such as 512M or 48G, not '%s'",
                       option->name, value);
    if (option->numbers && !read_numbers(value, option->least, option->numbers))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "%s takes up to %zu whole numbers from %u, separated by commas, not '%s'",
                       option->name, GL_COUNT(option->numbers->items), option->least, value);
    if (option->choice && !read_choice(value, option->value, option->choice))
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s takes %s, not '%s'", option->name,
                       option->value, value);
    return GL_OK;
}

typedef struct {
    const gl_command *command;
    char **next, **end;
    bool *given; /* by row */
    gl_help_form help;
} parser;

static gl_status parse_operand(parser *p, const char *word, gl_error *err) {
    for (size_t i = 0; i < p->command->option_count; i++)
        if (gl_option_is_operand(&p->command->options[i]) &&
            (!p->given[i] || p->command->options[i].operands)) {
            p->given[i] = true;
            return store(&p->command->options[i], word, err);
        }
    return gl_fail(err, GL_INVALID_ARGUMENT, "unexpected argument '%s'", word);
}

static gl_status parse_option(parser *p, const char *word, gl_error *err) {
    size_t length = strcspn(word, "=");
    const char *value = word[length] ? word + length + 1 : NULL;
    for (size_t i = 0; i < p->command->option_count; i++) {
        const gl_option *option = &p->command->options[i];
        if (strlen(option->name) != length || strncmp(option->name, word, length) != 0)
            continue;
        p->given[i] = true;
        if (option->flag) {
            *option->flag = true;
            return value ? gl_fail(err, GL_INVALID_ARGUMENT, "%s takes no value", option->name)
                         : GL_OK;
        }
        if (!value && p->next == p->end)
            return gl_fail(err, GL_INVALID_ARGUMENT, "%s needs %s", option->name, option->value);
        return store(option, value ? value : *p->next++, err);
    }
    return gl_fail(err, GL_INVALID_ARGUMENT, "unknown option '%.*s'", (int)length, word);
}

static gl_status parse(parser *p, gl_error *err) {
    bool only_operands = false;
    while (p->next < p->end) {
        const char *word = *p->next++;
        if (only_operands || word[0] != '-' || word[1] == '\0') {
            GL_TRY(parse_operand(p, word, err));
        } else if (strcmp(word, "--") == 0) {
            only_operands = true;
        } else if (gl_help_wanted(word) != GL_NO_HELP) {
            p->help = gl_help_wanted(word);
            return GL_OK;
        } else {
            GL_TRY(parse_option(p, word, err));
        }
    }
    for (size_t i = 0; i < p->command->option_count; i++) {
        const gl_option *option = &p->command->options[i];
        if (!p->given[i] &&
            (option->required || (gl_option_is_operand(option) && !option->optional)))
            return gl_fail(err, GL_INVALID_ARGUMENT, "%s is missing", option->name);
    }
    return GL_OK;
}

static gl_status parse_with_log_format(parser *p, const gl_option *row, gl_error *err) {
    const char *inherited = getenv(LOG_FORMAT_VARIABLE);
    if (inherited && *inherited && store(row, inherited, err) != GL_OK)
        return gl_fail_within(err, LOG_FORMAT_VARIABLE);
    gl_status status = parse(p, err);
    gl_log_set_format((gl_log_format)*row->choice);
    if (inherited || *row->choice == GL_LOG_JSON)
        setenv(LOG_FORMAT_VARIABLE, *row->choice == GL_LOG_JSON ? "json" : "text", true);
    return status;
}

bool gl_parse_options(const gl_command *command, int argc, char **argv, int *exit_status) {
    int log_format = GL_LOG_TEXT;
    size_t own = command->option_count;
    gl_option *rows = memcpy(gl_alloc(own + 1, sizeof *rows), command->options, own * sizeof *rows);
    rows[own] = (gl_option){"--log-format", "text|json", "of standard error (default: text)",
                            .choice = &log_format};
    const gl_command whole = {command->summary, command->example, rows, own + 1};
    parser p = {&whole, argv + 1, argv + argc, gl_alloc(own + 1, sizeof(bool)), GL_NO_HELP};
    gl_error err;
    gl_status status = parse_with_log_format(&p, &rows[own], &err);
    *exit_status = status == GL_OK ? GL_EXIT_OK : gl_usage_error(argv[0], "%s", err.message);
    if (p.help != GL_NO_HELP)
        gl_help_print_command(p.help, argv[0], &whole);
    free(p.given);
    free(rows);
    return status == GL_OK && p.help == GL_NO_HELP;
}

char *gl_option_as_argument(const gl_option *option) {
    assert(option->flag || option->number || option->choice);
    if (option->flag)
        return *option->flag ? gl_format("%s", option->name) : NULL;
    if (option->number)
        return *option->number ? gl_format("%s=%u", option->name, *option->number) : NULL;
    const char *chosen = option->value;
    for (int i = 0; i < *option->choice; i++)
        chosen = strchr(chosen, '|') + 1;
    return gl_format("%s=%.*s", option->name, (int)strcspn(chosen, "|"), chosen);
}

bool gl_flags_are_unset(const void *flags, size_t size) {
    const char *bytes = flags;
    return bytes[0] == 0 && memcmp(bytes, bytes + 1, size - 1) == 0;
}

int gl_usage_error(const char *name, const char *format, ...) {
    char text[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    gl_log("%s; see 'gramline %s --help'", text, name);
    return GL_EXIT_USAGE;
}
