#include "coordinator/text/tokenizer/files.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/json.h"
#include "base/memory.h"
#include "coordinator/text/tokenizer/internal.h"

enum { MAX_FILE_BYTES = 16 << 20 };

const char *const gl_standard_tokens[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                          "pad_token", "cls_token", "mask_token"};

/* The tokenizer classes of transformers that can do without a tokenizer.json. */
typedef struct {
    const char *name, *model_type;
    const char *pattern; /* which splits text after NFC; NULL for ByteLevel's own, with no NFC */
    const char *default_tokens[3]; /* the keys that are <|endoftext|> unless the config says */
} tokenizer_class;

#define QWEN_PATTERN(letters, not_symbols)                                                         \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?" letters "+|\\p{N}| ?[^\\s" not_symbols   \
    "\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

static const tokenizer_class classes[] = {
    {"Qwen3_5Tokenizer",
     "qwen4",
     QWEN_PATTERN("[\\p{L}\\p{M}]", "\\p{L}\\p{M}"),
     {"eos_token", "unk_token", "pad_token"}},
    {"Qwen2Tokenizer",
     NULL,
     QWEN_PATTERN("\\p{L}", "\\p{L}"),
     {"eos_token", "unk_token", "pad_token"}},
    {"GPT2Tokenizer", NULL, NULL, {"bos_token", "eos_token", "unk_token"}},
};

/* A dangling link is damage, not absence. */
static bool is_absent(const char *path) {
    struct stat info;
    return lstat(path, &info) != 0 && errno == ENOENT;
}

static gl_status read_text(const char *path, json_t **out, gl_error *err) {
    struct stat info;
    bool fits = stat(path, &info) == 0 && S_ISREG(info.st_mode) && info.st_size <= MAX_FILE_BYTES;
    FILE *file = fits ? fopen(path, "rb") : NULL;
    if (file) {
        char *bytes = gl_alloc(info.st_size + 1, 1);
        if (fread(bytes, 1, info.st_size, file) == (size_t)info.st_size) {
            size_t mark = strncmp(bytes, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
            *out = json_stringn(bytes + mark, info.st_size - mark);
        }
        free(bytes);
        fclose(file);
    }
    return *out ? GL_OK
                : gl_fail(err, GL_INVALID_ARGUMENT, "cannot read %s as UTF-8 text of up to %d MiB",
                          path, MAX_FILE_BYTES >> 20);
}

gl_status gl_tokenizer_read_text(const char *folder, const char *name, json_t **out,
                                 gl_error *err) {
    char *path = gl_format("%s/%s", folder, name);
    *out = NULL;
    gl_status status = is_absent(path) ? GL_OK : read_text(path, out, err);
    free(path);
    return status;
}

static gl_status read_json(const char *folder, const char *name, json_t **out, gl_error *err) {
    char *path = gl_format("%s/%s", folder, name);
    *out = NULL;
    gl_status status = is_absent(path) ? GL_OK : gl_json_load(path, out, err);
    free(path);
    return status;
}

gl_status gl_tokenizer_read_json(const char *folder, json_t **out, gl_error *err) {
    return read_json(folder, "tokenizer.json", out, err);
}

gl_status gl_tokenizer_read_fields(const char *folder, const char *name, json_t *object,
                                   gl_error *err) {
    json_t *fields;
    GL_TRY(read_json(folder, name, &fields, err));
    if (fields)
        json_object_update_new(object, fields);
    return GL_OK;
}

gl_status gl_tokenizer_read_config(const char *folder, json_t *config, gl_error *err) {
    GL_TRY(gl_tokenizer_read_fields(folder, "tokenizer_config.json", config, err));
    if (json_object_get(config, "added_tokens_decoder"))
        return GL_OK;
    return gl_tokenizer_read_fields(folder, "special_tokens_map.json", config, err);
}

json_t *gl_token_content(json_t *token) {
    json_t *content = json_is_object(token) ? json_object_get(token, "content") : token;
    return json_is_string(content) ? content : NULL;
}

json_t *gl_named_tokens(json_t *config) {
    json_t *named = json_object(), *token;
    const char *key;
    for (size_t i = 0; i < GL_COUNT(gl_standard_tokens); i++)
        if (gl_token_content(token = json_object_get(config, gl_standard_tokens[i])))
            json_object_set(named, gl_standard_tokens[i], token);
    json_object_foreach(config, key, token) {
        const char *ending = strrchr(key, '_');
        if (ending && strcmp(ending, "_token") == 0 && gl_token_content(token))
            json_object_set(named, key, token);
    }
    json_object_foreach(json_object_get(config, "extra_special_tokens"), key, token) {
        if (gl_token_content(token))
            json_object_set(named, key, token);
    }
    return named;
}

static bool starts_with(const char *text, const char *start) {
    return start && strncmp(text, start, strlen(start)) == 0;
}

/* A model's type overrides the class that its files name. *out is NULL for any other class. */
static gl_status find_class(const char *folder, const json_t *config, const tokenizer_class **out,
                            gl_error *err) {
    json_t *model;
    GL_TRY(read_json(folder, "config.json", &model, err));
    const char *name = gl_part_string(config, "tokenizer_class");
    if (!*name)
        name = gl_part_string(model, "tokenizer_class");
    *out = NULL;
    for (const tokenizer_class *class = classes; class < classes + GL_COUNT(classes) && !*out;
         class ++)
        if (starts_with(name, class->name) ||
            starts_with(gl_part_string(model, "model_type"), class->model_type))
            *out = class;
    json_decref(model);
    return GL_OK;
}

static json_t *list_merges(const char *text) {
    json_t *merges = json_array();
    for (size_t size; (size = strcspn(text += strspn(text, "\r\n"), "\r\n")) > 0; text += size)
        if (!starts_with(text, "#version"))
            json_array_append_new(merges, json_stringn(text, size));
    return merges;
}

static gl_status join_vocabulary_files(const char *folder, const tokenizer_class *class,
                                       json_t **out, gl_error *err) {
    json_t *vocabulary, *merges;
    GL_TRY(read_json(folder, "vocab.json", &vocabulary, err));
    if (!vocabulary)
        return GL_OK;
    *out =
        json_pack("{s{so} s{ss s[{ss sb}]}}", "model", "vocab", vocabulary, "pre_tokenizer", "type",
                  "Sequence", "pretokenizers", "type", "ByteLevel", "use_regex", !class->pattern);
    json_object_set_new(*out, "made_of", json_string("vocab.json and merges.txt"));
    if (class->pattern) {
        json_object_set_new(*out, "normalizer", json_pack("{ss}", "type", "NFC"));
        json_array_insert_new(
            json_object_get(json_object_get(*out, "pre_tokenizer"), "pretokenizers"), 0,
            json_pack("{ss ss s{ss}}", "type", "Split", "behavior", "Isolated", "pattern", "Regex",
                      class->pattern));
    }
    GL_TRY(gl_tokenizer_read_text(folder, "merges.txt", &merges, err));
    if (!merges)
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s has vocab.json, but no merges.txt", folder);
    json_object_set_new(json_object_get(*out, "model"), "merges",
                        list_merges(json_string_value(merges)));
    json_decref(merges);
    return GL_OK;
}

/* transformers' tokenizer classes build the pre-tokenizer's last step themselves, from the
 * config. */
static void set_prefix_space(json_t *step, const json_t *config) {
    json_t *wanted = json_object_get(config, "add_prefix_space");
    json_t *steps = json_object_get(step, "pretokenizers");
    if (steps)
        step = json_array_get(steps, json_array_size(steps) - 1);
    if (json_is_boolean(wanted))
        json_object_set(step, "add_prefix_space", wanted);
}

/* The added tokens of a tokenizer.json, as other files add to them. */
typedef struct {
    json_t *list, *by_content;
    const json_t *vocabulary;
    json_int_t next_id;
} added_tokens;

static json_t *find_added(const added_tokens *added, json_t *token) {
    const json_t *content = gl_token_content(token);
    return content ? json_object_get(added->by_content, json_string_value(content)) : NULL;
}

static void index_added(added_tokens *added, json_t *entry) {
    json_object_set(added->by_content, gl_part_string(entry, "content"), entry);
    added->next_id = GL_MAX(added->next_id, gl_part_id(json_object_get(entry, "id")) + 1);
}

/* As in `tokenizers`, a new token takes the next id whatever its file says, and a token that has
 * been special stays so. */
static void add_token(added_tokens *added, json_t *token, bool special) {
    json_t *content = gl_token_content(token), *entry = find_added(added, token);
    if (json_string_length(content) == 0)
        return;
    if (!entry) {
        int32_t id = gl_part_id(json_object_get(added->vocabulary, json_string_value(content)));
        entry = json_pack("{sO sI}", "content", content, "id", id < 0 ? added->next_id : id);
        index_added(added, entry);
        json_array_append_new(added->list, entry);
    }
    special |= gl_part_flag(token, "special");
    json_object_set_new(entry, "special", json_boolean(special || gl_part_flag(entry, "special")));
    json_t *normalized = json_object_get(token, "normalized");
    json_object_set(entry, "normalized", normalized ? normalized : json_boolean(!special));
    static const char *const flags[] = {"single_word", "lstrip", "rstrip"};
    for (size_t i = 0; i < GL_COUNT(flags); i++)
        json_object_set(entry, flags[i], json_boolean(gl_part_flag(token, flags[i])));
}

static bool has_content(json_t *tokens, json_t *token) {
    const char *key;
    json_t *other;
    json_object_foreach(tokens, key, other) {
        if (json_equal(gl_token_content(other), gl_token_content(token)))
            return true;
    }
    return false;
}

typedef struct {
    long long id;
    json_t *token;
} numbered_token;

static int compare_ids(const void *left, const void *right) {
    long long a = ((const numbered_token *)left)->id, b = ((const numbered_token *)right)->id;
    return (a > b) - (a < b);
}

/* `by_id` maps ids in decimal to tokens. Those that are among `specials` become special. */
static void add_in_order(added_tokens *added, json_t *by_id, json_t *specials) {
    numbered_token *tokens = gl_alloc(json_object_size(by_id), sizeof *tokens);
    size_t count = 0;
    const char *id;
    json_t *token;
    json_object_foreach(by_id, id, token) {
        tokens[count++] = (numbered_token){strtoll(id, NULL, 10), token};
    }
    qsort(tokens, count, sizeof *tokens, compare_ids);
    for (size_t i = 0; i < count; i++)
        add_token(added, tokens[i].token, has_content(specials, tokens[i].token));
    free(tokens);
}

/* Older checkpoints list added tokens in a file of their own, which tokenizer.json overrides. */
static gl_status add_old_tokens(const char *folder, added_tokens *added, json_t *specials,
                                gl_error *err) {
    json_t *ids, *id, *by_id;
    const char *content;
    GL_TRY(read_json(folder, "added_tokens.json", &ids, err));
    by_id = json_object();
    json_object_foreach(ids, content, id) {
        char key[16];
        snprintf(key, sizeof key, "%d", gl_part_id(id));
        if (!json_object_get(added->by_content, content))
            json_object_set_new(by_id, key, json_string(content));
    }
    add_in_order(added, by_id, specials);
    json_decref(by_id);
    json_decref(ids);
    return GL_OK;
}

/* The named tokens, and then those that the config only lists, under keys of no meaning. */
static json_t *all_special_tokens(json_t *config) {
    json_t *specials = gl_named_tokens(config);
    json_t *listed = json_object_get(config, "extra_special_tokens");
    if (!json_array_size(listed))
        listed = json_object_get(config, "additional_special_tokens");
    for (size_t i = 0; i < json_array_size(listed); i++) {
        char key[24];
        snprintf(key, sizeof key, "%zu", i);
        json_object_set(specials, key, json_array_get(listed, i));
    }
    return specials;
}

static gl_status add_tokens(const char *folder, json_t *config, added_tokens *added,
                            gl_error *err) {
    json_t *named = gl_named_tokens(config), *specials = all_special_tokens(config), *token;
    json_t *by_id = json_object_get(config, "added_tokens_decoder");
    for (size_t i = 0; i < json_array_size(added->list); i++) {
        token = json_array_get(added->list, i);
        index_added(added, token);
        if (!by_id && has_content(named, token))
            json_object_set(token, "special", json_true());
    }
    add_in_order(added, by_id, named);
    gl_status status = by_id ? GL_OK : add_old_tokens(folder, added, specials, err);
    const char *key;
    json_object_foreach(specials, key, token) {
        if (!find_added(added, token))
            add_token(added, token, true);
    }
    json_decref(named);
    json_decref(specials);
    return status;
}

static gl_status apply_config(const char *folder, json_t *config, bool has_own_file, json_t *json,
                              gl_error *err) {
    static const char cleans[] =
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";
    if (gl_part_flag(config, "clean_up_tokenization_spaces") && gl_part_flag(config, cleans))
        return gl_fail(err, GL_UNIMPLEMENTED, "%s/tokenizer_config.json: %s is not supported",
                       folder, cleans);
    if (!json_is_array(json_object_get(json, "added_tokens")))
        json_object_set_new(json, "added_tokens", json_array());
    const json_t *vocabulary = json_object_get(json_object_get(json, "model"), "vocab");
    added_tokens added = {json_object_get(json, "added_tokens"), json_object(), vocabulary,
                          (json_int_t)json_object_size(vocabulary)};
    gl_status status = add_tokens(folder, config, &added, err);
    /* Beside a tokenizer.json, only its own post-processor counts. */
    json_t *first = json_object_get(find_added(&added, json_object_get(config, "bos_token")), "id");
    if (!has_own_file && gl_part_flag(config, "add_bos_token") && first)
        json_object_set_new(json, "post_processor",
                            json_pack("{ss s[{s{ss}}] s{s{s[O]}}}", "type", "TemplateProcessing",
                                      "single", "SpecialToken", "id", "bos", "special_tokens",
                                      "bos", "ids", first));
    json_decref(added.by_content);
    json_object_set(json, "eos_token", gl_token_content(json_object_get(config, "eos_token")));
    json_object_set(json, "split_special_tokens", json_object_get(config, "split_special_tokens"));
    return status;
}

static gl_status assemble(const char *folder, json_t *config, json_t **out, gl_error *err) {
    const tokenizer_class *class;
    GL_TRY(gl_tokenizer_read_json(folder, out, err));
    GL_TRY(gl_tokenizer_read_config(folder, config, err));
    GL_TRY(find_class(folder, config, &class, err));
    bool has_own_file = *out;
    if (!has_own_file && class)
        GL_TRY(join_vocabulary_files(folder, class, out, err));
    if (!*out)
        return GL_OK;
    for (size_t i = 0; class && i < GL_COUNT(class->default_tokens); i++)
        if (!json_object_get(config, class->default_tokens[i]))
            json_object_set_new(config, class->default_tokens[i], json_string("<|endoftext|>"));
    if (class)
        set_prefix_space(json_object_get(*out, "pre_tokenizer"), config);
    return apply_config(folder, config, has_own_file, *out, err);
}

gl_status gl_tokenizer_assemble(const char *folder, json_t **out, gl_error *err) {
    json_t *config = json_object();
    gl_status status = assemble(folder, config, out, err);
    json_decref(config);
    return status;
}
