#include "coordinator/text/detokenizer.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

/* A Knuth-Morris-Pratt matcher, so that a long stop string costs no more than a short one. */
typedef struct {
    char *bytes;
    size_t size;
    size_t matched;     /* the longest start of the string that ends the text so far */
    uint32_t *fallback; /* for each value of `matched`, the next shorter one that also fits */
    /* A ring with the value of `total` before each of the last `size` bytes that it was fed. The
     * bytes of a hidden token are fed to it without being part of the text. */
    uint32_t *places;
    size_t next_place;
} stop_string;

struct gl_detokenizer {
    const gl_tokenizer *tokenizer;
    stop_string *stops;
    size_t stop_count;
    bool stopped, keeps_special_tokens, keeps_stop;
    gl_int_list shown;
    char partial[4]; /* the start of a character */
    size_t partial_size;
    uint32_t total;     /* the bytes of text so far, which may wrap */
    uint32_t unchecked; /* the tokens that have yet to pass before stop strings count */
    gl_text_buffer held, piece;
};

static size_t advance(const stop_string *stop, size_t matched, char byte) {
    while (matched && stop->bytes[matched] != byte)
        matched = stop->fallback[matched];
    return matched + (stop->bytes[matched] == byte);
}

/* The tables take eight times the string's bytes, so they are made only when a request starts to
 * generate. */
static void make_tables(stop_string *stop) {
    stop->fallback = gl_alloc(2 * stop->size + 1, sizeof *stop->fallback);
    stop->places = stop->fallback + stop->size + 1;
    for (size_t length = 2; length <= stop->size; length++)
        stop->fallback[length] =
            (uint32_t)advance(stop, stop->fallback[length - 1], stop->bytes[length - 1]);
}

/* Returns whether the string is now complete. */
static bool feed(const gl_detokenizer *detokenizer, stop_string *stop, gl_text text) {
    if (!stop->fallback)
        make_tables(stop);
    for (size_t i = 0; i < text.size && stop->matched < stop->size; i++) {
        stop->places[stop->next_place++] = detokenizer->total;
        if (stop->next_place == stop->size)
            stop->next_place = 0;
        stop->matched = advance(stop, stop->matched, text.bytes[i]);
        if (stop->matched == stop->size && detokenizer->unchecked > 0)
            stop->matched = stop->fallback[stop->size];
    }
    return stop->matched == stop->size;
}

/* How much of the end of the text the string has matched. */
static size_t matched_text(const gl_detokenizer *detokenizer, const stop_string *stop) {
    if (stop->matched == 0)
        return 0;
    size_t start = stop->next_place + (stop->next_place < stop->matched ? stop->size : 0);
    return detokenizer->total - stop->places[start - stop->matched];
}

gl_detokenizer *gl_detokenizer_create(const gl_tokenizer *tokenizer, char *const *stops,
                                      size_t stop_count) {
    gl_detokenizer *detokenizer = gl_alloc(1, sizeof *detokenizer);
    detokenizer->tokenizer = tokenizer;
    detokenizer->stops = gl_alloc(stop_count, sizeof *detokenizer->stops);
    for (size_t i = 0; i < stop_count; i++)
        if (*stops[i])
            detokenizer->stops[detokenizer->stop_count++] =
                (stop_string){.bytes = gl_format("%s", stops[i]), .size = strlen(stops[i])};
    return detokenizer;
}

void gl_detokenizer_configure(gl_detokenizer *detokenizer, bool keeps_special_tokens,
                              bool keeps_stop, uint32_t min_tokens) {
    detokenizer->keeps_special_tokens = keeps_special_tokens;
    detokenizer->keeps_stop = keeps_stop;
    detokenizer->unchecked = min_tokens;
}

void gl_detokenizer_show(gl_detokenizer *detokenizer, gl_int_list shown) {
    detokenizer->shown = shown;
}

void gl_detokenizer_destroy(gl_detokenizer *detokenizer) {
    if (!detokenizer)
        return;
    for (size_t i = 0; i < detokenizer->stop_count; i++) {
        free(detokenizer->stops[i].bytes);
        free(detokenizer->stops[i].fallback);
    }
    free(detokenizer->stops);
    free(detokenizer->held.bytes);
    free(detokenizer->piece.bytes);
    free(detokenizer);
}

static void drop_longest_match(gl_detokenizer *detokenizer) {
    size_t longest = 0;
    for (stop_string *stop = detokenizer->stops;
         stop < detokenizer->stops + detokenizer->stop_count; stop++)
        if (stop->matched == stop->size)
            longest = GL_MAX(longest, matched_text(detokenizer, stop));
    detokenizer->held.size -= detokenizer->keeps_stop ? 0 : longest;
}

static void add_character(gl_detokenizer *detokenizer, gl_text character) {
    detokenizer->partial_size = 0;
    if (detokenizer->stopped)
        return;
    for (size_t i = 0; i < detokenizer->stop_count; i++)
        detokenizer->stopped |= feed(detokenizer, &detokenizer->stops[i], character);
    gl_text_append(&detokenizer->held, character);
    detokenizer->total += (uint32_t)character.size;
    if (detokenizer->stopped)
        drop_longest_match(detokenizer);
}

/* A special token that adds no text is fed only to the stop strings that hold all of it. Otherwise
 * a short stop string, such as "end", would match where the reader sees nothing. */
static void add_hidden_token(gl_detokenizer *detokenizer, gl_text token) {
    if (detokenizer->stopped)
        return;
    for (stop_string *stop = detokenizer->stops;
         stop < detokenizer->stops + detokenizer->stop_count; stop++)
        if (memmem(stop->bytes, stop->size, token.bytes, token.size))
            detokenizer->stopped |= feed(detokenizer, stop, token);
    if (detokenizer->stopped)
        drop_longest_match(detokenizer);
}

static void add_replacement(gl_detokenizer *detokenizer) {
    add_character(detokenizer, (gl_text){"\xEF\xBF\xBD", 3});
}

/* Returns 0 for a byte that starts no character. */
static size_t character_size(uint8_t first) {
    if (first < 0x80)
        return 1;
    if (first < 0xC2 || first > 0xF4)
        return 0;
    return first < 0xE0 ? 2 : first < 0xF0 ? 3 : 4;
}

/* The second byte's range rules out overlong forms, surrogates and values past U+10FFFF. */
static bool continues(const gl_detokenizer *detokenizer, uint8_t byte) {
    uint8_t first = detokenizer->partial_size == 1 ? detokenizer->partial[0] : 0;
    uint8_t low = first == 0xE0 ? 0xA0 : first == 0xF0 ? 0x90 : 0x80;
    uint8_t high = first == 0xED ? 0x9F : first == 0xF4 ? 0x8F : 0xBF;
    return byte >= low && byte <= high;
}

static void add_byte(gl_detokenizer *detokenizer, char byte) {
    if (detokenizer->partial_size && !continues(detokenizer, byte))
        add_replacement(detokenizer);
    detokenizer->partial[detokenizer->partial_size++] = byte;
    size_t size = character_size(detokenizer->partial[0]);
    if (size == 0)
        add_replacement(detokenizer);
    else if (size == detokenizer->partial_size)
        add_character(detokenizer, (gl_text){detokenizer->partial, size});
}

static gl_text set_piece(gl_detokenizer *detokenizer, gl_text text) {
    detokenizer->piece.size = 0;
    gl_text_append(&detokenizer->piece, text);
    return gl_text_of(&detokenizer->piece);
}

/* Releases all but the last `kept` bytes. */
static gl_text release(gl_detokenizer *detokenizer, size_t kept) {
    size_t size = detokenizer->held.size - kept;
    if (size == 0)
        return (gl_text){"", 0};
    gl_text piece = set_piece(detokenizer, (gl_text){detokenizer->held.bytes, size});
    memmove(detokenizer->held.bytes, detokenizer->held.bytes + size, kept);
    detokenizer->held.size = kept;
    return piece;
}

static bool is_ascii(gl_text text) {
    uint8_t bits = 0;
    for (size_t i = 0; i < text.size; i++)
        bits |= (uint8_t)text.bytes[i];
    return bits < 0x80;
}

static bool shows(const gl_detokenizer *detokenizer, int32_t special) {
    for (size_t i = 0; i < detokenizer->shown.count; i++)
        if (detokenizer->shown.items[i] == special)
            return true;
    return detokenizer->keeps_special_tokens;
}

gl_text gl_detokenizer_push(gl_detokenizer *detokenizer, int32_t id) {
    gl_text token =
        detokenizer->tokenizer ? gl_tokenizer_token(detokenizer->tokenizer, id) : (gl_text){0};
    if (token.size == 0 && detokenizer->tokenizer) {
        gl_text special = gl_tokenizer_special_token(detokenizer->tokenizer, id);
        if (shows(detokenizer, id))
            token = special;
        else if (special.size > 0)
            add_hidden_token(detokenizer, special);
    }
    if (detokenizer->stop_count + detokenizer->partial_size == 0 && token.size > 0 &&
        is_ascii(token))
        return set_piece(detokenizer, token);
    for (size_t i = 0; i < token.size; i++)
        add_byte(detokenizer, token.bytes[i]);
    detokenizer->unchecked -= detokenizer->unchecked > 0;
    size_t kept = 0;
    for (size_t i = 0; i < detokenizer->stop_count && !detokenizer->stopped; i++)
        kept = GL_MAX(kept, matched_text(detokenizer, &detokenizer->stops[i]));
    return release(detokenizer, kept);
}

bool gl_detokenizer_stopped(const gl_detokenizer *detokenizer) {
    return detokenizer->stopped;
}

gl_text gl_detokenizer_finish(gl_detokenizer *detokenizer) {
    if (detokenizer->partial_size)
        add_replacement(detokenizer);
    return release(detokenizer, 0);
}
