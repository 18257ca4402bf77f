/* operators.c: arithmetic, comparisons, members and slices. */
#include "base/memory.h"
#include "coordinator/text/jinja/value.h"

static gl_value refuse_operands(gl_work *work, gl_text symbol, gl_value a, gl_value b) {
    return gl_work_refuse(work, "\"%.*s\" between %s and %s", GL_SHOWN(symbol), gl_kind_name(a),
                          gl_kind_name(b));
}

static gl_value calculate(gl_work *work, gl_text symbol, gl_value left, gl_value right) {
    int64_t a = left.number, b = right.number, result;
    if (gl_is_among(symbol, "< <="))
        return gl_bool(a < b || (a == b && symbol.size == 2));
    if (gl_is_among(symbol, "> >="))
        return gl_bool(a > b || (a == b && symbol.size == 2));
    if ((gl_spells(symbol, "+") && !__builtin_add_overflow(a, b, &result)) ||
        (gl_spells(symbol, "-") && !__builtin_sub_overflow(a, b, &result)) ||
        (gl_spells(symbol, "*") && !__builtin_mul_overflow(a, b, &result)))
        return gl_integer(result);
    if (b <= 0 || !gl_is_among(symbol, "% //"))
        return refuse_operands(work, symbol, left, right);
    bool below = a % b < 0; /* Python rounds down, and C towards zero */
    return gl_integer(gl_spells(symbol, "%") ? a % b + below * b : a / b - below);
}

static bool contains(gl_work *work, gl_value whole, gl_value part) {
    if (whole.kind == GL_V_STRING && part.kind == GL_V_STRING)
        return memmem(whole.text.bytes, whole.text.size, part.text.bytes, part.text.size);
    if (whole.kind == GL_V_DICT)
        return gl_value_find(work, whole, part);
    if (whole.kind == GL_V_STRING || whole.kind == GL_V_LAZY)
        refuse_operands(work, gl_text_of_string("in"), part, whole);
    gl_value list = gl_value_items(work, whole);
    gl_work_spend(work, list.count);
    for (size_t i = 0; i < list.count; i++)
        if (gl_value_equal(work, list.items[i], part))
            return true;
    return false;
}

gl_value gl_value_operate(gl_work *work, gl_text symbol, gl_value a, gl_value b) {
    bool adds = gl_spells(symbol, "+") && a.kind == b.kind;
    if (adds && a.kind == GL_V_STRING && (a.index == GL_MARKED_SAFE || b.index == GL_MARKED_SAFE))
        return gl_work_refuse(work, "\"+\" with a safe string");
    if (gl_spells(symbol, "~") || (adds && a.kind == GL_V_STRING)) {
        gl_traced_text joined = {0};
        gl_work_put(work, &joined, gl_value_print(work, a));
        gl_work_put(work, &joined, gl_value_print(work, b));
        return gl_seal_text(work, joined);
    }
    if (adds && gl_is_list(a)) {
        gl_value_list joined = {0};
        for (size_t i = 0; i < a.count + b.count; i++)
            gl_work_push(work, &joined, i < a.count ? a.items[i] : b.items[i - a.count]);
        return gl_seal_list(work, a.kind, joined);
    }
    if (gl_is_among(symbol, "== !="))
        return gl_bool(gl_value_equal(work, a, b) == gl_spells(symbol, "=="));
    if (gl_spells(symbol, "in"))
        return gl_bool(contains(work, b, a));
    if (gl_is_number(a) && gl_is_number(b))
        return calculate(work, symbol, a, b);
    return refuse_operands(work, symbol, a, b);
}

static gl_value item_at(gl_value list, int64_t index) {
    return index >= 0 && (size_t)index < list.count ? list.items[index] : GL_UNDEFINED;
}

static gl_value loop_member(gl_work *work, gl_value loop, gl_text name) {
    int64_t at = loop.index, count = (int64_t)loop.count;
    const struct {
        const char *name;
        gl_value value;
    } members[] = {
        {"index0", gl_integer(at)},
        {"index", gl_integer(at + 1)},
        {"first", gl_bool(at == 0)},
        {"last", gl_bool(at == count - 1)},
        {"length", gl_integer(count)},
        {"revindex", gl_integer(count - at)},
        {"revindex0", gl_integer(count - at - 1)},
        {"previtem", item_at(loop, at - 1)},
        {"nextitem", item_at(loop, at + 1)},
    };
    for (size_t i = 0; i < GL_COUNT(members); i++)
        if (gl_spells(name, members[i].name))
            return members[i].value;
    return gl_work_refuse(work, "loop.%.*s", GL_SHOWN(name));
}

/* Jinja would find the dict's own method by this name: before a key if dotted, else after. */
static bool names_method(gl_value key) {
    return key.kind == GL_V_STRING &&
           (gl_is_among(key.text, "clear copy fromkeys get items keys pop popitem setdefault "
                                  "update values") ||
            (key.text.size > 1 && memcmp(key.text.bytes, "__", 2) == 0));
}

gl_value gl_value_member(gl_work *work, gl_value object, gl_value key, bool dotted) {
    if (object.kind == GL_V_NAMESPACE)
        object = *object.fields;
    /* Hermes's template comes by these two on the way through a schema. */
    if ((object.kind == GL_V_DICT && key.kind == GL_V_LIST) ||
        (object.kind == GL_V_LAZY && key.kind == GL_V_STRING && gl_spells(key.text, "type")))
        return GL_UNDEFINED;
    if (object.kind == GL_V_DICT) {
        const gl_value *found = gl_value_find(work, object, key);
        if ((dotted || !found) && names_method(key))
            return gl_work_refuse(work, "the method \"%.*s\" as a value", GL_SHOWN(key.text));
        return found ? *found : GL_UNDEFINED;
    }
    if (object.kind == GL_V_NONE)
        return GL_UNDEFINED;
    if (object.kind == GL_V_LOOP && key.kind == GL_V_STRING)
        return loop_member(work, object, key.text);
    if (!gl_is_number(key) || !(gl_is_list(object) || object.kind == GL_V_STRING))
        return gl_work_refuse(work, "%s as an index into %s", gl_kind_name(key),
                              gl_kind_name(object));
    gl_value list = gl_value_items(work, object);
    return item_at(list, key.number < 0 ? key.number + (int64_t)list.count : key.number);
}

static int64_t clamp_bound(gl_value bound, int64_t count, bool backwards, int64_t otherwise) {
    if (bound.kind == GL_V_NONE)
        return otherwise;
    int64_t at = bound.number < 0 ? bound.number + count : bound.number;
    return GL_MAX(GL_MIN(at, count - backwards), -(int64_t)backwards);
}

gl_value gl_value_slice(gl_work *work, gl_value object, const gl_value bounds[3]) {
    for (int i = 0; i < 3; i++)
        if (bounds[i].kind != GL_V_NONE && !gl_is_number(bounds[i]))
            return gl_work_refuse(work, "%s as the bound of a slice", gl_kind_name(bounds[i]));
    int64_t step = bounds[2].kind == GL_V_NONE ? 1 : bounds[2].number;
    if (!(gl_is_list(object) || object.kind == GL_V_STRING) || step == 0 || step > INT32_MAX ||
        step < INT32_MIN)
        return gl_work_refuse(work, "such a slice of %s", gl_kind_name(object));
    gl_value list = gl_value_items(work, object);
    int64_t count = (int64_t)list.count;
    bool backwards = step < 0;
    int64_t at = clamp_bound(bounds[0], count, backwards, backwards ? count - 1 : 0);
    int64_t stop = clamp_bound(bounds[1], count, backwards, backwards ? -1 : count);
    gl_value_list items = {0};
    gl_traced_text text = {0};
    for (; backwards ? at > stop : at < stop; at += step)
        if (object.kind == GL_V_STRING)
            gl_work_put(work, &text, list.items[at]);
        else
            gl_work_push(work, &items, list.items[at]);
    return object.kind == GL_V_STRING ? gl_seal_text(work, text)
                                      : gl_seal_list(work, object.kind, items);
}
