/* chat_template.h: a checkpoint's chat template, which turns a conversation into a prompt. */
#ifndef GL_COORDINATOR_TEXT_CHAT_TEMPLATE_H
#define GL_COORDINATOR_TEXT_CHAT_TEMPLATE_H
#include <jansson.h>
#include <stdbool.h>

#include "base/status.h"
#include "base/text.h"
#include "coordinator/text/reply/syntax.h"
#include "coordinator/text/tokenizer/tokenizer.h"
#include "proto/inference.h"

/* Threads: it never changes once loaded, so any number of threads may use it at once. */
typedef struct gl_chat gl_chat;

/* Reads the files that transformers reads. It cannot fail, since a model is of use without chat:
 * a template that is missing, damaged or not understood fails each rendering, with the cause.
 * It returns NULL if `tokenizer` is NULL, since such a model takes no text. */
gl_chat *gl_chat_load(const char *folder, const gl_tokenizer *tokenizer);
/* Accepts NULL. */
void gl_chat_destroy(gl_chat *chat);

/* Zero for a request without tools. */
typedef struct {
    json_t *list;  /* in OpenAI's form */
    bool may_call; /* so a template that drops them, or has an unknown syntax, fails the request */
} gl_chat_tools;

/* Gives what apply_chat_template does with add_generation_prompt, and who wrote each byte. The
 * request's fields must have been checked. The caller clears *prompt, after a failure too. */
gl_status gl_chat_render(const gl_chat *chat, const gl_api_request *request, gl_chat_tools tools,
                         size_t context, gl_traced_text *prompt, gl_error *err);
/* The bytes that a rendering may take for a context of that many tokens. */
size_t gl_chat_work_limit(size_t context);
/* The guards with which to encode a rendering. A token that parts turns stays text in every
 * message. Other control tokens, such as <think>, remain tokens in assistant and system turns.
 * NULL has no guards. */
gl_token_guards gl_chat_token_guards(const gl_chat *chat);
/* How the model marks its thoughts and its tool calls. */
gl_reply_syntax gl_chat_reply_syntax(const gl_chat *chat);
/* The special tokens among those marks, which the chat owns. NULL has none. */
gl_int_list gl_chat_markers(const gl_chat *chat);
/* The JSON of ModelInfo.chat_config, from which a client can render the template itself. */
const char *gl_chat_config(const gl_chat *chat);

#endif
