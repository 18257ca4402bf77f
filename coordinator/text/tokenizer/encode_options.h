/* encode_options.h: what a caller chooses when it encodes a text, which every part of the
 * tokenizer reads. */
#ifndef GL_COORDINATOR_TEXT_TOKENIZER_ENCODE_OPTIONS_H
#define GL_COORDINATOR_TEXT_TOKENIZER_ENCODE_OPTIONS_H
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

/* Says, by token id, whose text may not spell that token, so that a message cannot forge a turn.
 * Each entry is a mask of origins (base/text.h). Ids from `count` on have no guard. */
typedef struct {
    char *origins;
    size_t count;
} gl_token_guards;

typedef struct {
    size_t most_ids;
    bool adds_leading; /* the post-processor's leading tokens, such as BOS, go first */
    /* Who wrote each byte of the text, or NULL. It changes only between characters. */
    const char *origins;
    gl_token_guards guards;       /* they apply only with `origins` */
    const atomic_bool *cancelled; /* may be NULL */
} gl_encode_options;

#endif
