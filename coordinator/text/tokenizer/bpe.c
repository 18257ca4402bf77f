/* Byte-pair encoding: a word starts as bytes, and the best-ranked pair merges until none can. */
#include <stdlib.h>

#include "base/digest.h"
#include "base/memory.h"
#include "base/random.h"
#include "coordinator/text/tokenizer/internal.h"

/* A long word is merged in windows. These sizes are in letters, of which a word has one for each
 * byte. */
enum { WINDOW = 1 << 14, OVERLAP = 1 << 11 };

typedef struct {
    int32_t left, right, merged;
    uint32_t rank; /* from 1; 0 marks a free slot */
} merge;

struct gl_bpe {
    const json_t *vocabulary; /* name to id */
    int32_t byte_ids[256];    /* -1 where the vocabulary lacks the byte */
    int32_t unknown_id;       /* -1 where such a byte is dropped */
    bool fuse_unknown, ignore_merges;
    merge *merges; /* a hash table with open addressing */
    size_t mask;
};

/* Names spell bytes in printable characters. The 68 bytes that print badly move to U+0100 on. */
static int32_t character_of(uint8_t byte) {
    if (byte <= 0x20)
        return 0x100 + byte;
    if (byte >= 0x7F && byte <= 0xA0)
        return 0x121 + byte - 0x7F;
    return byte == 0xAD ? 0x143 : byte;
}

/* Returns -1 for a character outside that alphabet. */
static int byte_of(int32_t c) {
    int byte = c < 0x100 ? c : c < 0x121 ? c - 0x100 : c < 0x143 ? c - 0x121 + 0x7F : 0xAD;
    return character_of(byte) == c ? byte : -1;
}

void gl_bpe_decode(gl_text name, gl_text_buffer *bytes) {
    size_t start = bytes->size;
    for (size_t at = 0; at < name.size;) {
        int byte = byte_of(gl_text_next(name, &at));
        if (byte < 0) { /* an added token, spelled as it is */
            bytes->size = start;
            gl_text_append(bytes, name);
            return;
        }
        gl_text_append(bytes, (gl_text){&(char){(char)byte}, 1});
    }
}

static int32_t id_of_name(const gl_bpe *bpe, gl_text name) {
    return gl_part_id(json_object_getn(bpe->vocabulary, name.bytes, name.size));
}

static int32_t id_of_bytes(const gl_bpe *bpe, gl_text bytes) {
    gl_text_buffer name = {0};
    for (size_t i = 0; i < bytes.size; i++)
        gl_text_append_character(&name, character_of(bytes.bytes[i]));
    int32_t id = id_of_name(bpe, gl_text_of(&name));
    free(name.bytes);
    return id;
}

/* Returns the pair's slot in the hash table, or the free one where it belongs. */
static merge *find_merge(const gl_bpe *bpe, int32_t left, int32_t right) {
    for (uint64_t slot = gl_mix((uint64_t)left << 32 | (uint32_t)right);; slot++) {
        merge *entry = &bpe->merges[slot & bpe->mask];
        if (!entry->rank || (entry->left == left && entry->right == right))
            return entry;
    }
}

/* A merge is spelled "a b" or ["a", "b"]. */
static bool read_pair(const json_t *json, gl_text pair[2]) {
    const char *line = json_string_value(json);
    const char *space = line ? strchr(line, ' ') : NULL;
    if (space) {
        pair[0] = (gl_text){line, space - line};
        pair[1] = (gl_text){space + 1, strlen(space + 1)};
        return true;
    }
    for (size_t i = 0; i < 2; i++) {
        const json_t *name = json_array_get(json, i);
        pair[i] = (gl_text){json_string_value(name), json_string_length(name)};
    }
    return json_array_size(json) == 2 && pair[0].bytes && pair[1].bytes;
}

static gl_status read_merge(gl_bpe *bpe, const json_t *json, size_t index, gl_error *err) {
    gl_text pair[2];
    if (!read_pair(json, pair))
        return gl_fail(err, GL_INVALID_ARGUMENT, "merges[%zu] is not a pair of tokens", index);
    gl_text_buffer joined = {0};
    gl_text_append(&joined, pair[0]);
    gl_text_append(&joined, pair[1]);
    merge entry = {id_of_name(bpe, pair[0]), id_of_name(bpe, pair[1]),
                   id_of_name(bpe, gl_text_of(&joined)), index + 1};
    free(joined.bytes);
    if (entry.left < 0 || entry.right < 0 || entry.merged < 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "merges[%zu] needs a token that vocab lacks",
                       index);
    *find_merge(bpe, entry.left, entry.right) = entry;
    return GL_OK;
}

static gl_status check_options(const json_t *json, gl_error *err) {
    static const char *const unsupported[] = {"byte_fallback", "continuing_subword_prefix",
                                              "dropout", "end_of_word_suffix"};
    if (json_object_get(json, "type") && !gl_part_is(json, "BPE"))
        return gl_part_unsupported(json, "model", err);
    for (size_t i = 0; i < GL_COUNT(unsupported); i++) {
        const json_t *value = json_object_get(json, unsupported[i]);
        if (json_is_true(value) || json_string_length(value) || json_number_value(value) != 0)
            return gl_fail(err, GL_UNIMPLEMENTED, "model.%s is not supported", unsupported[i]);
    }
    if (!json_is_object(json_object_get(json, "vocab")) ||
        !json_is_array(json_object_get(json, "merges")))
        return gl_fail(err, GL_INVALID_ARGUMENT, "there is no BPE model with vocab and merges");
    return GL_OK;
}

gl_status gl_bpe_read(const json_t *json, gl_bpe **out, gl_error *err) {
    gl_bpe *bpe = *out = gl_alloc(1, sizeof *bpe);
    GL_TRY(check_options(json, err));
    bpe->vocabulary = json_object_get(json, "vocab");
    const char *unknown = gl_part_string(json, "unk_token");
    bpe->unknown_id = id_of_name(bpe, gl_text_of_string(unknown));
    bpe->fuse_unknown = gl_part_flag(json, "fuse_unk");
    bpe->ignore_merges = gl_part_flag(json, "ignore_merges");
    for (int byte = 0; byte < 256; byte++)
        bpe->byte_ids[byte] = id_of_bytes(bpe, (gl_text){&(char){(char)byte}, 1});

    const json_t *merges = json_object_get(json, "merges");
    while (bpe->mask <= 2 * json_array_size(merges))
        bpe->mask = 2 * bpe->mask + 1;
    bpe->merges = gl_alloc(bpe->mask + 1, sizeof *bpe->merges);
    for (size_t i = 0; i < json_array_size(merges); i++)
        GL_TRY(read_merge(bpe, json_array_get(merges, i), i, err));
    return GL_OK;
}

void gl_bpe_destroy(gl_bpe *bpe) {
    if (bpe)
        free(bpe->merges);
    free(bpe);
}

/* The merges' hashes are summed, so that their places in the table do not count. */
uint64_t gl_bpe_digest(uint64_t digest, const gl_bpe *bpe) {
    uint64_t traits[] = {0, (uint64_t)bpe->unknown_id, bpe->fuse_unknown, bpe->ignore_merges};
    for (const merge *entry = bpe->merges; entry <= bpe->merges + bpe->mask; entry++)
        if (entry->rank)
            traits[0] += gl_digest_number(entry->rank, (uint64_t)entry->left << 32 | entry->right);
    return gl_digest_bytes(digest, traits, sizeof traits);
}

/* A word is a linked list of symbols. A symbol that merged into its left neighbour has id -1. */
typedef struct {
    int32_t id, previous, next;
    int32_t letter; /* the id that it had before any merge */
} symbol;

typedef struct {
    const gl_bpe *bpe;
    symbol *symbols;
    int32_t count;
    uint64_t *heap; /* rank << 32 | position, least first; stale entries stay until popped */
    size_t queued;
} word_state;

static const merge *merge_at(const word_state *word, int32_t position) {
    if (position < 0 || word->symbols[position].next == word->count)
        return NULL;
    const symbol *left = &word->symbols[position];
    const merge *entry = find_merge(word->bpe, left->id, word->symbols[left->next].id);
    return entry->rank ? entry : NULL;
}

static void offer(word_state *word, int32_t position) {
    const merge *entry = merge_at(word, position);
    if (!entry)
        return;
    uint64_t key = (uint64_t)entry->rank << 32 | (uint32_t)position;
    size_t hole = word->queued++;
    for (; hole > 0 && key < word->heap[(hole - 1) / 2]; hole = (hole - 1) / 2)
        word->heap[hole] = word->heap[(hole - 1) / 2];
    word->heap[hole] = key;
}

static uint64_t take_best(word_state *word) {
    uint64_t best = word->heap[0], last = word->heap[--word->queued];
    size_t hole = 0;
    for (size_t child; (child = 2 * hole + 1) < word->queued; hole = child) {
        child += child + 1 < word->queued && word->heap[child + 1] < word->heap[child];
        if (last <= word->heap[child])
            break;
        word->heap[hole] = word->heap[child];
    }
    word->heap[hole] = last;
    return best;
}

static void merge_all(word_state *word) {
    for (int32_t position = 0; position < word->count; position++)
        offer(word, position);
    while (word->queued) {
        uint64_t best = take_best(word);
        int32_t position = (int32_t)(best & UINT32_MAX);
        const merge *entry = merge_at(word, position);
        if (!entry || entry->rank != best >> 32)
            continue;
        symbol *left = &word->symbols[position], *right = &word->symbols[left->next];
        *left = (symbol){entry->merged, left->previous, right->next, left->letter};
        right->id = -1;
        if (left->next < word->count)
            word->symbols[left->next].previous = position;
        offer(word, left->previous);
        offer(word, position);
    }
}

static void add_letter(word_state *word, int32_t id) {
    word->symbols[word->count] = (symbol){id, word->count - 1, word->count + 1, id};
    word->count++;
}

/* Spells the text from `at` until the window is full, and returns how far that got. */
static size_t spell(word_state *word, gl_text text, size_t at) {
    const gl_bpe *bpe = word->bpe;
    for (; at < text.size && word->count < WINDOW; at++) {
        int32_t id = bpe->byte_ids[(uint8_t)text.bytes[at]];
        if (id < 0 && (!bpe->fuse_unknown || at == 0 || gl_bpe_has_byte(bpe, text.bytes[at - 1])))
            id = bpe->unknown_id;
        if (id >= 0)
            add_letter(word, id);
    }
    return at;
}

/* A long word is merged a window at a time. A window's last tokens may depend on what follows, so
 * the next one starts with the last token that is kept, and must find that token again. Then every
 * two neighbours are tokens that no merge crosses, which only the whole word's tokens are. */
static gl_status merge_windows(word_state *word, gl_text text, gl_encoding *encoding,
                               gl_error *err) {
    gl_int_list *ids = &encoding->ids;
    bool continues = false;
    for (size_t at = 0;; continues = true) {
        at = spell(word, text, at);
        merge_all(word);
        int32_t count = word->count, end = at < text.size ? WINDOW - OVERLAP : count, last = 0;
        if (continues && (ids->items[--ids->count] != word->symbols[0].id ||
                          (at < text.size && word->symbols[0].next >= end)))
            return gl_fail(
                err, GL_INVALID_ARGUMENT,
                "the text has a word of %zu bytes, which is too long for this vocabulary",
                text.size);
        for (int32_t position = 0; position < end; position = word->symbols[position].next) {
            gl_int_list_add(ids, word->symbols[position].id);
            last = position;
        }
        GL_TRY(gl_encoding_check(encoding, err));
        if (at == text.size)
            return GL_OK;
        for (word->count = 0; last < count; last++)
            add_letter(word, word->symbols[last].letter);
    }
}

gl_status gl_bpe_encode(const gl_bpe *bpe, gl_text word, gl_encoding *encoding, gl_error *err) {
    int32_t whole = bpe->ignore_merges && word.size <= WINDOW ? id_of_bytes(bpe, word) : -1;
    if (whole >= 0) {
        gl_int_list_add(&encoding->ids, whole);
        return gl_encoding_check(encoding, err);
    }
    /* A merge pops one entry and offers two, so the heap never holds more than twice the word. */
    size_t most = GL_MIN(word.size, WINDOW);
    word_state state = {.bpe = bpe,
                        .symbols = gl_resize(NULL, most, sizeof(symbol)),
                        .heap = gl_resize(NULL, 2 * most, sizeof(uint64_t))};
    gl_status status = merge_windows(&state, word, encoding, err);
    free(state.symbols);
    free(state.heap);
    return status;
}

bool gl_bpe_has_byte(const gl_bpe *bpe, uint8_t byte) {
    return bpe->byte_ids[byte] >= 0;
}
