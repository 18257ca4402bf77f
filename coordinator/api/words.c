#include "coordinator/api/words.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

/* SentencePiece's stand-in for a space: U+2581. */
static const char MARK[] = "\xE2\x96\x81";
enum { MARK_BYTES = sizeof MARK - 1 };

/* The tokens of one word cover the bytes [first, end) of the text, and the frames [from, to). */
typedef struct {
    size_t first, end;
    uint64_t from, to;
} run;

static bool begins_word(gl_text piece) {
    return piece.size >= MARK_BYTES && memcmp(piece.bytes, MARK, MARK_BYTES) == 0;
}

static void append_piece(gl_text_buffer *text, gl_text piece, bool is_first) {
    for (const char *mark; (mark = memmem(piece.bytes, piece.size, MARK, MARK_BYTES));) {
        size_t before = (size_t)(mark - piece.bytes);
        gl_text_append(text, gl_text_slice(piece, 0, before));
        gl_text_append(text, (gl_text){" ", !is_first});
        piece = gl_text_slice(piece, before + MARK_BYTES, piece.size);
    }
    gl_text_append(text, piece);
}

/* Nobody speaks these, so the time at which TDT emits one says nothing. */
static bool is_punctuation(gl_text piece) {
    if (piece.size == 2)
        return memcmp(piece.bytes, "¡", 2) == 0 || memcmp(piece.bytes, "¿", 2) == 0;
    return piece.size == 1 && strchr("?'-:,%/.!", piece.bytes[0]);
}

/* Joins the tokens' text, and fills one run for each word. Returns how many runs there are. */
static size_t find_runs(const gl_transcript *transcript, const gl_tokenizer *tokenizer,
                        bool predicts_durations, gl_text_buffer *text, run *runs) {
    size_t count = 0;
    for (uint32_t i = 0; i < transcript->count; i++) {
        gl_text piece = gl_tokenizer_token(tokenizer, transcript->tokens[i]);
        if (piece.size == 0)
            continue;
        bool is_first = count == 0;
        if (is_first || begins_word(piece))
            runs[count++] = (run){.first = text->size, .from = transcript->frames[i]};
        append_piece(text, piece, is_first);
        run *last = &runs[count - 1];
        last->end = text->size;
        if (is_first || !predicts_durations || !is_punctuation(piece))
            last->to = (uint64_t)transcript->frames[i] + transcript->durations[i];
    }
    return count;
}

gl_timed_text gl_timed_text_of(const gl_transcript *transcript, const gl_tokenizer *tokenizer,
                               const gl_speech_info *speech, double seconds) {
    gl_timed_text timed = {0};
    gl_text_append(&timed.text, (gl_text){"", 0});
    if (!tokenizer)
        return timed;
    run *runs = gl_alloc(transcript->count, sizeof *runs);
    size_t count = find_runs(transcript, tokenizer, speech->predicts_durations, &timed.text, runs);
    timed.words = gl_alloc(count, sizeof *timed.words);
    double frame = gl_frame_seconds(speech);
    for (run *r = runs; r < runs + count; r++) {
        while (r->first < r->end && timed.text.bytes[r->first] == ' ')
            r->first++;
        if (r->first < r->end)
            timed.words[timed.count++] =
                (gl_word){gl_text_slice(gl_text_of(&timed.text), r->first, r->end),
                          (float)fmin((double)r->from * frame, seconds),
                          (float)fmin((double)r->to * frame, seconds)};
    }
    free(runs);
    return timed;
}

void gl_timed_text_free(gl_timed_text *timed) {
    free(timed->text.bytes);
    free(timed->words);
    *timed = (gl_timed_text){0};
}
