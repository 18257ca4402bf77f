#include "tests/fuzz/overlay.h"

#include <glob.h>
#include <unistd.h>

#include "tests/fuzz/rig.h"

enum { LENGTH_BYTES = 8 };

/* Takes over the pattern. Release with globfree. */
static glob_t find(char *pattern) {
    glob_t found = {0};
    glob(pattern, GLOB_BRACE, NULL, &found);
    free(pattern);
    return found;
}

static const char *from_fixtures(const char *path) {
    return path + sizeof FIXTURES;
}

static const char *file_name(const char *path) {
    return strrchr(path, '/') + 1;
}

static bool is_safetensors(const char *path) {
    const char *suffix = strrchr(path, '.');
    return suffix && strcmp(suffix, ".safetensors") == 0;
}

static gl_text header_of(const gl_text_buffer *file) {
    uint64_t length;
    memcpy(&length, file->bytes, LENGTH_BYTES);
    return (gl_text){file->bytes + LENGTH_BYTES, length};
}

void fuzz_visit_fixtures(void (*visit)(const char *fixture)) {
    glob_t found = find(gl_format(FIXTURES "/{*/config.json,lora/*/*/adapter_config.json}"));
    assert(found.gl_pathc > 0);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        *strrchr(found.gl_pathv[i], '/') = '\0';
        visit(from_fixtures(found.gl_pathv[i]));
    }
    globfree(&found);
}

void fuzz_overlay_add(json_t *overlay, const char *fixture, const char *pattern) {
    glob_t found = find(gl_format(FIXTURES "/%s/%s", fixture, pattern));
    for (size_t i = 0; i < found.gl_pathc; i++) {
        const char *path = found.gl_pathv[i];
        gl_text_buffer file = fuzz_read_file(path);
        gl_text text = is_safetensors(path) ? header_of(&file) : gl_text_of(&file);
        json_object_set_new(overlay, from_fixtures(path),
                            json_loadb(text.bytes, text.size, 0, NULL));
        free(file.bytes);
    }
    globfree(&found);
}

static void replace_file(const char *name, const json_t *value) {
    char *json = json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY);
    uint64_t length = strlen(json);
    gl_text_buffer old = is_safetensors(name) ? fuzz_read_file(name) : (gl_text_buffer){0};
    gl_text_buffer file = {0};
    if (is_safetensors(name))
        gl_text_append(&file, (gl_text){(char *)&length, LENGTH_BYTES});
    gl_text_append(&file, fuzz_text(json));
    if (old.size > 0)
        gl_text_append(
            &file, gl_text_slice(gl_text_of(&old), LENGTH_BYTES + header_of(&old).size, old.size));
    fuzz_write_file(name, gl_text_of(&file));
    free(file.bytes);
    free(old.bytes);
    free(json);
}

static bool link_fixture(const char *fixture) {
    glob_t found = find(gl_format(FIXTURES "/%s/*.{json,safetensors}", fixture));
    bool linked = found.gl_pathc > 0;
    for (size_t i = 0; i < found.gl_pathc; i++)
        linked &= symlink(found.gl_pathv[i], file_name(found.gl_pathv[i])) == 0;
    globfree(&found);
    return linked;
}

static void use_folder(const char *fixture, gl_model_options options) {
    bool adapter = strncmp(fixture, "lora/", 5) == 0;
    char *model = adapter ? gl_format(FIXTURES "/%.*s", (int)strcspn(fixture + 5, "/"), fixture + 5)
                          : gl_format(".");
    options.loras[0] = (gl_lora_place){"adapter", "."};
    options.lora_count = adapter;
    fuzz_use_model(model, &options);
    free(model);
}

bool fuzz_overlay_try(gl_text input, bool random_weights) {
    json_t *overlay = json_loadb(input.bytes, input.size, JSON_ALLOW_NUL, NULL), *value;
    const char *path = json_object_iter_key(json_object_iter(overlay));
    char *fixture = gl_format("%.*s", path && strchr(path, '/') ? (int)(file_name(path) - path) : 0,
                              path ? path : "");
    if (*fixture && fuzz_stays_inside(fixture) && link_fixture(fixture)) {
        json_object_foreach(overlay, path, value) {
            const char *name = strchr(path, '/') ? file_name(path) : path;
            if (*name && *name != '.' && strlen(name) < 100)
                replace_file(name, value);
        }
        /* The length stands in for a choice, so that the input needs no field for one. */
        gl_quantize quantize =
            input.size % 8 < GL_QUANTIZE_COUNT ? input.size % 8 : GL_QUANTIZE_NONE;
        use_folder(fixture,
                   (gl_model_options){.random_weights = random_weights, .quantize = quantize});
    }
    bool is_overlay = json_is_object(overlay);
    free(fixture);
    json_decref(overlay);
    return is_overlay;
}
