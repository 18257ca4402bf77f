/* A response is a list of items: thoughts, messages and function calls. One item is open at a time,
 * and it closes when something of another kind arrives. A whole response is a stream of one update
 * whose events are thrown away, so the two differ only in the place of text that follows a call. */
#include "coordinator/api/openai/responses_output.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/memory.h"
#include "coordinator/api/json_text.h"

/* How the two kinds of item that hold text are spelled. */
typedef struct {
    const char *prefix, *item, *part, *delta, *done, *event_end;
} text_kind;

static const text_kind thoughts = {"rs",
                                   "\"type\": \"reasoning\", \"summary\": []",
                                   "\"type\": \"reasoning_text\"",
                                   "response.reasoning_text.delta",
                                   "response.reasoning_text.done",
                                   ""};
static const text_kind message_text = {"msg",
                                       "\"type\": \"message\", \"role\": \"assistant\"",
                                       "\"type\": \"output_text\", \"annotations\": []",
                                       "response.output_text.delta",
                                       "response.output_text.done",
                                       ", \"logprobs\": []"};

struct gl_responses_stream {
    const gl_openai_request *request;
    const char *model;
    uint64_t number;
    long long created;
    gl_text_buffer *out; /* for the events of the current call */
    uint32_t events;
    gl_text_buffer items; /* those that have closed, as JSON */
    uint32_t item_count;
    const text_kind *open; /* NULL if no item is open */
    gl_text_buffer text;   /* of the open item */
    char id[48];           /* of the latest item */
};

static void begin_event(gl_responses_stream *s, const char *type) {
    gl_put_format(s->out, "event: %s\ndata: {\"type\": \"%s\", \"sequence_number\": %u", type, type,
                  s->events++);
}

static void end_event(const gl_responses_stream *s) {
    gl_put(s->out, "}\n\n");
}

/* Begins an event about the open item, as far as the value of its member `name`. */
static void begin_item_event(gl_responses_stream *s, const char *type, const char *name) {
    begin_event(s, type);
    gl_put_format(s->out, ", \"item_id\": \"%s\", \"output_index\": %u%s, \"%s\": ", s->id,
                  s->item_count, s->open ? ", \"content_index\": 0" : "", name);
}

/* Leaves the object open, for its error or its usage. */
static void begin_response(const gl_responses_stream *s, gl_text_buffer *out, const char *status) {
    gl_put_format(out,
                  "{\"id\": \"resp_%" PRIu64 "\", \"object\": \"response\", \"created_at\": %lld, "
                  "\"status\": \"%s\", \"model\": ",
                  s->number, s->created, status);
    gl_put_string(out, gl_text_of_string(s->model));
    gl_put(out, ", ");
    gl_put_value(out, s->request->settings);
    gl_put(out, ", \"output\": [");
    gl_text_append(out, gl_text_of(&s->items));
    gl_put(out, "]");
}

static void begin_response_event(gl_responses_stream *s, const char *type) {
    begin_event(s, type);
    gl_put(s->out, ", \"response\": ");
}

static void begin_stream(gl_responses_stream *s, gl_text_buffer *out) {
    s->out = out;
    while (s->events < 2) {
        begin_response_event(s, s->events ? "response.in_progress" : "response.created");
        begin_response(s, out, "in_progress");
        gl_put(out, ", \"error\": null, \"incomplete_details\": null, \"usage\": null}");
        end_event(s);
    }
}

/* Begins the event that adds an item, as far as the item's id and status. */
static void begin_added_item(gl_responses_stream *s, const char *prefix) {
    snprintf(s->id, sizeof s->id, "%s_%" PRIu64 "_%u", prefix, s->number, s->item_count);
    begin_event(s, "response.output_item.added");
    gl_put_format(
        s->out, ", \"output_index\": %u, \"item\": {\"id\": \"%s\", \"status\": \"in_progress\", ",
        s->item_count, s->id);
}

/* Begins the open item in the list, and returns where it starts. */
static size_t begin_done_item(gl_responses_stream *s, const char *status) {
    gl_put_separator(&s->items, s->item_count);
    size_t start = s->items.size;
    gl_put_format(&s->items, "{\"id\": \"%s\", \"status\": \"%s\", ", s->id, status);
    return start;
}

static void end_done_item(gl_responses_stream *s, size_t start) {
    gl_put(&s->items, "}");
    begin_event(s, "response.output_item.done");
    gl_put_format(s->out, ", \"output_index\": %u, \"item\": ", s->item_count++);
    gl_text_append(s->out, gl_text_slice(gl_text_of(&s->items), start, s->items.size));
    end_event(s);
}

static void put_part(const gl_responses_stream *s, gl_text_buffer *out) {
    gl_put_format(out, "{%s, \"text\": ", s->open->part);
    gl_put_string(out, gl_text_of(&s->text));
    gl_put(out, "}");
}

static void put_part_event(gl_responses_stream *s, const char *type) {
    begin_item_event(s, type, "part");
    put_part(s, s->out);
    end_event(s);
}

static void put_text_event(gl_responses_stream *s, const char *type, const char *name,
                           gl_text text) {
    begin_item_event(s, type, name);
    gl_put_string(s->out, text);
    gl_put(s->out, s->open ? s->open->event_end : "");
    end_event(s);
}

static void close_text(gl_responses_stream *s, const char *status) {
    if (!s->open)
        return;
    put_text_event(s, s->open->done, "text", gl_text_of(&s->text));
    put_part_event(s, "response.content_part.done");
    size_t start = begin_done_item(s, status);
    gl_put_format(&s->items, "%s, \"content\": [", s->open->item);
    put_part(s, &s->items);
    gl_put(&s->items, "]");
    end_done_item(s, start);
    s->open = NULL;
    s->text.size = 0;
}

static void open_text(gl_responses_stream *s, const text_kind *kind) {
    close_text(s, "completed");
    s->open = kind;
    begin_added_item(s, kind->prefix);
    gl_put_format(s->out, "%s, \"content\": []}", kind->item);
    end_event(s);
    put_part_event(s, "response.content_part.added");
}

static void add_text(gl_responses_stream *s, const text_kind *kind, ProtobufCBinaryData text) {
    if (text.len == 0)
        return;
    if (s->open != kind)
        open_text(s, kind);
    gl_text_append(&s->text, gl_text_of_field(text));
    put_text_event(s, kind->delta, "delta", gl_text_of_field(text));
}

static void put_call(gl_text_buffer *out, const gl_api_tool_call *call, gl_text arguments) {
    gl_put(out, "\"type\": \"function_call\", \"call_id\": ");
    gl_put_string(out, gl_text_of_field(call->id));
    gl_put(out, ", \"name\": ");
    gl_put_string(out, gl_text_of_string(call->function->name));
    gl_put(out, ", \"arguments\": ");
    gl_put_string(out, arguments);
}

static void add_call(gl_responses_stream *s, const gl_api_tool_call *call) {
    gl_text arguments = gl_text_of_field(call->function->arguments);
    close_text(s, "completed");
    begin_added_item(s, "fc");
    put_call(s->out, call, (gl_text){0});
    gl_put(s->out, "}");
    end_event(s);
    put_text_event(s, "response.function_call_arguments.delta", "delta", arguments);
    put_text_event(s, "response.function_call_arguments.done", "arguments", arguments);
    size_t start = begin_done_item(s, "completed");
    put_call(&s->items, call, arguments);
    end_done_item(s, start);
}

static bool is_cut(const gl_api_update *update) {
    return strcmp(update->finish_reason, "length") == 0;
}

static void add_items(gl_responses_stream *s, const gl_api_update *update) {
    if (s->request->includes_reasoning)
        add_text(s, &thoughts, update->reasoning_content);
    add_text(s, &message_text, update->text);
    for (size_t i = 0; i < update->n_tool_calls; i++)
        add_call(s, update->tool_calls[i]);
    if (!update->usage)
        return;
    if (!s->open && s->item_count == 0)
        open_text(s, &message_text);
    close_text(s, is_cut(update) ? "incomplete" : "completed");
}

static void put_ended_response(const gl_responses_stream *s, gl_text_buffer *out,
                               const gl_api_update *last) {
    const Gramline__V1__Usage *usage = last->usage;
    begin_response(s, out, is_cut(last) ? "incomplete" : "completed");
    gl_put_format(out, ", \"error\": null, \"incomplete_details\": %s",
                  is_cut(last) ? "{\"reason\": \"max_output_tokens\"}" : "null");
    gl_put_format(out,
                  ", \"usage\": {\"input_tokens\": %u, \"input_tokens_details\": "
                  "{\"cached_tokens\": %u, \"cache_write_tokens\": 0}",
                  usage->prompt_tokens, usage->cached_tokens);
    gl_put_format(out,
                  ", \"output_tokens\": %u, \"output_tokens_details\": {\"reasoning_tokens\": %u}, "
                  "\"total_tokens\": %u}}",
                  usage->completion_tokens, usage->reasoning_tokens,
                  usage->prompt_tokens + usage->completion_tokens);
}

gl_responses_stream *gl_responses_stream_create(const gl_openai_request *request, const char *model,
                                                uint64_t number) {
    gl_responses_stream *s = gl_alloc(1, sizeof *s);
    *s = (gl_responses_stream){request, model, number, .created = (long long)time(NULL)};
    return s;
}

void gl_responses_stream_add(gl_responses_stream *stream, const gl_api_update *update,
                             gl_text_buffer *out) {
    begin_stream(stream, out);
    add_items(stream, update);
    if (!update->usage)
        return;
    begin_response_event(stream, is_cut(update) ? "response.incomplete" : "response.completed");
    put_ended_response(stream, out, update);
    end_event(stream);
}

void gl_responses_stream_fail(gl_responses_stream *stream, int http_status, const char *message,
                              gl_text_buffer *out) {
    begin_stream(stream, out);
    close_text(stream, "incomplete");
    begin_response_event(stream, "response.failed");
    begin_response(stream, out, "failed");
    gl_put_format(out, ", \"error\": {\"code\": \"%s\", \"message\": ",
                  http_status == 429   ? "rate_limit_exceeded"
                  : http_status == 400 ? "invalid_prompt"
                                       : "server_error");
    gl_put_string(out, gl_text_of_string(message));
    gl_put(out, "}, \"incomplete_details\": null, \"usage\": null}");
    end_event(stream);
}

void gl_responses_stream_destroy(gl_responses_stream *stream) {
    if (!stream)
        return;
    free(stream->items.bytes);
    free(stream->text.bytes);
    free(stream);
}

void gl_responses_put_whole(gl_text_buffer *out, const gl_openai_request *request,
                            const char *model, uint64_t number, const gl_api_update *answer) {
    gl_text_buffer events = {0};
    gl_responses_stream *s = gl_responses_stream_create(request, model, number);
    s->out = &events;
    add_items(s, answer);
    put_ended_response(s, out, answer);
    gl_responses_stream_destroy(s);
    free(events.bytes);
}
