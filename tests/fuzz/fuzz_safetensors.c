/* The input is an overlay of a fixture's headers or index, or else the bytes of a safetensors file.
 * A model that opens goes on to run, and each tensor of a file is read. */
#include "model/weights/checkpoint.h"
#include "tests/fuzz/mutate.h"
#include "tests/fuzz/overlay.h"

static void read_tensor(const gl_stored_tensor *tensor) {
    gl_error err;
    void *out = gl_alloc(tensor->bytes, 2);
    bool real = tensor->type == GL_STORED_BF16 || tensor->type == GL_STORED_F16 ||
                tensor->type == GL_STORED_F32;
    assert(gl_checkpoint_read_bytes(tensor, 0, tensor->bytes, out, &err) == GL_OK);
    for (gl_dtype dtype = GL_BF16; real && dtype <= GL_F32; dtype++)
        assert(gl_checkpoint_read(tensor, 0, tensor->bytes / gl_stored_size(tensor->type), dtype,
                                  out, &err) == GL_OK);
    free(out);
}

void fuzz_try(gl_text input) {
    if (fuzz_overlay_try(input, false))
        return;
    gl_checkpoint *checkpoint;
    gl_error err;
    fuzz_write_file("model.safetensors", input);
    if (!fuzz_ok(gl_checkpoint_open(".", NULL, &checkpoint, &err), &err))
        return;
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        const gl_stored_tensor *tensor = &checkpoint->tensors[i];
        assert(gl_checkpoint_find(checkpoint, tensor->name) == tensor);
        read_tensor(tensor);
    }
    gl_checkpoint_close(checkpoint);
}

static gl_text_buffer file_of(gl_text header, gl_text data) {
    gl_text_buffer file = {0};
    uint64_t length = header.size;
    gl_text_append(&file, (gl_text){(char *)&length, sizeof length});
    gl_text_append(&file, header);
    gl_text_append(&file, data);
    return file;
}

gl_text_buffer fuzz_mutate(gl_text input) {
    uint64_t length = UINT64_MAX;
    if (input.size >= sizeof length)
        memcpy(&length, input.bytes, sizeof length);
    if (input.size < sizeof length || length > input.size - sizeof length)
        return fuzz_mutate_json(input);
    size_t data_start = sizeof length + length;
    gl_text_buffer header = fuzz_mutate_json(gl_text_slice(input, sizeof length, data_start));
    gl_text_buffer file = {0};
    if (header.bytes)
        file = file_of(gl_text_of(&header), gl_text_slice(input, data_start, input.size));
    free(header.bytes);
    return file;
}

static void add_fixture(const char *fixture) {
    static const char *const patterns[] = {"{*model,*01-of-*}.safetensors", "*02-of-*",
                                           "*.index.json"};
    for (size_t i = 0; i < GL_COUNT(patterns); i++) {
        json_t *overlay = json_object();
        fuzz_overlay_add(overlay, fixture, patterns[i]);
        if (json_object_size(overlay) > 0)
            fuzz_add_json_seed(json_incref(overlay));
        json_decref(overlay);
    }
}

void fuzz_make_seeds(void) {
    fuzz_visit_fixtures(add_fixture);
    gl_text_buffer file =
        file_of(fuzz_text("{\"a\":{\"dtype\":\"F16\",\"shape\":[2,3],\"data_offsets\":[0,12]},"
                          "\"b\":{\"dtype\":\"F32\",\"shape\":[],\"data_offsets\":[12,16]},"
                          "\"c\":{\"dtype\":\"BF16\",\"shape\":[1],\"data_offsets\":[16,18]}}"),
                fuzz_text("eighteen raw bytes"));
    fuzz_add_seed(gl_text_of(&file));
    free(file.bytes);
}
