/* From tokens to words, and from words to subtitles. */
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "coordinator/api/request/clip_fields.h"
#include "coordinator/api/subtitles.h"
#include "coordinator/api/words.h"
#include "tests/support/expect.h"

/* Ids in the fixture's tokenizer. */
enum { UNKNOWN = 0, SPACE = 3, STOP = 4, COMMA = 5, E_ACUTE = 7, ZHE = 8, X = 10, HYM = 13 };

typedef struct {
    int32_t token;
    uint32_t frame, duration;
} heard;

/* `expected` is the text, and then each word with its times. */
static void expect_wording(const heard *list, uint32_t count, bool is_tdt, double seconds,
                           const char *expected) {
    gl_tokenizer *tokenizer;
    gl_error err;
    assert_int_equal(gl_tokenizer_load_pieces(GL_SOURCE_DIR "/tests/fixtures/parakeet-tdt-tiny",
                                              &tokenizer, &err),
                     GL_OK);
    int32_t tokens[16];
    uint32_t frames[16], durations[16];
    for (uint32_t i = 0; i < count; i++) {
        tokens[i] = list[i].token;
        frames[i] = list[i].frame;
        durations[i] = list[i].duration;
    }
    gl_transcript transcript = {count, tokens, .frames = frames, .durations = durations};
    gl_speech_info speech = {.sample_rate = 16000, .hop = 160, .predicts_durations = is_tdt};
    gl_timed_text timed = gl_timed_text_of(&transcript, tokenizer, &speech, seconds);
    char got[256];
    int size = snprintf(got, sizeof got, "%s", timed.text.bytes);
    for (const gl_word *w = timed.words; w < timed.words + timed.count; w++)
        size += snprintf(got + size, sizeof got - size, "|%.*s %g-%g", (int)w->text.size,
                         w->text.bytes, w->start, w->end);
    assert_string_equal(got, expected);
    gl_timed_text_free(&timed);
    gl_tokenizer_destroy(tokenizer);
}

static void words_run_from_mark_to_mark(void **state) {
    (void)state;
    const heard list[] = {{UNKNOWN, 0, 1},  {HYM, 1, 2},    {X, 3, 1},
                          {COMMA, 9, 3},    {SPACE, 12, 1}, {ZHE, 13, 0},
                          {UNKNOWN, 13, 1}, {SPACE, 14, 1}, {E_ACUTE, 15, 4}};
    expect_wording(list, GL_COUNT(list), true, 1.25,
                   "hymx,  ж é|hymx, 0.08-0.32|ж 1.04-1.04|é 1.12-1.25");
    expect_wording(list, 4, false, 9, "hymx,|hymx, 0.08-0.96");
}

static void the_first_piece_starts_a_word_and_no_space(void **state) {
    (void)state;
    expect_wording((heard[]){{STOP, 2, 1}, {X, 3, 1}}, 2, true, 9, ".x|.x 0.16-0.32");
    expect_wording((heard[]){{SPACE, 0, 1}, {HYM, 1, 1}, {SPACE, 2, 1}}, 3, true, 9,
                   " hym |hym 0.08-0.16");
    expect_wording((heard[]){{UNKNOWN, 0, 1}}, 1, true, 9, "");
}

static void masks_are_read_strictly(void **state) {
    (void)state;
    static const char *const good[] = {"full", "local:0,0", "chunked:2147483647,13"};
    static const char *const bad[] = {"",
                                      "full:1,2",
                                      "Local:1,2",
                                      "local",
                                      "local:1",
                                      "local:1,",
                                      "local:,1",
                                      "local:-1,2",
                                      "local:1,2,3",
                                      "local: 1,2",
                                      "local:2147483648,0",
                                      "local:1,99999999999999999999999"};
    gl_key_mask mask;
    for (size_t i = 0; i < GL_COUNT(good); i++) {
        assert_true(gl_parse_mask(good[i], &mask));
        assert_string_equal(gl_name_mask(mask).text, good[i]);
    }
    for (size_t i = 0; i < GL_COUNT(bad); i++)
        if (gl_parse_mask(bad[i], &mask))
            fail_msg("\"%s\" was accepted", bad[i]);
}

typedef Gramline__V1__Word word;
#define WORD(text, from, to)                                                                       \
    &(word) {                                                                                      \
        .word = (text), .start = (from), .end = (to)                                               \
    }

static void expect_subtitles(word **words, size_t count, float duration, bool is_vtt,
                             const char *expected) {
    gl_text_buffer out = {0};
    gl_put_subtitles(&out, &(gl_api_update){.n_words = count, .words = words, .duration = duration},
                     is_vtt);
    assert_string_equal(out.bytes, expected);
    free(out.bytes);
}

static void cues_end_at_sentences_and_pauses(void **state) {
    (void)state;
    word *words[] = {WORD("Dr.", 0, 0.24F), WORD("Who?", 0.32F, 0.8F), WORD("Yes", 0.88F, 0.88F),
                     WORD("so", 3723.04F, 3723.2F)};
    expect_subtitles(words, GL_COUNT(words), 3723.25F, false,
                     "1\n00:00:00,000 --> 00:00:00,800\nDr. Who?\n\n"
                     "2\n00:00:00,880 --> 00:00:01,580\nYes\n\n"
                     "3\n01:02:03,040 --> 01:02:03,250\nso\n\n");
    expect_subtitles(words, 0, 1, false, "");
    expect_subtitles(words, 0, 1, true, "WEBVTT\n\n");
}

static void cues_have_two_lines_and_seven_seconds(void **state) {
    (void)state;
#define TWENTY "жжжжжжжжжжжжжжжжжжжж"
    word *words[] = {WORD(TWENTY, 0, 1),     WORD(TWENTY "a", 1, 2), WORD(TWENTY "b", 2, 3),
                     WORD(TWENTY "c", 3, 4), WORD("d", 4, 10),       WORD("e", 10, 10.5F)};
    expect_subtitles(words, GL_COUNT(words), 11, true,
                     "WEBVTT\n\n00:00:00.000 --> 00:00:03.000\n" TWENTY " " TWENTY "a\n" TWENTY
                     "b\n\n"
                     "00:00:03.000 --> 00:00:10.000\n" TWENTY "c d\n\n"
                     "00:00:10.000 --> 00:00:10.700\ne\n\n");
}

static void a_word_cannot_forge_a_cue_or_a_tag(void **state) {
    (void)state;
    word *words[] = {WORD("<b>&\n\n-->\x1b", 0, 1)};
    expect_subtitles(words, 1, 1, true,
                     "WEBVTT\n\n00:00:00.000 --> 00:00:01.000\n&lt;b&gt;&amp;  --&gt; \n\n");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(words_run_from_mark_to_mark),
        cmocka_unit_test(the_first_piece_starts_a_word_and_no_space),
        cmocka_unit_test(masks_are_read_strictly),
        cmocka_unit_test(cues_end_at_sentences_and_pauses),
        cmocka_unit_test(cues_have_two_lines_and_seven_seconds),
        cmocka_unit_test(a_word_cannot_forge_a_cue_or_a_tag),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
