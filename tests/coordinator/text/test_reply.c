/* The parser of replies: what it makes of each format, and that cuts make no difference.
 * GRAMLINE_REPLIES=1000000 tries that many random replies instead of 2,000. */
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "coordinator/text/reply/parser.h"
#include "tests/support/expect.h"

/* Here and below an apostrophe stands for a quotation mark. */
static const char TOOLS[] =
    "{'now': {}, 'f': {'parameters': {'$defs': {'n': {'type': 'integer'}, 'loop': {'$ref': "
    "'#/$defs/loop'}}, 'properties': {'s': {'type': 'string'}, 'n': {'$ref': '#/$defs/n'}, 'b': "
    "{'type': ['boolean', 'null']}, 'o': {'anyOf': [{'type': 'string'}, {'type': 'null'}]}, 'e': "
    "{'enum': ['1', 2]}, 'd': {'type': 'string', 'format': 'date'}, 'l': {'type': 'array'}, 'r': "
    "{'$ref': '#/$defs/loop'}}}}}";

/* Each of these is as much of a template as shows its format. */
#define HERMES "<think><tool_call>"
#define QWEN "<think><tool_call><function="
#define FLASH "<longcat_think><longcat_tool_call>"
#define LITE "<longcat_think><longcat_tool_call><longcat_arg_key>"
#define LLAMA "{\"name\": function name, \"parameters\": dictionary}"

#define CALL(body) "<tool_call>\n" body "\n</tool_call>"
#define QWEN_CALL(pairs) CALL("<function=f>\n" pairs "</function>")
#define QWEN_PAIR(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"
#define LITE_CALL(body) "<longcat_tool_call>" body "</longcat_tool_call>"
#define LITE_PAIR(key, value)                                                                      \
    "<longcat_arg_key>" key "</longcat_arg_key>\n<longcat_arg_value>" value "</"                   \
    "longcat_arg_value>\n"

typedef struct {
    const char *template, *reply;
    const char *thoughts, *text, *calls; /* with `text` NULL, the reply must come back as it is */
} example;

static const example EXAMPLES[] = {
    {HERMES, .reply = " \n a < b <tool <think>\n"},
    {HERMES, .reply = "<thin"},
    {HERMES, "\n<think>\nA é <tool_call>\n</think>\n\n  B\n", "A é <tool_call>", "  B\n", ""},
    {HERMES, "<think>cut </thi", "cut </thi", "", ""},
    {HERMES,
     "Sure.\n" CALL("{'name': 'f', 'arguments': {'x': 0.1, 'y': 12345678901234567890}}") "\n", "",
     "Sure.", "f{'x': 0.1, 'y': 12345678901234567890}"},
    {HERMES, CALL("[{'arguments': {}, 'name': 'f'}, {'name': 'now'}]") "\nDone", "", "Done",
     "f{}now{}"},
    {HERMES, CALL("{'name': 'f', 'arguments': {'s': '\\'</tool_call>\\\\'}}"), "", "",
     "f{'s': '\\'</tool_call>\\\\'}"},
    {HERMES, CALL("{'name': 'f', 'arguments': '{\\'n\\': 1}'}"), "", "", "f{'n': 1}"},
    {HERMES, CALL("{'name': 'f}") CALL("{'name': 'now'}"), "", CALL("{'name': 'f}"), "now{}"},
    {HERMES, .reply = CALL("{'name': 'unknown', 'arguments': {}}")},
    {HERMES, .reply = CALL("[{'name': 'f'}, {'name': 'unknown'}]")},
    {HERMES, .reply = CALL("{'name': 'f', 'arguments': [1]}")},
    {HERMES, .reply = CALL("{'name': 'f', 'n': 1}")},
    {HERMES, .reply = CALL("{'name': 'f'} and")},
    {HERMES, .reply = CALL("[]") CALL("")},
    {HERMES, "A <tool_call>{'name': 'f', 'arguments': {}}\n", "", "A", "f{}"},
    {HERMES, .reply = "A <tool_call>{'name': 'f', 'arguments': {}"},
    {QWEN, "<tool_call><function=now></function>", "", "", "now{}"},
    {LITE, .reply = "<longcat_tool_call>f\n" LITE_PAIR("n", "7")},
    {FLASH,
     "<longcat_think>A</longcat_think>" LITE_CALL("\n{'name': 'f', 'arguments': {'n': 1}}\n"), "A",
     "", "f{'n': 1}"},
    {LITE, LITE_CALL("f\n" LITE_PAIR("s", " 7\n") LITE_PAIR("n", "7")) "\n" LITE_CALL("now\n"), "",
     "", "f{'s': ' 7\\n', 'n': 7}now{}"},
    {LITE, LITE_CALL("f" LITE_PAIR("s", "</longcat_tool_call>")), "", "",
     "f{'s': '</longcat_tool_call>'}"},
    {LITE, .reply = LITE_CALL("f\n<longcat_arg_key>s</longcat_arg_key>")},
    {QWEN, QWEN_CALL(QWEN_PAIR("s", "\n'a'\n") QWEN_PAIR("b", "True") QWEN_PAIR("l", "[1, 'a']")),
     "", "", "f{'s': '\\n\\'a\\'\\n', 'b': true, 'l': [1, 'a']}"},
    {QWEN, QWEN_CALL(QWEN_PAIR("o", "null") QWEN_PAIR("s", "null") QWEN_PAIR("e", "1")), "", "",
     "f{'o': null, 's': 'null', 'e': '1'}"},
    {QWEN, QWEN_CALL(QWEN_PAIR("o", "5") QWEN_PAIR("n", "five") QWEN_PAIR("e", "2")), "", "",
     "f{'o': '5', 'n': 'five', 'e': 2}"},
    {QWEN, QWEN_CALL(QWEN_PAIR("d", "'2020-01-02'") QWEN_PAIR("r", "1") QWEN_PAIR("new", "{}")), "",
     "", "f{'d': '2020-01-02', 'r': 1, 'new': {}}"},
    {QWEN, .reply = CALL("<function=f>\n" QWEN_PAIR("s", "a"))},
    {QWEN, .reply = CALL("<function=unknown>\n</function>")},
    {LLAMA,
     "\n<|python_tag|>{'name': 'f', 'parameters': {'s': '}'}}; {'name': 'now', 'parameters': {}}",
     "", "", "f{'s': '}'}now{}"},
    {LLAMA, .reply = "{'name': 'now'}"},
    {LLAMA, .reply = "<|python_tag|>print(1)"},
    {LLAMA, .reply = "; Try {'name': 'f', 'parameters': {}}"},
};

typedef struct {
    gl_text_buffer thoughts, text, calls, ids;
    uint32_t call_count;
} joined;

static uint64_t seed, draws;
static gl_reply_end ending = GL_REPLY_STOPS;

static size_t choose(size_t count) {
    return gl_random(seed, draws++) % count;
}

static char *quoted(const char *text) {
    char *copy = gl_format("%s", text ? text : "");
    for (char *c = copy; (c = strchr(c, '\''));)
        *c = '"';
    return copy;
}

static gl_reply_options options_for(const char *template) {
    static json_t *tools;
    if (!tools) {
        char *text = quoted(TOOLS);
        tools = json_loads(text, 0, NULL);
        free(text);
    }
    gl_reply_syntax syntax = gl_reply_syntax_of(gl_text_of_string(template));
    return (gl_reply_options){syntax, syntax.thoughts ? GL_THINKING_OPTIONAL : GL_THINKING_NONE,
                              tools, UINT32_MAX, 0};
}

static void add_piece(joined *whole, gl_reply_piece piece) {
    assert_int_equal(gl_text_valid_size(piece.text), piece.text.size);
    assert_int_equal(gl_text_valid_size(piece.thoughts), piece.thoughts.size);
    gl_text_append(&whole->thoughts, piece.thoughts);
    gl_text_append(&whole->text, piece.text);
    gl_text_append(&whole->calls, (gl_text){0});
    gl_text_append(&whole->ids, (gl_text){0});
    for (const gl_tool_call *call = piece.calls; piece.call_count-- > 0; call++) {
        json_t *arguments = json_loads(call->arguments.bytes, JSON_DECODE_INT_AS_REAL, NULL);
        assert_true(json_is_object(arguments));
        json_decref(arguments);
        assert_int_equal(call->index, whole->call_count++);
        assert_null(strstr(whole->ids.bytes, call->id));
        gl_text_append(&whole->ids, gl_text_of_string(call->id));
        gl_text_append(&whole->calls, gl_text_of_string(call->name));
        gl_text_append(&whole->calls, gl_text_of(&call->arguments));
    }
    assert_int_equal(piece.calls_so_far, whole->call_count);
}

/* Pushes pieces of up to `longest` characters, or with 0 the whole reply at once. */
static joined parse(gl_reply_options options, const char *reply, size_t longest) {
    json_incref(options.tools);
    gl_reply_parser *parser = gl_reply_parser_create(options);
    joined whole = {0};
    gl_text rest = gl_text_of_string(reply);
    while (longest > 0 && rest.size > 0) {
        size_t size = 0;
        for (size_t count = choose(longest + 1); count > 0 && size < rest.size; count--)
            gl_text_next(rest, &size);
        add_piece(&whole,
                  gl_reply_parser_push(parser, gl_text_slice(rest, 0, size), GL_REPLY_GOES_ON));
        rest = gl_text_slice(rest, size, rest.size);
    }
    add_piece(&whole, gl_reply_parser_push(parser, rest, ending));
    gl_reply_parser_destroy(parser);
    return whole;
}

static void clear(joined *whole) {
    free(whole->thoughts.bytes);
    free(whole->text.bytes);
    free(whole->calls.bytes);
    free(whole->ids.bytes);
}

static void expect(gl_reply_options options, example e) {
    char *texts[] = {quoted(e.reply), quoted(e.thoughts), quoted(e.text ? e.text : e.reply),
                     quoted(e.calls)};
    joined whole = parse(options, texts[0], 1);
    assert_string_equal(whole.thoughts.bytes, texts[1]);
    assert_string_equal(whole.text.bytes, texts[2]);
    assert_string_equal(whole.calls.bytes, texts[3]);
    clear(&whole);
    for (size_t i = 0; i < GL_COUNT(texts); i++)
        free(texts[i]);
}

static void each_format_is_read(void **state) {
    (void)state;
    for (size_t i = 0; i < GL_COUNT(EXAMPLES); i++)
        expect(options_for(EXAMPLES[i].template), EXAMPLES[i]);
}

static void options_are_obeyed(void **state) {
    (void)state;
    static const char twice[] = "A</think>" CALL("{'name': 'f'}") CALL("{'name': 'now'}");
    gl_reply_options options = options_for(HERMES);
    options.thinking = GL_THINKING_OPEN;
    expect(options, (example){NULL, twice, "A", "", "f{}now{}"});
    options.most_calls = 1;
    expect(options, (example){NULL, twice, "A", CALL("{'name': 'now'}"), "f{}"});
    ending = GL_REPLY_IS_CUT;
    expect(options_for(HERMES), (example){.reply = "<tool_call>{'name': 'now'}"});
    options.tools = NULL;
    expect(options, (example){NULL, twice, "A", twice + strlen("A</think>"), ""});
}

/* Joins examples of one format, and then damages some of them with parts of others. */
static char *random_reply(const char *template) {
    gl_text_buffer reply = {0};
    gl_text_append(&reply, (gl_text){0});
    for (size_t parts = 1 + choose(4); parts > 0;) {
        const example *e = &EXAMPLES[choose(GL_COUNT(EXAMPLES))];
        if (strcmp(e->template, template) != 0 && choose(16) > 0)
            continue;
        gl_text text = gl_text_of_string(e->reply);
        size_t start = choose(4) ? 0 : choose(text.size);
        text =
            gl_text_slice(text, start, choose(4) ? text.size : start + choose(text.size - start));
        gl_text_append(&reply, gl_text_slice(text, 0, gl_text_valid_size(text)));
        gl_text_append(&reply, gl_text_of_string((const char *[]){"", "", "\n", "晴<"}[choose(4)]));
        parts--;
    }
    char *text = quoted(reply.bytes);
    free(reply.bytes);
    return text;
}

static void streamed_equals_whole_wherever_it_is_cut(void **state) {
    (void)state;
    static const char *const templates[] = {HERMES, QWEN, FLASH, LITE, LLAMA};
    const char *asked = getenv("GRAMLINE_REPLIES");
    uint64_t replies = asked ? strtoull(asked, NULL, 10) : 2000;
    uint64_t with_calls[GL_COUNT(templates)] = {0};
    for (seed = 0; seed < replies; seed++) {
        size_t kind = seed % GL_COUNT(templates);
        draws = 0;
        gl_reply_options options = options_for(templates[kind]);
        options.thinking = options.syntax.thoughts ? (gl_thinking)choose(3) : GL_THINKING_NONE;
        ending = choose(2) ? GL_REPLY_STOPS : GL_REPLY_IS_CUT;
        char *reply = random_reply(templates[kind]);
        joined whole = parse(options, reply, 0);
        with_calls[kind] += whole.call_count > 0;
        if (whole.call_count == 0 && options.thinking == GL_THINKING_NONE)
            assert_string_equal(whole.text.bytes, reply);
        for (size_t longest = 1; longest <= 64; longest *= 4) {
            joined streamed = parse(options, reply, longest);
            if (strcmp(streamed.thoughts.bytes, whole.thoughts.bytes) != 0 ||
                strcmp(streamed.text.bytes, whole.text.bytes) != 0 ||
                strcmp(streamed.calls.bytes, whole.calls.bytes) != 0 ||
                strcmp(streamed.ids.bytes, whole.ids.bytes) != 0)
                fail_msg("seed %llu differs when it is cut: %s", (unsigned long long)seed, reply);
            clear(&streamed);
        }
        clear(&whole);
        free(reply);
    }
    for (size_t kind = 0; kind < GL_COUNT(templates); kind++)
        assert_true(with_calls[kind] > replies / 100);
}

static void only_the_template_opens_the_thoughts(void **state) {
    (void)state;
    static const struct {
        const char *text; /* a user wrote all up to the bar */
        gl_thinking thinking;
    } prompts[] = {{"Hi|<think>\n", GL_THINKING_OPEN},
                   {"Hi|<think>\nLet me", GL_THINKING_OPEN},
                   {"Hi|<think>\n\n</think>\n\n", GL_THINKING_NONE},
                   {"Hi|<think>a</think>b<assistant>", GL_THINKING_OPTIONAL},
                   {"<think>|", GL_THINKING_OPTIONAL}};
    for (size_t i = 0; i < GL_COUNT(prompts); i++) {
        gl_traced_text prompt = {0};
        gl_text_append(&prompt.text, gl_text_of_string(prompts[i].text));
        gl_text_append_copies(&prompt.origins, GL_FROM_USER, strcspn(prompts[i].text, "|"));
        gl_text_append_copies(&prompt.origins, 0, prompt.text.size - prompt.origins.size);
        assert_int_equal(gl_thinking_after(options_for(QWEN).syntax.thoughts, &prompt),
                         prompts[i].thinking);
        gl_traced_text_clear(&prompt);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_format_is_read),
        cmocka_unit_test(options_are_obeyed),
        cmocka_unit_test(streamed_equals_whole_wherever_it_is_cut),
        cmocka_unit_test(only_the_template_opens_the_thoughts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
