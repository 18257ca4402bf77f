#include "coordinator/grammar/format.h"

#include <stdlib.h>

#include "coordinator/grammar/schema.h"

/* A model that may write whitespace without end sometimes does. This is a line break and the
 * indentation of seven levels. */
enum { MOST_WHITESPACE = 16 };

/* Gives a copy of `node` with its schemas rewritten, and adds its tags' text to `tags`. The node
 * itself stays as it is, since a format may have it in two places. */
static gl_status ready(json_t *node, gl_text_buffer *tags, size_t *work, json_t **out,
                       gl_error *err) {
    *out = json_copy(node);
    json_t *schema = json_object_get(node, "json_schema"), *item, *copy;
    if (schema) {
        GL_TRY(gl_schema_rewrite(schema, work, &copy, err));
        json_object_set_new(*out, "json_schema", copy);
        if (!json_object_get(node, "max_whitespace_cnt"))
            json_object_set_new(*out, "max_whitespace_cnt", json_integer(MOST_WHITESPACE));
        return GL_OK;
    }
    if (json_object_get(node, "pattern") || json_object_get(node, "grammar"))
        return GL_OK;
    if (json_is_string(node))
        gl_text_append(tags, (gl_text){json_string_value(node), json_string_length(node) + 1});
    gl_status status = GL_OK;
    for (size_t i = 0; status == GL_OK && i < json_array_size(node); i++) {
        status = ready(json_array_get(node, i), tags, work, &copy, err);
        json_array_set_new(*out, i, copy);
    }
    const char *key;
    json_object_foreach(node, key, item) {
        GL_TRY(status);
        status = ready(item, tags, work, &copy, err);
        json_object_set_new(*out, key, copy);
    }
    return status;
}

static gl_int_list list_banned(const gl_tokenizer *tokenizer, uint32_t vocab, gl_text tags) {
    gl_int_list banned = {0};
    const gl_added_token_info *added;
    for (size_t i = 0, count = gl_tokenizer_added_tokens(tokenizer, &added); i < count; i++)
        if (added[i].special && (uint32_t)added[i].id < vocab &&
            !(tags.size && memmem(tags.bytes, tags.size, added[i].text.bytes, added[i].text.size)))
            gl_int_list_add(&banned, added[i].id);
    return banned;
}

gl_status gl_format_compile(gl_grammar_cache *cache, const gl_tokenizer *tokenizer, uint32_t vocab,
                            json_t *format, gl_grammar_request request, gl_matcher **out,
                            gl_error *err) {
    gl_text_buffer tags = {0};
    json_t *checked;
    gl_status status = ready(format, &tags, &(size_t){0}, &checked, err);
    char *text = status == GL_OK ? json_dumps(checked, JSON_COMPACT) : NULL;
    json_decref(checked);
    request.format = text;
    gl_grammar *grammar;
    if (status == GL_OK)
        status = gl_grammar_hold(cache, request, &grammar, err);
    if (status == GL_OK)
        *out = gl_matcher_create(grammar, list_banned(tokenizer, vocab, gl_text_of(&tags)));
    free(text);
    free(tags.bytes);
    return status;
}
