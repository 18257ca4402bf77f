/* prompts FOLDER: answers each line of JSON on standard input with one on standard output.
 *   a request                               gives {"ids": [...]} or {"error": "..."}
 *   {"template": "...", "variables": {...}} gives {"text": "..."} or {"error": "..."}
 */
#include <stdio.h>
#include <stdlib.h>

#include "coordinator/api/request/check.h"
#include "coordinator/api/request/json.h"
#include "coordinator/text/jinja/template.h"

static json_t *prompt_of(const gl_request_rules *rules, json_t *line, gl_error *err) {
    gl_api_request *request;
    gl_request checked = {0};
    json_t *answer = NULL;
    if (gl_request_from_json(line, &request, err) == GL_OK &&
        gl_request_check(rules, request, &checked, err) == GL_OK)
        answer = json_pack("{s[]}", "ids");
    for (size_t i = 0; i < checked.prompt_length; i++)
        json_array_append_new(json_object_get(answer, "ids"), json_integer(checked.prompt[i]));
    gl_request_clear(&checked);
    gl_message_free(request);
    return answer;
}

static json_t *render(const json_t *source, json_t *variables, gl_error *err) {
    gl_template *template;
    gl_traced_text traced = {0};
    gl_template_input input = {.given = variables, .work_limit = GL_MAX_TEMPLATE_WORK};
    json_t *answer = NULL;
    if (gl_template_parse((gl_text){json_string_value(source), json_string_length(source)},
                          &template, err) == GL_OK &&
        gl_template_render(template, &input, &traced, err) == GL_OK)
        answer =
            json_pack("{ss%}", "text", traced.text.size ? traced.text.bytes : "", traced.text.size);
    gl_traced_text_clear(&traced);
    gl_template_destroy(template);
    return answer;
}

int main(int argc, char **argv) {
    gl_tokenizer *tokenizer;
    gl_error err = {.message = "usage: prompts FOLDER"};
    gl_request_rules rules = {0};
    if (argc != 2 || gl_request_defaults_load(argv[1], &rules.defaults, &err) != GL_OK ||
        gl_tokenizer_load(argv[1], &tokenizer, &err) != GL_OK) {
        fprintf(stderr, "%s\n", err.message);
        return 2;
    }
    gl_chat *chat = gl_chat_load(argv[1], tokenizer);
    rules.engine = &(gl_engine_info){.model = &(gl_model_info){.vocab = 1 << 20},
                                     .tokenizer = tokenizer,
                                     .chat = chat,
                                     .max_context = 1 << 20,
                                     .kv_tokens = 1 << 20};
    for (json_t *line; (line = json_loadf(stdin, JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, NULL));) {
        const json_t *source = json_object_get(line, "template");
        json_t *answer = source ? render(source, json_object_get(line, "variables"), &err)
                                : prompt_of(&rules, line, &err);
        if (!answer)
            answer = json_pack("{ss}", "error", err.message);
        json_dumpf(answer, stdout, JSON_COMPACT | JSON_ENSURE_ASCII);
        putchar('\n');
        json_decref(answer);
        json_decref(line);
    }
    gl_request_defaults_clear(&rules.defaults);
    gl_chat_destroy(chat);
    gl_tokenizer_destroy(tokenizer);
    return 0;
}
