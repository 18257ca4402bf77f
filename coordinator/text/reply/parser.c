/* A reply is an optional block of thoughts, and then an answer of text and calls.
 *
 * White space that only sets off a tag belongs to neither the thoughts nor the text. So white space
 * waits until more text follows it, and line breaks between a tag and the first text are dropped.
 * A reply without thoughts or calls comes back byte for byte. */
#include "coordinator/text/reply/parser.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/digest.h"
#include "base/memory.h"

/* Llama may put this special token before a call. */
static const char PYTHON_TAG[] = "<|python_tag|>";

typedef enum { BEFORE_THOUGHTS, IN_THOUGHTS, IN_TEXT, IN_CALL } place;

/* What it takes to find a call's end, since a value may hold the closing tag or a brace. */
typedef struct {
    size_t body; /* where the text after the opening tag starts in `held` */
    bool has_started, is_json, in_value, is_escaped;
    uint32_t depth;
} call_scan;

struct gl_reply_parser {
    gl_reply_options options;
    place place;
    bool follows_tag, has_words; /* of the part that is being read: the thoughts or the answer */
    gl_text_buffer blanks;       /* white space that waits */
    gl_text_buffer held;         /* after that, the start of a tag, or the call so far */
    call_scan scan;
    uint32_t call_count, pushes_of_thoughts;
    gl_text_buffer thoughts, text; /* of the piece */
    gl_tool_calls calls;
};

gl_reply_parser *gl_reply_parser_create(gl_reply_options options) {
    gl_reply_parser *parser = gl_alloc(1, sizeof *parser);
    parser->options = options;
    parser->follows_tag = options.thinking == GL_THINKING_OPEN;
    parser->place = options.thinking == GL_THINKING_OPEN       ? IN_THOUGHTS
                    : options.thinking == GL_THINKING_OPTIONAL ? BEFORE_THOUGHTS
                                                               : IN_TEXT;
    return parser;
}

size_t gl_reply_parser_bytes(const gl_reply_parser *parser) {
    enum { PER_JSON_BYTE = 16 };
    return parser ? json_dumpb(parser->options.tools, NULL, 0, JSON_COMPACT) * PER_JSON_BYTE : 0;
}

void gl_reply_parser_destroy(gl_reply_parser *parser) {
    if (!parser)
        return;
    json_decref(parser->options.tools);
    gl_tool_calls_cut(&parser->calls, 0);
    free(parser->blanks.bytes);
    free(parser->held.bytes);
    free(parser->thoughts.bytes);
    free(parser->text.bytes);
    free(parser);
}

static void put(gl_reply_parser *parser, gl_text words) {
    gl_text_buffer *out = parser->place == IN_THOUGHTS ? &parser->thoughts : &parser->text;
    gl_text_append(out, gl_text_of(&parser->blanks));
    gl_text_append(out, words);
    parser->blanks.size = 0;
    parser->has_words = true;
}

static void put_byte(gl_reply_parser *parser, char byte) {
    if (!gl_is_blank(byte))
        put(parser, (gl_text){&byte, 1});
    else if (byte != '\n' || !parser->follows_tag || parser->has_words || parser->blanks.size > 0)
        gl_text_append(&parser->blanks, (gl_text){&byte, 1});
}

static void release_held(gl_reply_parser *parser) {
    if (parser->held.size > 0)
        put(parser, gl_text_of(&parser->held));
    parser->held.size = 0;
}

static bool held_ends_with(const gl_reply_parser *parser, const char *tag) {
    size_t size = strlen(tag);
    return parser->held.size >= size &&
           memcmp(parser->held.bytes + parser->held.size - size, tag, size) == 0;
}

/* Holds back what may be the start of `tag`, and passes on the rest. Returns whether the whole tag
 * is held. */
static bool look_for(gl_reply_parser *parser, const char *tag, char byte) {
    if (byte != tag[parser->held.size])
        release_held(parser);
    if (byte != tag[parser->held.size]) {
        put_byte(parser, byte);
        return false;
    }
    gl_text_append(&parser->held, (gl_text){&byte, 1});
    return !tag[parser->held.size];
}

static void start_part(gl_reply_parser *parser, place part) {
    parser->place = part;
    parser->follows_tag = true;
    parser->has_words = false;
    parser->blanks.size = parser->held.size = 0;
}

/* `close` is the tag that ends what is held. */
static void end_call(gl_reply_parser *parser, const char *close) {
    const gl_reply_options *options = &parser->options;
    gl_text body = gl_text_slice(gl_text_of(&parser->held), parser->scan.body,
                                 parser->held.size - strlen(close));
    size_t first = parser->calls.count;
    parser->place = IN_TEXT;
    if (!gl_tool_calls_read(options->syntax.calls, options->tools, body, &parser->calls) ||
        parser->calls.count - first > options->most_calls - parser->call_count) {
        gl_tool_calls_cut(&parser->calls, first);
        release_held(parser);
        return;
    }
    for (size_t i = first; i < parser->calls.count; i++) {
        gl_tool_call *call = &parser->calls.items[i];
        call->index = parser->call_count++;
        uint64_t hash = gl_digest_bytes(options->id_seed, &call->index, sizeof call->index);
        hash = gl_digest_bytes(hash, body.bytes, body.size);
        snprintf(call->id, sizeof call->id, "call_%016" PRIx64, hash);
    }
    parser->held.size = 0;
    parser->follows_tag = true;
    if (!parser->has_words)
        parser->blanks.size = 0;
}

static void scan_json(call_scan *scan, char byte) {
    if (byte == '"' && !scan->is_escaped)
        scan->in_value = !scan->in_value;
    scan->is_escaped = scan->in_value && !scan->is_escaped && byte == '\\';
    if (byte == '\n') /* no string holds one, so a missing quote spoils only its own call */
        scan->in_value = false;
    if (!scan->in_value)
        scan->depth += (byte == '{') - (byte == '}');
}

static void read_call(gl_reply_parser *parser, char byte) {
    const gl_call_syntax *syntax = parser->options.syntax.calls;
    call_scan *scan = &parser->scan;
    gl_text_append(&parser->held, (gl_text){&byte, 1});
    if (!scan->has_started && !gl_is_blank(byte)) {
        scan->has_started = true;
        scan->is_json = byte == '{' || byte == '[';
    }
    if (scan->is_json)
        scan_json(scan, byte);
    else if (!syntax->arguments_key)
        scan->in_value ^=
            held_ends_with(parser, scan->in_value ? syntax->value.close : syntax->key.open);
    if (!scan->in_value &&
        (*syntax->call.close ? held_ends_with(parser, syntax->call.close) : scan->depth == 0))
        end_call(parser, syntax->call.close);
}

static void start_call(gl_reply_parser *parser) {
    parser->place = IN_CALL;
    parser->scan = (call_scan){.body = parser->held.size};
}

/* Calls without tags must come before any text, with semicolons between them. */
static void read_before_bare_call(gl_reply_parser *parser, char byte) {
    size_t held = parser->held.size;
    if (byte == '{' && (held == 0 || !PYTHON_TAG[held])) {
        start_call(parser);
        read_call(parser, byte);
    } else if (held > 0 && !PYTHON_TAG[held]) {
        release_held(parser);
        put_byte(parser, byte);
    } else if (byte != ';' || held > 0 || parser->call_count == 0) {
        look_for(parser, PYTHON_TAG, byte);
    }
}

static void read_text(gl_reply_parser *parser, char byte) {
    const char *tag = parser->options.tools ? parser->options.syntax.calls->call.open : NULL;
    if (!tag || (!*tag && parser->has_words)) {
        release_held(parser);
        put_byte(parser, byte);
    } else if (!*tag) {
        read_before_bare_call(parser, byte);
    } else if (look_for(parser, tag, byte)) {
        start_call(parser);
    }
}

/* What is held may yet be the start of a call's tag, so the answer reads it again. */
static void forgo_thoughts(gl_reply_parser *parser) {
    const char *tag = parser->options.syntax.thoughts->open;
    size_t held = parser->held.size;
    parser->held.size = 0;
    parser->place = IN_TEXT;
    for (size_t i = 0; i < held; i++)
        read_text(parser, tag[i]);
}

static void read_byte(gl_reply_parser *parser, char byte) {
    const gl_tags *tags = parser->options.syntax.thoughts;
    if (parser->place == BEFORE_THOUGHTS && byte != tags->open[parser->held.size] &&
        (parser->held.size > 0 || !gl_is_blank(byte)))
        forgo_thoughts(parser);
    if (parser->place == IN_TEXT)
        read_text(parser, byte);
    else if (parser->place == IN_CALL)
        read_call(parser, byte);
    else if (look_for(parser, parser->place == IN_THOUGHTS ? tags->close : tags->open, byte))
        start_part(parser, parser->place == IN_THOUGHTS ? IN_TEXT : IN_THOUGHTS);
}

/* Small models often stop without the closing tag. That is harmless if the call has an end of its
 * own, while LongCat's pairs could have lost an argument to a stop string. */
static bool shows_its_end(const gl_reply_parser *parser) {
    const char *pairs_close = parser->options.syntax.calls->pairs_close;
    return parser->scan.is_json || (pairs_close && *pairs_close);
}

gl_reply_piece gl_reply_parser_push(gl_reply_parser *parser, gl_text text, gl_reply_end end) {
    bool is_last = end != GL_REPLY_GOES_ON;
    parser->thoughts.size = parser->text.size = 0;
    gl_tool_calls_cut(&parser->calls, 0);
    bool was_thinking = parser->place == IN_THOUGHTS;
    for (size_t i = 0; i < text.size; i++)
        read_byte(parser, text.bytes[i]);
    parser->pushes_of_thoughts += !is_last && (was_thinking || parser->place == IN_THOUGHTS);
    if (end == GL_REPLY_STOPS && parser->place == IN_CALL && shows_its_end(parser))
        end_call(parser, "");
    if (is_last)
        release_held(parser);
    if (is_last && parser->call_count == 0)
        put(parser, (gl_text){"", 0});
    return (gl_reply_piece){
        gl_text_of(&parser->thoughts), gl_text_of(&parser->text), parser->calls.items,
        parser->calls.count,           parser->call_count,        parser->pushes_of_thoughts};
}
