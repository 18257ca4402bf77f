/* submit.c: sends a batch, or one prompt, to a server. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"
#include "coordinator/api/result.h"
#include "coordinator/text/plain_text.h"
#include "launch/batch/batch.h"
#include "launch/batch/output.h"
#include "launch/batch/retry.h"
#include "launch/cli/connection.h"
#include "launch/cli/exit_status.h"
#include "launch/cli/options.h"
#include "launch/cli/progress.h"
#include "launch/commands/commands.h"

static int submit_batch(gl_rpc_client *client, gl_batch_files files, uint32_t reconnect_seconds) {
    gl_batch_job *batch;
    gl_error err;
    if (gl_batch_open(files, &batch, &err) != GL_OK)
        return gl_failed_to_start(&err);
    int exit_status = gl_batch_submit(batch, client, reconnect_seconds);
    gl_batch_close(batch);
    return exit_status;
}

/* A prompt can make a model say anything, escape sequences included. */
static gl_status write_text(gl_batch_output *output, gl_text text, gl_error *err) {
    if (!isatty(output->file))
        return gl_batch_output_write(output, text, err);
    gl_text_buffer plain = {0};
    gl_put_plain(&plain, text, "\n\t");
    gl_status status = gl_batch_output_write(output, gl_text_of(&plain), err);
    free(plain.bytes);
    return status;
}

static gl_status write_updates(const gl_api_response *response, gl_batch_output *output,
                               gl_progress *progress, gl_error *err) {
    for (size_t i = 0; i < response->n_updates; i++) {
        const gl_api_update *update = response->updates[i];
        gl_progress_count_tokens(progress, update);
        GL_TRY(
            write_text(output, (gl_text){(const char *)update->text.data, update->text.len}, err));
        if (!update->error)
            continue;
        gl_status transient = gl_transient_status(update->error->code);
        return gl_fail(err, transient == GL_OK ? GL_INVALID_ARGUMENT : transient, "%s: %s",
                       update->error->code, update->error->message);
    }
    return GL_OK;
}

static gl_status stream_answer(const gl_batch_target *server, const char *prompt,
                               gl_batch_output *output, gl_progress *progress, gl_error *err) {
    gl_api_request request = GRAMLINE__V1__REQUEST__INIT;
    request.prompt_set_case = GRAMLINE__V1__REQUEST__PROMPT_SET_PROMPT;
    request.prompt = (ProtobufCBinaryData){strlen(prompt), (uint8_t *)prompt};
    gl_api_batch batch = GRAMLINE__V1__GENERATE_REQUEST__INIT;
    batch.n_requests = 1;
    batch.requests = &(gl_api_request *){&request};

    void *stream = server->start(server, &batch);
    gl_status status = GL_OK;
    for (gl_api_response *response; status == GL_OK && (response = server->read(stream));) {
        status = write_updates(response, output, progress, err);
        gl_message_free(response);
    }
    gl_error later; /* the first fault is the one to report */
    gl_status call_status = server->finish(stream, status == GL_OK ? err : &later);
    status = status == GL_OK ? call_status : status;
    if (status == GL_OK)
        return gl_batch_output_write(output, (gl_text){"\n", 1}, err);
    if (progress->completion_tokens > 0)
        gl_batch_output_write(output, (gl_text){"\n", 1}, &later);
    return status;
}

/* Text that has been shown cannot be taken back, so only a call that brought none is repeated. */
static int show_answer(const gl_batch_target *server, gl_retry *retry, const char *prompt,
                       gl_batch_output *output) {
    gl_progress progress = gl_progress_start();
    gl_error err, later;
    gl_status status;
    do
        status = stream_answer(server, prompt, output, &progress, &err);
    while (status != GL_OK && progress.completion_tokens == 0 &&
           gl_retry_await(retry, server, 1, &progress, &err) == GL_OK);
    if (gl_batch_output_close(output, status == GL_OK ? &err : &later) != GL_OK ||
        status != GL_OK) {
        gl_log("%s", err.message);
        return GL_EXIT_FAILED;
    }
    gl_progress_count_end(&progress, false);
    gl_progress_summarise(&progress);
    return GL_EXIT_OK;
}

static int submit_prompt(gl_rpc_client *client, const char *prompt, gl_batch_files files,
                         uint32_t reconnect_seconds) {
    gl_retry retry = gl_retry_start(reconnect_seconds);
    gl_batch_target server;
    gl_batch_output output;
    gl_error err;
    bool started = gl_retry_connect(&retry, client, &server, &err) == GL_OK &&
                   gl_batch_output_open(files.output, files.overwrite, -1, &output, &err) == GL_OK;
    int exit_status =
        started ? show_answer(&server, &retry, prompt, &output) : gl_failed_to_start(&err);
    gl_target_clear(&server);
    return exit_status;
}

int gl_submit_main(int argc, char **argv) {
    gl_rpc_connection to = {0};
    const char *prompt = NULL;
    uint32_t reconnect_seconds = GL_DEFAULT_RECONNECT_SECONDS;
    gl_batch_files files = {0};
    const gl_option options[] = {
        GL_BATCH_OPTIONS(files, false),
        {"--prompt", "TEXT", "in place of --input: stream the answer to one prompt",
         .text = &prompt},
        {"--reconnect", "SECONDS", "how long to wait for a server that is lost (default: 15)",
         .number = &reconnect_seconds},
        GL_CONNECTION_OPTIONS(to),
    };
    const gl_command command = {
        "Sends a batch to a server, and writes one line of JSON for each request, in order.",
        "gramline submit --server 127.0.0.1:50051 --input batch.jsonl --output results.jsonl\n"
        "gramline submit --prompt 'Once upon a time'",
        options, GL_COUNT(options)};
    int exit_status;
    if (!gl_parse_options(&command, argc, argv, &exit_status))
        return exit_status;
    if (!prompt == !files.input)
        return gl_usage_error(argv[0], "give exactly one of --input and --prompt");
    if (prompt && (files.resume || files.retry_failed))
        return gl_usage_error(argv[0], "%s needs --input",
                              files.resume ? "--resume" : "--retry-failed");

    gl_rpc_client *client;
    gl_error err;
    if (gl_rpc_client_connect(&to, &client, &err) != GL_OK)
        return gl_failed_to_start(&err);
    exit_status = prompt ? submit_prompt(client, prompt, files, reconnect_seconds)
                         : submit_batch(client, files, reconnect_seconds);
    gl_rpc_client_destroy(client);
    return exit_status;
}
