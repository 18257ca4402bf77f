/* From a line of JSON to a checked request, for a model that exists only as its limits. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "coordinator/api/request/check.h"
#include "coordinator/api/request/clip_fields.h"
#include "coordinator/api/request/fields.h"
#include "coordinator/api/request/json.h"
#include "tests/support/expect.h"

static char folder[] = "/tmp/gramline-test-XXXXXX";
static gl_model_info model = {.folder = folder,
                              .vocab = 16,
                              .eos_ids = {2, 3},
                              .eos_count = 2,
                              .loras = 2,
                              .lora_names = (const char *const[]){"law", "sql"}};
static gl_engine_info engine;
static gl_request_rules rules;
static gl_request checked;
static gl_error err;

/* `generation_config` may be NULL. */
static gl_status load_rules(const char *generation_config) {
    char *path = gl_format("%s/generation_config.json", folder);
    if (generation_config) {
        FILE *file = fopen(path, "w");
        assert_non_null(file);
        fputs(generation_config, file);
        fclose(file);
    }
    engine = (gl_engine_info){.model = &model, .max_context = 1000, .kv_tokens = 2000};
    rules.engine = &engine;
    gl_request_defaults_clear(&rules.defaults);
    gl_status status = gl_request_defaults_load(folder, &rules.defaults, &err);
    unlink(path);
    free(path);
    return status;
}

static gl_status check(const char *line) {
    json_t *object;
    gl_api_request *request = NULL;
    gl_request_clear(&checked);
    GL_TRY(gl_request_parse_json((gl_text){line, strlen(line)}, &object, &err));
    gl_status status = gl_request_from_json(object, &request, &err);
    if (status == GL_OK)
        status = gl_request_check(&rules, request, &checked, &err);
    gl_message_free(request);
    json_decref(object);
    return status;
}

static gl_status check_fields(const char *fields) {
    char *line = gl_format("{\"prompt_ids\": [0, 15], %s}", fields);
    gl_status status = check(line);
    free(line);
    return status;
}

static void every_field_arrives(void **state) {
    (void)state;
    assert_int_equal(load_rules(NULL), GL_OK);
    assert_int_equal(
        check_fields("\"max_tokens\": 7.0, \"stop_token_ids\": [9], \"temperature\": 0.5, "
                     "\"top_p\": 0.25, \"top_k\": 3, \"min_p\": 0.125, \"seed\": -2, "
                     "\"repetition_penalty\": 1.5, \"presence_penalty\": -1, "
                     "\"adapter\": \"sql\", "
                     "\"frequency_penalty\": 2, \"logprobs\": 0, \"prompt_logprobs\": 16"),
        GL_OK);
    gl_sampling_params sampling = gl_neutral_sampling();
    sampling.temperature = 0.5F;
    sampling.top_p = 0.25F;
    sampling.min_p = 0.125F;
    sampling.top_k = 3;
    sampling.repetition_penalty = 1.5F;
    sampling.presence_penalty = -1;
    sampling.frequency_penalty = 2;
    assert_memory_equal(&checked.sampling, &sampling, sizeof sampling);
    assert_int_equal(checked.prompt_length, 2);
    assert_memory_equal(checked.prompt, ((int32_t[]){0, 15}), 2 * sizeof(int32_t));
    assert_int_equal(checked.stop_token_count, 3);
    assert_memory_equal(checked.stop_tokens, ((int32_t[]){9, 2, 3}), 3 * sizeof(int32_t));
    assert_int_equal(checked.max_tokens, 7);
    assert_int_equal(checked.lora, 2);
    assert_true(checked.seed == UINT64_MAX - 1);
    assert_int_equal(checked.logprobs, 0);
    assert_int_equal(checked.prompt_logprobs, 16);
}

static void unset_fields_are_neutral(void **state) {
    (void)state;
    assert_int_equal(load_rules(NULL), GL_OK);
    assert_int_equal(check_fields("\"top_p\": null, \"adapter\": null, \"ignore_eos\": true"),
                     GL_OK);
    gl_sampling_params sampling = gl_neutral_sampling();
    assert_memory_equal(&checked.sampling, &sampling, sizeof sampling);
    assert_int_equal(checked.max_tokens, 256);
    assert_int_equal(checked.stop_token_count, 0);
    assert_true(checked.logprobs == GL_NO_LOGPROBS && checked.prompt_logprobs == GL_NO_LOGPROBS);
    assert_int_equal(checked.lora, 0);
    uint64_t seed = checked.seed;
    assert_int_equal(check_fields("\"top_k\": -1, \"temperature\": 1e-40"), GL_OK);
    sampling.temperature = 0;
    assert_memory_equal(&checked.sampling, &sampling, sizeof sampling);
    assert_true(checked.seed != seed);
}

static void generation_config_gives_defaults(void **state) {
    (void)state;
    assert_int_equal(load_rules("{\"temperature\": 0.75, \"top_k\": 4, \"top_p\": 0.5, "
                                "\"min_p\": null, \"max_new_tokens\": 9, \"pad_token_id\": 3}"),
                     GL_OK);
    assert_int_equal(check_fields("\"top_k\": 0"), GL_OK);
    gl_sampling_params sampling = gl_neutral_sampling();
    sampling.temperature = 0.75F;
    sampling.top_p = 0.5F;
    assert_memory_equal(&checked.sampling, &sampling, sizeof sampling);
    assert_int_equal(checked.max_tokens, 9);

    assert_int_equal(load_rules("{\"do_sample\": false, \"temperature\": 0.75}"), GL_OK);
    assert_true(rules.defaults.temperature == 0);
    assert_int_equal(load_rules("{\"top_p\": 2}"), GL_INVALID_ARGUMENT);
    assert_contains(err.message, "generation_config.json: top_p is 2");
    assert_int_not_equal(load_rules("{\"top_p\""), GL_OK);
    assert_contains(err.message, "generation_config.json");
}

static void lengths_fit_the_context_and_the_cache(void **state) {
    (void)state;
    assert_int_equal(load_rules(NULL), GL_OK);
    assert_int_equal(check_fields("\"max_tokens\": 998"), GL_OK);
    assert_int_equal(check_fields("\"max_tokens\": 999"), GL_INVALID_ARGUMENT);
    assert_contains(err.message, "max_tokens is 999, but must be from 0 to 998: the context");
    engine.kv_tokens = 3;
    assert_int_equal(check("{\"prompt_ids\": [1, 1]}"), GL_OK);
    assert_int_equal(checked.max_tokens, 1);
    assert_int_equal(check("{\"prompt_ids\": [1, 1, 1], \"max_tokens\": 0}"), GL_OK);
    assert_int_equal(check("{\"prompt_ids\": [1, 1, 1]}"), GL_INVALID_ARGUMENT);
    assert_int_equal(check("{\"prompt_ids\": [1, 1, 1, 1], \"max_tokens\": 0}"),
                     GL_INVALID_ARGUMENT);
    assert_contains(err.message, "prompt_ids has 4 tokens, but the KV cache (--kv-tokens) holds 3");
}

static void bad_fields_are_named(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"\"temperature\": -0.1", "temperature is -0.1, but must be a number from 0 to"},
        {"\"temperature\": NaN", "temperature is NaN, but must be a number from 0 to"},
        {"\"temperature\": 1e300", "temperature is 1e300, but"},
        {"\"temperature\": 1e999", "temperature is 1e999, but"},
        {"\"temperature\": \"0.5\"", "temperature is \"0.5\", but"},
        {"\"top_p\": 0", "top_p is 0, but must be a number above 0 and at most 1"},
        {"\"top_p\": 1.0000001", "top_p is 1.0000001, but"},
        {"\"min_p\": -Infinity", "min_p is -Infinity, but must be a number from 0 to 1"},
        {"\"top_k\": -2", "top_k is -2, but must be an integer from -1"},
        {"\"top_k\": 4294967297", "top_k is 4294967297, but"},
        {"\"max_tokens\": -1", "max_tokens is -1, but"},
        {"\"max_tokens\": 1.5", "max_tokens is 1.5, but must be an integer"},
        {"\"max_tokens\": 2147483647", "max_tokens is 2147483647, but must be from 0 to 998"},
        {"\"seed\": 18446744073709551615", "seed is 18446744073709551615, but"},
        {"\"repetition_penalty\": 0", "repetition_penalty is 0, but"},
        {"\"presence_penalty\": 2.5", "presence_penalty is 2.5, but must be a number from -2 to 2"},
        {"\"frequency_penalty\": [1]", "frequency_penalty is a list, but"},
        {"\"logprobs\": true", "logprobs is true, but must be an integer from 0 to 20"},
        {"\"logprobs\": 21", "logprobs is 21, but must be an integer from 0 to 20"},
        {"\"prompt_logprobs\": 17", "prompt_logprobs is 17, but must be from 0 to 16"},
        {"\"ignore_eos\": True", "ignore_eos is True, but must be true or false"},
        {"\"stop_token_ids\": [3, 16]", "stop_token_ids[1] is 16, but the vocabulary has 16"},
        {"\"stop_token_ids\": [-1]", "stop_token_ids[0] is -1, but"},
        {"\"stop_token_ids\": [null]", "stop_token_ids[0] is null, but"},
        {"\"stop_token_ids\": 3", "stop_token_ids is 3, but must be a list"},
        {"\"stop\": [\"a\", 1]", "stop[1] is 1, but"},
        {"\"stop\": \"\"", "stop[0] is empty"},
        {"\"stop\": \"a\\u0000\"", "stop[0] must not contain a NUL"},
        {"\"stop\": \"a\"", "stop needs a tokenizer.json"},
        {"\"prompt\": \"a\"", "prompt or prompt_ids, but not both"},
        {"\"prompt\": \"caf\xE9\"", "prompt is not valid UTF-8"},
        {"\"prompt\": \"\\ud83d\"", "prompt is not valid JSON"},
        {"\"prompt\": NaN", "prompt is NaN, but must be a string"},
        {"\"id\": {}", "id is an object, but"},
        {"\"messages\": \"Hi\"", "messages is \"Hi\", but must be a list of objects"},
        {"\"audio\": \"a.wav\"", "audio needs a speech model"},
        {"\"attention\": \"full\"", "attention needs a speech model"},
        {"\"audio\": 1", "audio is 1, but must be a string"},
        {"\"adapter\": \"sq\"", "adapter is \"sq\", but --lora loaded [\"law\", \"sql\"]"},
        {"\"adapter\": \"sql\\u0000\\n\"", "adapter is \"sql\\u0000\\n\", but"},
        {"\"adapter\": 1", "adapter is 1, but must be a string"},
        {"\"temprature\": 1", "unknown field \"temprature\""},
        {"\"prompt_ids\": [1]", "duplicate object key"},
        {"\"seed\": ", "not valid JSON at column"},
    };
    assert_int_equal(load_rules(NULL), GL_OK);
    for (size_t i = 0; i < GL_COUNT(cases); i++) {
        if (check_fields(cases[i][0]) != GL_INVALID_ARGUMENT)
            fail_msg("%s was not refused", cases[i][0]);
        assert_contains(err.message, cases[i][1]);
        assert_null(checked.prompt);
    }
}

static void messages_are_limited(void **state) {
    (void)state;
    Gramline__V1__Message message = GRAMLINE__V1__MESSAGE__INIT;
    message.role = (ProtobufCBinaryData){4, (uint8_t *)"user"};
    gl_api_request request = GRAMLINE__V1__REQUEST__INIT;
    request.messages = gl_alloc(GL_MAX_MESSAGES + 1, sizeof(Gramline__V1__Message *));
    while (request.n_messages <= GL_MAX_MESSAGES)
        request.messages[request.n_messages++] = &message;
    assert_int_equal(gl_fields_check(&request, &err), GL_INVALID_ARGUMENT);
    assert_contains(err.message, "messages has 262145 entries");
    request.n_messages--;
    assert_int_equal(gl_fields_check(&request, &err), GL_OK);
    free(request.messages);
}

/* A field that is added to the .proto needs a row in gl_fields. */
static void every_field_has_a_row(void **state) {
    (void)state;
    const ProtobufCMessageDescriptor *type = &gramline__v1__request__descriptor;
    assert_int_equal(gl_field_count, type->n_fields);
    for (size_t i = 0; i < type->n_fields; i++) {
        char line[64];
        snprintf(line, sizeof line, "{\"%s\": NaN}", type->fields[i].name);
        assert_int_equal(check(line), GL_INVALID_ARGUMENT);
        assert_contains(err.message, "is NaN, but must be");
    }
}

/* The table's users read a request through these descriptors, so each must have the type that its
 * row implies. A member of gl_sampling_params that had no row would always be 0. */
static void rows_agree_with_the_proto_and_the_kernel(void **state) {
    (void)state;
    gl_api_request unset;
    gramline__v1__request__init(&unset);
    bool is_filled[sizeof(gl_sampling_params) / sizeof(uint32_t)] = {0};
    for (const gl_field *field = gl_fields; field < gl_fields + gl_field_count; field++) {
        const ProtobufCFieldDescriptor *descriptor = gl_field_descriptor(field);
        ProtobufCType type = descriptor->type;
        assert_false(gl_field_is_set(&unset, field));
        if (field->least < field->most)
            assert_true(type == PROTOBUF_C_TYPE_FLOAT || type == PROTOBUF_C_TYPE_INT32);
        if (field->longest > 0)
            assert_true(type == PROTOBUF_C_TYPE_BYTES ||
                        descriptor->label == PROTOBUF_C_LABEL_REPEATED);
        if (!field->sampling.is_option)
            continue;
        assert_int_equal(type,
                         field->sampling.is_float ? PROTOBUF_C_TYPE_FLOAT : PROTOBUF_C_TYPE_INT32);
        assert_string_equal(field->config_key, field->name);
        is_filled[field->sampling.offset / sizeof(uint32_t)] = true;
    }
    for (size_t i = 0; i < GL_COUNT(is_filled); i++)
        assert_true(is_filled[i]);
}

static void options_that_no_default_lists_are_neutral(void **state) {
    (void)state;
    gl_api_request unset;
    gramline__v1__request__init(&unset);
    assert_int_equal(load_rules(NULL), GL_OK);
    gl_sampling_params listed = gl_fields_sampling(&unset, &rules.defaults);
    gl_sampling_params unlisted = gl_fields_sampling(&unset, &unset);
    assert_memory_equal(&listed, &unlisted, sizeof listed);
}

/* `refused` is NULL if the fields are taken. */
static void expect_beside_audio(const char *fields, const char *refused) {
    json_t *object = json_loads(fields, 0, NULL);
    json_object_set_new(object, "audio", json_string("a.wav"));
    gl_api_request *request;
    assert_int_equal(gl_request_from_json(object, &request, &err), GL_OK);
    gl_status status = gl_clip_fields_take(request, &(gl_clip_request){0}, &err);
    assert_int_equal(status, refused ? GL_INVALID_ARGUMENT : GL_OK);
    if (refused)
        assert_contains(err.message, refused);
    gl_message_free(request);
    json_decref(object);
}

static void audio_takes_only_the_fields_that_are_harmless(void **state) {
    (void)state;
    expect_beside_audio(
        "{\"id\": \"a\", \"attention\": \"full\", \"seed\": 1, \"cache_salt\": \"s\", "
        "\"temperature\": 0, \"logprobs\": 0, \"skip_special_tokens\": true, "
        "\"add_special_tokens\": true, \"ignore_eos\": false, \"stop\": []}",
        NULL);
    expect_beside_audio("{\"temperature\": 1}", "a temperature above 0 does not apply");
    expect_beside_audio("{\"logprobs\": 1}", "logprobs above 0 does not apply");
    expect_beside_audio("{\"skip_special_tokens\": false}", "skip_special_tokens: false does not");
    expect_beside_audio("{\"top_k\": 0}", "top_k does not apply");
    expect_beside_audio("{\"ignore_eos\": true}", "ignore_eos does not apply");
    expect_beside_audio("{\"stop\": \"a\"}", "stop does not apply");
    expect_beside_audio("{\"adapter\": \"a\"}", "adapter does not apply");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_field_arrives),
        cmocka_unit_test(unset_fields_are_neutral),
        cmocka_unit_test(generation_config_gives_defaults),
        cmocka_unit_test(lengths_fit_the_context_and_the_cache),
        cmocka_unit_test(bad_fields_are_named),
        cmocka_unit_test(messages_are_limited),
        cmocka_unit_test(every_field_has_a_row),
        cmocka_unit_test(audio_takes_only_the_fields_that_are_harmless),
        cmocka_unit_test(rows_agree_with_the_proto_and_the_kernel),
        cmocka_unit_test(options_that_no_default_lists_are_neutral),
    };
    if (!mkdtemp(folder))
        return 1;
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    rmdir(folder);
    return failures;
}
