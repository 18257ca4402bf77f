/* builtins.c: the functions, methods, filters and tests that a template may call. */
#include <time.h>

#include "base/memory.h"
#include "coordinator/text/jinja/value.h"

enum { MAX_PARAMETERS = 4, MAX_RANGE = 100000 /* the sandbox's */ };

typedef struct {
    gl_work *work;
    gl_text name;
    gl_value subject, arguments[MAX_PARAMETERS];
} call;

static bool is_given(gl_value argument) {
    return argument.kind != GL_V_ABSENT && argument.kind != GL_V_NONE;
}

static gl_value refuse_call(const call *c, gl_value culprit) {
    return gl_work_refuse(c->work, "\"%.*s\" with %s", GL_SHOWN(c->name), gl_kind_name(culprit));
}

static gl_text as_text(const call *c, gl_value value) {
    if (value.kind == GL_V_STRING)
        return value.text;
    refuse_call(c, value);
    return gl_text_of_string("");
}

static gl_value as_string(const call *c, gl_value value) {
    gl_text text = as_text(c, value);
    return value.kind == GL_V_STRING ? value : gl_string(text);
}

static int64_t as_number(const call *c, gl_value value, int64_t otherwise) {
    if (!gl_is_number(value) && value.kind != GL_V_ABSENT)
        refuse_call(c, value);
    return gl_is_number(value) ? value.number : otherwise;
}

static gl_value raise_exception(const call *c) {
    gl_text message = gl_value_print(c->work, c->arguments[0]).text;
    if (!c->work->failed)
        gl_fail(&c->work->error, GL_INVALID_ARGUMENT,
                "the chat template refuses this conversation: %.*s", GL_SHOWN(message));
    c->work->failed = true;
    return GL_UNDEFINED;
}

static gl_value range(const call *c) {
    bool has_start = is_given(c->arguments[1]);
    int64_t at = has_start ? as_number(c, c->arguments[0], 0) : 0;
    int64_t stop = as_number(c, c->arguments[has_start], 0),
            step = as_number(c, c->arguments[2], 1);
    gl_value_list list = {0};
    while ((step < 0 ? at > stop : at < stop) && !c->work->failed) {
        gl_work_push(c->work, &list, gl_integer(at));
        if (list.count > MAX_RANGE || __builtin_add_overflow(at, step, &at))
            gl_work_refuse(c->work, "a range that long");
    }
    return gl_seal_list(c->work, GL_V_LAZY, list);
}

static gl_value strftime_now(const call *c) {
    gl_text asked = as_text(c, c->arguments[0]);
    char *format = gl_work_own(c->work, gl_format("%.*s", GL_SHOWN(asked))), date[256];
    for (const char *at = format; (at = strchr(at, '%')); at += 2)
        if (!at[1] || !strchr("aAbBdHImMpSyY%", at[1]))
            return gl_work_refuse(c->work, "the date format \"%s\"", format);
    struct tm now;
    size_t size = strftime(date, sizeof date, format, localtime_r(&(time_t){time(NULL)}, &now));
    if (size == 0)
        return gl_work_refuse(c->work, "a date that is empty or over %zu bytes", sizeof date);
    return gl_string_from(c->work,
                          (gl_text){gl_work_own(c->work, gl_duplicate(date, size, 1)), size},
                          c->arguments[0].origins ? GL_FROM_USER : GL_FROM_TEMPLATE);
}

static gl_value strip(const call *c) {
    bool chosen = is_given(c->arguments[0]);
    gl_text characters = chosen ? as_text(c, c->arguments[0]) : (gl_text){0};
    gl_value whole = gl_value_print(c->work, c->subject);
    /* Each character of the text may be looked for among all of those. */
    if (!gl_work_spend(c->work, whole.text.size * characters.size / 64))
        return GL_UNDEFINED;
    return gl_substring(whole, gl_text_strip(whole.text, chosen ? &characters : NULL,
                                             !gl_spells(c->name, "rstrip"),
                                             !gl_spells(c->name, "lstrip")));
}

static gl_value has_end(const call *c) {
    gl_value asked = c->arguments[0];
    gl_text text = c->subject.text;
    bool several = asked.kind == GL_V_TUPLE;
    for (size_t i = 0; i < (several ? asked.count : 1); i++) {
        gl_text end = as_text(c, several ? asked.items[i] : asked);
        size_t start = gl_spells(c->name, "endswith") ? text.size - end.size : 0;
        if (end.size <= text.size && memcmp(text.bytes + start, end.bytes, end.size) == 0)
            return gl_bool(true);
    }
    return gl_bool(false);
}

static gl_value cut(const call *c, gl_value limit) {
    gl_value whole = gl_value_print(c->work, c->subject);
    gl_text text = whole.text, separator = as_text(c, c->arguments[0]);
    int64_t most = as_number(c, limit, -1);
    if (separator.size == 0)
        gl_work_refuse(c->work, "\"%.*s\" with an empty string", GL_SHOWN(c->name));
    gl_value_list parts = {0};
    for (const char *at; most-- != 0 && !c->work->failed &&
                         (at = memmem(text.bytes, text.size, separator.bytes, separator.size));) {
        size_t size = (size_t)(at - text.bytes);
        gl_work_push(c->work, &parts, gl_substring(whole, gl_text_slice(text, 0, size)));
        text = gl_text_slice(text, size + separator.size, text.size);
    }
    gl_work_push(c->work, &parts, gl_substring(whole, text));
    return gl_seal_list(c->work, GL_V_LIST, parts);
}

static gl_value glue(gl_work *work, gl_value parts, gl_value separator) {
    gl_traced_text text = {0};
    parts = gl_value_items(work, parts);
    for (size_t i = 0; i < parts.count && gl_work_spend(work, 1); i++) {
        if (i > 0)
            gl_work_put(work, &text, separator);
        gl_work_put(work, &text, gl_value_print(work, parts.items[i]));
    }
    return gl_seal_text(work, text);
}

static gl_value split(const call *c) {
    return cut(c, c->arguments[1]);
}

static gl_value replace(const call *c) {
    return glue(c->work, cut(c, c->arguments[2]), as_string(c, c->arguments[1]));
}

static gl_value join_filter(const call *c) {
    bool has_separator = c->arguments[0].kind != GL_V_ABSENT;
    return glue(c->work, c->subject,
                has_separator ? as_string(c, c->arguments[0]) : gl_string((gl_text){0}));
}

static gl_value join_method(const call *c) {
    return glue(c->work, c->arguments[0], c->subject);
}

/* Templates change the case of the names of roles. */
static gl_value change_case(const call *c) {
    gl_traced_text changed = {0};
    gl_work_put(c->work, &changed, gl_value_print(c->work, c->subject));
    size_t capitals = gl_spells(c->name, "upper") ? SIZE_MAX : gl_spells(c->name, "capitalize");
    for (size_t i = 0; i < changed.text.size; i++) {
        char letter = (char)(changed.text.bytes[i] | 0x20);
        if (letter & 0x80)
            gl_work_refuse(c->work, "\"%.*s\" of text beyond ASCII", GL_SHOWN(c->name));
        else if (letter >= 'a' && letter <= 'z')
            changed.text.bytes[i] = (char)(i < capitals ? letter - 0x20 : letter);
    }
    return gl_seal_text(c->work, changed);
}

static gl_value get(const call *c) {
    const gl_value *found = gl_value_find(c->work, c->subject, c->arguments[0]);
    if (found)
        return *found;
    return is_given(c->arguments[1]) ? c->arguments[1] : (gl_value){.kind = GL_V_NONE};
}

static gl_value view(const call *c) {
    if (c->subject.kind == GL_V_UNDEFINED)
        return (gl_value){.kind = GL_V_LAZY};
    if (c->subject.kind != GL_V_DICT)
        return refuse_call(c, c->subject);
    gl_value_list list = {0};
    for (size_t i = 0; i < c->subject.count; i += 2) {
        gl_value pair = {.kind = GL_V_TUPLE, .items = &c->subject.items[i], .count = 2};
        gl_work_push(c->work, &list,
                     gl_spells(c->name, "items") ? pair : pair.items[gl_spells(c->name, "values")]);
    }
    return gl_seal_list(c->work, GL_V_LAZY, list);
}

static gl_value length(const call *c) {
    if (c->subject.kind == GL_V_LAZY)
        return refuse_call(c, c->subject);
    if (c->subject.kind != GL_V_STRING)
        return gl_integer((int64_t)gl_value_items(c->work, c->subject).count);
    int64_t count = 0;
    for (size_t i = 0; i < c->subject.text.size; i++)
        count += (c->subject.text.bytes[i] & 0xC0) != 0x80;
    return gl_integer(count);
}

static gl_value or_default(const call *c) {
    if (c->subject.kind != GL_V_UNDEFINED &&
        (!gl_value_truth(c->work, c->arguments[1]) || gl_value_truth(c->work, c->subject)))
        return c->subject;
    return c->arguments[0].kind == GL_V_ABSENT ? gl_string(gl_text_of_string("")) : c->arguments[0];
}

static gl_value to_string(const call *c) {
    return gl_value_print(c->work, c->subject);
}

static gl_value to_safe(const call *c) {
    gl_value string = gl_value_print(c->work, c->subject);
    string.index = GL_MARKED_SAFE;
    return string;
}

/* This is transformers' filter, which keeps the order of keys and does not escape HTML. */
static gl_value to_json(const call *c) {
    gl_value separators = c->arguments[2];
    int64_t indent = is_given(c->arguments[1]) ? GL_MAX(as_number(c, c->arguments[1], 0), 0) : -1;
    gl_dump_style style = {true, gl_value_truth(c->work, c->arguments[0]),
                           .indent = (int32_t)GL_MIN(indent, INT32_MAX)};
    if (is_given(separators) && (!gl_is_list(separators) || separators.count != 2))
        return refuse_call(c, separators);
    for (size_t i = 0; is_given(separators) && i < 2; i++)
        style.separators[i] = as_string(c, separators.items[i]);
    if (gl_value_truth(c->work, c->arguments[3]))
        return gl_work_refuse(c->work, "\"tojson\" with sort_keys");
    return gl_value_dump(c->work, c->subject, style);
}

static gl_value map(const call *c) {
    gl_value all = gl_value_items(c->work, c->subject), member = c->arguments[1];
    if (is_given(member) == is_given(c->arguments[0]))
        return refuse_call(c, member);
    gl_text name = as_text(c, is_given(member) ? member : c->arguments[0]);
    if (memchr(name.bytes, '.', name.size))
        return gl_work_refuse(c->work, "the path \"%.*s\"", GL_SHOWN(name));
    gl_value_list list = {0};
    for (size_t i = 0; i < all.count && !c->work->failed; i++)
        gl_work_push(c->work, &list,
                     is_given(member) ? gl_value_member(c->work, all.items[i], member, false)
                                      : gl_call_builtin(c->work, GL_CALL_FILTER, name, all.items[i],
                                                        (gl_value){.kind = GL_V_DICT}));
    return gl_seal_list(c->work, GL_V_LAZY, list);
}

static gl_value to_list(const call *c) {
    return gl_value_items(c->work, c->subject);
}

static gl_value first_or_last(const call *c) {
    return gl_value_member(c->work, gl_value_items(c->work, c->subject),
                           gl_integer(gl_spells(c->name, "last") ? -1 : 0), false);
}

static gl_value reverse(const call *c) {
    const gl_value backwards[] = {{.kind = GL_V_NONE}, {.kind = GL_V_NONE}, gl_integer(-1)};
    gl_value reversed = gl_value_slice(c->work, c->subject, backwards);
    if (gl_is_list(reversed))
        reversed.kind = GL_V_LAZY;
    return reversed;
}

static gl_value select_by_member(const call *c) {
    gl_value all = gl_value_items(c->work, c->subject), pair[] = {GL_UNDEFINED, c->arguments[2]};
    gl_value arguments = {
        .kind = GL_V_DICT, .items = pair, .count = pair[1].kind == GL_V_ABSENT ? 0 : 2};
    gl_text member = as_text(c, c->arguments[0]);
    if (memchr(member.bytes, '.', member.size))
        return gl_work_refuse(c->work, "the path \"%.*s\"", GL_SHOWN(member));
    gl_value_list kept = {0};
    for (size_t i = 0; i < all.count && gl_work_spend(c->work, sizeof *all.items); i++) {
        gl_value verdict = gl_value_member(c->work, all.items[i], c->arguments[0], false);
        if (is_given(c->arguments[1]))
            verdict = gl_call_builtin(c->work, GL_CALL_TEST, as_text(c, c->arguments[1]), verdict,
                                      arguments);
        if (gl_value_truth(c->work, verdict) == gl_spells(c->name, "selectattr"))
            gl_work_push(c->work, &kept, all.items[i]);
    }
    return gl_seal_list(c->work, GL_V_LAZY, kept);
}

#define KIND(name) (1U << GL_V_##name)
#define SEQUENCES (KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(DICT))

static gl_value test_kind(const call *c) {
    static const struct {
        const char *name;
        unsigned kinds;
    } tests[] = {
        {"defined", ~KIND(UNDEFINED)}, {"undefined", KIND(UNDEFINED)},
        {"none", KIND(NONE)},          {"boolean", KIND(BOOL)},
        {"integer", KIND(INTEGER)},    {"number", KIND(BOOL) | KIND(INTEGER) | KIND(FLOAT)},
        {"string", KIND(STRING)},      {"mapping", KIND(DICT)},
        {"sequence", SEQUENCES},       {"iterable", SEQUENCES | KIND(LOOP)},
    };
    if (c->subject.kind == GL_V_LAZY || c->subject.kind == GL_V_UNSURE)
        return refuse_call(c, c->subject);
    for (size_t i = 0; i < GL_COUNT(tests); i++)
        if (gl_spells(c->name, tests[i].name))
            return gl_bool(tests[i].kinds >> c->subject.kind & 1);
    return gl_bool(c->subject.kind == GL_V_BOOL && c->subject.number == gl_spells(c->name, "true"));
}

static gl_value test_parity(const call *c) {
    return gl_bool((as_number(c, c->subject, 0) & 1) == gl_spells(c->name, "odd"));
}

static gl_value test_relation(const call *c) {
    gl_text symbol = gl_is_among(c->name, "eq equalto") ? gl_text_of_string("==")
                     : gl_spells(c->name, "ne")         ? gl_text_of_string("!=")
                                                        : c->name;
    return gl_value_operate(c->work, symbol, c->subject, c->arguments[0]);
}

static const struct {
    gl_call_style style;
    gl_value_kind owner; /* of a method */
    const char *names;
    gl_value (*run)(const call *);
    const char *parameters[MAX_PARAMETERS];
} builtins[] = {
    {GL_CALL_FUNCTION, 0, "raise_exception", raise_exception, {"message"}},
    {GL_CALL_FUNCTION, 0, "range", range, {"start", "stop", "step"}},
    {GL_CALL_FUNCTION, 0, "strftime_now", strftime_now, {"format"}},
    {GL_CALL_METHOD, GL_V_STRING, "strip lstrip rstrip", strip, {"chars"}},
    {GL_CALL_METHOD, GL_V_STRING, "startswith endswith", has_end, {"prefix"}},
    {GL_CALL_METHOD, GL_V_STRING, "split", split, {"sep", "maxsplit"}},
    {GL_CALL_METHOD, GL_V_STRING, "replace", replace, {"old", "new", "count"}},
    {GL_CALL_METHOD, GL_V_STRING, "join", join_method, {"iterable"}},
    {GL_CALL_METHOD, GL_V_STRING, "lower upper capitalize", change_case, {0}},
    {GL_CALL_METHOD, GL_V_DICT, "get", get, {"key", "default"}},
    {GL_CALL_METHOD, GL_V_DICT, "items keys values", view, {0}},
    {GL_CALL_FILTER, 0, "trim", strip, {"chars"}},
    {GL_CALL_FILTER, 0, "replace", replace, {"old", "new", "count"}},
    {GL_CALL_FILTER, 0, "join", join_filter, {"d"}},
    {GL_CALL_FILTER, 0, "lower upper capitalize", change_case, {0}},
    {GL_CALL_FILTER, 0, "items", view, {0}},
    {GL_CALL_FILTER, 0, "length count", length, {0}},
    {GL_CALL_FILTER, 0, "default d", or_default, {"default_value", "boolean"}},
    {GL_CALL_FILTER, 0, "string", to_string, {0}},
    {GL_CALL_FILTER, 0, "safe", to_safe, {0}},
    {GL_CALL_FILTER, 0, "tojson", to_json, {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {GL_CALL_FILTER, 0, "map", map, {"filter", "attribute"}},
    {GL_CALL_FILTER, 0, "list", to_list, {0}},
    {GL_CALL_FILTER, 0, "first last", first_or_last, {0}},
    {GL_CALL_FILTER, 0, "reverse", reverse, {0}},
    {GL_CALL_FILTER, 0, "selectattr rejectattr", select_by_member, {"member", "test", "operand"}},
    {GL_CALL_TEST, 0, "defined undefined none boolean true false integer number", test_kind, {0}},
    {GL_CALL_TEST, 0, "string mapping sequence iterable", test_kind, {0}},
    {GL_CALL_TEST, 0, "even odd", test_parity, {0}},
    {GL_CALL_TEST, 0, "eq equalto == ne != in", test_relation, {"other"}},
};

void gl_value_bind(gl_work *work, gl_value arguments, const gl_text *names, size_t count,
                   gl_value *out) {
    for (size_t i = 0; i < count; i++)
        out[i] = (gl_value){.kind = GL_V_ABSENT};
    for (size_t i = 0; i < arguments.count / 2; i++) {
        gl_value key = arguments.items[2 * i];
        size_t place = key.kind == GL_V_STRING ? 0 : i;
        while (key.kind == GL_V_STRING && place < count && !gl_same_text(names[place], key.text))
            place++;
        if (place < count && out[place].kind == GL_V_ABSENT)
            out[place] = arguments.items[2 * i + 1];
        else
            gl_work_refuse(work, "a call with an argument too many");
    }
}

gl_value gl_call_builtin(gl_work *work, gl_call_style style, gl_text name, gl_value subject,
                         gl_value arguments) {
    static const char *const styles[] = {"function", "method", "filter", "test"};
    if (subject.kind == GL_V_STRING && subject.index == GL_MARKED_SAFE && style != GL_CALL_TEST)
        return gl_work_refuse(work, "\"%.*s\" with a safe string", GL_SHOWN(name));
    for (size_t i = 0; i < GL_COUNT(builtins); i++) {
        if (builtins[i].style != style || !gl_is_among(name, builtins[i].names) ||
            (style == GL_CALL_METHOD && builtins[i].owner != subject.kind))
            continue;
        gl_text names[MAX_PARAMETERS] = {0};
        size_t count = 0;
        for (; count < MAX_PARAMETERS && builtins[i].parameters[count]; count++)
            names[count] = gl_text_of_string(builtins[i].parameters[count]);
        call c = {.work = work, .name = name, .subject = subject};
        gl_value_bind(work, arguments, names, count, c.arguments);
        return work->failed ? GL_UNDEFINED : builtins[i].run(&c);
    }
    return gl_work_refuse(work, "the %s \"%.*s\"", styles[style], GL_SHOWN(name));
}
