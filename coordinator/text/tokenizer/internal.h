/* internal.h: the four parts of a tokenizer, in the order that text meets them.
 * Each is read from its own key of tokenizer.json (NULL if absent) and may point into that JSON.
 * Each destroy accepts NULL, and must be called after a failed read too. All text is valid UTF-8.
 * Each digest function adds what the part does to a hash; see base/digest.h. */
#ifndef GL_COORDINATOR_TEXT_TOKENIZER_INTERNAL_H
#define GL_COORDINATOR_TEXT_TOKENIZER_INTERNAL_H
#include <jansson.h>
#include <stdbool.h>
#include <string.h>

#include "base/status.h"
#include "base/text.h"
#include "coordinator/text/tokenizer/encode_options.h"

/* Receives each piece, never an empty one, that a part leaves for the next. */
typedef gl_status (*gl_piece_sink)(void *context, gl_text piece, gl_error *err);

/* The ids of one text so far. */
typedef struct {
    gl_int_list ids;
    gl_encode_options options;
} gl_encoding;

static inline gl_status gl_encoding_too_long(gl_error *err) {
    return gl_fail(err, GL_RESOURCE_EXHAUSTED, "the text has too many tokens");
}

/* Fails if there is no reason to go on. */
static inline gl_status gl_encoding_check(const gl_encoding *encoding, gl_error *err) {
    if (encoding->options.cancelled && *encoding->options.cancelled)
        return gl_fail(err, GL_CANCELLED, "the call has ended");
    return encoding->ids.count > encoding->options.most_ids ? gl_encoding_too_long(err) : GL_OK;
}

/* The token is not found where one of these origins wrote any of its bytes. */
static inline int gl_guarded_origins(gl_token_guards guards, int32_t id) {
    return (size_t)id < guards.count ? guards.origins[id] : 0;
}

/* Added tokens are cut out of the text whole, either before or after normalisation. */
typedef struct {
    gl_text_buffer content;
    int32_t id;
    bool single_word, lstrip, rstrip;
} gl_added_token;

typedef struct {
    gl_added_token *tokens; /* in byte order, once gl_added_tokens_sort has run */
    size_t count;
    bool starts[256]; /* whether some token starts with the byte */
} gl_added_tokens;

/* Takes over the token's content. */
void gl_added_tokens_add(gl_added_tokens *set, gl_added_token token);
void gl_added_tokens_sort(gl_added_tokens *set);
void gl_added_tokens_clear(gl_added_tokens *set);
uint64_t gl_added_tokens_digest(uint64_t digest, const gl_added_tokens *set,
                                gl_token_guards guards);
bool gl_added_tokens_have_guard(const gl_added_tokens *set, gl_token_guards guards);
/* Adds each token found to `encoding`, and gives the text between tokens to `sink`. `origins` are
 * those of the text's bytes, or NULL. */
gl_status gl_added_tokens_cut(const gl_added_tokens *set, gl_text text, const char *origins,
                              gl_encoding *encoding, gl_piece_sink sink, void *context,
                              gl_error *err);

typedef struct gl_normalizer gl_normalizer;
gl_status gl_normalizer_read(const json_t *json, gl_normalizer **out, gl_error *err);
void gl_normalizer_destroy(gl_normalizer *normalizer);
uint64_t gl_normalizer_digest(uint64_t digest, const gl_normalizer *normalizer);
/* Appends to *out. It fails if the result would be far longer than any prompt. */
gl_status gl_normalize(const gl_normalizer *normalizer, gl_text text, gl_text_buffer *out,
                       gl_error *err);
/* No text is more than this many times as long as its normal form. It is 1 if there is no step. */
uint64_t gl_normalizer_shrinkage(const gl_normalizer *normalizer);

/* The pre-tokenizer splits text into words, which no merge crosses. */
typedef struct gl_pretokenizer gl_pretokenizer;
gl_status gl_pretokenizer_read(const json_t *json, gl_pretokenizer **out, gl_error *err);
void gl_pretokenizer_destroy(gl_pretokenizer *pretokenizer);
uint64_t gl_pretokenizer_digest(uint64_t digest, const gl_pretokenizer *pretokenizer);
bool gl_pretokenizer_drops_text(const gl_pretokenizer *pretokenizer);
gl_status gl_pretokenize(const gl_pretokenizer *pretokenizer, gl_text text, gl_piece_sink sink,
                         void *context, gl_error *err);

typedef struct gl_bpe gl_bpe;
gl_status gl_bpe_read(const json_t *json, gl_bpe **out, gl_error *err);
void gl_bpe_destroy(gl_bpe *bpe);
uint64_t gl_bpe_digest(uint64_t digest, const gl_bpe *bpe);
/* Adds the word's tokens to `encoding`, in linear time and bounded memory. */
gl_status gl_bpe_encode(const gl_bpe *bpe, gl_text word, gl_encoding *encoding, gl_error *err);
bool gl_bpe_has_byte(const gl_bpe *bpe, uint8_t byte);
/* Appends the bytes that a token's name in the vocabulary stands for. */
void gl_bpe_decode(gl_text name, gl_text_buffer *bytes);

/* A member that should be a string; "" if it is not. */
static inline const char *gl_part_string(const json_t *object, const char *key) {
    const char *value = json_string_value(json_object_get(object, key));
    return value ? value : "";
}

static inline bool gl_part_is(const json_t *part, const char *type) {
    return strcmp(gl_part_string(part, "type"), type) == 0;
}

static inline bool gl_part_flag(const json_t *object, const char *key) {
    return json_is_true(json_object_get(object, key));
}

static inline gl_status gl_part_unsupported(const json_t *part, const char *kind, gl_error *err) {
    return gl_fail(err, GL_UNIMPLEMENTED, "the %s \"%s\" is not supported", kind,
                   gl_part_string(part, "type"));
}

/* A token id, or -1 for anything else. The bound keeps a damaged file from exhausting memory. */
static inline int32_t gl_part_id(const json_t *value) {
    json_int_t id = json_is_integer(value) ? json_integer_value(value) : -1;
    return id >= 0 && id < 1 << 22 ? (int32_t)id : -1;
}

#endif
