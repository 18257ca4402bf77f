/* transcribe.c: recordings to text or subtitles, with a model of its own or through a server. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "coordinator/api/request/clip_fields.h"
#include "launch/batch/retry.h"
#include "launch/cli/connection.h"
#include "launch/cli/exit_status.h"
#include "launch/commands/commands.h"
#include "launch/job/job.h"
#include "launch/transcribe/runner.h"

typedef struct {
    gl_cluster_flags cluster;
    gl_rpc_connection server;
    const char *attention;
    gl_transcript_writer writer;
    gl_transcription *transcription;
} job;

static gl_status prepare(job *j, gl_error *err) {
    GL_TRY(gl_transcript_writer_open(&j->writer, err));
    j->transcription = gl_transcription_create(&j->writer, j->attention);
    return GL_OK;
}

static int conclude(job *j, int status) {
    gl_transcription_destroy(j->transcription);
    gl_error err;
    if (gl_transcript_writer_close(&j->writer, &err) == GL_OK)
        return status;
    gl_log("%s", err.message);
    return GL_MAX(status, GL_EXIT_FAILED);
}

/* A text model could take minutes to load, only to refuse every recording. */
static gl_status check_model(const gl_cluster_flags *cluster, gl_error *err) {
    gl_model *model;
    GL_TRY(gl_open_model_to_plan(cluster, &model, err));
    bool hears = gl_is_speech_model(gl_model_describe(model));
    gl_model_close(model);
    return hears
               ? GL_OK
               : gl_fail(err, GL_INVALID_ARGUMENT,
                         "transcribe needs a speech model, but %s is a text model", cluster->model);
}

static int transcribe_here(gl_launch *launch, void *context) {
    job *j = context;
    gl_error err;
    if (check_model(&j->cluster, &err) != GL_OK)
        return gl_failed_to_start(&err);
    if (prepare(j, &err) != GL_OK || gl_launch_start(launch, &err) != GL_OK)
        return conclude(j, gl_failed_to_start(&err));
    gl_batch_target target =
        gl_target_of_engine(gl_launch_engine(launch), gl_launch_defaults(launch));
    int status = gl_transcription_run(j->transcription, &target);
    gl_target_clear(&target);
    return conclude(j, status);
}

static int transcribe_on_server(job *j) {
    gl_rpc_client *client = NULL;
    gl_batch_target target = {0};
    gl_error err;
    gl_retry retry = gl_retry_start(GL_DEFAULT_RECONNECT_SECONDS);
    signal(SIGPIPE, SIG_IGN);
    bool ready = prepare(j, &err) == GL_OK &&
                 gl_rpc_client_connect(&j->server, &client, &err) == GL_OK &&
                 gl_retry_connect(&retry, client, &target, &err) == GL_OK;
    int status = ready ? gl_transcription_run(j->transcription, &target) : gl_failed_to_start(&err);
    gl_target_clear(&target);
    gl_rpc_client_destroy(client);
    return conclude(j, status);
}

/* With a server there is no model, so the first operand is a recording too. */
static void shift_operands(job *j) {
    gl_operand_list *files = &j->writer.files;
    files->items = gl_resize(files->items, files->count + 1, sizeof *files->items);
    memmove(files->items + 1, files->items, files->count++ * sizeof *files->items);
    files->items[0] = j->cluster.model;
    j->cluster.model = NULL;
}

static const char *find_conflict(const job *j) {
    const gl_transcript_writer *w = &j->writer;
    if (w->files.count == 0)
        return j->cluster.model || j->server.address ? "FILE is missing" : "MODEL is missing";
    if (j->server.address && !gl_flags_are_unset(&j->cluster, sizeof j->cluster))
        return "--server uses a server as it was started, so it takes no option of serve";
    if (!j->server.address && !gl_flags_are_unset(&j->server, sizeof j->server))
        return "--token-file and the --tls options go with --server";
    if (j->server.address && gl_job_launched())
        return "--server does not go under mpirun or srun";
    if (w->output && w->folder)
        return "give --output or --output-dir, not both";
    if (w->format >= GL_AS_SRT && w->files.count > 1 && !w->folder)
        return "subtitles of several recordings need --output-dir";
    if (j->attention && !gl_parse_mask(j->attention, &(gl_key_mask){0}))
        return "--attention takes full, local:L,R or chunked:L,R";
    return NULL;
}

static int start(job *j, const char *name) {
    if (j->server.address && j->cluster.model)
        shift_operands(j);
    const char *conflict = find_conflict(j);
    if (conflict)
        return gl_launch_decline(gl_usage_error(name, "%s", conflict));
    return j->server.address ? transcribe_on_server(j)
                             : gl_launch_run(&j->cluster, transcribe_here, j);
}

int gl_transcribe_main(int argc, char **argv) {
    static job j; /* zeroed with its padding, for gl_flags_are_unset */
    gl_option options[] = {
        GL_CLUSTER_OPTIONS(j.cluster),
        {"FILE...", NULL, "audio or video files; - is standard input", .optional = true,
         .operands = &j.writer.files},
        {"--format", GL_TRANSCRIPT_FORMATS, "of the transcripts (default: text)",
         .choice = &j.writer.format},
        {"--output", "FILE", "where they go (default: standard output)", .text = &j.writer.output},
        {"--output-dir", "DIR", "write one file for each recording, named after it",
         .text = &j.writer.folder},
        {"--overwrite", NULL, "replace files that exist", .flag = &j.writer.overwrite},
        {"--attention", "MASK", "full, local:L,R or chunked:L,R (default: by the length)",
         .text = &j.attention},
        {"--server", "HOST:PORT", "use a running server, in place of MODEL",
         .text = &j.server.address},
        GL_CREDENTIAL_OPTIONS(j.server),
    };
    options[0].optional = true;
    const gl_command command = {
        "Turns recordings into text, JSON with word times, or subtitles.",
        "gramline transcribe nvidia/parakeet-tdt-0.6b-v3 talk.mp3\n"
        "gramline transcribe --server 127.0.0.1:50051 *.wav --format srt --output-dir subtitles",
        options, GL_COUNT(options)};
    int status;
    status = gl_parse_options(&command, argc, argv, &status) ? start(&j, argv[0])
                                                             : gl_launch_decline(status);
    free(j.writer.files.items);
    return status;
}
