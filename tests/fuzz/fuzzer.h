/* fuzzer.h: what every libFuzzer target defines, and what they share. */
#ifndef GL_TESTS_FUZZ_FUZZER_H
#define GL_TESTS_FUZZ_FUZZER_H
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"
#include "base/text.h"
#include "proto/inference.h"

#define FIXTURES GL_SOURCE_DIR "/tests/fixtures"
#define DEMO GL_SOURCE_DIR "/launch/demo"

/* ---- Each target's. Both run in an empty folder, where they may write files. */

void fuzz_try(gl_text input);
/* Calls fuzz_add_seed for each. A target does only this when it is given --seeds=FOLDER. */
void fuzz_make_seeds(void);

/* ---- Shared. */

void fuzz_add_seed(gl_text bytes);
/* Takes over the value. */
void fuzz_add_json_seed(json_t *value);
/* These three take JSON in which ' stands for ". The caller frees what they return. */
char *fuzz_requote(const char *json);
void fuzz_update_json(json_t *object, const char *changes);
gl_api_request *fuzz_request(const char *json);

void fuzz_write_file(const char *path, gl_text bytes);
/* Empty if it cannot be read. The caller frees the bytes. */
gl_text_buffer fuzz_read_file(const char *path);
bool fuzz_is_utf8(gl_text text);
/* Whether a call succeeded. A failure must say why. */
bool fuzz_ok(gl_status status, const gl_error *err);

static inline gl_text fuzz_text(const char *string) {
    return (gl_text){string, strlen(string)};
}

#endif
