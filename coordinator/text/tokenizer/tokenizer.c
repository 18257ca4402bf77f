#include "coordinator/text/tokenizer/tokenizer.h"

#include <stdlib.h>

#include "base/digest.h"
#include "base/json.h"
#include "base/memory.h"
#include "coordinator/text/tokenizer/files.h"
#include "coordinator/text/tokenizer/internal.h"

typedef struct {
    uint32_t start, size;
    bool special;
} span;

struct gl_tokenizer {
    json_t *json;
    bool pieces_only;
    int32_t eos;
    gl_int_list leading_ids;
    gl_added_tokens raw_tokens, normalized_tokens;
    gl_added_token_info *added; /* both of those sets, as the file spells them */
    size_t added_count;
    gl_normalizer *normalizer;
    gl_pretokenizer *pretokenizer;
    gl_bpe *bpe;
    gl_text_buffer token_bytes; /* all tokens, end to end */
    span *tokens;               /* by id */
    size_t token_count;
    uint64_t vocabulary_digest; /* a sum, so that the order of the keys does not count */

    /* A token stands for at most `longest` of the bytes that `counts` is true for. Others may be
     * dropped. */
    uint64_t longest;
    bool counts[256], strips_spaces;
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
    tokenizer->tokens[id] =
        (span){.start = (uint32_t)start, .size = (uint32_t)(tokenizer->token_bytes.size - start)};
    tokenizer->longest = GL_MAX(tokenizer->longest, tokenizer->tokens[id].size);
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

static gl_status read_added_token(gl_tokenizer *tokenizer, const json_t *json, gl_text content,
                                  gl_error *err) {
    bool special = gl_part_flag(json, "special");
    gl_added_token token = {.id = gl_part_id(json_object_get(json, "id")),
                            .single_word = gl_part_flag(json, "single_word"),
                            .lstrip = gl_part_flag(json, "lstrip"),
                            .rstrip = gl_part_flag(json, "rstrip")};
    set_token(tokenizer, token.id, content);
    tokenizer->tokens[token.id].special = special;
    if (json_equal(json_object_get(json, "content"), json_object_get(tokenizer->json, "eos_token")))
        tokenizer->eos = token.id;
    if (tokenizer->pieces_only ||
        (special && gl_part_flag(tokenizer->json, "split_special_tokens")))
        return GL_OK;
    tokenizer->added =
        gl_make_room(tokenizer->added, tokenizer->added_count, sizeof *tokenizer->added);
    tokenizer->added[tokenizer->added_count++] = (gl_added_token_info){content, token.id, special};
    bool normalized = gl_part_flag(json, "normalized");
    gl_status status = GL_OK;
    if (normalized)
        status = gl_normalize(tokenizer->normalizer, content, &token.content, err);
    else
        gl_text_append(&token.content, content);
    tokenizer->longest = GL_MAX(tokenizer->longest, token.content.size);
    tokenizer->strips_spaces |= token.lstrip || token.rstrip;
    gl_added_tokens_add(normalized ? &tokenizer->normalized_tokens : &tokenizer->raw_tokens, token);
    return status;
}

static gl_status read_added_tokens(gl_tokenizer *tokenizer, const json_t *list, gl_error *err) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *json = json_array_get(list, i), *string = json_object_get(json, "content");
        gl_text content = {json_string_value(string), json_string_length(string)};
        if (gl_part_id(json_object_get(json, "id")) < 0 || !content.size)
            return gl_fail(err, GL_INVALID_ARGUMENT, "added_tokens[%zu] lacks an id or content", i);
        GL_TRY(read_added_token(tokenizer, json, content, err));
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
    GL_TRY(
        gl_pretokenizer_read(gl_json_field(json, "pre_tokenizer"), &tokenizer->pretokenizer, err));
    GL_TRY(read_post_processor(tokenizer, gl_json_field(json, "post_processor"), err));
    const json_t *decoder = gl_json_field(json, "decoder");
    if (decoder && !gl_part_is(decoder, "ByteLevel"))
        return gl_part_unsupported(decoder, "decoder", err);
    return GL_OK;
}

static void find_counted_bytes(gl_tokenizer *tokenizer) {
    uint64_t shrinkage = gl_normalizer_shrinkage(tokenizer->normalizer);
    tokenizer->longest = GL_MIN(tokenizer->longest * shrinkage, UINT32_MAX);
    bool is_sure = !gl_pretokenizer_drops_text(tokenizer->pretokenizer);
    /* Normalisation may turn any byte into one that the vocabulary lacks. */
    for (int byte = 0; byte < 0xF5 && shrinkage > 1; byte++)
        is_sure &= gl_bpe_has_byte(tokenizer->bpe, byte) || byte == 0xC0 || byte == 0xC1;
    for (int byte = 0; byte < 256 && is_sure; byte++) {
        bool may_be_space =
            byte <= ' ' || (byte >= 0x80 && byte <= 0xC2) || (byte >= 0xE1 && byte <= 0xE3);
        tokenizer->counts[byte] =
            gl_bpe_has_byte(tokenizer->bpe, byte) && !(tokenizer->strips_spaces && may_be_space);
    }
}

static gl_status read_json(gl_tokenizer *tokenizer, const json_t *json, gl_error *err) {
    json_t *vocabulary = json_object_get(json_object_get(json, "model"), "vocab");
    if (!tokenizer->pieces_only)
        GL_TRY(read_parts(tokenizer, json, err));
    else if (!json_is_object(vocabulary))
        return gl_fail(err, GL_INVALID_ARGUMENT, "model.vocab must map each piece to its id");
    GL_TRY(read_vocabulary(tokenizer, vocabulary, err));
    GL_TRY(read_added_tokens(tokenizer, json_object_get(json, "added_tokens"), err));
    if (!tokenizer->pieces_only)
        find_counted_bytes(tokenizer);
    return GL_OK;
}

static gl_status load(const char *folder, bool pieces_only, gl_tokenizer **out, gl_error *err) {
    json_t *json;
    gl_status status = pieces_only ? gl_tokenizer_read_json(folder, &json, err)
                                   : gl_tokenizer_assemble(folder, &json, err);
    *out = NULL;
    if (status != GL_OK || !json) {
        json_decref(json);
        return status;
    }
    gl_tokenizer *tokenizer = gl_alloc(1, sizeof *tokenizer);
    *tokenizer = (gl_tokenizer){json, pieces_only, .eos = -1};
    if (read_json(tokenizer, json, err) == GL_OK) {
        *out = tokenizer;
        return GL_OK;
    }
    const char *source = gl_part_string(json, "made_of");
    status = gl_fail_within(err, "%s/%s", folder, *source ? source : "tokenizer.json");
    gl_tokenizer_destroy(tokenizer);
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
    gl_pretokenizer_destroy(tokenizer->pretokenizer);
    gl_bpe_destroy(tokenizer->bpe);
    free(tokenizer->added);
    json_decref(tokenizer->json);
    free(tokenizer->leading_ids.items);
    free(tokenizer->token_bytes.bytes);
    free(tokenizer->tokens);
    free(tokenizer);
}

size_t gl_tokenizer_added_tokens(const gl_tokenizer *tokenizer,
                                 const gl_added_token_info **tokens) {
    *tokens = tokenizer->added;
    return tokenizer->added_count;
}

/* One text that is being encoded. It is cut at the raw added tokens, normalised, cut at the
 * normalised ones, split into words and merged. The functions below stand in the reverse order. */
typedef struct {
    const gl_tokenizer *tokenizer;
    const char *start; /* of the whole text */
    gl_encoding encoding;
    bool traces_normal_form; /* a normalised token has a guard, so origins are needed there too */
} job;

/* A guarded token may be in the vocabulary too, where merges can reach it. A word that does so is
 * encoded byte by byte. */
static gl_status encode_word(void *context, gl_text word, gl_error *err) {
    job *work = context;
    gl_int_list *ids = &work->encoding.ids;
    size_t first = ids->count;
    GL_TRY(gl_bpe_encode(work->tokenizer->bpe, word, &work->encoding, err));
    bool is_guarded = false;
    for (size_t i = first; work->encoding.options.origins && i < ids->count; i++)
        is_guarded |= gl_guarded_origins(work->encoding.options.guards, ids->items[i]) != 0;
    if (is_guarded)
        ids->count = first;
    for (size_t i = 0; is_guarded && i < word.size; i++)
        GL_TRY(gl_bpe_encode(work->tokenizer->bpe, gl_text_slice(word, i, i + 1), &work->encoding,
                             err));
    return GL_OK;
}

static gl_status encode_normalized(void *context, gl_text text, gl_error *err) {
    job *work = context;
    return gl_pretokenize(work->tokenizer->pretokenizer, text, encode_word, work, err);
}

/* Each writer's stretch is normalised alone, so that the result's origins are known. */
static gl_status normalize_traced(const gl_normalizer *normalizer, gl_text text,
                                  const char *origins, gl_traced_text *out, gl_error *err) {
    for (size_t start = 0, end = 0; start < text.size; start = end) {
        while (end < text.size && origins[end] == origins[start])
            end++;
        GL_TRY(gl_normalize(normalizer, gl_text_slice(text, start, end), &out->text, err));
        gl_text_append_copies(&out->origins, origins[start], out->text.size - out->origins.size);
    }
    return GL_OK;
}

static gl_status encode_raw(void *context, gl_text text, gl_error *err) {
    job *work = context;
    const gl_normalizer *normalizer = work->tokenizer->normalizer;
    const gl_added_tokens *tokens = &work->tokenizer->normalized_tokens;
    const char *origins = work->encoding.options.origins;
    origins = work->traces_normal_form ? origins + (text.bytes - work->start) : NULL;
    if (gl_normalizer_shrinkage(normalizer) == 1)
        return gl_added_tokens_cut(tokens, text, origins, &work->encoding, encode_normalized, work,
                                   err);
    gl_traced_text normal = {0};
    gl_status status = origins ? normalize_traced(normalizer, text, origins, &normal, err)
                               : gl_normalize(normalizer, text, &normal.text, err);
    if (status == GL_OK)
        status = gl_added_tokens_cut(tokens, gl_text_of(&normal.text), normal.origins.bytes,
                                     &work->encoding, encode_normalized, work, err);
    gl_traced_text_clear(&normal);
    return status;
}

bool gl_tokenizer_must_have_over(const gl_tokenizer *tokenizer, gl_text text, size_t tokens) {
    if (text.size <= tokens || text.size <= tokens * tokenizer->longest)
        return false;
    size_t counted = 0, most = tokens * tokenizer->longest;
    for (size_t i = 0; i < text.size && counted <= most; i++)
        counted += tokenizer->counts[(uint8_t)text.bytes[i]];
    return counted > most;
}

gl_status gl_tokenizer_encode(const gl_tokenizer *tokenizer, gl_text text,
                              gl_encode_options options, gl_int_list *ids, gl_error *err) {
    if (gl_tokenizer_must_have_over(tokenizer, text, options.most_ids))
        return gl_encoding_too_long(err);
    job work = {tokenizer,
                text.bytes,
                {.options = options},
                options.origins &&
                    gl_added_tokens_have_guard(&tokenizer->normalized_tokens, options.guards)};
    for (size_t i = 0; options.adds_leading && i < tokenizer->leading_ids.count; i++)
        gl_int_list_add(&work.encoding.ids, tokenizer->leading_ids.items[i]);
    gl_status status = gl_added_tokens_cut(&tokenizer->raw_tokens, text, options.origins,
                                           &work.encoding, encode_raw, &work, err);
    if (status == GL_OK)
        *ids = work.encoding.ids;
    else
        free(work.encoding.ids.items);
    return status;
}

int32_t gl_tokenizer_eos(const gl_tokenizer *tokenizer) {
    return tokenizer->eos;
}

uint64_t gl_tokenizer_digest(const gl_tokenizer *tokenizer, gl_token_guards guards) {
    if (!tokenizer)
        return 0;
    uint64_t digest = tokenizer->vocabulary_digest;
    digest = gl_added_tokens_digest(digest, &tokenizer->raw_tokens, guards);
    digest = gl_added_tokens_digest(digest, &tokenizer->normalized_tokens, guards);
    for (size_t id = 0; id < tokenizer->token_count; id++) {
        span token = tokenizer->tokens[id];
        if (token.size)
            digest = gl_digest_bytes(digest + 2 * id + token.special,
                                     tokenizer->token_bytes.bytes + token.start, token.size);
    }
    if (tokenizer->pieces_only)
        return digest;
    for (size_t i = 0; i < tokenizer->leading_ids.count; i++)
        digest = gl_digest_number(digest, tokenizer->leading_ids.items[i]);
    digest = gl_digest_number(digest, (uint64_t)tokenizer->eos);
    digest = gl_normalizer_digest(digest, tokenizer->normalizer);
    digest = gl_pretokenizer_digest(digest, tokenizer->pretokenizer);
    return gl_bpe_digest(digest, tokenizer->bpe);
}

static gl_text text_of_token(const gl_tokenizer *tokenizer, int32_t id, bool special) {
    if (id < 0 || (size_t)id >= tokenizer->token_count)
        return (gl_text){"", 0};
    span token = tokenizer->tokens[id];
    if (!token.size || token.special != special)
        return (gl_text){"", 0};
    return (gl_text){tokenizer->token_bytes.bytes + token.start, token.size};
}

gl_text gl_tokenizer_token(const gl_tokenizer *tokenizer, int32_t id) {
    return text_of_token(tokenizer, id, false);
}

gl_text gl_tokenizer_special_token(const gl_tokenizer *tokenizer, int32_t id) {
    return text_of_token(tokenizer, id, true);
}
