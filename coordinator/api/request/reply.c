#include "coordinator/api/request/reply.h"

#include "base/digest.h"
#include "coordinator/api/request/structured.h"
#include "coordinator/api/request/tool_format.h"
#include "coordinator/text/chat_template.h"
#include "coordinator/text/reply/parser.h"

/* The ids of calls must come out the same when a request is run again. They differ between the
 * turns of a conversation, whose prompts differ, and between choices, whose seeds do. */
static uint64_t seed_of_ids(const gl_api_request *request, const gl_request *checked) {
    uint64_t digest = gl_digest_number(0, request->seed_set_case ? (uint64_t)request->seed : 0);
    return gl_digest_bytes(digest, checked->prompt, checked->prompt_length * sizeof(int32_t));
}

static gl_status take_parser(const gl_chat *chat, const gl_api_request *request,
                             const gl_reply_plan *plan, bool has_format, gl_request *out,
                             gl_error *err) {
    const gl_tools *tools = &plan->tools;
    bool must_separate = tools->callable || has_format;
    bool separates = request->separate_reasoning_set_case ? request->separate_reasoning
                                                          : must_separate || tools->list;
    if (request->separate_reasoning_set_case && separates && request->n_messages == 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "separate_reasoning needs messages");
    if (!separates && must_separate && plan->thinking != GL_THINKING_NONE)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "separate_reasoning cannot be false with tools or structured output");
    if (tools->callable || (separates && plan->thinking != GL_THINKING_NONE))
        out->reply = gl_reply_parser_create((gl_reply_options){
            gl_chat_reply_syntax(chat), plan->thinking, json_incref(tools->callable),
            tools->is_single ? 1 : UINT32_MAX, tools->callable ? seed_of_ids(request, out) : 0});
    if (out->reply || has_format)
        out->shown_tokens = gl_chat_markers(chat);
    return GL_OK;
}

gl_status gl_reply_take(const gl_request_rules *rules, const gl_api_request *request,
                        const gl_reply_plan *plan, gl_request *out, gl_error *err) {
    const gl_chat *chat = rules->engine->chat;
    const char *field = request->structured_outputs.len ? "structured_outputs" : "response_format";
    json_t *format;
    GL_TRY(gl_structured_read(request, &format, err));
    gl_status status = GL_OK;
    if (plan->tools.callable) {
        field = !format || plan->tools.is_required ? "tools" : "tools or the output's format";
        status = gl_tool_format_add(&plan->tools, gl_chat_reply_syntax(chat).calls, &format, err);
    }
    if (status == GL_OK)
        status = take_parser(chat, request, plan, format, out, err);
    if (status != GL_OK) {
        json_decref(format);
        return status;
    }
    if (format && plan->thinking != GL_THINKING_NONE) {
        const gl_tags *tags = gl_chat_reply_syntax(chat).thoughts;
        format = gl_format_after_thinking(format, tags->open, tags->close,
                                          plan->thinking == GL_THINKING_OPEN);
    }
    return gl_structured_take(rules, request, field, format, out, err);
}
