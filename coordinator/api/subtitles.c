#include "coordinator/api/subtitles.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "coordinator/api/json_text.h"
#include "coordinator/text/plain_text.h"

typedef Gramline__V1__Word word;

/* These are broadcasters' usual limits. Times are in milliseconds. */
enum { LINE_CHARACTERS = 42, LINES = 2, LONGEST_CUE = 7000, SHORTEST_CUE = 700, PAUSE = 800 };

static long milliseconds(float seconds) {
    return lround(1000.0 * seconds);
}

/* WebVTT reads tags and entities. SRT has no escapes. */
static void put_word(gl_text_buffer *out, const char *spelling, bool is_vtt) {
    for (const char *c = spelling; *c;) {
        size_t size = strcspn(c, is_vtt ? "&<>" : "");
        if (size > 0)
            gl_put_plain(out, (gl_text){c, size}, "");
        else
            gl_put(out, *c == '&' ? "&amp;" : *c == '<' ? "&lt;" : "&gt;");
        c += GL_MAX(size, 1);
    }
}

static size_t count_characters(const word *w) {
    size_t count = 0;
    for (const char *c = w->word; *c; c++)
        count += (*c & 0xC0) != 0x80;
    return count;
}

/* Adds a word to a line that has some. Returns whether it had to start the next line. */
static bool wraps(size_t *column, const word *w) {
    size_t width = count_characters(w);
    bool is_full = *column + 1 + width > LINE_CHARACTERS;
    *column = is_full ? width : *column + 1 + width;
    return is_full;
}

static bool ends_sentence(const word *w) {
    return *w->word && strchr(".?!", w->word[strlen(w->word) - 1]);
}

size_t gl_words_in_cue(word *const *words, size_t count) {
    long start = milliseconds(words[0]->start);
    size_t column = count_characters(words[0]), lines = 1, taken = 1;
    for (; taken < count; taken++) {
        const word *last = words[taken - 1], *next = words[taken];
        long shown = milliseconds(next->start) - start;
        lines += wraps(&column, next);
        bool is_due = lines > LINES || milliseconds(next->end) - start > LONGEST_CUE ||
                      milliseconds(next->start) - milliseconds(last->end) > PAUSE ||
                      (ends_sentence(last) && shown >= SHORTEST_CUE);
        if (is_due && shown > 0)
            break;
    }
    return taken;
}

static void put_time(gl_text_buffer *out, long time, bool is_vtt) {
    gl_put_format(out, "%02ld:%02ld:%02ld%c%03ld", time / 3600000, time / 60000 % 60,
                  time / 1000 % 60, is_vtt ? '.' : ',', time % 1000);
}

static void put_cue(gl_text_buffer *out, word *const *words, size_t count, long latest,
                    bool is_vtt) {
    long start = milliseconds(words[0]->start), end = milliseconds(words[count - 1]->end);
    put_time(out, start, is_vtt);
    gl_put(out, " --> ");
    put_time(out, GL_MIN(GL_MAX(end, start + SHORTEST_CUE), latest), is_vtt);
    size_t column = LINE_CHARACTERS;
    for (size_t i = 0; i < count; i++) {
        gl_put(out, wraps(&column, words[i]) ? "\n" : " ");
        put_word(out, words[i]->word, is_vtt);
    }
    gl_put(out, "\n\n");
}

void gl_put_subtitles(gl_text_buffer *out, const gl_api_update *result, bool is_vtt) {
    gl_put(out, is_vtt ? "WEBVTT\n\n" : "");
    for (size_t first = 0, number = 1, count; first < result->n_words; first += count, number++) {
        count = gl_words_in_cue(result->words + first, result->n_words - first);
        bool is_last = first + count == result->n_words;
        if (!is_vtt)
            gl_put_format(out, "%zu\n", number);
        put_cue(out, result->words + first, count,
                milliseconds(is_last ? result->duration : result->words[first + count]->start),
                is_vtt);
    }
}
