/* status.c: asks a server about its workers, queue and pages. */
#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "launch/cli/connection.h"
#include "launch/cli/exit_status.h"
#include "launch/commands/commands.h"
#include "proto/inference.h"

static json_t *message_to_json(const ProtobufCMessage *message);

/* Covers the types that a Status has. */
static json_t *item_to_json(ProtobufCType type, const void *items, size_t index) {
    switch (type) {
    case PROTOBUF_C_TYPE_FLOAT:
        return json_real(((const float *)items)[index]);
    case PROTOBUF_C_TYPE_INT32:
        return json_integer(((const int32_t *)items)[index]);
    case PROTOBUF_C_TYPE_UINT32:
        return json_integer(((const uint32_t *)items)[index]);
    case PROTOBUF_C_TYPE_UINT64:
        return json_integer((json_int_t)((const uint64_t *)items)[index]);
    case PROTOBUF_C_TYPE_STRING:
        return json_string(((char *const *)items)[index]);
    default:
        return message_to_json(((ProtobufCMessage *const *)items)[index]);
    }
}

static json_t *message_to_json(const ProtobufCMessage *message) {
    if (!message) /* an older server left it out */
        return json_null();
    json_t *object = json_object();
    for (size_t i = 0; i < message->descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &message->descriptor->fields[i];
        const void *place = (const char *)message + field->offset;
        const void *count = (const char *)message + field->quantifier_offset;
        bool is_list = field->label == PROTOBUF_C_LABEL_REPEATED;
        json_t *value = is_list ? json_array() : item_to_json(field->type, place, 0);
        for (size_t j = 0; is_list && j < *(const size_t *)count; j++)
            json_array_append_new(value, item_to_json(field->type, *(void *const *)place, j));
        json_object_set_new(object, field->name, value);
    }
    return object;
}

static void print_json(const Gramline__V1__Status *status, bool with_requests) {
    json_t *object = message_to_json(&status->base);
    if (!with_requests)
        json_object_del(object, "requests");
    json_dumpf(object, stdout, JSON_REAL_PRECISION(7));
    putchar('\n');
    json_decref(object);
}

static void print_workers(const Gramline__V1__Status *status) {
    int host_width = (int)strlen("host");
    bool split = false;
    for (size_t i = 0; i < status->n_workers; i++) {
        host_width = GL_MAX(host_width, (int)strlen(status->workers[i]->host));
        split |= status->workers[i]->tp_rank > 0;
    }
    printf(
        "rank  stage  lane%s  layers  experts  table rows  weights (MB)  %-*s      pid  device\n",
        split ? "  tp" : "", host_width, "host");
    for (size_t i = 0; i < status->n_workers; i++) {
        const Gramline__V1__Worker *w = status->workers[i];
        char layers[24] = "none";
        if (w->n_layers == 2 && w->layers[1] > w->layers[0])
            snprintf(layers, sizeof layers, "%u-%u", w->layers[0], w->layers[1] - 1);
        printf("%4u  %5u  %4u", w->rank, w->stage, w->lane);
        if (split)
            printf("  %2u", w->tp_rank);
        printf("  %6s  %7u  %10" PRIu64 "  %12.1f  %-*s  %7u  %s\n", layers, w->experts,
               w->table_rows, (double)w->bytes / 1e6, host_width, w->host, w->pid, w->device);
    }
}

static void print_requests(const Gramline__V1__Status *status) {
    printf("\n   request  state      lane   age (s)   prompt  generated\n");
    for (size_t i = 0; i < status->n_requests; i++) {
        const Gramline__V1__OpenRequest *request = status->requests[i];
        char lane[16] = "-";
        if (request->lane >= 0)
            snprintf(lane, sizeof lane, "%d", request->lane);
        printf("%10" PRIu64 "  %-9s  %4s  %8.1f  %7u  %9u\n", request->number, request->state, lane,
               request->age_seconds, request->prompt_tokens, request->completion_tokens);
    }
    size_t open = (size_t)status->queue->running + status->queue->waiting;
    if (open > status->n_requests)
        printf("and %zu more\n", open - status->n_requests);
}

static void print_text(const Gramline__V1__Status *status, bool with_requests) {
    const Gramline__V1__Pages *pages = status->pages;
    const Gramline__V1__Counters *counters = status->counters;
    print_workers(status);
    printf("\nstate        %s\n", status->state);
    printf("fingerprint  %s\n", status->system_fingerprint);
    printf("queue        %u running, %u waiting\n", status->queue->running, status->queue->waiting);
    if (status->places && status->memory)
        printf("limits       %" PRIu64 " of %" PRIu64 " requests, %.1f of %.1f MiB\n",
               status->places->used, status->places->total, (double)status->memory->used / 0x1p20,
               (double)status->memory->total / 0x1p20);
    printf("pages        %" PRIu64 " used, %" PRIu64 " cached, %" PRIu64 " free of %" PRIu64
           " (%u tokens each)\n",
           pages->used, pages->cached, pages->free, pages->total, pages->tokens_per_page);
    const Gramline__V1__States *states = status->states;
    if (states && states->total > 0)
        printf("states       %" PRIu64 " used, %" PRIu64 " cached, %" PRIu64 " free of %" PRIu64
               "\n",
               states->used, states->cached, states->free, states->total);
    printf("tokens       %" PRIu64 " prompt (%" PRIu64 " from the prefix cache), %" PRIu64
           " generated\n",
           counters->prompt_tokens, counters->cached_tokens, counters->completion_tokens);
    if (counters->drafted_tokens > 0)
        printf("drafts       %" PRIu64 " accepted of %" PRIu64 " (%.0f%%)\n",
               counters->accepted_tokens, counters->drafted_tokens,
               100.0 * (double)counters->accepted_tokens / (double)counters->drafted_tokens);
    printf("preemptions  %" PRIu64 "\n", counters->preemptions);
    printf("restarts     %" PRIu64 "\n", counters->restarts);
    if (with_requests)
        print_requests(status);
}

static gl_status print_status(gl_rpc_client *client, bool as_json, bool with_requests,
                              gl_error *err) {
    Gramline__V1__GetStatusRequest request = GRAMLINE__V1__GET_STATUS_REQUEST__INIT;
    request.with_requests = with_requests;
    void *reply;
    GL_TRY(gl_rpc_unary(client, GL_GET_STATUS, &request.base, &gramline__v1__status__descriptor,
                        &reply, err));
    const Gramline__V1__Status *status = reply;
    bool is_whole = status->queue && status->pages && status->counters;
    if (is_whole)
        (as_json ? print_json : print_text)(status, with_requests);
    gl_message_free(reply);
    if (!is_whole)
        return gl_fail(err, GL_INTERNAL, "the server's status lacks its queue, pages or counters");
    if (fflush(stdout) != 0)
        return gl_fail(err, GL_DATA_LOSS, "cannot write standard output: %s", strerror(errno));
    return GL_OK;
}

int gl_status_main(int argc, char **argv) {
    gl_rpc_connection server = {0};
    bool as_json = false, with_requests = false;
    const gl_option options[] = {
        GL_CONNECTION_OPTIONS(server),
        {"--requests", NULL, "also list what is running and waiting, without its text",
         .flag = &with_requests},
        {"--json", NULL, "print one line of JSON", .flag = &as_json},
    };
    const gl_command command = {"Shows a server's workers, queue and pages.",
                                "gramline status --server 127.0.0.1:50051 --json", options,
                                GL_COUNT(options)};
    int exit_status;
    if (!gl_parse_options(&command, argc, argv, &exit_status))
        return exit_status;

    gl_rpc_client *client;
    gl_error err;
    gl_status status = gl_rpc_client_connect(&server, &client, &err);
    if (status == GL_OK)
        status = print_status(client, as_json, with_requests, &err);
    gl_rpc_client_destroy(client);
    if (status != GL_OK)
        gl_log("%s", err.message);
    return status == GL_OK ? GL_EXIT_OK : GL_EXIT_USAGE;
}
