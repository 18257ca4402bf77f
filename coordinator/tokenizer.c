#include "coordinator/tokenizer.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/digest.h"
#include "base/json.h"
#include "base/memory.h"
#include "coordinator/chat.h"
#include "coordinator/tokenizer_parts.h"

/* Normalisation makes text at most 11 times longer, and a word's positions must fit 31 bits. */
enum { MAX_TEXT_BYTES = 128 << 20 };

typedef struct {
    size_t start, size;
} span;

struct gl_tokenizer {
    json_t *json;
    bool pieces_only;
    gl_int_list leading_ids;
    gl_added_tokens raw_tokens, normalized_tokens;
    gl_normalizer *normalizer;
    gl_splitter *splitter;
    gl_bpe *bpe;
    gl_chat *chat;
    gl_text_buffer token_bytes; /* all tokens, end to end */
    span *tokens;               /* by id */
    size_t token_count;
    uint64_t vocabulary_digest; /* a sum, so that the order of the keys does not count */
};

static void set_token(gl_tokenizer *tokenizer, size_t id, gl_text name) {
    size_t known = tokenizer->token_count;
    if (id >= known) {
        tokenizer->token_count = 2 * id + 1;
        tokenizer->tokens = gl_resize(tokenizer->tokens, tokenizer->token_count, sizeof(span));
        memset(tokenizer->tokens + known, 0, (tokenizer->token_count - known) * sizeof(span));
    }
    size_t start = tokenizer->token_bytes.size;
    if (tokenizer->pieces_only)
        gl_text_append(&tokenizer->token_bytes, name);
    else
        gl_bpe_decode(name, &tokenizer->token_bytes);
    tokenizer->tokens[id] = (span){start, tokenizer->token_bytes.size - start};
}

static gl_status read_vocabulary(gl_tokenizer *tokenizer, json_t *vocabulary, gl_error *err) {
    const char *name;
    json_t *value;
    json_object_foreach(vocabulary, name, value) {
        if (gl_part_id(value) < 0)
            return gl_fail(err, GL_INVALID_ARGUMENT, "the token \"%s\" has no valid id", name);
        set_token(tokenizer, gl_part_id(value), gl_text_of_string(name));
        tokenizer->vocabulary_digest += gl_digest_string(gl_part_id(value), name);
    }
    return GL_OK;
}

static gl_status read_added_tokens(gl_tokenizer *tokenizer, const json_t *list, gl_error *err) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *json = json_array_get(list, i), *string = json_object_get(json, "content");
        gl_text content = {json_string_value(string), json_string_length(string)};
        gl_added_token token = {.id = gl_part_id(json_object_get(json, "id")),
                                .single_word = gl_part_flag(json, "single_word"),
                                .lstrip = gl_part_flag(json, "lstrip"),
                                .rstrip = gl_part_flag(json, "rstrip")};
        if (token.id < 0 || !content.size)
            return gl_fail(err, GL_INVALID_ARGUMENT, "added_tokens[%zu] lacks an id or content", i);
        if (gl_part_flag(json, "normalized") && !tokenizer->pieces_only) {
            token.content = gl_normalize(tokenizer->normalizer, content);
            gl_added_tokens_add(&tokenizer->normalized_tokens, token);
        } else {
            gl_text_append(&token.content, content);
            gl_added_tokens_add(&tokenizer->raw_tokens, token);
        }
        set_token(tokenizer, token.id, gl_part_flag(json, "special") ? (gl_text){0} : content);
    }
    gl_added_tokens_sort(&tokenizer->raw_tokens);
    gl_added_tokens_sort(&tokenizer->normalized_tokens);
    return GL_OK;
}

/* Keeps what comes before the text. A prompt is to be continued, so nothing may follow it. */
static gl_status read_template(gl_tokenizer *tokenizer, const json_t *json, gl_error *err) {
    const json_t *items = json_object_get(json, "single"), *item;
    const json_t *specials = json_object_get(json, "special_tokens");
    for (size_t i = 0; (item = json_object_get(json_array_get(items, i), "SpecialToken")); i++) {
        const char *name = gl_part_string(item, "id");
        const json_t *ids = json_object_get(json_object_get(specials, name), "ids");
        for (size_t j = 0; j < GL_MAX(json_array_size(ids), 1); j++) {
            int32_t id = gl_part_id(json_array_get(ids, j));
            if (id < 0)
                return gl_fail(err, GL_INVALID_ARGUMENT, "the template's \"%s\" has no id", name);
            gl_int_list_add(&tokenizer->leading_ids, id);
        }
    }
    return GL_OK;
}

static gl_status read_post_processor(gl_tokenizer *tokenizer, const json_t *json, gl_error *err) {
    if (!json || gl_part_is(json, "ByteLevel")) /* which only moves offsets */
        return GL_OK;
    if (gl_part_is(json, "TemplateProcessing"))
        return read_template(tokenizer, json, err);
    if (!gl_part_is(json, "Sequence"))
        return gl_part_unsupported(json, "post_processor", err);
    const json_t *steps = json_object_get(json, "processors");
    for (size_t i = json_array_size(steps); i-- > 0;) /* a later step wraps the earlier ones */
        GL_TRY(read_post_processor(tokenizer, json_array_get(steps, i), err));
    return GL_OK;
}

static gl_status read_parts(gl_tokenizer *tokenizer, const json_t *json, gl_error *err) {
    const json_t *model = json_object_get(json, "model");
    GL_TRY(gl_bpe_read(model, &tokenizer->bpe, err));
    GL_TRY(gl_normalizer_read(gl_json_field(json, "normalizer"), &tokenizer->normalizer, err));
    GL_TRY(gl_splitter_read(gl_json_field(json, "pre_tokenizer"), &tokenizer->splitter, err));
    GL_TRY(read_post_processor(tokenizer, gl_json_field(json, "post_processor"), err));
    const json_t *decoder = gl_json_field(json, "decoder");
    if (decoder && !gl_part_is(decoder, "ByteLevel"))
        return gl_part_unsupported(decoder, "decoder", err);
    return GL_OK;
}

static gl_status read_json(gl_tokenizer *tokenizer, const json_t *json, gl_error *err) {
    json_t *vocabulary = json_object_get(json_object_get(json, "model"), "vocab");
    if (!tokenizer->pieces_only)
        GL_TRY(read_parts(tokenizer, json, err));
    else if (!json_is_object(vocabulary))
        return gl_fail(err, GL_INVALID_ARGUMENT, "model.vocab must map each piece to its id");
    GL_TRY(read_vocabulary(tokenizer, vocabulary, err));
    return read_added_tokens(tokenizer, json_object_get(json, "added_tokens"), err);
}

static gl_status load(const char *folder, bool pieces_only, gl_tokenizer **out, gl_error *err) {
    char *path = gl_format("%s/tokenizer.json", folder);
    gl_status status = GL_OK;
    struct stat info;
    *out = NULL;
    if (lstat(path, &info) == 0 || errno != ENOENT) { /* a dangling link is damage, not absence */
        *out = gl_alloc(1, sizeof **out);
        (*out)->pieces_only = pieces_only;
        (*out)->chat = gl_chat_load(folder);
        status = gl_json_load(path, &(*out)->json, err);
        if (status == GL_OK && read_json(*out, (*out)->json, err) != GL_OK)
            status = gl_fail_within(err, "%s", path);
    }
    if (status != GL_OK) {
        gl_tokenizer_destroy(*out);
        *out = NULL;
    }
    free(path);
    return status;
}

gl_status gl_tokenizer_load(const char *folder, gl_tokenizer **out, gl_error *err) {
    return load(folder, false, out, err);
}

gl_status gl_tokenizer_load_pieces(const char *folder, gl_tokenizer **out, gl_error *err) {
    return load(folder, true, out, err);
}

void gl_tokenizer_destroy(gl_tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    gl_added_tokens_clear(&tokenizer->raw_tokens);
    gl_added_tokens_clear(&tokenizer->normalized_tokens);
    gl_normalizer_destroy(tokenizer->normalizer);
    gl_splitter_destroy(tokenizer->splitter);
    gl_bpe_destroy(tokenizer->bpe);
    gl_chat_destroy(tokenizer->chat);
    json_decref(tokenizer->json);
    free(tokenizer->leading_ids.items);
    free(tokenizer->token_bytes.bytes);
    free(tokenizer->tokens);
    free(tokenizer);
}

/* Text flows up through the next three functions, from the last to the first. */
typedef struct {
    const gl_tokenizer *tokenizer;
    gl_int_list ids;
} encoding;

static gl_status encode_word(void *context, gl_text word, gl_error *err) {
    encoding *state = context;
    (void)err;
    gl_bpe_encode(state->tokenizer->bpe, word, &state->ids);
    return GL_OK;
}

static gl_status encode_normalized(void *context, gl_text text, gl_error *err) {
    encoding *state = context;
    return gl_split(state->tokenizer->splitter, text, encode_word, state, err);
}

static gl_status encode_raw(void *context, gl_text text, gl_error *err) {
    encoding *state = context;
    gl_text_buffer normalized = gl_normalize(state->tokenizer->normalizer, text);
    gl_status status =
        gl_added_tokens_cut(&state->tokenizer->normalized_tokens, gl_text_of(&normalized),
                            &state->ids, encode_normalized, state, err);
    free(normalized.bytes);
    return status;
}

gl_status gl_tokenizer_encode(const gl_tokenizer *tokenizer, gl_text text, int32_t **ids,
                              size_t *count, gl_error *err) {
    if (text.size > MAX_TEXT_BYTES)
        return gl_fail(err, GL_INVALID_ARGUMENT, "the text is over %d bytes", MAX_TEXT_BYTES);
    for (size_t at = 0; at < text.size;)
        if (gl_text_next(text, &at) < 0)
            return gl_fail(err, GL_INVALID_ARGUMENT, "the text is not UTF-8 at byte %zu", at);
    encoding state = {.tokenizer = tokenizer};
    for (size_t i = 0; i < tokenizer->leading_ids.count; i++)
        gl_int_list_add(&state.ids, tokenizer->leading_ids.items[i]);
    gl_status status =
        gl_added_tokens_cut(&tokenizer->raw_tokens, text, &state.ids, encode_raw, &state, err);
    if (status != GL_OK) {
        free(state.ids.items);
        return status;
    }
    *ids = state.ids.items;
    *count = state.ids.count;
    return GL_OK;
}

size_t gl_tokenizer_leading_count(const gl_tokenizer *tokenizer) {
    return tokenizer->leading_ids.count;
}

uint64_t gl_tokenizer_digest(const gl_tokenizer *tokenizer) {
    if (!tokenizer)
        return 0;
    uint64_t digest = tokenizer->vocabulary_digest;
    digest = gl_added_tokens_digest(digest, &tokenizer->raw_tokens);
    digest = gl_added_tokens_digest(digest, &tokenizer->normalized_tokens);
    for (size_t id = 0; id < tokenizer->token_count; id++) {
        gl_text text = gl_tokenizer_token(tokenizer, (int32_t)id);
        if (text.size)
            digest = gl_digest_bytes(digest + id, text.bytes, text.size);
    }
    if (tokenizer->pieces_only)
        return digest;
    for (size_t i = 0; i < tokenizer->leading_ids.count; i++)
        digest = gl_digest_number(digest, tokenizer->leading_ids.items[i]);
    digest = gl_normalizer_digest(digest, tokenizer->normalizer);
    digest = gl_splitter_digest(digest, tokenizer->splitter);
    return gl_bpe_digest(digest, tokenizer->bpe);
}

const gl_chat *gl_tokenizer_chat(const gl_tokenizer *tokenizer) {
    return tokenizer->chat;
}

gl_text gl_tokenizer_token(const gl_tokenizer *tokenizer, int32_t id) {
    if (id < 0 || (size_t)id >= tokenizer->token_count || !tokenizer->tokens[id].size)
        return (gl_text){"", 0};
    span token = tokenizer->tokens[id];
    return (gl_text){tokenizer->token_bytes.bytes + token.start, token.size};
}
