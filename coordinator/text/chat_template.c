#include "coordinator/text/chat_template.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/json.h"
#include "base/memory.h"
#include "coordinator/text/jinja/template.h"
#include "coordinator/text/jinja/value.h"
#include "coordinator/text/tokenizer/files.h"

enum { MAX_KWARGS_BYTES = 1 << 20, LEAST_WORK = 8 << 20, WORK_PER_TOKEN = 4096 };
enum { MOST_SAMPLE_TURNS = 6 };

/* What transformers puts after a message that is to be continued, to find its end again. */
#define END_MARK "CONTINUE_FINAL_MESSAGE_TAG"

typedef struct {
    gl_template *parsed; /* or NULL, and then `fault` says why */
    gl_error fault;
    const char *file;
} chat_template;

struct gl_chat {
    json_t *special_tokens, *unknown_tokens;
    json_t *templates;
    json_t *control_tokens; /* the config's list of them, or NULL */
    gl_traced_text samples; /* what the template makes of some plain conversations */
    bool has_whole_sample;
    gl_token_guards guards;
    char *config;
    chat_template plain, for_tools; /* most checkpoints have only the first */
    gl_reply_syntax syntax;
    gl_int_list markers;
};

static gl_text text_of(const json_t *string) {
    return (gl_text){json_string_value(string), json_string_length(string)};
}

static void add_special_tokens(gl_chat *chat, json_t *config) {
    json_t *named = gl_named_tokens(config), *token;
    const char *name;
    json_object_foreach(named, name, token) {
        json_object_set(chat->special_tokens, name, gl_token_content(token));
    }
    json_decref(named);
}

/* Where the files are silent, a model's own tokenizer class may have a default that we lack. */
static void add_unknown_tokens(gl_chat *chat, const json_t *config) {
    const char *class = json_string_value(json_object_get(config, "tokenizer_class"));
    if (class && (strstr(class, "PreTrainedTokenizer") || strcmp(class, "TokenizersBackend") == 0))
        return;
    for (size_t i = 0; i < GL_COUNT(gl_standard_tokens); i++)
        if (!json_object_get(config, gl_standard_tokens[i]))
            json_array_append_new(chat->unknown_tokens, json_string(gl_standard_tokens[i]));
}

static gl_status add_template_file(gl_chat *chat, const char *folder, const char *file,
                                   const char *name, chat_template *template, gl_error *err) {
    json_t *text;
    GL_TRY(gl_tokenizer_read_text(folder, file, &text, err));
    if (text) {
        json_object_set_new(chat->templates, name, text);
        template->file = file;
    }
    return GL_OK;
}

/* As in transformers, template files replace all of the config's templates. The config has either
 * one template or a list of named ones. */
static gl_status add_templates(gl_chat *chat, const char *folder, json_t *in_config,
                               gl_error *err) {
    json_t *templates = chat->templates;
    GL_TRY(add_template_file(chat, folder, "chat_template.jinja", "default", &chat->plain, err));
    GL_TRY(add_template_file(chat, folder, "additional_chat_templates/tool_use.jinja", "tool_use",
                             &chat->for_tools, err));
    if (json_object_size(templates) > 0)
        return GL_OK;
    if (json_is_string(in_config))
        json_object_set(templates, "default", in_config);
    for (size_t i = 0; i < json_array_size(in_config); i++) {
        json_t *entry = json_array_get(in_config, i), *text = json_object_get(entry, "template");
        if (json_is_string(text))
            json_object_set(templates, json_string_value(json_object_get(entry, "name")), text);
    }
    return GL_OK;
}

static gl_status read_files(gl_chat *chat, const char *folder, json_t *config, gl_error *err) {
    GL_TRY(gl_tokenizer_read_config(folder, config, err));
    bool is_older = !gl_json_field(config, "chat_template"); /* saved by an older processor */
    chat->plain.file = chat->for_tools.file =
        is_older ? "chat_template.json" : "tokenizer_config.json";
    if (is_older)
        GL_TRY(gl_tokenizer_read_fields(folder, chat->plain.file, config, err));
    add_special_tokens(chat, config);
    add_unknown_tokens(chat, config);
    chat->control_tokens = json_incref(gl_json_field(config, "chat_control_tokens"));
    GL_TRY(add_templates(chat, folder, json_object_get(config, "chat_template"), err));
    const json_t *source = json_object_get(chat->templates, "default");
    const json_t *for_tools = json_object_get(chat->templates, "tool_use");
    if (for_tools) {
        chat->syntax = gl_reply_syntax_of(text_of(for_tools));
        gl_template_parse(text_of(for_tools), &chat->for_tools.parsed, &chat->for_tools.fault);
    }
    if (!source)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "this model has no chat template, in chat_template.jinja or "
                       "tokenizer_config.json; give prompt");
    gl_reply_syntax syntax = gl_reply_syntax_of(text_of(source));
    chat->syntax.thoughts = syntax.thoughts ? syntax.thoughts : chat->syntax.thoughts;
    chat->syntax.calls = for_tools ? chat->syntax.calls : syntax.calls;
    return gl_template_parse(text_of(source), &chat->plain.parsed, err);
}

static json_t *own_variables(const gl_chat *chat, bool add_generation_prompt) {
    json_t *variables = json_pack("{sn sn sb}", "tools", "documents", "add_generation_prompt",
                                  add_generation_prompt);
    json_object_update(variables, chat->special_tokens);
    return variables;
}

/* Appends to the samples as much as the template writes for a conversation with these roles, which
 * end with NULL. Returns whether it took the whole conversation. */
static bool render_sample(gl_chat *chat, const char *const *roles) {
    gl_template_message messages[MOST_SAMPLE_TURNS];
    gl_template_input input = {own_variables(chat, false), .messages = messages,
                               .work_limit = LEAST_WORK};
    for (; *roles; roles++)
        messages[input.message_count++] =
            (gl_template_message){gl_text_of_string(*roles), {"x", 1}, GL_FROM_USER, NULL};
    gl_traced_text sample = {0};
    gl_error unused;
    bool is_whole = gl_template_render(chat->plain.parsed, &input, &sample, &unused) == GL_OK;
    chat->has_whole_sample |= is_whole;
    gl_text_append(&chat->samples.text, gl_text_of(&sample.text));
    gl_text_append(&chat->samples.origins, gl_text_of(&sample.origins));
    gl_text_append_copies(&chat->samples.origins, GL_FROM_TEMPLATE,
                          sample.text.size - sample.origins.size);
    gl_traced_text_clear(&sample);
    json_decref(input.own);
    return is_whole;
}

/* The samples show which tokens part the turns, even where a template spells them from pieces.
 * There are several because a template may refuse a role. They start with a system message if the
 * template takes one, which keeps out a default system prompt and the tags that it mentions. */
static void render_samples(gl_chat *chat) {
    static const char *const conversations[][MOST_SAMPLE_TURNS + 1] = {
        {"system", "user", "assistant", "user"},
        {"system", "user", "assistant", "tool", "assistant", "user"}};
    bool takes_system = render_sample(chat, (const char *[]){"system", "user", NULL});
    for (size_t i = 0; i < GL_COUNT(conversations); i++)
        render_sample(chat, conversations[i] + !takes_system);
}

static bool contains(gl_text whole, gl_text part) {
    return whole.size > 0 && memmem(whole.bytes, whole.size, part.bytes, part.size);
}

static bool is_same(gl_text a, gl_text b) {
    return a.size == b.size && contains(a, b);
}

/* Whether a token has both a letter and a sign. Vocabularies also add words, runs of spaces and
 * operators, which any template may happen to hold. */
static bool looks_like_tag(gl_text token) {
    bool has_letter = false, has_sign = false;
    for (size_t at = 0; at < token.size;) {
        char kind = utf8proc_category_string(gl_text_next(token, &at))[0];
        has_letter |= kind == 'L';
        has_sign |= kind == 'P' || kind == 'S';
    }
    return has_letter && has_sign;
}

/* The offset of the first `part` at or after `from`, or the size of `whole` if there is none. */
static size_t find(gl_text whole, size_t from, gl_text part) {
    const char *found = from < whole.size
                            ? memmem(whole.bytes + from, whole.size - from, part.bytes, part.size)
                            : NULL;
    return found ? (size_t)(found - whole.bytes) : whole.size;
}

/* Counts the pairs such as <think>...</think> that lie within a turn. Such a pair holds no message,
 * and is either empty or in the middle of a sentence, which <role>user</role> is not. */
static size_t count_inner_pairs(const gl_traced_text *samples, gl_text opener, gl_text closer) {
    gl_text text = gl_text_of(&samples->text);
    size_t count = 0, start = find(text, 0, opener);
    for (size_t end; (end = find(text, start + opener.size, closer)) < text.size;) {
        size_t inside = start + opener.size;
        bool is_empty = strspn(text.bytes + inside, " \n") >= end - inside;
        bool is_in_sentence = start > 0 && text.bytes[start - 1] == ' ';
        count += (is_empty || is_in_sentence) &&
                 !memchr(samples->origins.bytes + inside, GL_FROM_USER, end - inside);
        start = find(text, end + closer.size, opener);
    }
    return count;
}

/* Whether the samples have the token anywhere but in a pair that lies within a turn. */
static bool is_between_turns(const gl_traced_text *samples, gl_text token) {
    gl_text text = gl_text_of(&samples->text);
    size_t count = 0;
    for (size_t at = 0; (at = find(text, at, token)) < text.size; at += token.size)
        count++;
    if (count == 0)
        return false;
    int name = token.size > 1 && token.bytes[1] == '/' ? 2 : 1, size = (int)token.size - name;
    char *opener = gl_format("%c%.*s", token.bytes[0], size, token.bytes + name);
    char *closer = gl_format("%c/%.*s", token.bytes[0], size, token.bytes + name);
    size_t pairs =
        *opener ? count_inner_pairs(samples, gl_text_of_string(opener), gl_text_of_string(closer))
                : 0;
    free(opener);
    free(closer);
    return count > pairs;
}

/* Returns the origins in whose text the token's spelling stays text. */
static char choose_guard(const gl_chat *chat, gl_text token, bool special) {
    bool is_tag = looks_like_tag(token);
    bool parts_turns = (special || is_tag) && is_between_turns(&chat->samples, token);
    bool controls = special;
    const char *name;
    json_t *text;
    json_object_foreach(chat->special_tokens, name, text) {
        parts_turns |= is_same(text_of(text), token);
    }
    json_object_foreach(chat->templates, name, text) {
        controls |= is_tag && contains(text_of(text), token);
    }
    for (size_t i = 0; i < json_array_size(chat->control_tokens); i++)
        controls |= is_same(text_of(json_array_get(chat->control_tokens, i)), token);
    if (parts_turns || (special && !chat->has_whole_sample))
        return GL_FROM_USER | GL_FROM_ASSISTANT;
    return controls ? GL_FROM_USER : 0;
}

static void add_guards(gl_chat *chat, const gl_tokenizer *tokenizer) {
    const gl_added_token_info *tokens;
    size_t count = gl_tokenizer_added_tokens(tokenizer, &tokens);
    for (size_t i = 0; i < count; i++)
        chat->guards.count = GL_MAX(chat->guards.count, (size_t)tokens[i].id + 1);
    chat->guards.origins = gl_alloc(chat->guards.count, 1);
    for (size_t i = 0; i < count; i++) {
        char *guard = &chat->guards.origins[tokens[i].id];
        *guard = (char)(*guard | choose_guard(chat, tokens[i].text, tokens[i].special));
        if (tokens[i].special && gl_reply_syntax_has_tag(chat->syntax, tokens[i].text))
            gl_int_list_add(&chat->markers, tokens[i].id);
    }
}

gl_chat *gl_chat_load(const char *folder, const gl_tokenizer *tokenizer) {
    if (!tokenizer)
        return NULL;
    gl_chat *chat = gl_alloc(1, sizeof *chat);
    *chat = (gl_chat){.special_tokens = json_object(),
                      .unknown_tokens = json_array(),
                      .templates = json_object()};
    json_t *config = json_object();
    if (read_files(chat, folder, config, &chat->plain.fault) == GL_OK)
        render_samples(chat);
    add_guards(chat, tokenizer);
    json_t *described = json_pack("{sO sO sO}", "templates", chat->templates, "special_tokens",
                                  chat->special_tokens, "unknown_tokens", chat->unknown_tokens);
    chat->config = json_dumps(described, 0);
    json_decref(described);
    json_decref(config);
    return chat;
}

void gl_chat_destroy(gl_chat *chat) {
    if (!chat)
        return;
    gl_template_destroy(chat->plain.parsed);
    gl_template_destroy(chat->for_tools.parsed);
    free(chat->markers.items);
    json_decref(chat->special_tokens);
    json_decref(chat->unknown_tokens);
    json_decref(chat->templates);
    json_decref(chat->control_tokens);
    gl_traced_text_clear(&chat->samples);
    free(chat->guards.origins);
    free(chat->config);
    free(chat);
}

const char *gl_chat_config(const gl_chat *chat) {
    return chat->config;
}

gl_token_guards gl_chat_token_guards(const gl_chat *chat) {
    return chat ? chat->guards : (gl_token_guards){0};
}

gl_reply_syntax gl_chat_reply_syntax(const gl_chat *chat) {
    return chat->syntax;
}

gl_int_list gl_chat_markers(const gl_chat *chat) {
    return chat ? chat->markers : (gl_int_list){0};
}

static gl_status add_kwargs(ProtobufCBinaryData text, json_t *variables, gl_error *err) {
    /* apply_chat_template would act on these itself. */
    static const char *const reserved[][2] = {
        {"messages", "give the field messages"},
        {"tools", "give the field tools"},
        {"chat_template", "render the template with the Python client"}};
    if (text.len == 0)
        return GL_OK;
    json_t *kwargs = text.len > MAX_KWARGS_BYTES
                         ? NULL
                         : json_loadb((const char *)text.data, text.len, JSON_ALLOW_NUL, NULL);
    if (json_object_update_new(variables, kwargs) != 0)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "chat_template_kwargs must be a JSON object of up to %d bytes",
                       MAX_KWARGS_BYTES);
    for (size_t i = 0; i < GL_COUNT(reserved); i++)
        if (gl_json_field(variables, reserved[i][0]))
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "chat_template_kwargs has %s, which the server does not take; %s",
                           reserved[i][0], reserved[i][1]);
    return GL_OK;
}

/* A request may set bos_token and its like. It means real tokens by that, so those variables count
 * as the template's own. */
static void adopt_special_tokens(const gl_chat *chat, json_t *given, json_t *own) {
    const char *name;
    json_t *value, *next;
    json_object_foreach_safe(given, next, name, value) {
        bool is_token = json_object_get(chat->special_tokens, name);
        for (size_t i = 0; i < GL_COUNT(gl_standard_tokens); i++)
            is_token |= strcmp(name, gl_standard_tokens[i]) == 0;
        if (is_token) {
            json_object_set(own, name, value);
            json_object_del(given, name);
        }
    }
}

static gl_text text_of_field(ProtobufCBinaryData field) {
    return (gl_text){(const char *)field.data, field.len};
}

static void set_text(json_t *object, const char *key, gl_text text) {
    if (text.size > 0)
        json_object_set_new(object, key, json_stringn(text.bytes, text.size));
}

/* Templates take a call's arguments as an object, as they do in transformers and in vLLM. */
static gl_status add_calls(const gl_api_message *message, size_t index, json_t *fields,
                           gl_error *err) {
    json_t *calls = json_array();
    json_object_set_new(fields, "tool_calls", calls);
    for (size_t i = 0; i < message->n_tool_calls; i++) {
        const gl_api_function_call *function = message->tool_calls[i]->function;
        gl_text text = text_of_field(function->arguments);
        json_t *arguments =
            text.size ? json_loadb(text.bytes, text.size, JSON_ALLOW_NUL, NULL) : json_object();
        json_t *call = json_object();
        set_text(call, "id", text_of_field(message->tool_calls[i]->id));
        json_object_update_new(call, json_pack("{ss s{ss so?}}", "type", "function", "function",
                                               "name", function->name, "arguments", arguments));
        json_array_append_new(calls, call);
        if (!json_is_object(arguments))
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "messages[%zu].tool_calls[%zu].function.arguments must be a JSON object",
                           index, i);
    }
    return GL_OK;
}

static gl_status list_messages(const gl_api_request *request, gl_template_message *list,
                               gl_error *err) {
    for (size_t i = 0; i < request->n_messages; i++) {
        const gl_api_message *message = request->messages[i];
        gl_text role = text_of_field(message->role);
        list[i] = (gl_template_message){role, text_of_field(message->content), GL_FROM_ASSISTANT,
                                        json_object()};
        if (is_same(role, gl_text_of_string("developer"))) /* OpenAI's newer name for it */
            list[i].role = gl_text_of_string("system");
        else if (is_same(role, gl_text_of_string("user")))
            list[i].origin = GL_FROM_USER;
        else if (is_same(role, gl_text_of_string("tool")))
            list[i].origin = GL_FROM_TOOL_RESULT;
        set_text(list[i].more, "reasoning_content", text_of_field(message->reasoning_content));
        set_text(list[i].more, "tool_call_id", text_of_field(message->tool_call_id));
        set_text(list[i].more, "name", gl_text_of_string(message->name));
        if (message->n_tool_calls > 0)
            GL_TRY(add_calls(message, i, list[i].more, err));
    }
    return GL_OK;
}

size_t gl_chat_work_limit(size_t context) {
    return GL_MIN(LEAST_WORK + context * WORK_PER_TOKEN, (size_t)GL_MAX_TEMPLATE_WORK);
}

/* Renders with a mark after the last message, and cuts the prompt there. If the template has
 * trimmed the space after the mark, it would have trimmed the message too. */
static gl_status render_unfinished(const gl_template *template, const gl_template_input *input,
                                   gl_template_message *last, gl_traced_text *prompt,
                                   gl_error *err) {
    if (json_is_true(json_object_get(input->given, "add_generation_prompt")))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "give continue_final_message or add_generation_prompt, but not both");
    json_object_set_new(input->own, "add_generation_prompt", json_false());
    gl_text_buffer marked = {0};
    gl_text_append(&marked, last->content);
    gl_text_append(&marked, gl_text_of_string(END_MARK " "));
    gl_text content = last->content;
    last->content = gl_text_of(&marked);
    gl_status status = gl_template_render(template, input, prompt, err);
    last->content = content;
    free(marked.bytes);
    GL_TRY(status);
    gl_text text = gl_text_of(&prompt->text), mark = gl_text_of_string(END_MARK);
    size_t end = text.size;
    for (size_t at = 0; (at = find(text, at, mark)) < text.size; at += mark.size)
        end = at;
    if (end == text.size)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "continue_final_message is set, but the chat template drops that message");
    if (text.bytes[end + mark.size] != ' ')
        end = gl_text_strip(gl_text_slice(text, 0, end), NULL, false, true).size;
    prompt->text.bytes[prompt->text.size = end] = '\0';
    prompt->origins.size = GL_MIN(prompt->origins.size, end);
    return GL_OK;
}

static bool has_origin(const gl_traced_text *prompt, char origin) {
    return contains(gl_text_of(&prompt->origins), (gl_text){&origin, 1});
}

/* A template passes over what it does not know, and the model would answer without it. */
static gl_status check_nothing_lost(const gl_chat *chat, const chat_template *template,
                                    const gl_template_input *input, bool may_call,
                                    const gl_traced_text *prompt, gl_error *err) {
    if (may_call && !has_origin(prompt, GL_FROM_TOOLS))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "the chat template in %s drops tools, so the model would not see them; use "
                       "a template that renders tools, or tool_choice \"none\"",
                       template->file);
    if (may_call && !chat->syntax.calls)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "the chat template in %s shows none of the formats of tool calls that the "
                       "server knows: LongCat's, Qwen's, Llama's and Hermes's",
                       template->file);
    bool has_results = false;
    for (size_t i = 0; i < input->message_count; i++)
        has_results |= input->messages[i].origin == GL_FROM_TOOL_RESULT &&
                       gl_text_strip(input->messages[i].content, NULL, true, true).size > 0;
    if (has_results && !has_origin(prompt, GL_FROM_TOOL_RESULT))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "the chat template in %s drops messages of the role \"tool\"",
                       template->file);
    return GL_OK;
}

gl_status gl_chat_render(const gl_chat *chat, const gl_api_request *request, gl_chat_tools tools,
                         size_t context, gl_traced_text *prompt, gl_error *err) {
    *prompt = (gl_traced_text){0};
    const chat_template *template = tools.list && json_object_get(chat->templates, "tool_use")
                                        ? &chat->for_tools
                                        : &chat->plain;
    if (!template->parsed) {
        *err = template->fault;
        return err->status;
    }
    size_t count = request->n_messages;
    gl_template_message *messages = gl_alloc(count, sizeof *messages);
    gl_template_input input = {
        own_variables(chat, true),   json_object(), messages, count, chat->unknown_tokens,
        gl_chat_work_limit(context), tools.list};
    gl_status status = list_messages(request, messages, err);
    if (status == GL_OK)
        status = add_kwargs(request->chat_template_kwargs, input.given, err);
    if (status == GL_OK) {
        adopt_special_tokens(chat, input.given, input.own);
        status =
            json_is_true(json_object_get(input.given, "continue_final_message"))
                ? render_unfinished(template->parsed, &input, &messages[count - 1], prompt, err)
                : gl_template_render(template->parsed, &input, prompt, err);
    }
    if (status == GL_OK)
        status = check_nothing_lost(chat, template, &input, tools.may_call, prompt, err);
    json_decref(input.own);
    json_decref(input.given);
    for (size_t i = 0; i < count; i++)
        json_decref(messages[i].more);
    free(messages);
    return status;
}
