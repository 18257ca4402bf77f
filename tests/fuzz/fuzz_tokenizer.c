/* The input is a tokenizer.json. What loads goes on to encode texts and to stream them back. */
#include "coordinator/text/detokenizer.h"
#include "tests/fuzz/fuzzer.h"
#include "tests/fuzz/mutate.h"

enum { SEED_MERGES = 24 };

static const char MIXED_TEXT[] =
    "It's 1984 <longcat_s> the\r\n  <l> e\u0301 ﷺ 가\u11a7 你好 👍🏽 İ <r>  ";

static const int32_t SOME_IDS[] = {0, 1, 2, 3, 20, 130, 200, 255, 260, 1 << 22, INT32_MAX};

static void stream_back(const gl_tokenizer *tokenizer, const int32_t *ids, size_t count) {
    gl_detokenizer *stream = gl_detokenizer_create(tokenizer, (char *[]){"好 x", "<r>"}, 2);
    for (size_t i = 0; i < count; i++)
        assert(ids[i] >= 0 && fuzz_is_utf8(gl_detokenizer_push(stream, ids[i])));
    assert(fuzz_is_utf8(gl_detokenizer_finish(stream)));
    gl_detokenizer_destroy(stream);
}

static void encode(const gl_tokenizer *tokenizer, gl_text text) {
    gl_encode_options options = {.most_ids = SIZE_MAX, .adds_leading = true};
    gl_int_list ids;
    gl_error err;
    text.size = gl_text_valid_size(text); /* the tokenizer takes only UTF-8 */
    if (!fuzz_ok(gl_tokenizer_encode(tokenizer, text, options, &ids, &err), &err))
        return;
    stream_back(tokenizer, ids.items, ids.count);
    free(ids.items);
}

static void use_for_speech(void) {
    gl_tokenizer *tokenizer;
    gl_error err;
    if (!fuzz_ok(gl_tokenizer_load_pieces(".", &tokenizer, &err), &err))
        return;
    stream_back(tokenizer, SOME_IDS, GL_COUNT(SOME_IDS));
    gl_tokenizer_destroy(tokenizer);
}

void fuzz_try(gl_text input) {
    gl_tokenizer *tokenizer;
    gl_error err;
    fuzz_write_file("tokenizer.json", input);
    use_for_speech();
    if (!fuzz_ok(gl_tokenizer_load(".", &tokenizer, &err), &err))
        return;
    encode(tokenizer, fuzz_text(MIXED_TEXT));
    /* The file's start holds its own added tokens and patterns. */
    encode(tokenizer, gl_text_slice(input, 0, GL_MIN(input.size, 400)));
    stream_back(tokenizer, SOME_IDS, GL_COUNT(SOME_IDS));
    gl_tokenizer_destroy(tokenizer);
}

gl_text_buffer fuzz_mutate(gl_text input) {
    return fuzz_mutate_json(input);
}

/* The demo model's, with only its first merges. */
static json_t *small_tokenizer(void) {
    json_t *file = json_load_file(DEMO "/model/tokenizer.json", 0, NULL), *id;
    json_t *model = json_object_get(file, "model"), *merges = json_object_get(model, "merges");
    json_t *vocabulary = json_object_get(model, "vocab");
    size_t kept = json_object_size(vocabulary) - json_array_size(merges) + SEED_MERGES;
    while (json_array_size(merges) > SEED_MERGES)
        json_array_remove(merges, json_array_size(merges) - 1);
    const char *name;
    void *next;
    json_object_foreach_safe(vocabulary, next, name, id) {
        if ((size_t)json_integer_value(id) >= kept)
            json_object_del(vocabulary, name);
    }
    return file;
}

void fuzz_make_seeds(void) {
    static const char *const variants[] = {
        "{}",
        "{'normalizer': {'type': 'Sequence', 'normalizers': [{'type': 'NFKD'}, "
        "{'type': 'Lowercase'}]}, 'added_tokens': [{'id': 300, 'content': '<l>', 'lstrip': true, "
        "'normalized': true}, {'id': 301, 'content': '<r>', 'rstrip': true, 'single_word': true}]}",
        "{'pre_tokenizer': {'pretokenizers': [{'type': 'Digits', 'individual_digits': true}, "
        "{'type': 'Split', 'pattern': {'String': ' '}, 'behavior': 'MergedWithNext'}, "
        "{'type': 'Split', 'pattern': {'Regex': '[a-z]+|.'}, 'behavior': 'Contiguous', "
        "'invert': true}, {'type': 'ByteLevel', 'add_prefix_space': true}]}}",
        "{'model': {'ignore_merges': true, 'merges': ['t h']}, 'post_processor': "
        "{'type': 'Sequence', 'processors': [{'type': 'ByteLevel'}]}}",
    };
    for (size_t i = 0; i < GL_COUNT(variants); i++) {
        json_t *seed = small_tokenizer();
        fuzz_update_json(seed, variants[i]);
        fuzz_add_json_seed(seed);
    }
    fuzz_add_json_seed(json_load_file(FIXTURES "/parakeet-tdt-tiny/tokenizer.json", 0, NULL));
}
