/* chat.c: holds a conversation in the terminal, with a server or with a model that it loads. */
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "coordinator/api/call.h"
#include "coordinator/api/json_text.h"
#include "coordinator/api/request/fields.h"
#include "coordinator/api/request/json.h"
#include "coordinator/text/plain_text.h"
#include "launch/batch/target.h"
#include "launch/cli/connection.h"
#include "launch/commands/commands.h"
#include "launch/job/job.h"
#include "launch/job/signals.h"

/* Each of these flags sets the field of a request that has its name. */
static const gl_option FIELD_OPTIONS[] = {
    {"--max-tokens", "N", .help = "the longest answer (default: all the room that is left)"},
    {"--temperature", "X", .help = "0 is greedy (default: the model's, as for the next six)"},
    {"--top-p", "X", .help = "sample from the likeliest tokens that add up to this"},
    {"--top-k", "N", .help = "sample from this many tokens"},
    {"--min-p", "X", .help = "drop tokens under this share of the best one's probability"},
    {"--repetition-penalty", "X", .help = "above 1, discourage tokens of the whole conversation"},
    {"--presence-penalty", "X", .help = "above 0, discourage tokens that the answer has"},
    {"--frequency-penalty", "X", .help = "the same, for each time that it has them"},
    {"--seed", "N", .help = "make the sampling repeatable"},
    {"--chat-template-kwargs", "JSON", .help = "variables for the chat template"},
};
/* A signal may reach any thread, so waits look for one this often. */
enum { SIGNAL_CHECK_MS = 25 };

typedef struct {
    json_t *request; /* the flags' fields, and the conversation as `messages` */
    size_t opening;  /* the messages that /clear keeps */
    gl_batch_target target;
} chat;

typedef struct {
    const gl_batch_target *target;
    void *_Atomic stream;
    atomic_bool ended;
    gl_text_buffer text;
    enum { NOTHING, REASONING, TEXT } showing;
    bool finished, was_cut;
    uint32_t tokens; /* of the conversation and the answer together */
} answer;

static atomic_bool interrupted, terminated;

static void on_signal(int number) {
    interrupted = true;
    if (number != SIGINT)
        terminated = true;
}

static bool must_end(void) {
    return terminated || gl_signals_caught();
}

/* ---- An answer. */

static void *stop_when_interrupted(void *context) {
    answer *now = context;
    for (; !now->ended; gl_sleep(SIGNAL_CHECK_MS / 1e3))
        if (interrupted && now->target->client)
            gl_rpc_client_cancel_calls(now->target->client);
        else if (interrupted && now->stream)
            gl_call_interrupt(now->stream);
    return NULL;
}

static void end_part(answer *now) {
    if (now->showing == REASONING)
        fputs(isatty(STDERR_FILENO) ? "\n[end of thinking]\033[0m\n" : "\n[end of thinking]\n",
              stderr);
    if (now->showing == TEXT)
        putchar('\n');
    fflush(stdout);
    now->showing = NOTHING;
}

/* Reasoning goes to standard error, so that standard output has only the answers. Even a pipe gets
 * no escape sequence, since it may lead to a terminal. */
static void show(answer *now, gl_text piece, bool is_reasoning) {
    if (piece.size == 0)
        return;
    if (now->showing != (is_reasoning ? REASONING : TEXT)) {
        end_part(now);
        if (is_reasoning)
            fputs(isatty(STDERR_FILENO) ? "\033[2m[thinking]\n" : "[thinking]\n", stderr);
    }
    now->showing = is_reasoning ? REASONING : TEXT;
    gl_text_buffer plain = {0};
    gl_put_plain(&plain, piece, "\n\t");
    fwrite(plain.bytes, 1, plain.size, is_reasoning ? stderr : stdout);
    fflush(stdout);
    free(plain.bytes);
}

static gl_status take_updates(answer *now, const gl_api_response *response, gl_error *err) {
    for (size_t i = 0; i < response->n_updates; i++) {
        const gl_api_update *update = response->updates[i];
        show(now, gl_text_of_field(update->reasoning_content), true);
        show(now, gl_text_of_field(update->text), false);
        if (update->text.len > 0)
            gl_text_append(&now->text, gl_text_of_field(update->text));
        if (update->error)
            return gl_fail(err, gl_status_named(update->error->code), "%s", update->error->message);
        if (update->usage) {
            now->finished = true;
            now->was_cut = strcmp(update->finish_reason, "length") == 0;
            now->tokens = update->usage->prompt_tokens + update->usage->completion_tokens;
        }
    }
    return GL_OK;
}

static gl_status stream_answer(answer *now, gl_api_request *request, gl_error *err) {
    const gl_batch_target *target = now->target;
    gl_api_batch batch = GRAMLINE__V1__GENERATE_REQUEST__INIT;
    batch.n_requests = 1;
    batch.requests = &request;
    pthread_t watcher;
    if (pthread_create(&watcher, NULL, stop_when_interrupted, now) != 0)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED, "the system has no thread left");
    now->stream = target->start(target, &batch);
    gl_status status = GL_OK;
    for (gl_api_response *response;
         status == GL_OK && !interrupted && (response = target->read(now->stream));) {
        status = take_updates(now, response, err);
        gl_message_free(response);
    }
    now->ended = true;
    pthread_join(watcher, NULL);
    end_part(now);
    gl_error later; /* The first fault is the one to report. */
    gl_status call_status = target->finish(now->stream, status == GL_OK ? err : &later);
    return status == GL_OK ? call_status : status;
}

/* ---- The conversation. */

static json_t *messages_of(const chat *self) {
    return json_object_get(self->request, "messages");
}

static gl_status add_message(chat *self, const char *role, gl_text text, gl_error *err) {
    json_t *message =
        json_pack("{ss ss%}", "role", role, "content", text.size ? text.bytes : "", text.size);
    return json_array_append_new(messages_of(self), message) == 0
               ? GL_OK
               : gl_fail(err, GL_INVALID_ARGUMENT, "the %s's text is not UTF-8", role);
}

static void forget_after(chat *self, size_t count) {
    while (json_array_size(messages_of(self)) > count)
        json_array_remove(messages_of(self), count);
}

/* A stopped answer stays in the conversation as far as it was shown. A turn that fails, or is
 * stopped before any text, is forgotten. Returns whether all went well. */
static bool take_turn(chat *self, gl_text said) {
    size_t earlier = json_array_size(messages_of(self));
    answer now = {.target = &self->target};
    gl_api_request *request = NULL;
    gl_error err;
    gl_status status = add_message(self, "user", said, &err);
    if (status == GL_OK)
        status = gl_request_from_json(self->request, &request, &err);
    if (status == GL_OK)
        status = stream_answer(&now, request, &err);
    bool stopped = interrupted && !now.finished;
    if (!(now.finished || (stopped && now.text.size > 0)) ||
        add_message(self, "assistant", gl_text_of(&now.text), &err) != GL_OK)
        forget_after(self, earlier);

    if (stopped)
        gl_log("stopped");
    else if (!now.finished && status != GL_OK)
        gl_log("%s%s", err.message,
               status == GL_INVALID_ARGUMENT && earlier > self->opening
                   ? "; /clear starts a new conversation"
                   : "");
    else if (now.was_cut && now.tokens >= self->target.model->max_context)
        gl_log("the context of %u tokens is full; /clear starts a new conversation", now.tokens);
    else if (now.was_cut)
        gl_log("the answer was cut at --max-tokens");
    gl_message_free(request);
    free(now.text.bytes);
    return stopped || now.finished;
}

/* Reads the user's next message, whose lines but the last end in a backslash. Ctrl-C drops it.
 * Returns false at the end of the input. */
static bool read_message(gl_text_buffer *message) {
    char *line = NULL;
    size_t capacity = 0;
    bool is_whole = false, prompts = isatty(STDIN_FILENO);
    message->size = 0;
    while (!is_whole && !must_end()) {
        interrupted = false;
        if (prompts)
            fputs(message->size ? ". " : "> ", stderr);
        struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
        while (!interrupted && !must_end() && poll(&input, 1, SIGNAL_CHECK_MS) <= 0)
            continue;
        ssize_t size = interrupted || must_end() ? 0 : getline(&line, &capacity, stdin);
        if (size <= 0) {
            if (prompts)
                fputc('\n', stderr);
            if (size < 0)
                break;
            message->size = 0;
            continue;
        }
        while (size > 0 && (line[size - 1] == '\n' || line[size - 1] == '\r'))
            size--;
        is_whole = size == 0 || line[size - 1] != '\\';
        if (!is_whole)
            line[size - 1] = '\n';
        gl_text_append(message, (gl_text){line, (size_t)size});
    }
    free(line);
    return !must_end() && (is_whole || message->size > 0);
}

static int converse(chat *self) {
    if (self->target.model->max_audio_seconds > 0) {
        gl_log("%s is a speech model; see 'gramline transcribe'", self->target.model->name);
        return GL_EXIT_USAGE;
    }
    /* Without a person at the keyboard, Ctrl-C keeps its usual meaning. */
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    if (isatty(STDIN_FILENO)) {
        sigaction(SIGINT, &action, NULL);
        sigaction(SIGTERM, &action, NULL);
        sigaction(SIGHUP, &action, NULL);
        gl_log("talking to %s; Ctrl-C stops an answer, /clear starts anew, and Ctrl-D ends",
               self->target.model->name);
    }
    setvbuf(stdin, NULL, _IONBF, 0); /* poll cannot see into a buffer. */
    bool failed = false;
    gl_text_buffer said = {0};
    while (!ferror(stdout) && read_message(&said))
        if (said.size > 0 && strcmp(said.bytes, "/clear") == 0)
            forget_after(self, self->opening);
        else if (said.size > 0)
            failed |= !take_turn(self, gl_text_of(&said));
    free(said.bytes);
    return failed ? GL_EXIT_FAILED : GL_EXIT_OK;
}

/* ---- The command. */

static int chat_here(gl_launch *launch, void *context) {
    chat *self = context;
    gl_error err;
    if (gl_launch_start(launch, &err) != GL_OK)
        return gl_failed_to_start(&err);
    self->target = gl_target_of_engine(gl_launch_engine(launch), gl_launch_defaults(launch));
    return converse(self);
}

static int chat_with_server(chat *self, const gl_rpc_connection *server) {
    gl_rpc_client *client = NULL;
    gl_error err;
    bool connected = gl_rpc_client_connect(server, &client, &err) == GL_OK &&
                     gl_target_of_server(client, &self->target, &err) == GL_OK;
    int status = connected ? converse(self) : gl_failed_to_start(&err);
    gl_rpc_client_destroy(client);
    return status;
}

/* The API layer judges the values, here and so before any model loads. */
static gl_status set_fields(chat *self, const char *const *values, const char *adapter,
                            const char *system, gl_error *err) {
    for (size_t i = 0; i < GL_COUNT(FIELD_OPTIONS); i++) {
        if (!values[i])
            continue;
        char *field = gl_format("%s", FIELD_OPTIONS[i].name + strlen("--"));
        for (char *dash; (dash = strchr(field, '-'));)
            *dash = '_';
        json_t *value = json_loads(values[i], JSON_DECODE_ANY, NULL);
        json_object_set_new(self->request, field, value ? value : json_string_nocheck(values[i]));
        free(field);
    }
    if (adapter)
        json_object_set_new(self->request, "adapter", json_string_nocheck(adapter));
    gl_api_request *request;
    GL_TRY(gl_request_from_json(self->request, &request, err));
    gl_status status = gl_fields_check(request, err);
    gl_message_free(request);
    GL_TRY(status);
    json_object_set_new(self->request, "messages", json_array());
    self->opening = system != NULL;
    return system ? add_message(self, "system", gl_text_of_string(system), err) : GL_OK;
}

int gl_chat_main(int argc, char **argv) {
    gl_cluster_flags cluster = {0};
    gl_rpc_connection server = {0};
    const char *system = NULL, *adapter = NULL, *values[GL_COUNT(FIELD_OPTIONS)] = {0};
    const gl_option others[] = {
        {"--system", "TEXT", "the system prompt (default: the chat template's)", .text = &system},
        {"--adapter", "NAME", "answer with this adapter of --lora", .text = &adapter},
        GL_CONNECTION_OPTIONS(server),
        GL_CLUSTER_OPTIONS(cluster),
    };
    gl_option options[GL_COUNT(FIELD_OPTIONS) + GL_COUNT(others)];
    for (size_t i = 0; i < GL_COUNT(options); i++) {
        bool is_field = i < GL_COUNT(FIELD_OPTIONS);
        options[i] = is_field ? FIELD_OPTIONS[i] : others[i - GL_COUNT(FIELD_OPTIONS)];
        options[i].optional = gl_option_is_operand(&options[i]);
        if (is_field)
            options[i].text = &values[i];
    }
    const gl_command command = {
        "Holds a conversation with a server, or with MODEL if that is given. Each line is a\n"
        "message. Ctrl-C stops an answer, /clear starts anew, and Ctrl-D ends.",
        "gramline chat --server 127.0.0.1:50051 --system 'Be brief.'\n"
        "gramline chat HuggingFaceTB/SmolLM2-135M-Instruct --temperature 0",
        options, GL_COUNT(options)};
    int status;
    if (!gl_parse_options(&command, argc, argv, &status))
        return gl_launch_decline(status);
    if (!gl_flags_are_unset(&cluster, sizeof cluster) &&
        (!cluster.model || !gl_flags_are_unset(&server, sizeof server)))
        return gl_launch_decline(
            gl_usage_error(argv[0], "give either MODEL and its options, or a server's"));

    chat self = {.request = json_pack("{sb sb}", "fill_context", true, "separate_reasoning", true)};
    gl_error err;
    if (set_fields(&self, values, adapter, system, &err) != GL_OK)
        status = gl_launch_decline(gl_failed_to_start(&err));
    else if (cluster.model)
        status = gl_launch_run(&cluster, chat_here, &self);
    else
        status = chat_with_server(&self, &server);
    gl_target_clear(&self.target);
    json_decref(self.request);
    return status;
}
