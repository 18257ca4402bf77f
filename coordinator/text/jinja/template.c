/* template.c: renders a template by walking its tree. */
#include "coordinator/text/jinja/template.h"

#include <stdlib.h>

#include "base/memory.h"
#include "coordinator/text/jinja/syntax.h"

enum { MAX_MACRO_PARAMETERS = 16, BYTES_SCANNED_PER_UNIT = 8 };

struct gl_template {
    gl_work work;
    const gl_node *statements;
};

typedef enum { GOES_ON, BREAKS, CONTINUES } ending;

/* The lists hold names and values in turn. A macro sees the globals, and the locals from `frame`
 * on. The innermost scope begins at `scope`, and at the top level there is none. */
typedef struct {
    gl_work work;
    gl_value_list globals, locals;
    size_t frame, scope;
    size_t namespaces_read;
    gl_traced_text *out;
} renderer;

/* What has happened to a global. Its name keeps this in `index`. */
enum { SETTLED, GIVEN_AND_UNREAD, GIVEN_AND_READ_WITHIN };

static const size_t TOP_LEVEL = SIZE_MAX;

static gl_value evaluate(renderer *r, const gl_node *node);
static ending run(renderer *r, const gl_node *node);

static gl_value *find_in(const gl_value_list *list, size_t start, gl_text name) {
    for (size_t end = list->count & ~(size_t)1; end > start; end -= 2)
        if (gl_same_text(list->items[end - 2].text, name))
            return &list->items[end - 1];
    return NULL;
}

static gl_value look_up(renderer *r, gl_text name) {
    gl_work_spend(&r->work, r->globals.count);
    gl_value *found = find_in(&r->locals, r->frame, name);
    if (!found && (found = find_in(&r->globals, 0, name)) && found[-1].index != SETTLED)
        found[-1].index = r->scope == TOP_LEVEL ? SETTLED : GIVEN_AND_READ_WITHIN;
    if (found) {
        r->namespaces_read += found->kind == GL_V_NAMESPACE;
        return *found;
    }
    if (gl_is_among(name, "namespace raise_exception range strftime_now dict cycler joiner lipsum"))
        return (gl_value){.kind = GL_V_FUNCTION, .text = name};
    if (gl_is_among(name, "self caller kwargs varargs"))
        return gl_work_refuse(&r->work, "the name \"%.*s\"", GL_SHOWN(name));
    return GL_UNDEFINED;
}

static void add_pair(renderer *r, gl_value_list *list, gl_value name, gl_value value) {
    gl_work_push(&r->work, list, name);
    gl_work_push(&r->work, list, value);
}

static void define(renderer *r, gl_value name, gl_value value) {
    gl_value_list *list = r->scope == TOP_LEVEL ? &r->globals : &r->locals;
    gl_value *found = find_in(list, r->scope == TOP_LEVEL ? 0 : r->scope, name.text);
    if (value.kind == GL_V_LAZY) /* Python's would be empty the second time through */
        value.index = GL_MARKED_SHARED;
    if (!found)
        add_pair(r, list, name, value);
    else if (found[-1].index == GIVEN_AND_READ_WITHIN) /* Jinja would have hidden it from that */
        gl_work_refuse(&r->work, "%.*s set after a block has read it", GL_SHOWN(name.text));
    else
        memcpy(found - 1, (gl_value[]){name, value}, 2 * sizeof value);
}

/* Starts a scope, and returns what leave_scope needs to restore the outer one. */
static size_t enter_scope(renderer *r) {
    size_t outer = r->scope;
    r->scope = r->locals.count;
    return outer;
}

static void leave_scope(renderer *r, size_t outer) {
    r->locals.count = r->scope;
    r->scope = outer;
}

static void set_member(renderer *r, gl_value space, gl_value name, gl_value value) {
    if (space.kind != GL_V_NAMESPACE || name.kind != GL_V_STRING || value.kind == GL_V_LAZY) {
        gl_work_refuse(&r->work, "%s stored in %s", gl_kind_name(value), gl_kind_name(space));
        return;
    }
    gl_value *found = (gl_value *)gl_value_find(&r->work, *space.fields, name);
    if (found) {
        *found = value;
        return;
    }
    gl_value_list fields = {0};
    for (size_t i = 0; i < space.fields->count; i++)
        gl_work_push(&r->work, &fields, space.fields->items[i]);
    add_pair(r, &fields, name, value);
    *space.fields = gl_seal_list(&r->work, GL_V_DICT, fields);
}

static void assign(renderer *r, const gl_node *target, gl_value value) {
    if (target->kind == GL_N_NAME) {
        define(r, target->value, value);
    } else if (target->kind == GL_N_DOT) {
        set_member(r, evaluate(r, target->parts[0]), target->value, value);
    } else {
        gl_value list = gl_value_items(&r->work, value);
        size_t count = 0;
        for (target = target->parts[0]; target && count < list.count; target = target->next)
            define(r, target->value, list.items[count++]);
        if (target || count < list.count)
            gl_work_refuse(&r->work, "%zu values for another number of names", list.count);
    }
}

static gl_value capture(renderer *r, const gl_node *statements) {
    gl_traced_text text = {0}, *out = r->out;
    size_t outer = enter_scope(r);
    r->out = &text;
    run(r, statements);
    r->out = out;
    leave_scope(r, outer);
    return gl_seal_text(&r->work, text);
}

static gl_value call_macro(renderer *r, const gl_node *macro, gl_value arguments) {
    gl_text names[MAX_MACRO_PARAMETERS] = {0};
    gl_value values[MAX_MACRO_PARAMETERS];
    size_t count = 0;
    for (const gl_node *parameter = macro->parts[0]; parameter; parameter = parameter->next) {
        if (count == MAX_MACRO_PARAMETERS)
            return gl_work_refuse(&r->work, "a macro with over %zu parameters", count);
        names[count++] = parameter->value.text;
    }
    gl_value_bind(&r->work, arguments, names, count, values);
    size_t frame = r->frame, outer = enter_scope(r);
    r->frame = r->scope;
    for (size_t i = 0; i < count; i++)
        define(r, gl_string(names[i]), values[i].kind == GL_V_ABSENT ? GL_UNDEFINED : values[i]);
    const gl_node *parameter = macro->parts[0];
    for (size_t i = 0; i < count; i++, parameter = parameter->next)
        if (values[i].kind == GL_V_ABSENT) /* a default may read the other arguments */
            define(r, parameter->value, evaluate(r, parameter->parts[0]));
    gl_value text = capture(r, macro->parts[1]);
    leave_scope(r, outer);
    r->frame = frame;
    return text;
}

static gl_value evaluate_all(renderer *r, gl_value_kind kind, const gl_node *node) {
    gl_value_list list = {0};
    for (; node; node = node->next)
        gl_work_push(&r->work, &list, evaluate(r, node));
    return gl_seal_list(&r->work, kind, list);
}

static gl_value evaluate_list(renderer *r, const gl_node *node) {
    gl_value list = evaluate_all(r, node->value.kind, node->parts[0]);
    for (size_t i = 0; list.kind == GL_V_DICT && i < list.count; i += 2)
        if (gl_value_find(&r->work, list, list.items[i]) != &list.items[i + 1])
            return gl_work_refuse(&r->work, "a dict with a repeated key");
    return list;
}

static gl_value evaluate_call(renderer *r, const gl_node *node) {
    gl_value subject = evaluate(r, node->parts[0]);
    gl_value arguments = evaluate_all(r, GL_V_DICT, node->parts[1]);
    if (node->style != GL_CALL_FUNCTION)
        return gl_call_builtin(&r->work, node->style, node->value.text, subject, arguments);
    if (subject.kind == GL_V_MACRO)
        return call_macro(r, subject.macro, arguments);
    if (subject.kind != GL_V_FUNCTION)
        return gl_work_refuse(&r->work, "the function \"%.*s\"", GL_SHOWN(node->value.text));
    if (!gl_spells(subject.text, "namespace"))
        return gl_call_builtin(&r->work, node->style, subject.text, subject, arguments);
    gl_value space = {.kind = GL_V_NAMESPACE,
                      .fields = gl_work_own(&r->work, gl_alloc(1, sizeof space))};
    space.fields->kind = GL_V_DICT;
    for (size_t i = 0; i < arguments.count; i += 2)
        set_member(r, space, arguments.items[i], arguments.items[i + 1]);
    return space;
}

/* Evaluates the kinds of node that start from the value of their first part. */
static gl_value evaluate_from(renderer *r, const gl_node *node, gl_value first) {
    gl_work *work = &r->work;
    if (node->kind == GL_N_DOT)
        return gl_value_member(work, first, node->value, true);
    if (node->kind == GL_N_MEMBER)
        return gl_value_member(work, first, evaluate(r, node->parts[1]), false);
    if (node->kind == GL_N_NOT)
        return gl_bool(!gl_value_truth(work, first));
    if (node->kind == GL_N_CHOICE)
        return evaluate(r, node->parts[gl_value_truth(work, first) ? 1 : 2]);
    if (node->kind == GL_N_SLICE) {
        gl_value bounds = evaluate_all(r, GL_V_LIST, node->parts[1]);
        return work->failed ? GL_UNDEFINED : gl_value_slice(work, first, bounds.items);
    }
    gl_text symbol = node->value.text;
    if (gl_is_among(symbol, "and or"))
        return gl_value_truth(work, first) == gl_spells(symbol, "or") ? first
                                                                      : evaluate(r, node->parts[1]);
    return gl_value_operate(work, symbol, first, evaluate(r, node->parts[1]));
}

/* A part that was left out is undefined. */
static gl_value evaluate(renderer *r, const gl_node *node) {
    if (!node || !gl_work_descend(&r->work))
        return GL_UNDEFINED;
    r->work.line = node->line;
    gl_value value = node->kind == GL_N_LITERAL ? node->value
                     : node->kind == GL_N_NAME  ? look_up(r, node->value.text)
                     : node->kind == GL_N_LIST  ? evaluate_list(r, node)
                     : node->kind == GL_N_CALL  ? evaluate_call(r, node)
                     : node->kind == GL_N_CAPTURE
                         ? capture(r, node->parts[0])
                         : evaluate_from(r, node, evaluate(r, node->parts[0]));
    r->work.depth--;
    if (value.kind == GL_V_UNSURE)
        gl_work_refuse(&r->work, "%.*s", GL_SHOWN(value.text));
    if (value.kind == GL_V_STRING) /* its user may scan it */
        gl_work_spend(&r->work, value.text.size / BYTES_SCANNED_PER_UNIT);
    return r->work.failed ? GL_UNDEFINED : value;
}

/* Jinja tests each item only when its turn comes, which is the same unless the body can change
 * what the condition reads. */
static gl_value select_items(renderer *r, const gl_node *target, gl_value all,
                             const gl_node *condition) {
    gl_value_list kept = {0};
    size_t outer = enter_scope(r), read = r->namespaces_read;
    for (size_t i = 0; i < all.count && !r->work.failed; i++) {
        assign(r, target, all.items[i]);
        if (gl_value_truth(&r->work, evaluate(r, condition)))
            gl_work_push(&r->work, &kept, all.items[i]);
    }
    leave_scope(r, outer);
    if (r->namespaces_read != read)
        gl_work_refuse(&r->work, "a namespace in the condition of a loop");
    return gl_seal_list(&r->work, GL_V_LIST, kept);
}

static void run_loop(renderer *r, const gl_node *node) {
    gl_value loop = gl_value_items(&r->work, evaluate(r, node->parts[1]));
    if (node->parts[1]->next)
        loop = select_items(r, node->parts[0], loop, node->parts[1]->next);
    loop.kind = GL_V_LOOP;
    ending end = GOES_ON;
    for (; loop.index < loop.count && end != BREAKS && !r->work.failed; loop.index++) {
        size_t outer = enter_scope(r);
        define(r, gl_string(gl_text_of_string("loop")), loop);
        assign(r, node->parts[0], loop.items[loop.index]);
        end = run(r, node->parts[2]);
        leave_scope(r, outer);
    }
}

static ending run(renderer *r, const gl_node *node) {
    ending end = GOES_ON;
    for (; node && end == GOES_ON && gl_work_descend(&r->work);
         node = node->next, r->work.depth--) {
        if (node->kind == GL_N_OUTPUT)
            gl_work_put(&r->work, r->out, gl_value_print(&r->work, evaluate(r, node->parts[0])));
        else if (node->kind == GL_N_IF)
            end =
                run(r, node->parts[gl_value_truth(&r->work, evaluate(r, node->parts[0])) ? 1 : 2]);
        else if (node->kind == GL_N_FOR)
            run_loop(r, node);
        else if (node->kind == GL_N_SET)
            assign(r, node->parts[0], evaluate(r, node->parts[1]));
        else if (node->kind == GL_N_MACRO)
            define(r, node->value, (gl_value){.kind = GL_V_MACRO, .macro = node});
        else
            end = node->kind == GL_N_BREAK ? BREAKS : CONTINUES;
    }
    return end;
}

/* The value points into the JSON. Its strings, and its keys too, are from `origin`. */
static gl_value from_json(renderer *r, json_t *json, char origin) {
    if (json_is_string(json))
        return gl_string_from(&r->work,
                              (gl_text){json_string_value(json), json_string_length(json)}, origin);
    if (json_is_integer(json))
        return gl_integer(json_integer_value(json));
    if (json_is_boolean(json))
        return gl_bool(json_is_true(json));
    if (json_is_real(json))
        return gl_float(&r->work, json_real_value(json));
    if (json_is_null(json) || !gl_work_descend(&r->work))
        return (gl_value){.kind = GL_V_NONE};
    gl_value_list list = {0};
    const char *key;
    json_t *item;
    for (size_t i = 0; i < json_array_size(json); i++)
        gl_work_push(&r->work, &list, from_json(r, json_array_get(json, i), origin));
    json_object_foreach(json, key, item) {
        add_pair(r, &list, gl_string_from(&r->work, gl_text_of_string(key), origin),
                 from_json(r, item, origin));
    }
    r->work.depth--;
    return gl_seal_list(&r->work, json_is_array(json) ? GL_V_LIST : GL_V_DICT, list);
}

/* A template may spell a control token with a role, as in "<|" + role + "|>". */
static gl_value list_messages(renderer *r, const gl_template_input *input) {
    gl_value_list list = {0};
    for (size_t i = 0; i < input->message_count && !r->work.failed; i++) {
        const gl_template_message *message = &input->messages[i];
        gl_value_list fields = {0};
        add_pair(r, &fields, gl_string(gl_text_of_string("role")), gl_string(message->role));
        add_pair(r, &fields, gl_string(gl_text_of_string("content")),
                 gl_string_from(&r->work, message->content, message->origin));
        gl_value more = message->more ? from_json(r, message->more, GL_FROM_USER) : GL_UNDEFINED;
        for (size_t k = 0; more.kind == GL_V_DICT && k < more.count; k++)
            gl_work_push(&r->work, &fields, more.items[k]);
        gl_work_push(&r->work, &list, gl_seal_list(&r->work, GL_V_DICT, fields));
    }
    return gl_seal_list(&r->work, GL_V_LIST, list);
}

/* A later name hides an earlier one. */
static void add_globals(renderer *r, json_t *variables, char origin) {
    gl_value given = from_json(r, variables, origin);
    for (size_t i = 0; given.kind == GL_V_DICT && i < given.count; i++)
        gl_work_push(&r->work, &r->globals, given.items[i]);
}

gl_status gl_template_render(const gl_template *template, const gl_template_input *input,
                             gl_traced_text *out, gl_error *err) {
    renderer r = {.work = {.line = 1, .limit = input->work_limit}, .scope = TOP_LEVEL, .out = out};
    for (size_t i = 0; i < json_array_size(input->unsure); i++) {
        gl_value name = from_json(&r, json_array_get(input->unsure, i), GL_FROM_TEMPLATE);
        add_pair(&r, &r.globals, name, (gl_value){.kind = GL_V_UNSURE, .text = name.text});
    }
    if (input->own)
        add_globals(&r, input->own, GL_FROM_TEMPLATE);
    if (input->given)
        add_globals(&r, input->given, GL_FROM_USER);
    if (input->tools)
        add_pair(&r, &r.globals, gl_string(gl_text_of_string("tools")),
                 from_json(&r, input->tools, GL_FROM_TOOLS));
    if (input->messages)
        add_pair(&r, &r.globals, gl_string(gl_text_of_string("messages")),
                 list_messages(&r, input));
    for (size_t i = 0; i < r.globals.count; i += 2)
        r.globals.items[i].index = GIVEN_AND_UNREAD;
    run(&r, template->statements);
    free(r.globals.items);
    free(r.locals.items);
    return gl_work_finish(&r.work, err);
}

gl_status gl_template_parse(gl_text source, gl_template **out, gl_error *err) {
    gl_work work = {.limit = GL_MAX_TEMPLATE_WORK};
    const gl_node *statements = gl_template_tree(&work, gl_template_tokens(&work, source));
    *out = NULL;
    if (work.failed)
        return gl_work_finish(&work, err);
    *out = gl_duplicate(&(gl_template){work, statements}, 1, sizeof **out);
    return GL_OK;
}

void gl_template_destroy(gl_template *template) {
    gl_error unused;
    if (template)
        gl_work_finish(&template->work, &unused);
    free(template);
}
