#include "coordinator/api/request/unknown_field.h"

#include <ctype.h>
#include <stdbool.h>
#include <string.h>

#include "base/memory.h"

enum { LONGEST_NAME = 40 };

/* What other engines call a field, where the spelling gives no hint. */
static const char *const synonyms[][2] = {
    {"text", "prompt"},
    {"input", "prompt"},
    {"inputs", "prompt"},
    {"input_ids", "prompt_ids"},
    {"token_ids", "prompt_ids"},
    {"n_predict", "max_tokens"},
    {"stop_sequences", "stop"},
    {"temp", "temperature"},
    {"request_id", "id"},
    {"lora", "adapter"},
    {"prompt_token_ids", "prompt_ids"},
    {"max_new_tokens", "max_tokens"},
    {"max_completion_tokens", "max_tokens"},
    {"min_new_tokens", "min_tokens"},
    {"stop_strings", "stop"},
};

/* The insertions, deletions, changes and swaps that turn `name` into `known`, whatever its case. */
static size_t count_edits(const char *name, size_t rows, const char *known, size_t columns) {
    uint8_t edits[LONGEST_NAME + 1][LONGEST_NAME + 1];
    for (size_t i = 0; i <= rows; i++)
        for (size_t j = 0; j <= columns; j++) {
            size_t least = i + j;
            if (i > 0 && j > 0) {
                size_t changed = tolower((unsigned char)name[i - 1]) != known[j - 1];
                least = GL_MIN(edits[i - 1][j], edits[i][j - 1]) + 1;
                least = GL_MIN(least, edits[i - 1][j - 1] + changed);
            }
            if (i > 1 && j > 1 && name[i - 1] == known[j - 2] && name[i - 2] == known[j - 1])
                least = GL_MIN(least, edits[i - 2][j - 2] + 1U);
            edits[i][j] = (uint8_t)least;
        }
    return edits[rows][columns];
}

/* Whether `word` is a typo for `known`. Short words get less leeway, since one letter makes another
 * word of them: top_a is not top_p, and speed is not seed. */
static bool is_typo(const char *word, size_t size, const char *known, size_t known_size) {
    size_t shorter = GL_MIN(size, known_size);
    if (size > LONGEST_NAME || known_size > LONGEST_NAME)
        return false;
    if (size == known_size + 1 && known_size >= 4 && word[known_size] == 's')
        size--;
    for (size_t i = 1; size == 4 && known_size == 4 && i < size; i++)
        if (word[i - 1] == known[i] && word[i] == known[i - 1] && word[i] != known[i])
            return count_edits(word, size, known, size) == 1;
    return count_edits(word, size, known, known_size) <= (shorter >= 10 ? 2U : shorter >= 5);
}

static bool is_misspelling(const char *name, const char *known) {
    for (;;) {
        size_t size = strcspn(name, "_"), known_size = strcspn(known, "_");
        if (!is_typo(name, size, known, known_size))
            return false;
        if (!name[size] || !known[known_size])
            return !name[size] && !known[known_size];
        name += size + 1;
        known += known_size + 1;
    }
}

/* Whether the names differ only in case and separators, as maxTokens and top-p do from ours. */
static bool has_same_letters(const char *name, const char *known) {
    for (;; name++, known++) {
        name += strspn(name, "_- ");
        known += strspn(known, "_");
        if (tolower((unsigned char)*name) != *known || !*known)
            return !*name && !*known;
    }
}

gl_status gl_refuse_unknown_field(const char *name, const ProtobufCMessageDescriptor *type,
                                  const char *const *others, size_t other_count, gl_error *err) {
    const char *meant = name, *nearest = NULL;
    for (size_t i = 0; i < GL_COUNT(synonyms); i++)
        if (strcmp(name, synonyms[i][0]) == 0)
            meant = synonyms[i][1];
    for (size_t i = 0; i < other_count + (type ? type->n_fields : 0) && !nearest; i++) {
        const char *known = i < other_count ? others[i] : type->fields[i - other_count].name;
        if (has_same_letters(meant, known) || is_misspelling(meant, known))
            nearest = known;
    }
    if (!nearest)
        return gl_fail(err, GL_INVALID_ARGUMENT, "unknown field \"%s\"", name);
    return gl_fail(err, GL_INVALID_ARGUMENT, "unknown field \"%s\"; did you mean \"%s\"?", name,
                   nearest);
}
