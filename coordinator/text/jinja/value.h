/* value.h: a template's values, which behave as Python's do, and the work that owns them. */
#ifndef GL_COORDINATOR_TEXT_JINJA_VALUE_H
#define GL_COORDINATOR_TEXT_JINJA_VALUE_H
#include <stdbool.h>
#include <string.h>

#include "base/status.h"
#include "base/text.h"

typedef enum {
    GL_V_UNDEFINED,
    GL_V_NONE,
    GL_V_BOOL,
    GL_V_INTEGER,
    GL_V_STRING, /* the last that may be a dict's key */
    GL_V_LIST,
    GL_V_TUPLE,
    GL_V_LAZY, /* a generator, range or view, which may only be run through */
    GL_V_DICT, /* its items are keys and values in turn */
    GL_V_NAMESPACE,
    GL_V_LOOP,
    GL_V_MACRO,
    GL_V_FUNCTION,
    GL_V_FLOAT,  /* it can only be written out, as `text` */
    GL_V_UNSURE, /* not known here, so reading it fails; `text` describes it */
    GL_V_ABSENT, /* an argument that was not given */
} gl_value_kind;

/* Only a namespace ever changes, so values share their text and items freely. */
typedef struct gl_value {
    gl_value_kind kind;
    uint32_t index; /* of a loop, in its items; or one of the marks below */
    union {
        struct {
            gl_text text;
            const char *origins; /* who wrote each byte; NULL if the template wrote them all */
        };
        int64_t number;
        struct {
            const struct gl_value *items;
            size_t count;
        };
        struct gl_value *fields; /* of a namespace: a dict */
        const struct gl_node *macro;
    };
} gl_value;

/* A string that `safe` made would escape what is added to it. An iterator in a variable may
 * have been run through already. */
enum { GL_MARKED_SAFE = 1, GL_MARKED_SHARED = 1 };

/* Starts zeroed, and grows. */
typedef struct {
    gl_value *items;
    size_t count;
} gl_value_list;

/* One parse or one rendering, which may spend up to `limit`. The first failure sticks: after it,
 * calls do nothing and return something harmless, so only loops need to look at `failed`. */
typedef struct {
    void **owned;
    size_t owned_count, spent, limit;
    int depth, line;
    bool failed;
    gl_error error;
} gl_work;

#define GL_UNDEFINED ((gl_value){.kind = GL_V_UNDEFINED})
/* The arguments for a "%.*s". */
#define GL_SHOWN(text) (int)(text).size, (text).bytes

static inline gl_value gl_bool(bool truth) {
    return (gl_value){.kind = GL_V_BOOL, .number = truth};
}

static inline gl_value gl_integer(int64_t number) {
    return (gl_value){.kind = GL_V_INTEGER, .number = number};
}

static inline gl_value gl_string(gl_text text) {
    return (gl_value){.kind = GL_V_STRING, .text = text.size ? text : (gl_text){"", 0}};
}

/* `part` lies within the text of `whole`. */
static inline gl_value gl_substring(gl_value whole, gl_text part) {
    gl_value value = gl_string(part);
    if (whole.origins && part.size)
        value.origins = whole.origins + (part.bytes - whole.text.bytes);
    return value;
}

static inline bool gl_same_text(gl_text a, gl_text b) {
    return a.size == b.size && (a.size == 0 || memcmp(a.bytes, b.bytes, a.size) == 0);
}

static inline bool gl_spells(gl_text text, const char *string) {
    return gl_same_text(text, gl_text_of_string(string));
}

static inline bool gl_is_number(gl_value value) {
    return value.kind == GL_V_BOOL || value.kind == GL_V_INTEGER;
}

static inline bool gl_is_list(gl_value value) {
    return value.kind == GL_V_LIST || value.kind == GL_V_TUPLE;
}

/* Fails with "line N of the chat template has ...", and returns undefined. */
gl_value gl_work_refuse(gl_work *work, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* Counts bytes, or work of about as much time, against the limit. Returns whether to go on. */
bool gl_work_spend(gl_work *work, size_t amount);
/* Counts one more level of recursion. Where it returns true, decrement `depth` afterwards. */
bool gl_work_descend(gl_work *work);
/* Returns `memory`, which gl_work_finish will free. */
void *gl_work_own(gl_work *work, void *memory);
gl_status gl_work_finish(gl_work *work, gl_error *err);

/* Appends a string. `origins` stays empty while the template has written all of the text. */
void gl_work_put(gl_work *work, gl_traced_text *buffer, gl_value string);
/* Returns a string of `text` in which `origin` wrote every byte. */
gl_value gl_string_from(gl_work *work, gl_text text, char origin);
void gl_work_push(gl_work *work, gl_value_list *list, gl_value value);
/* These two hand what was built over to the work. */
gl_value gl_seal_text(gl_work *work, gl_traced_text buffer);
gl_value gl_seal_list(gl_work *work, gl_value_kind kind, gl_value_list list);

const char *gl_kind_name(gl_value value);
/* Whether `word` is one of `words`, which spaces separate. */
bool gl_is_among(gl_text word, const char *words);
/* Python's str.strip, at either end. With `characters` NULL it strips white space. */
gl_text gl_text_strip(gl_text text, const gl_text *characters, bool left, bool right);

/* Python's bool(), list(), == and dict lookup, which gives NULL for a missing key. */
bool gl_value_truth(gl_work *work, gl_value value);
gl_value gl_value_items(gl_work *work, gl_value value);
bool gl_value_equal(gl_work *work, gl_value a, gl_value b);
const gl_value *gl_value_find(gl_work *work, gl_value dict, gl_value key);

/* dump.c: Python's str(), and its json.dumps or repr(). */
gl_value gl_value_print(gl_work *work, gl_value value);
typedef struct {
    bool is_json, only_ascii;
    int32_t indent;         /* negative for one line */
    gl_value separators[2]; /* the strings after an item and after a key, or undefined */
} gl_dump_style;
gl_value gl_value_dump(gl_work *work, gl_value value, gl_dump_style style);
gl_value gl_float(gl_work *work, double number);

/* operators.c: `a SYMBOL b`, `object[key]` or `object.key`, and `object[start:stop:step]`. */
gl_value gl_value_operate(gl_work *work, gl_text symbol, gl_value a, gl_value b);
gl_value gl_value_member(gl_work *work, gl_value object, gl_value key, bool dotted);
gl_value gl_value_slice(gl_work *work, gl_value object, const gl_value bounds[3]);

/* builtins.c. `arguments` is a dict, in which those given by position have undefined keys. */
typedef enum { GL_CALL_FUNCTION, GL_CALL_METHOD, GL_CALL_FILTER, GL_CALL_TEST } gl_call_style;
gl_value gl_call_builtin(gl_work *work, gl_call_style style, gl_text name, gl_value subject,
                         gl_value arguments);
/* Puts arguments in the order of `names`, with GL_V_ABSENT for those not given. */
void gl_value_bind(gl_work *work, gl_value arguments, const gl_text *names, size_t count,
                   gl_value *out);

#endif
