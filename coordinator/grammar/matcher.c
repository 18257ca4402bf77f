#include "coordinator/grammar/matcher.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "coordinator/grammar/link.h"
#include "coordinator/grammar/protocol.h"

/* A process limits its own processor time, so this only finds one that is stopped. */
enum { SILENT_SECONDS = 30 };

static const gl_error complete = {GL_OK, ""};
static const gl_error dead_end = {
    GL_INVALID_ARGUMENT, "the output's format cannot go on from here: it has a part that nothing "
                         "matches, or needs a token that is forbidden or is a stop token"};
static const gl_error failed = {
    GL_INVALID_ARGUMENT, "the output's format takes too much time or memory to match, or its "
                         "gramline-grammar process was killed"};

struct gl_matcher {
    gl_grammar *grammar;
    gl_int_list banned;
    bool is_known; /* to the grammar's process */
    uint32_t sent; /* tokens of the output */
    const gl_error *ending;
    uint32_t ending_length;
};

gl_matcher *gl_matcher_create(gl_grammar *grammar, gl_int_list banned) {
    gl_matcher *matcher = gl_alloc(1, sizeof *matcher);
    *matcher = (gl_matcher){.grammar = grammar, .banned = banned};
    return matcher;
}

static void add_query(gl_matcher *matcher, uint32_t fresh, uint32_t rows) {
    gl_query_message message = {(uintptr_t)matcher, fresh, rows};
    gl_text_append(&matcher->grammar->queries, (gl_text){(char *)&message, sizeof message});
}

static void send_queries(gl_grammar *grammar) {
    if (grammar->queries.size > 0 && !grammar->broken &&
        !gl_grammar_send_sized(grammar->socket, gl_text_of(&grammar->queries), SILENT_SECONDS))
        grammar->broken = true;
    grammar->queries.size = 0;
}

void gl_matcher_destroy(gl_matcher *matcher) {
    if (!matcher)
        return;
    if (matcher->is_known) {
        add_query(matcher, 0, 0);
        send_queries(matcher->grammar);
    }
    gl_grammar_release(matcher->grammar);
    free(matcher->banned.items);
    free(matcher);
}

static void ask(const gl_mask_query *query) {
    gl_matcher *matcher = query->matcher;
    uint32_t fresh = query->length - matcher->sent;
    add_query(matcher, fresh, query->rows);
    gl_text_append(&matcher->grammar->queries,
                   (gl_text){(const char *)(query->output + matcher->sent),
                             (fresh + query->rows - 1) * sizeof(int32_t)});
    matcher->sent = query->length;
    matcher->is_known = true;
    /* A failure lasts through a recovery, since the process may have lost its place. */
    matcher->ending = matcher->ending == &failed ? &failed : NULL;
    matcher->ending_length = query->length;
}

static void set_bit(uint32_t *mask, int32_t token, bool allowed) {
    mask[token / 32] = (mask[token / 32] & ~(1U << token % 32)) | (uint32_t)allowed << token % 32;
}

/* Applies the request's own rules to the grammar's mask. Returns whether any token is left. */
static bool finish_mask(const gl_mask_query *query, bool is_complete, uint32_t vocab,
                        uint32_t *mask) {
    const gl_int_list *banned = &query->matcher->banned;
    for (size_t i = 0; i < banned->count; i++)
        set_bit(mask, banned->items[i], false);
    for (uint32_t i = 0; i < query->stop_token_count; i++)
        if ((uint32_t)query->stop_tokens[i] < vocab)
            set_bit(mask, query->stop_tokens[i], is_complete);
    for (uint32_t i = 0; i < query->bias_count; i++)
        if (query->biases[i] == -INFINITY)
            set_bit(mask, query->biased_tokens[i], false);
    if (vocab % 32)
        mask[vocab / 32] &= (1U << vocab % 32) - 1;
    for (uint32_t word = 0; word < GL_CEIL_DIV(vocab, 32); word++)
        if (mask[word])
            return true;
    return false;
}

/* Returns false if the row's sample will not be taken, and its mask is then undefined. */
static bool read_row(const gl_mask_query *query, uint32_t row, uint32_t vocab, uint32_t *mask) {
    gl_matcher *matcher = query->matcher;
    gl_grammar *grammar = matcher->grammar;
    uint32_t state;
    if (grammar->broken ||
        !gl_grammar_receive(grammar->socket, &state, sizeof state, SILENT_SECONDS) ||
        !gl_grammar_receive(grammar->socket, mask, GL_CEIL_DIV(vocab, 32) * sizeof *mask,
                            SILENT_SECONDS)) {
        grammar->broken = true;
        state = GL_ROW_FAILED;
    }
    if (matcher->ending || state == GL_ROW_UNREACHED)
        return false;
    if (state != GL_ROW_FAILED && finish_mask(query, state == GL_ROW_COMPLETE, vocab, mask))
        return true;
    matcher->ending = state == GL_ROW_COMPLETE ? &complete
                      : state == GL_ROW_OPEN   ? &dead_end
                                               : &failed;
    matcher->ending_length = query->length + row;
    return false;
}

void gl_matchers_fill(const gl_mask_query *queries, size_t count, uint32_t vocab, uint32_t *masks) {
    const gl_mask_query *end = queries + count;
    for (const gl_mask_query *query = queries; query < end; query++)
        if (query->matcher)
            ask(query);
    for (const gl_mask_query *query = queries; query < end; query++)
        if (query->matcher)
            send_queries(query->matcher->grammar);
    size_t words = GL_CEIL_DIV(vocab, 32);
    for (const gl_mask_query *query = queries; query < end; query++)
        for (uint32_t row = 0; row < query->rows; row++, masks += words)
            if (!query->matcher || !read_row(query, row, vocab, masks))
                memset(masks, 0xFF, words * sizeof *masks);
}

const gl_error *gl_matcher_ending(const gl_matcher *matcher, uint32_t length) {
    return matcher && matcher->ending_length == length ? matcher->ending : NULL;
}
