#include "coordinator/text/reply/syntax.h"

#include "base/memory.h"

static const gl_tags THOUGHTS[] = {{"<longcat_think>", "</longcat_think>"},
                                   {"<think>", "</think>"}};

/* The first that fits counts. */
static const gl_call_syntax CALLS[] = {
    /* LongCat-Flash-Lite and Lite-Sparse */
    {{"<longcat_tool_call>", "<longcat_arg_key>"},
     {"<longcat_tool_call>", "</longcat_tool_call>"},
     .name = {"", ""},
     .key = {"<longcat_arg_key>", "</longcat_arg_key>"},
     .value = {"<longcat_arg_value>", "</longcat_arg_value>"},
     .pairs_close = ""},
    /* LongCat-Flash */
    {{"<longcat_tool_call>", ""},
     {"<longcat_tool_call>", "</longcat_tool_call>"},
     .arguments_key = "arguments"},
    /* Qwen3-Coder, and Qwen from 3.5 on */
    {{"<tool_call>", "<function="},
     {"<tool_call>", "</tool_call>"},
     .name = {"<function=", ">"},
     .key = {"<parameter=", ">"},
     .value = {"", "</parameter>"},
     .pairs_close = "</function>",
     .values_have_own_lines = true},
    /* Hermes, SmolLM, and Qwen up to 3 */
    {{"<tool_call>", ""}, {"<tool_call>", "</tool_call>"}, .arguments_key = "arguments"},
    /* Llama from 3.1 on */
    {{"\"name", "\"parameters"}, {"", ""}, .arguments_key = "parameters"},
};

static bool holds(gl_text text, const char *part) {
    return text.size > 0 && memmem(text.bytes, text.size, part, strlen(part));
}

gl_reply_syntax gl_reply_syntax_of(gl_text template) {
    gl_reply_syntax syntax = {0};
    for (size_t i = 0; i < GL_COUNT(THOUGHTS) && !syntax.thoughts; i++)
        if (holds(template, THOUGHTS[i].open) || holds(template, THOUGHTS[i].close))
            syntax.thoughts = &THOUGHTS[i];
    for (size_t i = 0; i < GL_COUNT(CALLS) && !syntax.calls; i++)
        if (holds(template, CALLS[i].signs[0]) && holds(template, CALLS[i].signs[1]))
            syntax.calls = &CALLS[i];
    return syntax;
}

static bool is_either(gl_tags tags, gl_text token) {
    return tags.open && ((token.size == strlen(tags.open) && holds(token, tags.open)) ||
                         (token.size == strlen(tags.close) && holds(token, tags.close)));
}

bool gl_reply_syntax_has_tag(gl_reply_syntax syntax, gl_text token) {
    const gl_call_syntax *calls = syntax.calls;
    return (syntax.thoughts && is_either(*syntax.thoughts, token)) ||
           (calls && (is_either(calls->call, token) || is_either(calls->key, token) ||
                      is_either(calls->value, token)));
}

gl_thinking gl_thinking_after(const gl_tags *thoughts, const gl_traced_text *prompt) {
    if (!thoughts)
        return GL_THINKING_NONE;
    size_t close_size = strlen(thoughts->close);
    for (size_t at = prompt->text.size; at-- > 0;) {
        if (prompt->origins.size > 0 && (prompt->origins.bytes[at] & GL_FROM_USER))
            break;
        const char *rest = prompt->text.bytes + at;
        if (strncmp(rest, thoughts->open, strlen(thoughts->open)) == 0)
            return GL_THINKING_OPEN;
        if (strncmp(rest, thoughts->close, close_size) == 0) {
            bool is_last = at + close_size + strspn(rest + close_size, " \n") == prompt->text.size;
            return is_last ? GL_THINKING_NONE : GL_THINKING_OPTIONAL;
        }
    }
    return GL_THINKING_OPTIONAL;
}
