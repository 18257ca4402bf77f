/* tokenizer.h: byte-level BPE as a Hugging Face tokenizer.json describes it. */
#ifndef GL_COORDINATOR_TEXT_TOKENIZER_TOKENIZER_H
#define GL_COORDINATOR_TEXT_TOKENIZER_TOKENIZER_H
#include <stdbool.h>

#include "base/status.h"
#include "base/text.h"
#include "coordinator/text/tokenizer/encode_options.h"

/* Threads: a loaded tokenizer never changes, so any number of threads may use it at once. */
typedef struct gl_tokenizer gl_tokenizer;

/* Reads the tokenizer's files in `folder`. Where there are none, it succeeds and *out is NULL.
 * A damaged file, or a part that is not supported, is refused by name. */
gl_status gl_tokenizer_load(const char *folder, gl_tokenizer **out, gl_error *err);
/* Loads a speech model's tokenizer, which only decodes. Each token's text is its name in the
 * vocabulary, as it stands. */
gl_status gl_tokenizer_load_pieces(const char *folder, gl_tokenizer **out, gl_error *err);
/* Accepts NULL. */
void gl_tokenizer_destroy(gl_tokenizer *tokenizer);

/* A token that encoding finds in a text by its spelling, such as <|im_end|>. */
typedef struct {
    gl_text text;
    int32_t id;
    bool special;
} gl_added_token_info;

/* Points *tokens at the added tokens, and returns how many there are. */
size_t gl_tokenizer_added_tokens(const gl_tokenizer *tokenizer, const gl_added_token_info **tokens);

/* Gives a prompt's ids, which never end with an EOS of the post-processor's. The text must be valid
 * UTF-8. Once it is sure to have over `most_ids` tokens, this stops with GL_RESOURCE_EXHAUSTED.
 * On success the caller frees ids->items; the count may be 0. The ids are the files', so check them
 * against the model's vocabulary. */
gl_status gl_tokenizer_encode(const gl_tokenizer *tokenizer, gl_text text,
                              gl_encode_options options, gl_int_list *ids, gl_error *err);
/* Whether the text's length alone shows that it has more than `tokens` tokens. It reads no more of
 * the text than it takes to be sure. */
bool gl_tokenizer_must_have_over(const gl_tokenizer *tokenizer, gl_text text, size_t tokens);
/* The id of the config's eos_token, or -1. */
int32_t gl_tokenizer_eos(const gl_tokenizer *tokenizer);
/* A hash of all that decides ids and text, the guards included. How the files spell it does
 * not count, and result files keep it, so it must be the same in every release. NULL gives 0. */
uint64_t gl_tokenizer_digest(const gl_tokenizer *tokenizer, gl_token_guards guards);
/* The bytes that `id` adds to generated text, which need not be whole UTF-8. They are empty for a
 * special token, and for any id that has no token. */
gl_text gl_tokenizer_token(const gl_tokenizer *tokenizer, int32_t id);
/* The bytes of a special token, and none for any other id. */
gl_text gl_tokenizer_special_token(const gl_tokenizer *tokenizer, int32_t id);

#endif
