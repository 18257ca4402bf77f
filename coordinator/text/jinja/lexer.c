/* lexer.c: cuts a template into tokens, with Jinja's trim_blocks and lstrip_blocks on. */
#include <ctype.h>
#include <stdlib.h>

#include "base/memory.h"
#include "coordinator/text/jinja/syntax.h"

enum { MAX_DIGITS = 18 };

typedef struct {
    gl_work *work;
    const char *start, *at, *end; /* a NUL follows the end */
    gl_token *tokens;
    size_t count;
} lexer;

static void emit(lexer *l, gl_token_kind kind, gl_value value) {
    l->tokens = gl_make_room(l->tokens, l->count, sizeof *l->tokens);
    l->tokens[l->count++] = (gl_token){kind, l->work->line, value};
}

static gl_text advance(lexer *l, size_t size) {
    for (size_t i = 0; i < size; i++)
        l->work->line += *l->at++ == '\n';
    return (gl_text){l->at - size, size};
}

static bool skip(lexer *l, const char *string) {
    bool found = strncmp(l->at, string, strlen(string)) == 0;
    advance(l, found ? strlen(string) : 0);
    return found;
}

static void skip_space(lexer *l) {
    gl_text rest = {l->at, (size_t)(l->end - l->at)};
    advance(l, rest.size - gl_text_strip(rest, NULL, true, false).size);
}

/* Steps over the end of a tag, if it is next, and over the space that it takes with it. */
static bool skip_close(lexer *l, char opener) {
    char close[] = {(char)(opener == '{' ? '}' : opener), '}', '\0'}, sign = *l->at;
    bool has_sign = sign == '-' || (sign == '+' && opener != '{');
    if (strncmp(l->at + has_sign, close, 2) != 0)
        return false;
    advance(l, 2 + has_sign);
    if (sign == '-')
        skip_space(l);
    else if (!has_sign && opener != '{')
        skip(l, "\n");
    return true;
}

static int32_t read_code(lexer *l, size_t digits) {
    char hex[9] = "";
    if (strspn(l->at, "0123456789abcdefABCDEF") < digits)
        return -1;
    long code = strtol(memcpy(hex, advance(l, digits).bytes, digits), NULL, 16);
    return code > 0x10FFFF || (code >= 0xD800 && code < 0xE000) ? -1 : (int32_t)code;
}

static void read_escape(lexer *l, gl_text_buffer *text) {
    static const char letters[] = "abfnrtv\\'\"", meanings[] = "\a\b\f\n\r\t\v\\'\"";
    char letter = *l->at;
    int32_t code = -1;
    if (skip(l, "\n"))
        return;
    if (letter && strchr(letters, letter))
        code = (uint8_t)meanings[strchr(letters, *advance(l, 1).bytes) - letters];
    else if (skip(l, "x") || skip(l, "u") || skip(l, "U"))
        code = read_code(l, letter == 'x' ? 2 : letter == 'u' ? 4 : 8);
    else if (isprint((uint8_t)letter) && !strchr("01234567N", letter))
        code = '\\'; /* Python keeps what is no escape */
    if (code < 0)
        gl_work_refuse(l->work, "such an escape in a string");
    else
        gl_text_append_character(text, code);
}

static void read_string(lexer *l) {
    char quote[] = {*l->at++, '\0'};
    gl_text_buffer text = {0};
    while (!l->work->failed && !skip(l, quote))
        if (l->at == l->end)
            gl_work_refuse(l->work, "a string without an end");
        else if (skip(l, "\\"))
            read_escape(l, &text);
        else
            gl_text_append(&text, advance(l, 1));
    emit(l, GL_TOKEN_LITERAL, gl_seal_text(l->work, (gl_traced_text){.text = text}));
}

static void read_number(lexer *l) {
    bool is_index = l->at[-1] == '.'; /* as in messages.0 */
    gl_text digits = advance(l, strspn(l->at, "0123456789"));
    gl_value value = gl_integer(strtoll(digits.bytes, NULL, 10));
    if (!is_index && *l->at == '.' && isdigit((uint8_t)l->at[1])) {
        advance(l, 1 + strspn(l->at + 1, "0123456789"));
        value = (gl_value){.kind = GL_V_UNSURE, .text = gl_text_of_string("a float")};
    }
    if (digits.size > MAX_DIGITS || isalpha((uint8_t)*l->at) || *l->at == '_')
        gl_work_refuse(l->work, "such a number");
    emit(l, GL_TOKEN_LITERAL, value);
}

static size_t word_size(const char *at) {
    size_t size = 0;
    while (isalnum((uint8_t)at[size]) || at[size] == '_')
        size++;
    if (size > 0 || !*at)
        return size;
    if (gl_is_among((gl_text){at, 2}, "== != <= >= // **"))
        return 2;
    return strchr("+-*/%~<>=()[]{}.,:|", *at) ? 1 : 0;
}

static void read_tag(lexer *l, char opener) {
    emit(l, GL_TOKEN_WORD, gl_string(gl_text_of_string(opener == '{' ? "{{" : "{%")));
    int braces = 0;
    for (skip_space(l); !l->work->failed && (braces > 0 || !skip_close(l, opener)); skip_space(l)) {
        braces += (*l->at == '{') - (*l->at == '}');
        if (*l->at == '\'' || *l->at == '"')
            read_string(l);
        else if (isdigit((uint8_t)*l->at))
            read_number(l);
        else if (word_size(l->at) > 0)
            emit(l, GL_TOKEN_WORD, gl_string(advance(l, word_size(l->at))));
        else
            gl_work_refuse(l->work, l->at == l->end ? "a tag without an end" : "a stray character");
    }
    emit(l, GL_TOKEN_WORD, gl_string(gl_text_of_string("%}")));
}

static void skip_comment(lexer *l) {
    while (!l->work->failed && !skip_close(l, '#'))
        if (l->at == l->end)
            gl_work_refuse(l->work, "a comment without an end");
        else
            advance(l, 1);
}

/* Drops the indentation of a tag that begins its line. */
static gl_text without_indent(const lexer *l, gl_text text) {
    const char *newline = memrchr(text.bytes, '\n', text.size);
    size_t line = newline ? (size_t)(newline + 1 - text.bytes) : 0;
    bool begins_line = newline || text.bytes == l->start || text.bytes[-1] == '\n';
    bool is_blank =
        gl_text_strip(gl_text_slice(text, line, text.size), NULL, true, false).size == 0;
    return begins_line && is_blank ? gl_text_slice(text, 0, line) : text;
}

static void read_text_and_tag(lexer *l) {
    const char *tag = l->at;
    while (tag < l->end && !(tag[0] == '{' && tag[1] && strchr("{%#", tag[1])))
        tag++;
    gl_text text = advance(l, (size_t)(tag - l->at));
    char opener = '\0';
    if (tag < l->end)
        opener = advance(l, 2).bytes[1];
    if (skip(l, "-"))
        text = gl_text_strip(text, NULL, false, true);
    else if (!skip(l, "+") && opener && opener != '{')
        text = without_indent(l, text);
    if (text.size > 0)
        emit(l, GL_TOKEN_TEXT, gl_string(text));
    if (opener == '#')
        skip_comment(l);
    else if (opener)
        read_tag(l, opener);
}

/* Jinja reads every kind of line break as "\n", and drops one at the very end. */
static gl_text with_plain_breaks(gl_work *work, gl_text source) {
    char *bytes = gl_work_own(work, gl_alloc(source.size + 1, 1));
    size_t size = 0;
    for (size_t i = 0; i < source.size; i++)
        if (source.bytes[i] != '\n' || i == 0 || source.bytes[i - 1] != '\r')
            bytes[size++] = (char)(source.bytes[i] == '\r' ? '\n' : source.bytes[i]);
    if (size > 0 && bytes[size - 1] == '\n')
        bytes[--size] = '\0';
    return (gl_text){bytes, size};
}

const gl_token *gl_template_tokens(gl_work *work, gl_text source) {
    source = with_plain_breaks(work, source);
    lexer l = {work, source.bytes, source.bytes, source.bytes + source.size, NULL, 0};
    work->line = 1;
    while (l.at < l.end && !work->failed)
        read_text_and_tag(&l);
    emit(&l, GL_TOKEN_END, gl_string(gl_text_of_string("")));
    return gl_work_own(work, l.tokens);
}
