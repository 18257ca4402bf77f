/* The input is a tokenizer_config.json if it is a JSON object, and otherwise a chat_template.jinja.
 * It goes on to render conversations. */
#include "coordinator/text/chat_template.h"
#include "tests/fuzz/fuzzer.h"
#include "tests/fuzz/mutate.h"

static const char *const CONVERSATIONS[] = {
    "{'messages': [{'role': 'user', 'content': ''}]}",
    "{'messages': [{'role': 'system', 'content': ' é\\n'}, {'role': 'user', 'content': 'a b'}, "
    "{'role': 'assistant', 'content': '<think>\\n好\\n</think>c'}, {'role': 'user', 'content': "
    "'d'}], "
    "'chat_template_kwargs': {'enable_thinking': false, 'n': -3, 'x': 0.5, 'list': [1, 'a', "
    "null]}}",
};

static const gl_tokenizer *demo_tokenizer(void) {
    static gl_tokenizer *tokenizer;
    gl_error err;
    if (!tokenizer)
        assert(gl_tokenizer_load(DEMO "/model", &tokenizer, &err) == GL_OK);
    return tokenizer;
}

void fuzz_try(gl_text input) {
    json_t *json = json_loadb(input.bytes, input.size, JSON_ALLOW_NUL, NULL);
    fuzz_write_file(json_is_object(json) ? "tokenizer_config.json" : "chat_template.jinja", input);
    json_decref(json);
    gl_chat *chat = gl_chat_load(".", demo_tokenizer());
    assert(fuzz_is_utf8(fuzz_text(gl_chat_config(chat))));
    for (size_t i = 0; i < GL_COUNT(CONVERSATIONS); i++) {
        gl_api_request *request = fuzz_request(CONVERSATIONS[i]);
        gl_traced_text prompt = {0};
        gl_error err;
        if (fuzz_ok(gl_chat_render(chat, request, (gl_chat_tools){0}, 4096, &prompt, &err), &err))
            assert(fuzz_is_utf8(gl_text_of(&prompt.text)));
        assert(prompt.origins.size == 0 || prompt.origins.size == prompt.text.size);
        gl_traced_text_clear(&prompt);
        gl_message_free(request);
    }
    gl_chat_destroy(chat);
}

static gl_text choose_part(gl_text input) {
    size_t start = fuzz_choose(input.size + 1), size = fuzz_choose(2) * fuzz_choose(12);
    return gl_text_slice(input, start, GL_MIN(start + size, input.size));
}

/* Puts an operator, a number or a name of the dictionary somewhere. */
gl_text_buffer fuzz_mutate(gl_text input) {
    static const char *const joints[] = {" + ", " - ", " * ",  " // ", " % ", " ~ ",  " in ", " < ",
                                         "|",   ".",   " is ", ":",    ",",   " or ", " -"};
    gl_text_buffer changed = fuzz_mutate_json(input);
    if (changed.bytes || fuzz_choose(3) == 0)
        return changed;
    const char *joint = joints[fuzz_choose(GL_COUNT(joints))];
    char *added = fuzz_choose(2) ? gl_format("%s%s", joint, fuzz_choose_word())
                                 : gl_format("%s%lld", joint, (long long)fuzz_choose_integer(1));
    return fuzz_splice(input, choose_part(input), (gl_text_buffer){added, strlen(added), 0});
}

void fuzz_make_seeds(void) {
    static const char *const templates[] = {
        "{% for m in messages %}{{ '<' + m['role'] + '>' + m.content | trim }}{% endfor %}",
        "{%- set ns = namespace(i=messages|length - 1) %}{% for m in messages[::-1] %}"
        "{% if loop.first or loop.index0 % 2 == 1 %}{% set ns.i = ns.i - loop.index %}"
        "{% elif m.role in ['user', 'tool'] %}{{ ns.i ~ m.role[1:3] }}{% else %}x{% endif %}{% "
        "endfor %}",
        "{{ messages[-1].content.split('b')[0].lstrip('a') if n is defined else "
        "range(3)|list|tojson }}",
        "{% macro f(a, b=1) %}{{ a }}{{ b }}{% endmacro %}{{ f(2) }}{# c #}{{ {'a': 1}.a }}",
        "{{ messages[0].content[1] }}{{ 7 }}{{ list|default('z')|join(',') }}{{ 'ab'.replace('a', "
        "'c') }}",
    };
    for (size_t i = 0; i < GL_COUNT(templates); i++)
        fuzz_add_seed(fuzz_text(templates[i]));
    fuzz_add_json_seed(json_pack("{s:[{s:s,s:s}], s:{s:s}, s:s}", "chat_template", "name",
                                 "default", "template", "{{ bos_token }}{{ eos_token }}",
                                 "bos_token", "content", "<s>", "eos_token", "</s>"));
}
