#include "launch/hub/settings.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"
#include "model/weights/locate.h"

enum { DEFAULT_SECONDS = 10, MOST_SECONDS = 86400, MOST_TOKEN_BYTES = 8192 };

static const char *variable_or(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

static bool is_true(const char *value) {
    static const char *const words[] = {"1", "on", "yes", "true"};
    for (size_t i = 0; value && i < GL_COUNT(words); i++)
        if (strcasecmp(value, words[i]) == 0)
            return true;
    return false;
}

static long seconds_of(const char *name) {
    long seconds = strtol(variable_or(name, "0"), NULL, 10);
    return seconds > 0 ? GL_MIN(seconds, MOST_SECONDS) : DEFAULT_SECONDS;
}

gl_hub_settings gl_hub_read_settings(void) {
    return (gl_hub_settings){
        .offline = is_true(variable_or("HF_HUB_OFFLINE", getenv("TRANSFORMERS_OFFLINE"))),
        .hides_progress = is_true(getenv("HF_HUB_DISABLE_PROGRESS_BARS")),
        .listing_seconds = seconds_of("HF_HUB_ETAG_TIMEOUT"),
        .download_seconds = seconds_of("HF_HUB_DOWNLOAD_TIMEOUT"),
    };
}

char *gl_hub_endpoint(void) {
    char *endpoint = gl_format("%s", variable_or("HF_ENDPOINT", "https://huggingface.co"));
    for (size_t size = strlen(endpoint); size > 0 && endpoint[size - 1] == '/';)
        endpoint[--size] = '\0';
    return endpoint;
}

static gl_status read_token_file(char text[MOST_TOKEN_BYTES], gl_error *err) {
    char *path = gl_hub_token_file();
    FILE *file = fopen(path, "re");
    gl_status status =
        file || errno == ENOENT || errno == ENOTDIR
            ? GL_OK
            : gl_fail(err, GL_UNAUTHENTICATED, "cannot read %s: %s", path, strerror(errno));
    if (file) {
        text[fread(text, 1, MOST_TOKEN_BYTES - 1, file)] = '\0';
        fclose(file);
    }
    free(path);
    return status;
}

gl_status gl_hub_token(char **token, gl_error *err) {
    static const char BLANKS[] = " \t\r\n";
    *token = NULL;
    if (is_true(getenv("HF_HUB_DISABLE_IMPLICIT_TOKEN")))
        return GL_OK;
    char saved[MOST_TOKEN_BYTES] = "";
    const char *text = variable_or("HF_TOKEN", variable_or("HUGGING_FACE_HUB_TOKEN", ""));
    if (!text[strspn(text, BLANKS)]) {
        GL_TRY(read_token_file(saved, err));
        text = saved;
    }
    text += strspn(text, BLANKS);
    size_t size = 0;
    while (text[size] > ' ' && text[size] <= '~')
        size++;
    /* A line break inside it would start another header. */
    if (text[size + strspn(text + size, BLANKS)])
        return gl_fail(err, GL_UNAUTHENTICATED,
                       "the token in HF_TOKEN, or in the token file, must be one word of ASCII");
    *token = size ? gl_format("%.*s", (int)size, text) : NULL;
    return GL_OK;
}
