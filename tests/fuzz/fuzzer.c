#include "tests/fuzz/fuzzer.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "coordinator/api/request/json.h"
#include "tests/fuzz/mutate.h"

static char *scratch, *seed_folder;
static int first_folder;

void fuzz_write_file(const char *path, gl_text bytes) {
    unlink(path); /* it may be a link to a fixture */
    FILE *file = fopen(path, "wxe");
    assert(file);
    size_t written = bytes.size ? fwrite(bytes.bytes, 1, bytes.size, file) : 0;
    int closed = fclose(file);
    assert(written == bytes.size && closed == 0);
}

gl_text_buffer fuzz_read_file(const char *path) {
    gl_text_buffer all = {0};
    char part[1 << 16];
    FILE *file = fopen(path, "re");
    gl_text_append(&all, (gl_text){0});
    for (size_t size; file && (size = fread(part, 1, sizeof part, file)) > 0;)
        gl_text_append(&all, (gl_text){part, size});
    if (file)
        fclose(file);
    return all;
}

void fuzz_add_seed(gl_text bytes) {
    static int count;
    char *path = gl_format("%s/seed-%03d", seed_folder, count++);
    fuzz_write_file(path, bytes);
    free(path);
}

void fuzz_add_json_seed(json_t *value) {
    char *text = json_dumps(value, JSON_COMPACT);
    assert(text);
    fuzz_add_seed(fuzz_text(text));
    free(text);
    json_decref(value);
}

char *fuzz_requote(const char *json) {
    char *text = gl_format("%s", json);
    for (char *quote; (quote = strchr(text, '\''));)
        *quote = '"';
    return text;
}

static json_t *parse_requoted(const char *json) {
    char *text = fuzz_requote(json);
    json_t *parsed = json_loads(text, 0, NULL);
    assert(parsed);
    free(text);
    return parsed;
}

void fuzz_update_json(json_t *object, const char *changes) {
    json_t *parsed = parse_requoted(changes);
    json_object_update_recursive(object, parsed);
    json_decref(parsed);
}

gl_api_request *fuzz_request(const char *json) {
    json_t *parsed = parse_requoted(json);
    gl_api_request *request;
    gl_error err;
    assert(gl_request_from_json(parsed, &request, &err) == GL_OK);
    json_decref(parsed);
    return request;
}

bool fuzz_is_utf8(gl_text text) {
    for (size_t at = 0; at < text.size;)
        if (gl_text_next(text, &at) < 0)
            return false;
    return true;
}

bool fuzz_ok(gl_status status, const gl_error *err) {
    assert(status == GL_OK || (err->status == status && err->message[0]));
    return status == GL_OK;
}

static void enter_scratch(void) {
    int entered = chdir(scratch);
    assert(entered == 0);
}

/* libFuzzer's own paths are from where it was started. */
static void leave_scratch(void) {
    DIR *folder = opendir(scratch);
    assert(folder);
    for (const struct dirent *entry; (entry = readdir(folder));)
        unlinkat(dirfd(folder), entry->d_name, 0);
    closedir(folder);
    int left = fchdir(first_folder);
    assert(left == 0);
}

static void remove_scratch(void) {
    rmdir(scratch);
}

static const char *after(const char *word, const char *start) {
    return strncmp(word, start, strlen(start)) == 0 ? word + strlen(start) : NULL;
}

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    json_object_seed(1);
    signal(SIGPIPE, SIG_IGN);
    first_folder = open(".", O_RDONLY | O_CLOEXEC);
    scratch = gl_format("%s/gramline-fuzz-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
    scratch = mkdtemp(scratch);
    assert(scratch);
    atexit(remove_scratch);
    for (int i = 1; i < *argc; i++) {
        if (after((*argv)[i], "-dict="))
            fuzz_learn_words(after((*argv)[i], "-dict="));
        if (!after((*argv)[i], "--seeds="))
            continue;
        seed_folder = realpath(after((*argv)[i], "--seeds="), NULL);
        assert(seed_folder);
        enter_scratch();
        fuzz_make_seeds();
        leave_scratch();
        exit(0);
    }
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    enter_scratch();
    fuzz_try((gl_text){(const char *)data, size});
    leave_scratch();
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed) {
    fuzz_start_choosing(seed);
    gl_text_buffer changed = {0};
    if (fuzz_choose(8) > 0)
        changed = fuzz_mutate((gl_text){(const char *)data, size});
    bool fits = changed.bytes && changed.size <= most;
    if (fits)
        memcpy(data, changed.bytes, changed.size);
    free(changed.bytes);
    return fits ? changed.size : LLVMFuzzerMutate(data, size, most);
}
