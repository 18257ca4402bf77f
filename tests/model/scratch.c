#include "tests/model/scratch.h"

#include <ftw.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int enter_scratch(void **state) {
    char *folder = *state = gl_format(P_tmpdir "/gramline-test-XXXXXX");
    return mkdtemp(folder) ? chdir(folder) : -1;
}

static int remove_entry(const char *path, const struct stat *file, int kind, struct FTW *walk) {
    (void)file, (void)kind, (void)walk;
    return remove(path);
}

int leave_scratch(void **state) {
    int failed = chdir("/") || nftw(*state, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return -failed;
}

json_t *parse(const char *text) {
    char *copy = gl_format("%s", text);
    for (char *quote = copy; (quote = strchr(quote, '\''));)
        *quote = '"';
    json_t *json = json_loads(copy, 0, NULL);
    free(copy);
    assert_non_null(json);
    return json;
}

void write_bytes(const char *path, const void *data, size_t bytes) {
    FILE *file = fopen(path, "we");
    assert_non_null(file);
    assert_int_equal(fwrite(data, 1, bytes, file), bytes);
    assert_int_equal(fclose(file), 0);
}

void write_text(const char *path, const char *text) {
    write_bytes(path, text, strlen(text));
}

void write_config(const char *base, const char *changes) {
    json_t *config = json_load_file(base, 0, NULL);
    assert_int_equal(json_object_update_new(config, parse(changes)), 0);
    assert_int_equal(json_dump_file(config, "config.json", 0), 0);
    json_decref(config);
}

void write_safetensors(const char *path, const json_t *header, const void *data, size_t bytes) {
    uint64_t length = json_dumpb(header, NULL, 0, 0);
    char *file = gl_alloc(sizeof length + length + bytes, 1);
    memcpy(file, &length, sizeof length);
    json_dumpb(header, file + sizeof length, length, 0);
    if (data)
        memcpy(file + sizeof length + length, data, bytes);
    write_bytes(path, file, sizeof length + length + bytes);
    free(file);
}

gl_model *open_model(const char *name, bool random_weights) {
    gl_model *model = NULL;
    gl_error err = {0};
    if (gl_model_open(name, &(gl_model_options){.random_weights = random_weights}, &model, &err) !=
        GL_OK) {
        fail_msg("%s", err.message);
        abort();
    }
    assert_int_equal(err.status, GL_OK);
    return model;
}

void expect_refusal(const char *name, bool random_weights, const char *message) {
    gl_model *model = NULL;
    gl_error err = {0};
    gl_status status =
        gl_model_open(name, &(gl_model_options){.random_weights = random_weights}, &model, &err);
    if (status == GL_OK || !strstr(err.message, message))
        fail_msg("wanted a refusal with \"%s\", got \"%s\"", message, err.message);
    assert_int_equal(status, err.status);
    assert_null(model);
}

void expect_near(double value, double wanted, double tolerance) {
    if (!(fabs(value - wanted) <= tolerance))
        fail_msg("%.9g is not within %g of %.9g", value, tolerance, wanted);
}
