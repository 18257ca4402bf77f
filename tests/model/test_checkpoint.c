/* Finding a checkpoint, reading its types, and refusing every kind of damage by name. */
#include "tests/model/scratch.h"

#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define SINGLE "model.safetensors"
#define FIRST "model-00001-of-00002.safetensors"
#define SECOND "model-00002-of-00002.safetensors"

typedef struct {
    json_t *header;
    json_int_t bytes;
} layout;

static void add_tensor(layout *file, const char *name, const char *type, json_t *shape) {
    json_int_t bytes = strcmp(type, "F32") == 0 ? 4 : 2;
    for (size_t i = 0; i < json_array_size(shape); i++)
        bytes *= json_integer_value(json_array_get(shape, i));
    json_object_set_new(file->header, name,
                        json_pack("{s:s, s:o, s:[II]}", "dtype", type, "shape", shape,
                                  "data_offsets", file->bytes, file->bytes + bytes));
    file->bytes += bytes;
}

static gl_status add_expected(void *file, const gl_tensor *tensor, gl_error *err) {
    (void)err;
    add_tensor(file, tensor->name, tensor->f32 ? "F32" : "BF16",
               tensor->vector ? json_pack("[i]", tensor->cols)
                              : json_pack("[ii]", (int)tensor->rows, tensor->cols));
    return GL_OK;
}

/* Writes the tiny model as one file of zeros. Tensor `name` is replaced, or with no type left out.
 */
static void write_tiny_with(const char *name, const char *type, const char *shape) {
    write_config(TINY "/config.json", "{}");
    gl_model *model = open_model(".", true);
    layout file = {json_object(), 0};
    gl_error err;
    assert_int_equal(gl_model_list_tensors(model, add_expected, &file, &err), GL_OK);
    if (type)
        add_tensor(&file, name, type, parse(shape));
    else
        json_object_del(file.header, name);
    write_safetensors(SINGLE, file.header, NULL, (size_t)file.bytes);
    json_decref(file.header);
    gl_model_close(model);
}

static void wrong_tensors_are_refused_by_name(void **state) {
    (void)state;
    static const char *const cases[][4] = {
        {"lm_head.weight", NULL, NULL, "tensor lm_head.weight is missing"},
        {"model.layers.3.mlp.experts.7.up_proj.weight", NULL, NULL,
         "experts.7.up_proj.weight is m"},
        {"model.ngram_embeddings.embedders.5.weight", NULL, NULL, "embedders.5.weight is missing"},
        {"lm_head.weight", "BF16", "[96, 384]", "shape [96, 384], but the config needs [384, 96]"},
        {"model.norm.weight", "BF16", "[1, 96]", "model.norm.weight has shape [1, 96]"},
        {"model.norm.weight", "BF16", "[]", "model.norm.weight has shape []"},
        {"model.ngram_embeddings.embedders.0.weight", "BF16", "[1152, 16]", "needs [1153, 16]"},
        {"lm_head.weight", "F8_E5M2", "[384, 96]", "lm_head.weight is F8_E5M2"},
        {"lm_head.bias", "BF16", "[384]", "tensor lm_head.bias is unknown"},
        {"model.layers.4.input_layernorm.0.weight", "BF16", "[96]", "layers.4.input_layernorm"},
    };
    for (size_t i = 0; i < GL_COUNT(cases); i++) {
        write_tiny_with(cases[i][0], cases[i][1], cases[i][2]);
        expect_refusal(".", false, cases[i][3]);
    }
    write_tiny_with("model.mtp.anything", "I16", "[3, 3, 3]");
    gl_model_close(open_model(".", false));
}

static void expect_held_bytes(gl_dtype dtype, uint64_t head_element, uint64_t table_element) {
    gl_model *model = open_model(".", false);
    gl_model_costs *costs = gl_model_count_costs(model, dtype);
    assert_int_equal(costs->head.bytes, 384 * 96 * head_element + 96 * 4);
    assert_int_equal(costs->table_row_bytes, 16 * table_element);
    free(costs);
    gl_model_close(model);
}

static void weights_are_widened_only_where_f32_would_lose_by_it(void **state) {
    (void)state;
    write_tiny_with("model.norm.weight", "F32", "[96]");
    expect_held_bytes(GL_F32, 2, 2);
    write_tiny_with("lm_head.weight", "F16", "[384, 96]");
    expect_held_bytes(GL_F32, 4, 2);
    expect_held_bytes(GL_BF16, 2, 2);
    write_tiny_with("model.ngram_embeddings.embedders.0.weight", "F32", "[1153, 16]");
    expect_held_bytes(GL_F32, 2, 4);
    expect_held_bytes(GL_BF16, 2, 2);
}

static void write_header(const char *text, const void *data, size_t bytes) {
    json_t *header = parse(text);
    write_safetensors(SINGLE, header, data, bytes);
    json_decref(header);
}

static void damaged_headers_are_refused(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"[]", SINGLE ": its header is not a JSON object"},
        {"{}", "holds no tensors"},
        {"{'a': 1}", SINGLE ": tensor a: it has no dtype"},
        {"{'a': {'dtype': 'F32', 'data_offsets': [0, 4]}}", "tensor a: its shape"},
        {"{'a': {'dtype': 'F32', 'shape': [-1], 'data_offsets': [0, 4]}}", "its shape is"},
        {"{'a': {'dtype': 'F32', 'shape': [1,1,1,1,1,1,1,1,1], 'data_offsets': [0, 4]}}", "shape"},
        {"{'a': {'dtype': 'F32', 'shape': [1], 'data_offsets': [4]}}", "its data_offsets"},
        {"{'a': {'dtype': 'F32', 'shape': [1], 'data_offsets': [8, 4]}}", "its data_offsets"},
        {"{'a': {'dtype': 'F32', 'shape': [5], 'data_offsets': [0, 20]}}", "cut short"},
        {"{'a': {'dtype': 'F32', 'shape': [3], 'data_offsets': [0, 8]}}", "do not match"},
        {"{'a': {'dtype': 'F32', 'shape': [4611686018427387905], 'data_offsets': [0, 4]}}",
         "do not match"},
        {"{'a': {'dtype': 'F32', 'shape': [2], 'data_offsets': [0, 8]},"
         " 'b': {'dtype': 'F32', 'shape': [2], 'data_offsets': [4, 12]}}",
         "tensors a and b overlap"},
    };
    write_config(TINY "/config.json", "{}");
    for (size_t i = 0; i < GL_COUNT(cases); i++) {
        write_header(cases[i][0], NULL, 16);
        expect_refusal(".", false, cases[i][1]);
    }
}

static void damaged_files_are_refused(void **state) {
    (void)state;
    expect_refusal(".", false, "config.json: No such file");
    write_config(TINY "/config.json", "{}");
    expect_refusal(".", false, "has neither " SINGLE);
    expect_refusal("config.json", false, "--random-weights");
    write_text(SINGLE, "");
    expect_refusal(".", false, SINGLE ": the file ends too soon");
    write_text(SINGLE, "version https://git-lfs.example/spec/v1\n");
    expect_refusal(".", false, "Git LFS pointer");
    write_text(SINGLE, "<html>not found</html>");
    expect_refusal(".", false, "claims a header");
    write_bytes(SINGLE, "\3\0\0\0\0\0\0\0{\"a", 11);
    expect_refusal(".", false, "its header is damaged");
    write_bytes(SINGLE, "\15\0\0\0\0\0\0\0{\"a\":1,\"a\":1}", 21);
    expect_refusal(".", false, "duplicate");
    assert_int_equal(unlink(SINGLE) | mkfifo(SINGLE, 0600), 0);
    expect_refusal(".", false, SINGLE);
}

static void damaged_shard_sets_are_refused(void **state) {
    (void)state;
    write_config(TINY "/config.json", "{}");
    write_text(GL_CHECKPOINT_INDEX, "{");
    expect_refusal(".", false, GL_CHECKPOINT_INDEX " is not JSON");
    write_text(GL_CHECKPOINT_INDEX, "{}");
    expect_refusal(".", false, "no weight_map");
    write_text(GL_CHECKPOINT_INDEX, "{\"weight_map\": {\"a\": \"../other\"}}");
    expect_refusal(".", false, "tensor a must map to a file of this folder");
    write_text(GL_CHECKPOINT_INDEX,
               "{\"weight_map\": {\"a\": \"" FIRST "\", \"b\": \"" SECOND "\"}}");
    assert_int_equal(symlink(TINY "/" FIRST, FIRST), 0);
    expect_refusal(".", false, SECOND ": No such file");
    assert_int_equal(symlink(TINY "/" FIRST, SECOND), 0);
    expect_refusal(".", false, "is in both");
}

static void f16_and_f32_are_converted(void **state) {
    (void)state;
    const struct {
        uint16_t halves[8];
        float wide[2];
    } data = {{0x3C01, 0xC000, 0x0001, 0x83FF, 0x0400, 0x7BFF, 0xFC00, 0x7E00},
              {1.00390625F, 1.01171875F}};
    write_header("{'h': {'dtype': 'F16', 'shape': [8], 'data_offsets': [0, 16]},"
                 " 'w': {'dtype': 'F32', 'shape': [2], 'data_offsets': [16, 24]}}",
                 &data, sizeof data);
    gl_checkpoint *checkpoint = NULL;
    gl_error err;
    assert_int_equal(gl_checkpoint_open(".", NULL, &checkpoint, &err), GL_OK);
    const gl_stored_tensor *halves = gl_checkpoint_find(checkpoint, "h");
    float values[8];
    assert_int_equal(gl_checkpoint_read(halves, 0, 8, GL_F32, values, &err), GL_OK);
    const float wanted[] = {0x1.004p0F, -2, 0x1p-24F, -0x3FFp-24F, 0x1p-14F, 65504, -INFINITY};
    assert_memory_equal(values, wanted, sizeof wanted);
    assert_true(isnan(values[7]));

    gl_bf16 rounded[2];
    const gl_stored_tensor *wide = gl_checkpoint_find(checkpoint, "w");
    assert_int_equal(gl_checkpoint_read(wide, 0, 2, GL_BF16, rounded, &err), GL_OK);
    assert_memory_equal(rounded, ((gl_bf16[]){0x3F80, 0x3F82}), sizeof rounded); /* ties to even */

    assert_int_equal(truncate(SINGLE, 20), 0);
    assert_int_equal(gl_checkpoint_read(wide, 0, 2, GL_F32, values, &err), GL_DATA_LOSS);
    assert_non_null(strstr(err.message, "cannot read tensor w from ./" SINGLE));
    gl_checkpoint_close(checkpoint);
}

static void a_name_is_found_in_the_hugging_face_cache(void **state) {
    (void)state;
    unsetenv("HF_HUB_CACHE");
    unsetenv("HUGGINGFACE_HUB_CACHE");
    setenv("HF_HOME", ".", 1);
    expect_refusal("org/tiny", false, "neither a folder nor in the Hugging Face cache at ./hub");
    expect_refusal("./absent", false, "./absent: No such file");
    static const char *const folders[] = {"hub", "hub/models--org--tiny",
                                          "hub/models--org--tiny/refs",
                                          "hub/models--org--tiny/snapshots"};
    for (size_t i = 0; i < GL_COUNT(folders); i++)
        assert_int_equal(mkdir(folders[i], 0700), 0);
    write_text("hub/models--org--tiny/refs/main", "0123abc");
    assert_int_equal(symlink(TINY, "hub/models--org--tiny/snapshots/0123abc"), 0);
    gl_model *model = open_model("org/tiny", false);
    assert_int_equal(model->info.vocab, 384);
    assert_int_equal(model->info.path[0], '/');
    gl_model_close(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(wrong_tensors_are_refused_by_name),
        SCRATCH_TEST(weights_are_widened_only_where_f32_would_lose_by_it),
        SCRATCH_TEST(damaged_headers_are_refused),
        SCRATCH_TEST(damaged_files_are_refused),
        SCRATCH_TEST(damaged_shard_sets_are_refused),
        SCRATCH_TEST(f16_and_f32_are_converted),
        SCRATCH_TEST(a_name_is_found_in_the_hugging_face_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
