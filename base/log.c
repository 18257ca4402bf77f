#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { TEXT_BYTES = 2048, LONGEST_ESCAPE = 6 };

static char process_name[64] = "gramline";
static gl_log_format line_format;

void gl_log_set_name(const char *name) {
    snprintf(process_name, sizeof process_name, "gramline %s", name);
}

void gl_log_set_format(gl_log_format format) {
    line_format = format;
}

/* The bytes of the UTF-8 character at `c`, or 0 if there is none. */
static int character_size(const unsigned char *c) {
    int size = *c < 0x80 ? 1 : *c < 0xC2 ? 0 : *c < 0xE0 ? 2 : *c < 0xF0 ? 3 : *c < 0xF5 ? 4 : 0;
    /* The second byte rules out long forms, surrogates and what lies past U+10FFFF. */
    unsigned low = *c == 0xE0 ? 0xA0 : *c == 0xF0 ? 0x90 : 0x80;
    unsigned high = *c == 0xED ? 0x9F : *c == 0xF4 ? 0x8F : 0xBF;
    for (int i = 1; i < size; i++, low = 0x80, high = 0xBF)
        if (c[i] < low || c[i] > high)
            return 0;
    return size;
}

/* Returns a whole character's code if it is a control character, and otherwise 0. */
static unsigned control_code(const unsigned char *c) {
    return *c < 0x20 || *c == 0x7F ? *c : *c == 0xC2 && c[1] < 0xA0 ? c[1] : 0;
}

static void escape_for_json(const char *text, char *out) {
    for (const unsigned char *c = (const unsigned char *)text; *c;) {
        int size = character_size(c);
        if (*c == '"' || *c == '\\')
            *out++ = '\\';
        unsigned code = size ? control_code(c) : 0xFFFD;
        if (code)
            out += snprintf(out, LONGEST_ESCAPE + 1, "\\u%04x", code);
        else
            out = mempcpy(out, c, (size_t)size);
        c += size ? size : 1;
    }
    *out = '\0';
}

static void write_json(const char *text) {
    char message[TEXT_BYTES * LONGEST_ESCAPE], second[32];
    struct timespec now;
    struct tm utc;
    escape_for_json(text, message);
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(second, sizeof second, "%FT%T", gmtime_r(&now.tv_sec, &utc));
    fprintf(stderr, "{\"time\":\"%s.%03ldZ\",\"process\":\"%s\",\"pid\":%d,\"message\":\"%s\"}\n",
            second, now.tv_nsec / 1000000, process_name, getpid(), message);
}

static void write_text(char *text) {
    char *out = text;
    for (const unsigned char *c = (const unsigned char *)text; *c;) {
        int size = character_size(c);
        if (size == 0 || control_code(c))
            *out++ = '?';
        else
            out = (char *)memmove(out, c, (size_t)size) + size;
        c += size ? size : 1;
    }
    *out = '\0';
    fprintf(stderr, "%s: %s\n", process_name, text);
}

void gl_log(const char *format, ...) {
    char text[TEXT_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    if (line_format == GL_LOG_JSON)
        write_json(text);
    else
        write_text(text);
}
