/* Finds added tokens: the leftmost first, and there the longest. */
#include <stdlib.h>
#include <utf8proc.h>

#include "base/digest.h"
#include "base/memory.h"
#include "coordinator/text/tokenizer/internal.h"

void gl_added_tokens_add(gl_added_tokens *set, gl_added_token token) {
    set->tokens = gl_resize(set->tokens, set->count + 1, sizeof token);
    set->tokens[set->count++] = token;
    set->starts[(uint8_t)token.content.bytes[0]] = true;
}

static int compare_content(const void *left, const void *right) {
    const gl_text_buffer *a = &((const gl_added_token *)left)->content;
    const gl_text_buffer *b = &((const gl_added_token *)right)->content;
    int order = memcmp(a->bytes, b->bytes, GL_MIN(a->size, b->size));
    return order ? order : (a->size > b->size) - (a->size < b->size);
}

void gl_added_tokens_sort(gl_added_tokens *set) {
    if (set->count)
        qsort(set->tokens, set->count, sizeof *set->tokens, compare_content);
}

void gl_added_tokens_clear(gl_added_tokens *set) {
    for (size_t i = 0; i < set->count; i++)
        free(set->tokens[i].content.bytes);
    free(set->tokens);
    *set = (gl_added_tokens){0};
}

bool gl_added_tokens_have_guard(const gl_added_tokens *set, gl_token_guards guards) {
    for (size_t i = 0; i < set->count; i++)
        if (gl_guarded_origins(guards, set->tokens[i].id))
            return true;
    return false;
}

uint64_t gl_added_tokens_digest(uint64_t digest, const gl_added_tokens *set,
                                gl_token_guards guards) {
    for (size_t i = 0; i < set->count; i++) {
        const gl_added_token *token = &set->tokens[i];
        int32_t traits[] = {token->id, token->single_word, token->lstrip, token->rstrip,
                            gl_guarded_origins(guards, token->id)};
        digest = gl_digest_bytes(digest, token->content.bytes, token->content.size);
        digest = gl_digest_bytes(digest, traits, sizeof traits);
    }
    return gl_digest_number(digest, set->count);
}

/* The first token of [low, high) whose byte at `depth` is at least `byte`. */
static size_t first_from(const gl_added_tokens *set, size_t low, size_t high, size_t depth,
                         int byte) {
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if ((uint8_t)set->tokens[middle].content.bytes[depth] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Returns the longest token that `text` starts with and that its writers may spell. The tokens in
 * [low, high) agree with the text on its first `depth` bytes. */
static const gl_added_token *longest_prefix(const gl_added_tokens *set, gl_text text,
                                            const char *origins, gl_token_guards guards) {
    const gl_added_token *longest = NULL;
    int writers = 0;
    size_t low = 0, high = set->count;
    for (size_t depth = 0; depth < text.size && low < high; depth++) {
        uint8_t byte = text.bytes[depth];
        low = first_from(set, low, high, depth, byte);
        high = first_from(set, low, high, depth, byte + 1);
        writers |= origins ? origins[depth] : 0;
        for (; low < high && set->tokens[low].content.size == depth + 1; low++)
            if (!(gl_guarded_origins(guards, set->tokens[low].id) & writers))
                longest = &set->tokens[low];
    }
    return longest;
}

static bool is_space(int32_t c) {
    utf8proc_category_t category = utf8proc_category(c);
    return (c >= '\t' && c <= '\r') || c == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

/* Letters, marks, digits, letter-like numbers, connectors and the two joiners. */
static bool is_word(int32_t c) {
    utf8proc_category_t category = utf8proc_category(c);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || c == 0x200C || c == 0x200D;
}

static bool stands_alone(gl_text text, size_t start, size_t end) {
    return !(start > 0 && is_word(gl_text_previous(text, &start))) &&
           !(end < text.size && is_word(gl_text_next(text, &end)));
}

static size_t before_spaces(gl_text text, size_t start, size_t limit) {
    for (size_t at = start; at > limit && is_space(gl_text_previous(text, &at));)
        start = at;
    return start;
}

static size_t after_spaces(gl_text text, size_t end) {
    for (size_t at = end; at < text.size && is_space(gl_text_next(text, &at));)
        end = at;
    return end;
}

gl_status gl_added_tokens_cut(const gl_added_tokens *set, gl_text text, const char *origins,
                              gl_encoding *encoding, gl_piece_sink sink, void *context,
                              gl_error *err) {
    size_t done = 0;
    for (size_t at = 0; at < text.size && set->count > 0;) {
        if (!set->starts[(uint8_t)text.bytes[at]]) {
            at++;
            continue;
        }
        GL_TRY(gl_encoding_check(encoding, err));
        const gl_added_token *token =
            longest_prefix(set, gl_text_slice(text, at, text.size), origins ? origins + at : NULL,
                           encoding->options.guards);
        size_t start = at;
        at += token ? token->content.size : 1;
        if (!token || (token->single_word && !stands_alone(text, start, at)))
            continue;
        if (token->lstrip)
            start = before_spaces(text, start, done);
        if (done < start)
            GL_TRY(sink(context, gl_text_slice(text, done, start), err));
        gl_int_list_add(&encoding->ids, token->id);
        done = token->rstrip ? after_spaces(text, GL_MAX(at, done)) : at;
    }
    return done < text.size ? sink(context, gl_text_slice(text, done, text.size), err) : GL_OK;
}
