#include "coordinator/grammar/schema.h"

#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "coordinator/grammar/string_formats.h"

/* Work counts the keywords, items and text that are read, which allOf and anyOf can multiply. */
enum { MOST_DEPTH = 64, MOST_WORK = 200000, BYTES_PER_WORK = 16 };

/* Sets of JSON Schema's types, in the order of TYPE_NAMES. A number may be an integer. */
enum { OBJECT = 1, ARRAY = 2, STRING = 4, FRACTION = 8, INTEGER = 16, BOOLEAN = 32, NIL = 64 };
enum { NUMBER = FRACTION | INTEGER, ANY = 127 };
static const char *const TYPE_NAMES[] = {"object",  "array",   "string", "number",
                                         "integer", "boolean", "null"};

typedef struct {
    const char *name;
    unsigned applies_to; /* 0 if it only annotates */
    unsigned takes;      /* the types that its value may have */
} keyword;

enum { SCHEMA = OBJECT | BOOLEAN };
static const keyword KEYWORDS[] = {
    {"type", ANY, STRING | ARRAY},
    {"enum", ANY, ARRAY},
    {"const", ANY, ANY},
    {"$ref", ANY, STRING},
    {"allOf", ANY, ARRAY},
    {"anyOf", ANY, ARRAY},
    {"oneOf", ANY, ARRAY},
    {"properties", OBJECT, OBJECT},
    {"required", OBJECT, ARRAY},
    {"additionalProperties", OBJECT, SCHEMA},
    {"patternProperties", OBJECT, OBJECT},
    {"propertyNames", OBJECT, OBJECT},
    {"minProperties", OBJECT, INTEGER},
    {"maxProperties", OBJECT, INTEGER},
    {"items", ARRAY, SCHEMA},
    {"prefixItems", ARRAY, ARRAY},
    {"minItems", ARRAY, INTEGER},
    {"maxItems", ARRAY, INTEGER},
    {"uniqueItems", ARRAY, BOOLEAN},
    {"format", STRING, STRING},
    {"pattern", STRING, STRING},
    {"minLength", STRING, INTEGER},
    {"maxLength", STRING, INTEGER},
    {"minimum", NUMBER, NUMBER},
    {"maximum", NUMBER, NUMBER},
    {"exclusiveMinimum", NUMBER, NUMBER},
    {"exclusiveMaximum", NUMBER, NUMBER},
    {"multipleOf", NUMBER, NUMBER},
    {"$defs", 0, OBJECT},
    {"definitions", 0, OBJECT},
    {"$schema", 0, ANY},
    {"$id", 0, ANY},
    {"$comment", 0, ANY},
    {"title", 0, ANY},
    {"description", 0, ANY},
    {"default", 0, ANY},
    {"examples", 0, ANY},
    {"example", 0, ANY},
    {"deprecated", 0, ANY},
    {"readOnly", 0, ANY},
    {"writeOnly", 0, ANY},
    {"discriminator", 0, ANY},
    {"contentMediaType", 0, ANY},
};

typedef struct {
    json_t *root;
    json_t *names;   /* maps each $ref to the new one */
    json_t *defs;    /* what those point to */
    json_t *garbage; /* owns every value that is made, so that no path has to release one */
    size_t work, depth;
    gl_error *err;
} rewriter;

static gl_status rewrite(rewriter *r, json_t *schema, json_t **out);

static json_t *own(rewriter *r, json_t *value) {
    json_array_append_new(r->garbage, value);
    return value;
}

#define REFUSE(r, ...) gl_fail((r)->err, GL_INVALID_ARGUMENT, __VA_ARGS__)

static gl_status spend(rewriter *r, size_t work) {
    r->work += work;
    return r->work <= MOST_WORK
               ? GL_OK
               : REFUSE(r,
                        "the schema is too large: with allOf, anyOf and oneOf written out, it "
                        "has over %d keywords and items",
                        MOST_WORK);
}

static unsigned type_of(const json_t *value) {
    return json_is_object(value)    ? OBJECT
           : json_is_array(value)   ? ARRAY
           : json_is_string(value)  ? STRING
           : json_is_integer(value) ? INTEGER
           : json_is_real(value)    ? FRACTION
           : json_is_null(value)    ? NIL
                                    : BOOLEAN;
}

static const keyword *find_keyword(const char *name) {
    static const keyword extension = {"x-", 0, ANY};
    for (size_t i = 0; i < GL_COUNT(KEYWORDS); i++)
        if (strcmp(name, KEYWORDS[i].name) == 0)
            return &KEYWORDS[i];
    return strncmp(name, "x-", 2) == 0 ? &extension : NULL;
}

/* Returns 0 if any name is not a type's. */
static unsigned read_types(const json_t *type) {
    unsigned types = 0;
    for (size_t i = 0; i < (json_is_array(type) ? json_array_size(type) : 1); i++) {
        const char *name = json_string_value(json_is_array(type) ? json_array_get(type, i) : type);
        size_t place = 0;
        while (name && place < GL_COUNT(TYPE_NAMES) && strcmp(name, TYPE_NAMES[place]) != 0)
            place++;
        if (!name || place == GL_COUNT(TYPE_NAMES))
            return 0;
        types |= 1U << place;
    }
    return types & FRACTION ? types | INTEGER : types;
}

static unsigned allowed_types(const json_t *schema) {
    json_t *type = json_object_get(schema, "type");
    return type ? read_types(type) : ANY;
}

static json_t *write_types(rewriter *r, unsigned types) {
    json_t *names = own(r, json_array());
    for (size_t i = 0; i < GL_COUNT(TYPE_NAMES); i++)
        if (types >> i & 1)
            json_array_append_new(names, json_string(TYPE_NAMES[i]));
    return names;
}

/* ---- Merging, which leaves one object of checked keywords. */

static gl_status resolve(rewriter *r, const char *ref, json_t **out) {
    *out = r->root;
    const char *at = ref + 1;
    if (*ref != '#' || (*at && *at != '/'))
        return REFUSE(r, "$ref is \"%s\", but only pointers such as #/$defs/name are supported",
                      ref);
    char *name = gl_alloc(strlen(ref), 1);
    while (*out && *at++) {
        size_t size = 0;
        for (; *at && *at != '/'; at++, size++) {
            name[size] = *at;
            if (*at == '~' && (at[1] == '0' || at[1] == '1')) {
                name[size] = *++at == '0' ? '~' : '/';
            } else if (*at == '%' && at[1] && at[2]) {
                name[size] = (char)strtol((char[]){at[1], at[2], 0}, NULL, 16);
                at += 2;
            }
        }
        name[size] = '\0';
        *out = json_is_array(*out) && *name && !name[strspn(name, "0123456789")]
                   ? json_array_get(*out, strtoul(name, NULL, 10))
                   : json_object_get(*out, name);
    }
    free(name);
    return *out ? GL_OK : REFUSE(r, "$ref is \"%s\", which is not in the schema", ref);
}

/* Schemas within the value count when they are read, but its names and its literals count here. */
static size_t work_of(const char *name, json_t *value) {
    size_t bytes = json_string_length(value);
    const char *key;
    json_t *item;
    json_object_foreach(value, key, item) bytes += strlen(key);
    if (strcmp(name, "enum") == 0 || strcmp(name, "const") == 0 || strcmp(name, "required") == 0)
        bytes = json_dumpb(value, NULL, 0, JSON_ENCODE_ANY | JSON_COMPACT);
    return json_array_size(value) + json_object_size(value) + bytes / BYTES_PER_WORK;
}

static gl_status check_keyword(rewriter *r, const json_t *schema, const char *name, json_t *value) {
    const keyword *known = find_keyword(name);
    if (!known)
        return REFUSE(r, "the keyword \"%s\" is not supported", name);
    if (strcmp(name, "$id") == 0 && schema != r->root)
        return REFUSE(r, "$id is supported only at the root");
    if (!(known->takes & type_of(value)) ||
        (known->takes == INTEGER && json_integer_value(value) < 0) ||
        (strcmp(name, "type") == 0 && !read_types(value)))
        return REFUSE(r, "%s has a value that is not valid", name);
    return spend(r, 1 + (known->applies_to ? work_of(name, value) : 0));
}

static json_t *both(rewriter *r, json_t *left, json_t *right) {
    return own(r, json_pack("{s[OO]}", "allOf", left, right));
}

static gl_status merge_keyword(rewriter *r, json_t *into, const char *name, json_t *value) {
    json_t *old = json_object_get(into, name), *item;
    const char *key;
    if (!old || json_equal(old, value)) {
        json_object_set(into, name, value);
        return GL_OK;
    }
    bool is_lower = strcasestr(name, "min"), is_upper = strcasestr(name, "max");
    if (strcmp(name, "type") == 0 && (read_types(old) & read_types(value))) {
        value = write_types(r, read_types(old) & read_types(value));
    } else if (json_is_number(value) && (is_lower || is_upper)) {
        value = (json_number_value(value) > json_number_value(old)) == is_lower ? value : old;
    } else if (strcmp(name, "required") == 0) {
        value = own(r, json_copy(value));
        json_array_extend(value, old);
        GL_TRY(spend(r, json_array_size(old)));
    } else if (strcmp(name, "properties") == 0) {
        json_t *all = own(r, json_copy(old));
        json_object_foreach(value, key, item) {
            json_t *first = json_object_get(old, key);
            json_object_set(all, key, first ? both(r, first, item) : item);
        }
        value = all;
        GL_TRY(spend(r, work_of(name, old)));
    } else {
        return REFUSE(r, "allOf, anyOf, oneOf or $ref gives %s two values, which is not supported",
                      name);
    }
    json_object_set(into, name, value);
    return GL_OK;
}

/* Returns whether merging would put the list of `other` under the keyword `rest` of `schema`, which
 * must hold for that list's entries too. */
static bool would_escape(const json_t *schema, json_t *other, const char *rest, const char *list) {
    json_t *rule = json_object_get(schema, rest), *listed = json_object_get(other, list), *item;
    json_t *own_list = json_object_get(schema, list);
    const char *key;
    if (!rule || json_is_true(rule) || !listed)
        return false;
    bool escapes = json_is_array(listed) && !own_list;
    json_object_foreach(listed, key, item) escapes |= !json_object_get(own_list, key);
    return escapes;
}

/* Adds to `into` all that `schema` asks for, through its allOf and $ref too. */
static gl_status merge(rewriter *r, json_t *into, json_t *schema, size_t depth) {
    static const char *const RESTS[][2] = {{"additionalProperties", "properties"},
                                           {"additionalProperties", "patternProperties"},
                                           {"items", "prefixItems"}};
    if (depth > MOST_DEPTH)
        return REFUSE(r, "$ref and allOf go in a circle, or are over %d deep", MOST_DEPTH);
    if (!json_is_object(schema) && !json_is_true(schema))
        return REFUSE(r, "a schema must be an object or true");
    for (size_t i = 0; i < GL_COUNT(RESTS); i++)
        if (would_escape(into, schema, RESTS[i][0], RESTS[i][1]) ||
            would_escape(schema, into, RESTS[i][0], RESTS[i][1]))
            return REFUSE(r,
                          "allOf, anyOf, oneOf or $ref adds %s to a schema that has %s, which is "
                          "not supported",
                          RESTS[i][1], RESTS[i][0]);
    const char *name;
    json_t *value;
    json_object_foreach(schema, name, value) {
        GL_TRY(check_keyword(r, schema, name, value));
        if (find_keyword(name)->applies_to && strcmp(name, "$ref") != 0 &&
            strcmp(name, "allOf") != 0)
            GL_TRY(merge_keyword(r, into, name, value));
    }
    size_t i;
    json_array_foreach(json_object_get(schema, "allOf"), i, value)
        GL_TRY(merge(r, into, value, depth + 1));
    const char *ref = json_string_value(json_object_get(schema, "$ref"));
    if (!ref)
        return GL_OK;
    GL_TRY(resolve(r, ref, &value));
    return merge(r, into, value, depth + 1);
}

static gl_status flatten(rewriter *r, json_t *schema, json_t **out) {
    *out = own(r, json_object());
    return merge(r, *out, schema, 0);
}

/* ---- Lists of values, and of alternatives. */

static json_t *listed_values(rewriter *r, const json_t *flat) {
    json_t *only = json_object_get(flat, "const");
    return only ? own(r, json_pack("[O]", only)) : json_object_get(flat, "enum");
}

static bool contains(const json_t *list, const json_t *value) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        if (json_is_number(item) && json_is_number(value)
                ? json_number_value(item) == json_number_value(value)
                : json_equal(item, value))
            return true;
    }
    return false;
}

static gl_status rewrite_values(rewriter *r, json_t *flat, json_t *values, json_t **out) {
    json_t *kept = own(r, json_array()), *also = json_object_get(flat, "enum"), *value;
    unsigned types = 0, allowed = allowed_types(flat);
    size_t i;
    json_array_foreach(values, i, value) if ((type_of(value) & allowed) &&
                                             (!also || also == values || contains(also, value))) {
        json_array_append(kept, value);
        types |= type_of(value);
    }
    if (!types)
        return REFUSE(r, "enum or const has no value that the schema allows");
    const char *name;
    json_object_foreach(
        flat, name,
        value) if ((find_keyword(name)->applies_to & types) && strcmp(name, "type") != 0 &&
                   strcmp(name, "enum") != 0 &&
                   strcmp(name, "const") !=
                       0) return REFUSE(r, "%s is not supported together with enum or const", name);
    *out = own(r, json_pack("{sO}", "enum", kept));
    return GL_OK;
}

static unsigned possible_types(rewriter *r, const json_t *flat) {
    json_t *values = listed_values(r, flat), *value;
    unsigned types = values ? 0 : ANY;
    size_t i;
    json_array_foreach(values, i, value) types |= json_is_number(value) ? NUMBER : type_of(value);
    return types & allowed_types(flat);
}

/* Proves that no value matches both, by their types or their lists of values. */
static gl_status prove_disjoint(rewriter *r, json_t *a, json_t *b, bool *proven) {
    json_t *left = listed_values(r, a), *right = listed_values(r, b), *item;
    GL_TRY(spend(r, (1 + json_array_size(left)) * (1 + json_array_size(right))));
    bool overlap = !left || !right;
    size_t i;
    json_array_foreach(left, i, item) overlap |= contains(right, item);
    *proven = !overlap || !(possible_types(r, a) & possible_types(r, b));
    return GL_OK;
}

static bool requires_property(const json_t *flat, const json_t *name) {
    return contains(json_object_get(flat, "required"), name);
}

/* Finds a property that no two objects of these schemas can agree in, if there is one. It prefers
 * one that both require. */
static gl_status find_discriminator(rewriter *r, json_t *a, json_t *b, json_t **found) {
    const char *key;
    json_t *left;
    json_object_foreach(json_object_get(a, "properties"), key, left) {
        json_t *right = json_object_get(json_object_get(b, "properties"), key);
        GL_TRY(spend(r, 1 + strlen(key) / BYTES_PER_WORK));
        if (!right)
            continue;
        bool differs = false;
        GL_TRY(flatten(r, left, &left));
        GL_TRY(flatten(r, right, &right));
        GL_TRY(prove_disjoint(r, left, right, &differs));
        if (!differs)
            continue;
        *found = own(r, json_string(key));
        GL_TRY(spend(r, json_array_size(json_object_get(a, "required")) +
                            json_array_size(json_object_get(b, "required"))));
        if (requires_property(a, *found) && requires_property(b, *found))
            break;
    }
    return GL_OK;
}

/* Pydantic does not require a discriminator that has a default, but it is always written here. */
static gl_status require_property(rewriter *r, json_t *branches, json_t *flats, size_t i,
                                  json_t *name) {
    if (requires_property(json_array_get(flats, i), name))
        return GL_OK;
    json_t *rule = own(r, json_pack("{s[O]}", "required", name));
    json_array_set(branches, i, both(r, json_array_get(branches, i), rule));
    return merge(r, json_array_get(flats, i), rule, 0);
}

/* Makes sure that what is written for one branch matches no other. */
static gl_status part_branches(rewriter *r, json_t *branches) {
    json_t *flats = own(r, json_array());
    for (size_t i = 0; i < json_array_size(branches); i++) {
        json_t *flat;
        GL_TRY(flatten(r, json_array_get(branches, i), &flat));
        json_array_append(flats, flat);
        for (size_t j = 0; j < i; j++) {
            json_t *earlier = json_array_get(flats, j), *name = NULL;
            bool proven = false;
            GL_TRY(prove_disjoint(r, earlier, flat, &proven));
            if (proven)
                continue;
            if ((possible_types(r, earlier) & possible_types(r, flat)) == OBJECT)
                GL_TRY(find_discriminator(r, earlier, flat, &name));
            if (!name)
                return REFUSE(r, "oneOf is supported only if its schemas differ in type, in enum, "
                                 "or in the const of a property; use anyOf");
            GL_TRY(require_property(r, branches, flats, i, name));
            GL_TRY(require_property(r, branches, flats, j, name));
        }
    }
    return GL_OK;
}

/* The keywords beside the list go into each of its branches. */
static gl_status rewrite_choice(rewriter *r, json_t *flat, const char *name, json_t **out) {
    json_t *list = json_object_get(flat, name), *rest = own(r, json_copy(flat)), *branch;
    json_t *branches = own(r, json_array()), *rewritten = own(r, json_array());
    json_object_del(rest, name);
    if (json_array_size(list) == 0)
        return REFUSE(r, "%s is empty", name);
    size_t i;
    json_array_foreach(list, i, branch)
        json_array_append(branches, json_object_size(rest) ? both(r, rest, branch) : branch);
    if (strcmp(name, "oneOf") == 0)
        GL_TRY(part_branches(r, branches));
    json_array_foreach(branches, i, branch) {
        GL_TRY(rewrite(r, branch, &branch));
        json_array_append(rewritten, branch);
    }
    *out = own(r, json_pack("{sO}", "anyOf", rewritten));
    return GL_OK;
}

/* ---- One type. These change `schema`, which has only that type's keywords, in place. */

static gl_status rewrite_member(rewriter *r, json_t *object, const char *name) {
    json_t *value = json_object_get(object, name);
    if (!value || json_is_false(value))
        return GL_OK;
    GL_TRY(rewrite(r, value, &value));
    json_object_set(object, name, value);
    return GL_OK;
}

static gl_status rewrite_members(rewriter *r, json_t *schema, const char *list) {
    json_t *old = json_object_get(schema, list), *members = own(r, json_object()), *value;
    const char *name;
    json_object_foreach(old, name, value) {
        if (rewrite(r, value, &value) != GL_OK) /* the start of a path must not hide the cause */
            return strlen(r->err->message) > 300 ? r->err->status
                                                 : gl_fail_within(r->err, "%s.%.60s", list, name);
        json_object_set(members, name, value);
    }
    if (json_object_size(members) > 0)
        json_object_set(schema, list, members);
    else
        json_object_del(schema, list);
    return GL_OK;
}

/* XGrammar writes only the properties that are listed, so it would leave these out. */
static gl_status list_required(rewriter *r, json_t *schema) {
    json_t *listed = json_object_get(schema, "properties"), *item;
    json_t *rest = json_object_get(schema, "additionalProperties");
    listed = own(r, listed ? json_copy(listed) : json_object());
    json_object_set(schema, "properties", listed);
    size_t i;
    json_array_foreach(json_object_get(schema, "required"), i, item) {
        const char *name = json_string_value(item);
        if (!name)
            return REFUSE(r, "required must list strings");
        if (json_object_get(listed, name))
            continue;
        if (json_is_false(rest))
            return REFUSE(r, "required has \"%s\", which additionalProperties forbids", name);
        json_object_set(listed, name, rest ? rest : json_true());
    }
    return GL_OK;
}

static bool has_plain_names(json_t *properties) {
    const char *name;
    json_t *value;
    json_object_foreach(properties, name, value) {
        for (const char *c = name; *c; c++)
            if (*c < ' ' || *c > '~' || *c == '"' || *c == '\\')
                return false;
    }
    return true;
}

static gl_status rewrite_object(rewriter *r, json_t *schema) {
    bool is_open = !json_object_get(schema, "properties");
    GL_TRY(list_required(r, schema));
    size_t listed = json_object_size(json_object_get(schema, "properties"));
    size_t patterns = json_object_size(json_object_get(schema, "patternProperties"));
    json_t *names = json_object_get(schema, "propertyNames");
    json_t *rest = json_object_get(schema, "additionalProperties");
    if (patterns > 1 || (patterns && (listed || names)))
        return REFUSE(r, "patternProperties is supported only with one pattern, and without "
                         "properties, required or propertyNames");
    if (names && (listed || json_is_false(rest)))
        return REFUSE(r, "propertyNames is not supported with properties, required or "
                         "additionalProperties of false");
    if (!rest && !patterns && (is_open || names))
        json_object_set(schema, "additionalProperties", rest = json_true());
    if ((patterns || (rest && !json_is_false(rest))) &&
        json_integer_value(json_object_get(schema, "minProperties")) > 1)
        return REFUSE(r, "minProperties over 1 is supported only if all properties are listed, "
                         "since a grammar cannot keep a name from coming twice");
    if (names)
        json_object_set(schema, "propertyNames",
                        both(r, own(r, json_pack("{ss}", "type", "string")), names));
    GL_TRY(rewrite_member(r, schema, "propertyNames"));
    GL_TRY(rewrite_member(r, schema, "additionalProperties"));
    /* XGrammar would let a listed name of other characters come as an additional one. */
    if (!has_plain_names(json_object_get(schema, "properties")))
        json_object_set(schema, "additionalProperties", json_false());
    GL_TRY(rewrite_members(r, schema, "patternProperties"));
    return rewrite_members(r, schema, "properties");
}

static gl_status rewrite_array(rewriter *r, json_t *schema) {
    json_t *most = json_object_get(schema, "maxItems"), *first = own(r, json_array()), *item;
    if (json_is_true(json_object_get(schema, "uniqueItems")) &&
        (!most || json_integer_value(most) > 1))
        return REFUSE(r, "uniqueItems is not supported, since a grammar cannot compare items");
    json_object_del(schema, "uniqueItems");
    size_t i;
    json_array_foreach(json_object_get(schema, "prefixItems"), i, item) {
        GL_TRY(rewrite(r, item, &item));
        json_array_append(first, item);
    }
    json_object_set(schema, "prefixItems", first);
    if (!json_object_get(schema, "items") &&
        (i == 0 || json_integer_value(json_object_get(schema, "minItems")) > (json_int_t)i))
        json_object_set(schema, "items", json_true());
    return rewrite_member(r, schema, "items");
}

static gl_status rewrite_number(rewriter *r, json_t *schema, bool is_integer) {
    static const struct {
        const char *name;
        double (*round)(double);
    } BOUNDS[] = {{"minimum", ceil},
                  {"exclusiveMinimum", floor},
                  {"maximum", floor},
                  {"exclusiveMaximum", ceil}};
    /* XGrammar writes a bounded number with six decimals at most. */
    static const double NARROWEST = 1e-5;
    json_t *step = json_object_get(schema, "multipleOf");
    if (step && (json_number_value(step) < 1 || fmod(json_number_value(step), 1) != 0))
        return REFUSE(r, "multipleOf is supported only as a whole number");
    if (step)
        json_object_set_new(schema, "type", json_string("integer"));
    double low = -INFINITY, high = INFINITY;
    for (size_t i = 0; i < GL_COUNT(BOUNDS); i++) {
        json_t *bound = json_object_get(schema, BOUNDS[i].name);
        double value = json_number_value(bound);
        low = bound && i < 2 ? fmax(low, value) : low;
        high = bound && i >= 2 ? fmin(high, value) : high;
        if ((is_integer || step) && fabs(value) > 0x1p63)
            return REFUSE(r, "%s of an integer must fit in 64 bits", BOUNDS[i].name);
        if ((is_integer || step) && json_is_real(bound))
            json_object_set_new(schema, BOUNDS[i].name, json_real(BOUNDS[i].round(value)));
    }
    if (low > high ||
        (!is_integer && !step && high - low < NARROWEST && (low < high || fmod(low, 1) != 0)))
        return REFUSE(r, "minimum and maximum must be at least %g apart", NARROWEST);
    return GL_OK;
}

static gl_status rewrite_as(rewriter *r, json_t *flat, size_t place, json_t **out) {
    unsigned type = 1U << place;
    json_t *schema = *out = own(r, json_pack("{ss}", "type", TYPE_NAMES[place])), *value;
    const char *name;
    json_object_foreach(flat, name, value) if (find_keyword(name)->applies_to != ANY &&
                                               (find_keyword(name)->applies_to & type))
        json_object_set(schema, name, value);
    return type == OBJECT   ? rewrite_object(r, schema)
           : type == ARRAY  ? rewrite_array(r, schema)
           : type == STRING ? gl_string_schema_simplify(schema, r->err)
           : type & NUMBER  ? rewrite_number(r, schema, type == INTEGER)
                            : GL_OK;
}

/* Without `type`, the value has one of the types that the other keywords are about. */
static gl_status rewrite_types(rewriter *r, json_t *flat, json_t **out) {
    json_t *branches = own(r, json_array()), *value;
    unsigned types = 0;
    const char *name;
    json_object_foreach(flat, name, value) types |= find_keyword(name)->applies_to;
    types &= allowed_types(flat);
    *out = flat;
    for (size_t place = 0; place < GL_COUNT(TYPE_NAMES); place++)
        if ((types >> place & 1) && !(1U << place == INTEGER && (types & FRACTION))) {
            GL_TRY(rewrite_as(r, flat, place, out));
            json_array_append(branches, *out);
        }
    if (json_array_size(branches) > 1)
        *out = own(r, json_pack("{sO}", "anyOf", branches));
    return GL_OK;
}

/* ---- Any schema. */

/* Returns the $ref of a schema that asks for nothing else. Only such a one can be recursive. */
static const char *lone_ref(json_t *schema) {
    json_t *value, *found = NULL;
    const char *name;
    json_object_foreach(schema, name, value) {
        const keyword *known = find_keyword(name);
        if (known && !known->applies_to && strcmp(name, "$id") != 0)
            continue;
        if (found)
            return NULL;
        found = value;
    }
    if (found && found == json_object_get(schema, "allOf") && json_array_size(found) == 1)
        return lone_ref(json_array_get(found, 0));
    return found == json_object_get(schema, "$ref") ? json_string_value(found) : NULL;
}

static gl_status rewrite_flat(rewriter *r, json_t *schema, json_t **out) {
    json_t *flat;
    GL_TRY(flatten(r, schema, &flat));
    if (json_object_get(flat, "anyOf") || json_object_get(flat, "oneOf"))
        return rewrite_choice(r, flat, json_object_get(flat, "oneOf") ? "oneOf" : "anyOf", out);
    json_t *values = listed_values(r, flat);
    return values ? rewrite_values(r, flat, values, out) : rewrite_types(r, flat, out);
}

static gl_status rewrite_ref(rewriter *r, const char *ref, json_t **out) {
    GL_TRY(spend(r, 1 + strlen(ref) / BYTES_PER_WORK));
    if ((*out = json_object_get(r->names, ref)))
        return GL_OK;
    json_t *name = own(r, json_sprintf("d%zu", json_object_size(r->names))), *target;
    *out = json_pack("{ss+}", "$ref", "#/$defs/", json_string_value(name));
    json_object_set_new(r->names, ref, *out);
    GL_TRY(resolve(r, ref, &target));
    GL_TRY(rewrite_flat(r, target, &target));
    json_object_set(r->defs, json_string_value(name), target);
    return GL_OK;
}

static gl_status rewrite(rewriter *r, json_t *schema, json_t **out) {
    if (++r->depth > MOST_DEPTH)
        return REFUSE(r,
                      "the schema is over %d deep, or has a recursive $ref with other keywords "
                      "beside it",
                      MOST_DEPTH);
    GL_TRY(spend(r, 1 + json_object_size(schema)));
    const char *ref = lone_ref(schema);
    GL_TRY(ref ? rewrite_ref(r, ref, out) : rewrite_flat(r, schema, out));
    r->depth--;
    return GL_OK;
}

gl_status gl_schema_rewrite(json_t *schema, size_t *work, json_t **out, gl_error *err) {
    rewriter r = {schema, json_object(), json_object(), json_array(), *work, .err = err};
    json_t *root = NULL;
    gl_status status = rewrite_flat(&r, schema, &root);
    *out = status == GL_OK ? json_copy(root) : NULL;
    if (*out && json_object_size(r.defs) > 0)
        json_object_set(*out, "$defs", r.defs);
    *work = r.work;
    json_decref(r.names);
    json_decref(r.defs);
    json_decref(r.garbage);
    return status;
}
