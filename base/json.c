#include "base/json.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"

enum { MAX_FILE_BYTES = 1 << 30 };

static gl_status read_descriptor(int descriptor, const char *path, char **text, size_t *size,
                                 gl_error *err) {
    struct stat file;
    if (fstat(descriptor, &file) != 0 || !S_ISREG(file.st_mode))
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s is not a file", path);
    if (file.st_size > MAX_FILE_BYTES)
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s is over 1 GiB, which is too large", path);
    *text = gl_alloc((size_t)file.st_size + 1, 1);
    for (ssize_t got = 1; got != 0 && *size < (size_t)file.st_size;) {
        got = read(descriptor, *text + *size, (size_t)file.st_size - *size);
        if (got < 0 && errno != EINTR)
            return gl_fail(err, GL_FAILED_PRECONDITION, "cannot read %s: %s", path,
                           strerror(errno));
        *size += (size_t)GL_MAX(got, 0);
    }
    return GL_OK;
}

/* A NUL follows the text, which the caller frees even after a failure. */
static gl_status read_file(const char *path, char **text, size_t *size, gl_error *err) {
    /* Without O_NONBLOCK, a FIFO of that name would hang us. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK), cause = errno;
    struct stat link;
    /* A copy of a hub snapshot has such links, and an optional file must not pass for absent. */
    if (descriptor < 0 && cause == ENOENT && lstat(path, &link) == 0)
        return gl_fail(err, GL_FAILED_PRECONDITION, "%s is a link to a file that is missing", path);
    if (descriptor < 0)
        return gl_fail(err, cause == ENOENT ? GL_NOT_FOUND : GL_FAILED_PRECONDITION,
                       "cannot read %s: %s", path, strerror(cause));
    gl_status status = read_descriptor(descriptor, path, text, size, err);
    close(descriptor);
    return status;
}

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static size_t string_length(const char *quote) {
    size_t length = 1;
    while (quote[length] && quote[length] != '"')
        length += quote[length] == '\\' && quote[length + 1] ? 2 : 1;
    return length + (quote[length] == '"');
}

/* Python writes and reads numbers that Jansson refuses. An integer beyond 64 bits becomes a real.
 * NaN and the infinities become strings, so that a key that matters refuses them by name. */
static void respell_numbers(const char *text, FILE *out) {
    for (size_t length = 0; *text; text += length) {
        size_t word = 0;
        while (isalnum((unsigned char)text[word]) || (text[word] && strchr("+-.", text[word])))
            word++;
        length = *text == '"' ? string_length(text) : GL_MAX(word, 1);
        const char *digits = text + (*text == '-');
        char *end = NULL;
        errno = 0;
        bool huge = word > 0 && strtoll(text, &end, 10) && errno == ERANGE && end == text + word;
        bool special = starts_with(digits, "NaN") || starts_with(digits, "Infinity");
        fputs(special ? "\"" : "", out);
        fwrite(text, 1, length, out);
        fputs(special ? "\"" : huge ? ".0" : "", out);
    }
}

static json_t *parse_as_python(const char *text, size_t size, json_error_t *syntax) {
    json_t *value = json_loadb(text, size, 0, syntax);
    if (value || strlen(text) != size)
        return value;
    char *respelt = NULL;
    FILE *out = open_memstream(&respelt, &size);
    if (!out)
        return NULL;
    respell_numbers(text, out);
    value = fclose(out) == 0 ? json_loadb(respelt, size, 0, syntax) : NULL;
    free(respelt);
    return value;
}

static gl_status parse_object(const char *path, const char *text, size_t size, json_t **out,
                              gl_error *err) {
    static const char BYTE_ORDER_MARK[] = "\xEF\xBB\xBF";
    if (starts_with(text, "version https://git-lfs"))
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s is a Git LFS pointer; run `git lfs pull`",
                       path);
    if (memchr(text, '\0', GL_MIN(size, 4)))
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s is not JSON in UTF-8; is it UTF-16?", path);
    size_t skipped = starts_with(text, BYTE_ORDER_MARK) ? strlen(BYTE_ORDER_MARK) : 0;
    json_error_t syntax;
    json_t *value = parse_as_python(text + skipped, size - skipped, &syntax);
    if (!value)
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s is not JSON: line %d: %s", path, syntax.line,
                       syntax.text);
    if (!json_is_object(value)) {
        json_decref(value);
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s does not hold a JSON object", path);
    }
    *out = value;
    return GL_OK;
}

gl_status gl_json_load(const char *path, json_t **out, gl_error *err) {
    *out = NULL;
    char *text = NULL;
    size_t size = 0;
    gl_status status = read_file(path, &text, &size, err);
    if (status == GL_OK && text)
        status = parse_object(path, text, size, out, err);
    free(text);
    return status;
}

json_t *gl_json_field(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

gl_status gl_json_number(const json_t *object, const char *key, double low, double high,
                         double *out, gl_error *err) {
    const json_t *field = gl_json_field(object, key);
    if (!field)
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s is missing", key);
    if (!json_is_number(field))
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s must be a number", key);
    double value = json_number_value(field);
    if (value < low || value > high)
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s is %.12g, but must be from %.12g to %.12g",
                       key, value, low, high);
    *out = value;
    return GL_OK;
}

gl_status gl_json_count(const json_t *object, const char *key, uint32_t low, uint32_t high,
                        uint32_t *out, gl_error *err) {
    double value = 0;
    GL_TRY(gl_json_number(object, key, low, high, &value, err));
    if (value != floor(value))
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s is %.12g, but must be whole", key, value);
    *out = (uint32_t)value;
    return GL_OK;
}

gl_status gl_json_optional_number(const json_t *object, const char *key, double low, double high,
                                  double *out, gl_error *err) {
    return gl_json_field(object, key) ? gl_json_number(object, key, low, high, out, err) : GL_OK;
}

gl_status gl_json_optional_flag(const json_t *object, const char *key, bool *out, gl_error *err) {
    const json_t *field = gl_json_field(object, key);
    if (field && !json_is_boolean(field))
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s must be true or false", key);
    if (field)
        *out = json_is_true(field);
    return GL_OK;
}
