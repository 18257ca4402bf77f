/* Lines in and lines out, with no engine between them. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/decimal.h"
#include "base/memory.h"
#include "base/random.h"
#include "coordinator/api/update_pack.h"
#include "launch/batch/input/input.h"
#include "launch/batch/input/records.h"
#include "launch/batch/input/utf16.h"
#include "launch/batch/printer.h"
#include "tests/support/expect.h"

static gl_error err;

static gl_batch_input *open_pipe(int *writer) {
    int ends[2];
    static char path[32];
    gl_batch_input *input;
    assert_int_equal(pipe(ends), 0);
    snprintf(path, sizeof path, "/dev/fd/%d", ends[0]);
    assert_int_equal(gl_batch_input_open(path, &input, &err), GL_OK);
    close(ends[0]);
    *writer = ends[1];
    return input;
}

static void feed(int writer, const char *text) {
    assert_int_equal(write(writer, text, strlen(text)), strlen(text));
}

static void expect_line(gl_batch_input *input, const char *id, const char *fault) {
    gl_batch_line line;
    assert_int_equal(gl_batch_input_next(input, true, &line, &err), GL_INPUT_LINE);
    assert_string_equal(line.id, id);
    if (fault)
        assert_contains(line.fault, fault);
    assert_int_equal(line.request_count, !fault);
    gl_batch_line_clear(&line);
}

static void lines_keep_their_ids_and_numbers(void **state) {
    (void)state;
    int writer;
    gl_batch_input *input = open_pipe(&writer);
    feed(writer, "\xEF\xBB\xBF{\"id\": \"a\"}\r\n\n \t\r\n{\"id\": 7}\n{\"id\": null}\n{\"id\"\n"
                 "{\"id\": \"b\", \"top_p\": NaN}\n[1]\n{\"id\": 2.5}\n{\"id\": \"\"}");
    close(writer);
    expect_line(input, "\"a\"", NULL);
    expect_line(input, "7", NULL);
    expect_line(input, "\"5\"", NULL);
    expect_line(input, "\"6\"", "line 6: not valid JSON");
    expect_line(input, "\"b\"", "line 7: top_p is NaN");
    expect_line(input, "\"8\"", "line 8: not a JSON object");
    expect_line(input, "2.5", NULL);
    expect_line(input, "\"\"", NULL);
    assert_int_equal(gl_batch_input_next(input, true, &(gl_batch_line){0}, &err), GL_INPUT_ENDED);
    gl_batch_input_close(input);
}

static void a_pipe_pauses_within_a_line(void **state) {
    (void)state;
    int writer;
    gl_batch_line line;
    gl_batch_input *input = open_pipe(&writer);
    feed(writer, "{\"id\": ");
    assert_int_equal(gl_batch_input_next(input, false, &line, &err), GL_INPUT_PAUSED);
    feed(writer, "\"a\"}\n{\"id");
    expect_line(input, "\"a\"", NULL);
    gl_batch_input_interrupt(input);
    assert_int_equal(gl_batch_input_next(input, true, &line, &err), GL_INPUT_FAILED);
    assert_contains(err.message, "after line 1");
    close(writer);
    gl_batch_input_close(input);
}

static void note_record(gl_text_buffer *notes, const gl_record *record) {
    char place[48];
    snprintf(place, sizeof place, "<%" PRIu64 "@%" PRIu64 ">", record->number, record->line);
    gl_text_append(notes, gl_text_of_string(place));
    gl_text_append(notes, record->text);
}

/* Each record as <NUMBER@LINE>TEXT, however the bytes arrive. */
static void expect_records(gl_text file, const char *expected) {
    for (size_t step = 1; step <= file.size; step++) {
        gl_utf16 decoder = {0};
        gl_record_reader reader = {0};
        gl_text_buffer notes = {0};
        gl_record record;
        for (size_t at = 0, size = 1; size > 0; at += size) {
            size = GL_MIN(step, file.size - at);
            gl_text text;
            assert_int_equal(
                gl_utf16_push(&decoder, gl_text_slice(file, at, at + size), &text, &err), GL_OK);
            while (gl_record_reader_next(&reader, &text, &record))
                note_record(&notes, &record);
        }
        while (gl_record_reader_finish(&reader, &record))
            note_record(&notes, &record);
        assert_string_equal(notes.bytes ? notes.bytes : "", expected);
        gl_utf16_clear(&decoder);
        free(reader.text.bytes);
        free(notes.bytes);
    }
}

static void records_are_found_in_every_layout(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"{}\r\n\r\n{}\r\r\n{}\r{}", "<1@1>{}<3@3>{}<4@4>{}<5@5>{}"},
        {"{'a\r\n{'\r'}\n", "<1@1>{'a\r<2@2>{'\r'}"},
        {"[{'a':'],{\\''},\n {'b':[{},{}]},]", "<1@1>{'a':'],{\\''}<2@2>{'b':[{},{}]}"},
        {"\xEF\xBB\xBF [\n{}\n]\n[{}]", "<1@2>{}<2@4>{}"},
        {"[]", ""},
        {"// note\n[{},\n{}]", "<1@1>// note<1@2>{}<2@3>{}"},
        {"{\n 'a': {\n }\n}\n{\n}\n{}", "<1@1>{\n 'a': {\n }\n}<2@5>{\n}<3@7>{}"},
        /* What is broken takes nothing else with it. */
        {"[1, 2]\n{}\n[{}]", "<1@1>[1, 2]<2@2>{}<3@3>[{}]"},
        {"{\n{}\n{\nx\n{}", "<1@1>{\n<2@2>{}<3@3>{\n<4@4>x<5@5>{}"},
        {"[{'a':1,\n{'b':'c},\n{'d':[1},7,{}]",
         "<1@1>{'a':1,\n<2@2>{'b':'c},\n<3@3>{'d':[1}<4@3>7<5@3>{}"},
        {"[{},\n{'a", "<1@1>{}<2@2>{'a<3@2>"},
    };
    for (size_t i = 0; i < GL_COUNT(cases); i++) {
        char *texts[2];
        for (size_t j = 0; j < 2; j++) {
            texts[j] = gl_format("%s", cases[i][j]);
            for (char *quote; (quote = strchr(texts[j], '\''));)
                *quote = '"';
        }
        expect_records(gl_text_of_string(texts[0]), texts[1]);
        free(texts[0]);
        free(texts[1]);
    }
}

static void utf16_is_decoded_and_its_faults_stay_in_their_lines(void **state) {
    (void)state;
    expect_records((gl_text){"\xFF\xFEx\0\x3D\xD8\0\xDE\n\0\x0A\x01", 12},
                   "<1@1>x\xF0\x9F\x98\x80<2@2>\xC4\x8A");
    expect_records((gl_text){"\0x\xD8\x3D\0\n\0y\0", 9}, "<1@1>x\xFF<2@2>y\xFF");
}

static void an_unknown_field_names_the_nearest(void **state) {
    (void)state;
    int writer;
    gl_batch_input *input = open_pipe(&writer);
    feed(writer, "{\"temprature\": 1}\n{\"Prompt\": 1}\n{\"max_new_tokens\": 1}\n{\"text\": 1}\n"
                 "{\"sede\": 1}\n{\"zzzzzz\": 1}\n");
    close(writer);
    expect_line(input, "\"1\"",
                "line 1: unknown field \"temprature\"; did you mean \"temperature\"?");
    expect_line(input, "\"2\"", "mean \"prompt\"");
    expect_line(input, "\"3\"", "mean \"max_tokens\"");
    expect_line(input, "\"4\"", "mean \"prompt\"");
    expect_line(input, "\"5\"", "mean \"seed\"");
    gl_batch_line line;
    assert_int_equal(gl_batch_input_next(input, true, &line, &err), GL_INPUT_LINE);
    assert_string_equal(line.fault, "line 6: unknown field \"zzzzzz\"");
    gl_batch_line_clear(&line);
    gl_batch_input_close(input);
}

static void expect_result(gl_api_request *request, const gl_update *updates, size_t count,
                          const char *expected) {
    gl_api_batch batch = {.n_requests = 1, .requests = &request};
    gl_text_buffer packed = {0}, printed = {0};
    for (size_t i = 0; i < count; i++)
        gl_update_pack(&batch, 0, &updates[i], &packed);
    gl_api_response *response =
        gramline__v1__generate_response__unpack(NULL, packed.size, (uint8_t *)packed.bytes);
    gl_api_result result = {0};
    for (size_t i = 0; i < response->n_updates; i++) {
        assert_null(result.whole);
        gl_api_result_add(&result, response->updates[i]);
    }
    assert_non_null(result.whole);
    gl_batch_line line = {"\"a\"", .requests = &request, .request_count = 1};
    gl_batch_print(&line, &result, NULL, &printed);
    assert_string_equal(printed.bytes, expected);
    gl_api_result_clear(&result);
    gl_message_free(response);
    free(packed.bytes);
    free(printed.bytes);
}

/* Short updates are written directly, and longer ones by protobuf-c. */
static void a_token_of_any_length_reads_back(void **state) {
    (void)state;
    enum { INDEX = 20000, LONGEST = 200 };
    gl_api_request request = GRAMLINE__V1__REQUEST__INIT;
    request.logprobs_set_case = GRAMLINE__V1__REQUEST__LOGPROBS_SET_LOGPROBS;
    gl_api_batch batch = {.requests = gl_alloc(INDEX + 1, sizeof(gl_api_request *))};
    batch.requests[INDEX] = &request;
    char text[LONGEST];
    memset(text, 't', sizeof text);
    for (size_t size = 0; size <= LONGEST; size++) {
        gl_scored_token token = {INT32_MAX >> size % 32, .logprob = -(float)size};
        gl_text_buffer packed = {0};
        gl_update_pack(&batch, INDEX, &(gl_update){.generated = &token, .text = {text, size}},
                       &packed);
        gl_api_response *response =
            gramline__v1__generate_response__unpack(NULL, packed.size, (uint8_t *)packed.bytes);
        assert_true(response && response->n_updates == 1);
        const gl_api_update *got = response->updates[0];
        assert_true(got->index == INDEX && got->id.len == 5 && got->text.len == size);
        assert_memory_equal(got->id.data, "20001", 5);
        assert_true(got->n_token_ids == 1 && got->token_ids[0] == token.token);
        assert_true(got->n_logprobs == 1 && got->logprobs[0] == token.logprob);
        gl_message_free(response);
        free(packed.bytes);
    }
    free(batch.requests);
}

static void results_have_the_documented_shape(void **state) {
    (void)state;
    gl_api_request request = GRAMLINE__V1__REQUEST__INIT;
    request.logprobs_set_case = GRAMLINE__V1__REQUEST__LOGPROBS_SET_LOGPROBS;
    request.prompt_logprobs_set_case = GRAMLINE__V1__REQUEST__PROMPT_LOGPROBS_SET_PROMPT_LOGPROBS;
    gl_scored_token prompt[] = {{9, .logprob = -6.2F}, {2, .logprob = -3.9F}};
    gl_scored_token generated[] = {{17, .logprob = -0.41F}, {80, .logprob = -1.3F}};
    gl_update updates[] = {
        {.prompt = prompt, .prompt_count = 1},
        {.prompt = prompt + 1, .prompt_count = 1, .generated = generated, .text = {" the", 4}},
        {.generated = generated + 1, {" sea", 4}, .finish = GL_FINISH_LENGTH, NULL, 3, 2, 0},
    };
    expect_result(&request, updates, GL_COUNT(updates),
                  "{\"id\": \"a\", \"text\": \" the sea\", \"token_ids\": [17, 80], "
                  "\"finish_reason\": \"length\", \"logprobs\": [-0.41, -1.3], "
                  "\"prompt_logprobs\": [null, -6.2, -3.9], \"usage\": {\"prompt_tokens\": 3, "
                  "\"completion_tokens\": 2, \"cached_tokens\": 0}}\n");
    gl_fail(&err, GL_UNAVAILABLE, "a \"worker\" died");
    updates[2] = (gl_update){.finish = GL_FINISH_ERROR, .error = &err};
    expect_result(&request, updates, GL_COUNT(updates),
                  "{\"id\": \"a\", \"error\": {\"code\": \"UNAVAILABLE\", "
                  "\"message\": \"a \\\"worker\\\" died\"}}\n");
}

static void awkward_text_and_numbers_stay_json(void **state) {
    (void)state;
    gl_api_request request = GRAMLINE__V1__REQUEST__INIT;
    request.logprobs_set_case = GRAMLINE__V1__REQUEST__LOGPROBS_SET_LOGPROBS;
    request.logprobs = 2;
    gl_scored_token token = {1, -0.0F, 2, (int32_t[]){1, 4}, (float[]){-2, -INFINITY}};
    static const char text[] = "a\0\x1B\\\n\xC3\xA9\xE2\x80\xA8";
    gl_update update = {
        .generated = &token, {text, sizeof text - 1}, .finish = GL_FINISH_STOP, NULL, 1, 1, 0};
    expect_result(&request, &update, 1,
                  "{\"id\": \"a\", \"text\": \"a\\u0000\\u001b\\\\\\n\xC3\xA9\\u2028\", "
                  "\"token_ids\": [1], \"finish_reason\": \"stop\", \"logprobs\": [-0.0], "
                  "\"top_logprobs\": [[{\"token_id\": 1, \"logprob\": -2.0}, "
                  "{\"token_id\": 4, \"logprob\": null}]], \"usage\": {\"prompt_tokens\": 1, "
                  "\"completion_tokens\": 1, \"cached_tokens\": 0}}\n");
}

static void floats_read_back(void **state) {
    (void)state;
    for (uint64_t i = 0; i < 100000; i++) {
        uint32_t bits = (uint32_t)gl_random(1, i);
        float value;
        memcpy(&value, &bits, sizeof value);
        float read = (float)strtod(gl_decimal_of(value).text, NULL);
        if (isfinite(value))
            assert_memory_equal(&read, &value, sizeof value);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lines_keep_their_ids_and_numbers),
        cmocka_unit_test(a_pipe_pauses_within_a_line),
        cmocka_unit_test(records_are_found_in_every_layout),
        cmocka_unit_test(utf16_is_decoded_and_its_faults_stay_in_their_lines),
        cmocka_unit_test(an_unknown_field_names_the_nearest),
        cmocka_unit_test(a_token_of_any_length_reads_back),
        cmocka_unit_test(results_have_the_documented_shape),
        cmocka_unit_test(awkward_text_and_numbers_stay_json),
        cmocka_unit_test(floats_read_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
