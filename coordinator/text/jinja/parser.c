/* parser.c: builds the tree by recursive descent, with Jinja's precedence. */
#include <ctype.h>

#include "base/memory.h"
#include "coordinator/text/jinja/syntax.h"

typedef struct {
    gl_work *work;
    const gl_token *token; /* the next one */
    int scopes;            /* how many loops, macros and captures enclose it */
    bool in_loop;
} parser;

static gl_node *expression(parser *p);
static gl_node *statements(parser *p, const char *ends);

/* After a failure nothing is next, so every loop ends. */
static bool next_is(const parser *p, const char *words) {
    return !p->work->failed && p->token->kind == GL_TOKEN_WORD &&
           gl_is_among(p->token->value.text, words);
}

static bool next_is_name(const parser *p) {
    return p->token->kind == GL_TOKEN_WORD &&
           (isalpha((uint8_t)*p->token->value.text.bytes) || *p->token->value.text.bytes == '_');
}

static gl_value take(parser *p) {
    p->work->line = p->token->line;
    return (p->token->kind == GL_TOKEN_END ? p->token : p->token++)->value;
}

static bool accept(parser *p, const char *words) {
    bool found = next_is(p, words);
    if (found)
        take(p);
    return found;
}

static gl_value refuse_next(parser *p) {
    p->work->line = p->token->line;
    if (p->token->kind == GL_TOKEN_WORD)
        return gl_work_refuse(p->work, "\"%.*s\" in that place", GL_SHOWN(p->token->value.text));
    return gl_work_refuse(p->work, "%s in that place",
                          p->token->kind == GL_TOKEN_END ? "its end"
                                                         : gl_kind_name(p->token->value));
}

static void expect(parser *p, const char *words) {
    if (!accept(p, words))
        refuse_next(p);
}

static gl_node *node(parser *p, gl_node_kind kind, gl_value value, gl_node *a, gl_node *b) {
    gl_node *made = gl_work_own(p->work, gl_alloc(1, sizeof *made));
    *made = (gl_node){.kind = kind, .line = p->work->line, .value = value, .parts = {a, b}};
    return made;
}

static gl_node *literal(parser *p, gl_value value) {
    return node(p, GL_N_LITERAL, value, NULL, NULL);
}

static gl_node *negated(parser *p, gl_node *operand) {
    return node(p, GL_N_NOT, GL_UNDEFINED, operand, NULL);
}

static gl_node *name(parser *p) {
    return node(p, GL_N_NAME, next_is_name(p) ? take(p) : refuse_next(p), NULL, NULL);
}

static gl_node **append(gl_node **tail, gl_node *item) {
    *tail = item;
    return &item->next;
}

/* Whether a list that `close` ends has another item. */
static bool has_item(parser *p, bool is_first, const char *close) {
    if (!is_first && !next_is(p, close))
        expect(p, ",");
    return !accept(p, close) && !p->work->failed;
}

static gl_node *list(parser *p, gl_value_kind kind, const char *close) {
    gl_node *made = node(p, GL_N_LIST, (gl_value){.kind = kind}, NULL, NULL), **tail = made->parts;
    while (has_item(p, !made->parts[0], close)) {
        tail = append(tail, expression(p));
        if (kind == GL_V_TUPLE && !made->parts[0]->next && accept(p, close))
            return made->parts[0]; /* mere parentheses */
        if (kind == GL_V_DICT) {
            expect(p, ":");
            tail = append(tail, expression(p));
        }
    }
    return made;
}

static gl_node *call(parser *p, gl_call_style style, gl_value callee, gl_node *subject) {
    gl_node *made = node(p, GL_N_CALL, callee, subject, NULL), **tail = &made->parts[1];
    made->style = style;
    for (bool open = accept(p, "("); open && has_item(p, !made->parts[1], ")");) {
        bool named = next_is_name(p) && p->token[1].kind == GL_TOKEN_WORD &&
                     gl_spells(p->token[1].value.text, "=");
        tail = append(tail, literal(p, named ? take(p) : GL_UNDEFINED));
        accept(p, named ? "=" : "");
        tail = append(tail, expression(p));
    }
    return made;
}

static gl_node *primary(parser *p) {
    if (p->token->kind == GL_TOKEN_LITERAL) {
        gl_value value = take(p);
        while (value.kind == GL_V_STRING && p->token->kind == GL_TOKEN_LITERAL &&
               p->token->value.kind == GL_V_STRING)
            value = gl_value_operate(p->work, gl_text_of_string("~"), value, take(p));
        return literal(p, value);
    }
    if (next_is(p, "true True false False"))
        return literal(p, gl_bool(gl_is_among(take(p).text, "true True")));
    if (accept(p, "none None"))
        return literal(p, (gl_value){.kind = GL_V_NONE});
    if (accept(p, "("))
        return list(p, GL_V_TUPLE, ")");
    if (accept(p, "["))
        return list(p, GL_V_LIST, "]");
    return accept(p, "{") ? list(p, GL_V_DICT, "}") : name(p);
}

static gl_node *bound(parser *p) {
    return next_is(p, ": ]") ? literal(p, (gl_value){.kind = GL_V_NONE}) : expression(p);
}

static gl_node *subscript(parser *p, gl_node *object) {
    gl_node *made = node(p, GL_N_MEMBER, GL_UNDEFINED, object, bound(p));
    if (accept(p, ":")) {
        made->kind = GL_N_SLICE;
        gl_node **tail = append(&made->parts[1]->next, bound(p));
        accept(p, ":");
        append(tail, bound(p));
    }
    expect(p, "]");
    return made;
}

static gl_node *postfix(parser *p, gl_node *made) {
    for (;;) {
        if (accept(p, "["))
            made = subscript(p, made);
        else if (accept(p, "."))
            made =
                node(p, GL_N_DOT, p->token->value.kind == GL_V_INTEGER ? take(p) : name(p)->value,
                     made, NULL);
        else if (made->kind == GL_N_DOT && made->value.kind == GL_V_STRING && next_is(p, "("))
            made = call(p, GL_CALL_METHOD, made->value, made->parts[0]);
        else if (made->kind == GL_N_NAME && next_is(p, "("))
            made = call(p, GL_CALL_FUNCTION, made->value, made);
        else
            return made;
    }
}

/* One argument needs no parentheses, as in `x is in y`. */
static gl_node *test(parser *p, gl_node *subject) {
    bool is_not = accept(p, "not");
    gl_value callee = name(p)->value;
    bool bare = p->token->kind == GL_TOKEN_LITERAL || next_is(p, "[ {") ||
                (next_is_name(p) && !next_is(p, "else or and"));
    gl_node *made = call(p, GL_CALL_TEST, callee, subject);
    if (bare)
        append(append(&made->parts[1], literal(p, GL_UNDEFINED)), postfix(p, primary(p)));
    return is_not ? negated(p, made) : made;
}

static gl_node *operand(parser *p) {
    gl_value sign = next_is(p, "- +") ? take(p) : GL_UNDEFINED;
    gl_node *made = postfix(p, primary(p));
    if (sign.kind != GL_V_UNDEFINED)
        made = node(p, GL_N_OPERATOR, sign, literal(p, gl_integer(0)), made);
    while (next_is(p, "| is"))
        made = gl_spells(take(p).text, "is") ? test(p, made)
                                             : call(p, GL_CALL_FILTER, name(p)->value, made);
    return made;
}

static const char *const levels[] = {"or",       "and", "== != < <= > >= in not", "+ -", "~",
                                     "* / // %", "**"};
enum { COMPARISONS = 2 };

static gl_node *operation(parser *p, size_t level) {
    if (level == GL_COUNT(levels))
        return operand(p);
    size_t nots = 0;
    while (level == COMPARISONS && accept(p, "not"))
        nots++;
    gl_node *made = operation(p, level + 1);
    while (next_is(p, levels[level])) {
        if (accept(p, "not") && ++nots && !next_is(p, "in"))
            refuse_next(p);
        gl_value symbol = take(p);
        made = node(p, GL_N_OPERATOR, symbol, made, operation(p, level + 1));
        if (level == COMPARISONS && next_is(p, levels[level]))
            gl_work_refuse(p->work, "a chain of comparisons");
    }
    while (nots-- > 0)
        made = negated(p, made);
    return made;
}

static gl_node *expression(parser *p) {
    if (!gl_work_descend(p->work))
        return literal(p, GL_UNDEFINED);
    gl_node *made = operation(p, 0);
    while (accept(p, "if")) {
        made = node(p, GL_N_CHOICE, GL_UNDEFINED, operation(p, 0), made);
        made->parts[2] = accept(p, "else") ? expression(p) : NULL;
    }
    p->work->depth--;
    return made;
}

/* Parses what a loop or an assignment sets: a name, a namespace's member, or several names. */
static gl_node *target(parser *p) {
    gl_node *first = name(p);
    if (accept(p, "."))
        return node(p, GL_N_DOT, name(p)->value, first, NULL);
    for (gl_node **tail = &first->next; accept(p, ",");)
        tail = append(tail, name(p));
    return first->next ? node(p, GL_N_LIST, GL_UNDEFINED, first, NULL) : first;
}

/* The statements of a block that has variables of its own, and the word that ends it. */
static gl_node *scope(parser *p, const char *end, bool is_loop) {
    bool was_in_loop = p->in_loop;
    p->in_loop = is_loop;
    p->scopes++;
    gl_node *body = statements(p, end);
    p->scopes--;
    p->in_loop = was_in_loop;
    expect(p, end);
    return body;
}

static gl_node *capture(parser *p, const char *end) {
    return node(p, GL_N_CAPTURE, GL_UNDEFINED, scope(p, end, false), NULL);
}

static gl_node *if_block(parser *p) {
    gl_node *first = NULL, **otherwise = &first;
    do {
        *otherwise = node(p, GL_N_IF, GL_UNDEFINED, operation(p, 0), NULL);
        (*otherwise)->parts[1] = statements(p, "elif else endif");
        otherwise = &(*otherwise)->parts[2];
    } while (accept(p, "elif"));
    if (accept(p, "else"))
        *otherwise = statements(p, "endif");
    expect(p, "endif");
    return first;
}

static gl_node *for_block(parser *p) {
    gl_node *made = node(p, GL_N_FOR, GL_UNDEFINED, target(p), NULL);
    expect(p, "in");
    made->parts[1] = operation(p, 0);
    made->parts[1]->next = accept(p, "if") ? expression(p) : NULL;
    made->parts[2] = scope(p, "endfor", true);
    return made;
}

static gl_node *macro_block(parser *p) {
    gl_node *made = node(p, GL_N_MACRO, name(p)->value, NULL, NULL), **tail = made->parts;
    for (expect(p, "("); has_item(p, !made->parts[0], ")");) {
        gl_node *parameter = name(p);
        parameter->parts[0] = accept(p, "=") ? expression(p) : NULL;
        tail = append(tail, parameter);
    }
    made->parts[1] = scope(p, "endmacro", false);
    return made;
}

/* Parses one statement, from after its "{%" up to its last "%}". */
static gl_node *tag(parser *p) {
    if (accept(p, "if"))
        return if_block(p);
    if (accept(p, "for"))
        return for_block(p);
    if (p->scopes == 0 && accept(p, "macro")) /* further in, it would be a closure */
        return macro_block(p);
    if (accept(p, "generation"))
        return node(p, GL_N_OUTPUT, GL_UNDEFINED, capture(p, "endgeneration"), NULL);
    if (p->in_loop && next_is(p, "break continue"))
        return node(p, gl_spells(take(p).text, "break") ? GL_N_BREAK : GL_N_CONTINUE, GL_UNDEFINED,
                    NULL, NULL);
    expect(p, "set");
    gl_node *made = node(p, GL_N_SET, GL_UNDEFINED, target(p), NULL);
    made->parts[1] = accept(p, "=") ? expression(p) : capture(p, "endset");
    return made;
}

/* From the "%}" that opens a block to just before the word, one of `ends`, that closes it. With
 * `ends` NULL, the whole template. */
static gl_node *statements(parser *p, const char *ends) {
    gl_node *first = NULL, **tail = &first;
    if (!gl_work_descend(p->work))
        return NULL;
    if (ends)
        expect(p, "%}");
    while (!p->work->failed && p->token->kind != GL_TOKEN_END) {
        if (p->token->kind == GL_TOKEN_TEXT) {
            tail = append(tail, node(p, GL_N_OUTPUT, GL_UNDEFINED, literal(p, take(p)), NULL));
            continue;
        }
        bool prints = gl_spells(take(p).text, "{{");
        if (!prints && ends && next_is(p, ends))
            break;
        tail =
            append(tail, prints ? node(p, GL_N_OUTPUT, GL_UNDEFINED, expression(p), NULL) : tag(p));
        expect(p, "%}");
    }
    p->work->depth--;
    return first;
}

const gl_node *gl_template_tree(gl_work *work, const gl_token *tokens) {
    return statements(&(parser){.work = work, .token = tokens}, NULL);
}
