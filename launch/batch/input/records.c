#include "launch/batch/input/records.h"

/* What becomes of one byte. After END_BEFORE and DROP_RECORD, the same byte is looked at again. */
typedef enum { SKIP, TAKE, END_WITH, END_BEFORE, DROP_RECORD } verdict;

static bool is_line_break(char c) {
    return c == '\n' || c == '\r';
}

static bool is_blank(char c) {
    return c == ' ' || c == '\t' || is_line_break(c);
}

/* Any line may have a byte-order mark, since people join files with cat. */
static bool is_of_byte_order_mark(char c) {
    return c == '\xEF' || c == '\xBB' || c == '\xBF';
}

/* No string holds a raw line feed, so one ends a string that lacks its closing quote. */
static void follow_syntax(gl_record_reader *s, char c) {
    if (s->quoted) {
        s->quoted = c != '\n' && (s->escaped || c != '"');
        s->escaped = s->quoted && !s->escaped && c == '\\';
    } else if (!is_blank(c)) {
        s->quoted = c == '"';
        s->braces += (c == '{') - (c == '}');
        s->brackets += (c == '[') - (c == ']');
        s->last_token = c;
    }
}

/* Whether `c` shows that the object so far is broken off, and that something else follows. */
static bool breaks_off(const gl_record_reader *s, char c) {
    if (s->braces != 1 || s->brackets > 0 || is_blank(c))
        return false;
    bool unindented = !s->in_array && s->last_token == '{' && is_line_break(s->last_byte);
    return c == '{' ? s->last_token != ':' : unindented && c != '}' && c != '"';
}

static verdict continue_record(gl_record_reader *s, char c) {
    bool is_line = s->record.kind == GL_RECORD_LINE;
    if (is_line && (c == '\n' || (c == '\r' && !s->quoted)))
        return END_BEFORE;
    if (is_line || s->quoted) {
        follow_syntax(s, c);
        return TAKE;
    }
    bool outside = s->braces <= 0 && s->brackets <= 0;
    if (breaks_off(s, c) || (outside && (c == ',' || c == ']' || is_line_break(c))))
        return END_BEFORE;
    follow_syntax(s, c);
    return s->opener == '{' && s->braces == 0 ? END_WITH : TAKE;
}

/* A '{' alone on its line opens an indented object. A '[' opens the array, unless what follows
 * shows it to be a broken line, such as [1, 2]. */
static verdict follow_opener(gl_record_reader *s, char c) {
    if (c == ' ' || c == '\t')
        return TAKE;
    if (s->opener == '[' && (is_line_break(c) || c == '{' || c == ']')) {
        s->in_array = true;
        return DROP_RECORD;
    }
    s->place = GL_WITHIN_RECORD;
    s->record.kind = is_line_break(c) ? GL_RECORD_OBJECT : GL_RECORD_LINE;
    return continue_record(s, c);
}

static void begin_record(gl_record_reader *s) {
    uint64_t line = s->line_breaks + 1;
    s->record = s->in_array ? (gl_record){{0}, line, ++s->items, GL_RECORD_ITEM}
                            : (gl_record){{0}, line, line - s->folded_breaks, GL_RECORD_LINE};
    s->text.size = 0;
    s->braces = s->brackets = 0;
    s->quoted = s->escaped = false;
}

static verdict seek_record(gl_record_reader *s, char c) {
    if (is_blank(c) || is_of_byte_order_mark(c) || (s->in_array && c == ','))
        return SKIP;
    if (s->in_array && c == ']') {
        s->in_array = false;
        return SKIP;
    }
    begin_record(s);
    follow_syntax(s, c);
    s->opener = c;
    bool may_span_lines = !s->in_array && (c == '{' || (c == '[' && !s->has_lines));
    s->place = may_span_lines ? GL_AFTER_OPENER : GL_WITHIN_RECORD;
    return TAKE;
}

/* CRLF is one line break, and so is the CR CR LF that a second translation makes of it. */
static void count_line_break(gl_record_reader *s, char c) {
    if (c == '\r' && s->quoted)
        c = ' ';
    s->line_breaks += is_line_break(c) && s->last_byte != '\r';
    s->last_byte = c;
}

static void keep(gl_record_reader *s, gl_text text) {
    if (s->text.size <= GL_MAX_LINE_BYTES)
        gl_text_append(&s->text, text);
}

static void end_record(gl_record_reader *s, gl_record *record) {
    if (s->record.kind == GL_RECORD_OBJECT)
        s->folded_breaks += s->line_breaks + !is_line_break(s->last_byte) - s->record.line;
    s->has_lines = s->has_lines || (!s->in_array && s->opener == '{');
    s->place = GL_BETWEEN_RECORDS;
    s->quoted = false;
    *record = s->record;
    record->text = gl_text_of(&s->text);
}

bool gl_record_reader_next(gl_record_reader *s, gl_text *unread, gl_record *record) {
    size_t start = 0, end = 0;
    verdict last = SKIP;
    while (end < unread->size && last != END_WITH && last != END_BEFORE) {
        char c = unread->bytes[end];
        last = s->place == GL_WITHIN_RECORD  ? continue_record(s, c)
               : s->place == GL_AFTER_OPENER ? follow_opener(s, c)
                                             : seek_record(s, c);
        if (last != END_BEFORE && last != DROP_RECORD) {
            count_line_break(s, c);
            end++;
        }
        if (last == DROP_RECORD)
            s->place = GL_BETWEEN_RECORDS;
        if (last == SKIP || last == DROP_RECORD)
            start = end;
    }
    if (end > start)
        keep(s, gl_text_slice(*unread, start, end));
    if (end > 0)
        *unread = gl_text_slice(*unread, end, unread->size);
    if (last != END_WITH && last != END_BEFORE)
        return false;
    end_record(s, record);
    return true;
}

bool gl_record_reader_finish(gl_record_reader *s, gl_record *record) {
    if (s->place == GL_BETWEEN_RECORDS) {
        if (!s->in_array)
            return false;
        begin_record(s);
        s->record.kind = GL_RECORD_MISSING_END;
        s->in_array = false;
    }
    end_record(s, record);
    return true;
}
