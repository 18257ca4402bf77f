/* tokenize FOLDER: answers each line of JSON on standard input with one on standard output.
 *   {"bytes": "text, one character to a byte"}  gives {"ids": [...]} or {"error": "..."}
 *   {"ids": [...], "stop": [...]}               gives {"pieces": [...], "stopped": true or false}
 *   {"describe": true}                          gives {"eos": ID, "digest": NUMBER}
 */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "coordinator/api/request/fields.h"
#include "coordinator/text/detokenizer.h"

static json_t *encode(const gl_tokenizer *tokenizer, const json_t *string) {
    gl_text characters = {json_string_value(string), json_string_length(string)};
    gl_text_buffer text = {0};
    for (size_t at = 0; at < characters.size;)
        gl_text_append(&text, (gl_text){&(char){(char)gl_text_next(characters, &at)}, 1});
    /* As in a server, the request's checks keep invalid UTF-8 from the tokenizer. */
    gl_api_request request = GRAMLINE__V1__REQUEST__INIT;
    request.prompt_set_case = GRAMLINE__V1__REQUEST__PROMPT_SET_PROMPT;
    request.prompt = (ProtobufCBinaryData){text.size, (uint8_t *)text.bytes};
    gl_encode_options options = {.most_ids = SIZE_MAX, .adds_leading = true};
    gl_int_list ids = {0};
    gl_error err;
    gl_status status = gl_fields_check(&request, &err);
    if (status == GL_OK)
        status = gl_tokenizer_encode(tokenizer, gl_text_of(&text), options, &ids, &err);
    free(text.bytes);
    if (status != GL_OK)
        return json_pack("{ss}", "error", err.message);
    json_t *list = json_array();
    for (size_t i = 0; i < ids.count; i++)
        json_array_append_new(list, json_integer(ids.items[i]));
    free(ids.items);
    return json_pack("{so}", "ids", list);
}

/* Jansson refuses a piece that is not whole UTF-8. */
static void add_piece(json_t *pieces, gl_text piece) {
    if (piece.bytes[piece.size] != '\0' ||
        json_array_append_new(pieces, json_stringn(piece.bytes, piece.size)) != 0)
        abort();
}

static json_t *stream(const gl_tokenizer *tokenizer, const json_t *ids, const json_t *stop) {
    char **stops = gl_alloc(json_array_size(stop), sizeof *stops);
    for (size_t i = 0; i < json_array_size(stop); i++)
        stops[i] = (char *)json_string_value(json_array_get(stop, i));
    gl_detokenizer *text = gl_detokenizer_create(tokenizer, stops, json_array_size(stop));
    free(stops);
    json_t *pieces = json_array();
    for (size_t i = 0; i < json_array_size(ids); i++)
        add_piece(pieces, gl_detokenizer_push(text, json_integer_value(json_array_get(ids, i))));
    add_piece(pieces, gl_detokenizer_finish(text));
    json_t *answer = json_pack("{sosb}", "pieces", pieces, "stopped", gl_detokenizer_stopped(text));
    gl_detokenizer_destroy(text);
    return answer;
}

static json_t *answer_to(const gl_tokenizer *tokenizer, const json_t *line) {
    const json_t *ids = json_object_get(line, "ids");
    if (json_object_get(line, "describe"))
        return json_pack("{si sI}", "eos", gl_tokenizer_eos(tokenizer), "digest",
                         (json_int_t)gl_tokenizer_digest(tokenizer, (gl_token_guards){0}));
    return ids ? stream(tokenizer, ids, json_object_get(line, "stop"))
               : encode(tokenizer, json_object_get(line, "bytes"));
}

int main(int argc, char **argv) {
    gl_tokenizer *tokenizer;
    gl_error err = {.message = "usage: tokenize FOLDER"};
    if (argc != 2 || gl_tokenizer_load(argv[1], &tokenizer, &err) != GL_OK) {
        fprintf(stderr, "%s\n", err.message);
        return 2;
    }
    for (json_t *line; (line = json_loadf(stdin, JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, NULL));) {
        json_t *answer = answer_to(tokenizer, line);
        json_dumpf(answer, stdout, JSON_COMPACT | JSON_ENSURE_ASCII);
        putchar('\n');
        json_decref(answer);
        json_decref(line);
    }
    gl_tokenizer_destroy(tokenizer);
    return 0;
}
