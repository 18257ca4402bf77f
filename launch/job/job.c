#include "launch/job/job.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "coordinator/api/request/check.h"
#include "coordinator/audio/audio.h"
#include "kernels/device.h"
#include "launch/cli/exit_status.h"
#include "launch/job/expert_file.h"
#include "launch/job/signals.h"
#include "launch/job/supervisor.h"

enum { DEFAULT_GRACE_SECONDS = 30 };

struct gl_launch {
    gl_cluster_flags flags;
    gl_job *job; /* if this process is rank 0 of one */
    uint32_t grace_seconds, max_restarts;
    gl_model *model;
    gl_tokenizer *tokenizer;
    gl_chat *chat;
    gl_api_request defaults;
    gl_baseline baseline;
    gl_expert_loads expert_loads;
    gl_expert_saver *expert_saver;
    gl_supervisor *supervisor;
    gl_cluster *cluster;
    gl_engine *engine;
};

static gl_status count_job_workers(gl_launch *launch, gl_error *err) {
    gl_cluster_flags *flags = &launch->flags;
    uint32_t workers = gl_job_size(launch->job) - 1;
    if (flags->hostfile)
        return gl_fail(err, GL_INVALID_ARGUMENT, "under mpirun, give --hostfile to mpirun itself");
    if (flags->workers && flags->workers != workers)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "--workers is %u, but the job has %u processes, and rank 0 is the "
                       "coordinator; start %u",
                       flags->workers, workers + 1, flags->workers + 1);
    flags->workers = workers;
    return GL_OK;
}

static gl_status count_workers(gl_launch *launch, gl_error *err) {
    gl_cluster_flags *flags = &launch->flags;
    if (launch->job)
        return count_job_workers(launch, err);
    if (flags->workers)
        return GL_OK;
    if (flags->hostfile)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--hostfile needs --workers");
    flags->device.device = (int)gl_choose_device((gl_device_kind)flags->device.device);
    if (flags->device.device == GL_DEVICE_CUDA)
        return gl_count_gpus(&flags->workers, err);
    flags->workers = gl_workers_or_stages(flags);
    return GL_OK;
}

static gl_status check_grid(const gl_launch *launch, const gl_deploy_options *options,
                            gl_error *err) {
    gl_error fault;
    if (gl_check_grid(launch->model, launch->flags.workers, options, &fault) == GL_OK)
        return GL_OK;
    return gl_fail(err, fault.status, "%s%s", fault.message,
                   launch->job ? ", in a job of one process more than --workers" : "");
}

static gl_status read_count(const char *name, const char *text, uint32_t otherwise, uint32_t *out,
                            gl_error *err) {
    if (text && (!*text || text[strspn(text, "0123456789")] || strlen(text) > 9))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "%s takes a whole number from 0 to 999999999, not '%s'", name, text);
    *out = text ? (uint32_t)strtoul(text, NULL, 10) : otherwise;
    return GL_OK;
}

gl_status gl_launch_open(gl_launch *launch, gl_error *err) {
    const gl_cluster_flags *flags = &launch->flags;
    gl_deploy_options options = gl_deploy_options_of(flags);
    GL_TRY(read_count("--max-restarts", flags->max_restarts, GL_DEFAULT_RESTARTS,
                      &launch->max_restarts, err));
    GL_TRY(read_count("--grace", flags->grace, DEFAULT_GRACE_SECONDS, &launch->grace_seconds, err));
    GL_TRY(gl_open_model_to_run(flags, &launch->model, err));
    const char *folder = gl_model_describe(launch->model)->folder;
    GL_TRY(gl_is_speech_model(gl_model_describe(launch->model))
               ? gl_tokenizer_load_pieces(folder, &launch->tokenizer, err)
               : gl_tokenizer_load(folder, &launch->tokenizer, err));
    launch->chat = gl_chat_load(folder, launch->tokenizer);
    if (gl_is_speech_model(gl_model_describe(launch->model)))
        GL_TRY(gl_audio_check(err));
    GL_TRY(gl_request_defaults_load(folder, &launch->defaults, err));
    GL_TRY(count_workers(launch, err));
    GL_TRY(gl_check_workers(flags, err));
    GL_TRY(gl_check_options(launch->model, &options, err));
    GL_TRY(check_grid(launch, &options, err));
    const gl_model_info *info = gl_model_describe(launch->model);
    launch->expert_loads = gl_expert_loads_create(info->layers, info->experts);
    if (flags->expert_loads)
        GL_TRY(gl_read_expert_loads(flags->expert_loads, &launch->expert_loads, err));
    return gl_baseline_take(flags->model, launch->model, launch->tokenizer, launch->chat,
                            &launch->defaults, options.dtype, &launch->baseline, err);
}

const gl_identity *gl_launch_identity(const gl_launch *launch) {
    return &launch->baseline.identity;
}

gl_status gl_launch_start(gl_launch *launch, gl_error *err) {
    const gl_cluster_flags *flags = &launch->flags;
    if (!launch->model)
        GL_TRY(gl_launch_open(launch, err));
    if (flags->save_expert_loads)
        GL_TRY(gl_expert_saver_start(flags->save_expert_loads, &launch->expert_loads,
                                     &launch->expert_saver, err));
    launch->supervisor = gl_supervisor_create(&(gl_supervisor_options){
        .model = launch->model,
        .baseline = &launch->baseline,
        .expert_loads = &launch->expert_loads,
        .options = gl_deploy_options_of(flags),
        .device = flags->device,
        .workers = flags->workers,
        .hostfile = flags->hostfile,
        .job = launch->job,
        .max_restarts = launch->max_restarts,
        .step_seconds = flags->step_seconds ? flags->step_seconds : GL_DEFAULT_STEP_SECONDS,
    });
    return gl_supervisor_start(launch->supervisor, &launch->cluster, err);
}

gl_cluster *gl_launch_cluster(const gl_launch *launch) {
    return launch->cluster;
}

const gl_api_request *gl_launch_defaults(const gl_launch *launch) {
    return &launch->defaults;
}

gl_engine *gl_launch_engine(gl_launch *launch) {
    launch->engine = gl_engine_start(launch->cluster, launch->tokenizer, launch->chat,
                                     !launch->flags.no_prefix_cache);
    gl_supervisor_watch(launch->supervisor, launch->engine);
    gl_signals_direct(launch->engine, launch->grace_seconds);
    return launch->engine;
}

/* Returns the exit status, given the command's. */
static int end_launch(gl_launch *launch, int status) {
    gl_signals_direct(NULL, 0);
    if (launch->engine)
        gl_engine_stop(launch->engine);
    fflush(stdout);
    if (launch->supervisor)
        status = gl_supervisor_end(launch->supervisor, status);
    else if (launch->job)
        gl_job_abort(launch->job, status);
    gl_error err;
    if (gl_expert_saver_stop(launch->expert_saver, &err) != GL_OK) {
        gl_log("%s", err.message);
        status = status == GL_EXIT_OK ? GL_EXIT_FAILED : status;
    }
    gl_engine_destroy(launch->engine);
    gl_cluster_release(launch->cluster);
    gl_expert_loads_free(&launch->expert_loads);
    gl_baseline_clear(&launch->baseline);
    gl_chat_destroy(launch->chat);
    gl_tokenizer_destroy(launch->tokenizer);
    gl_request_defaults_clear(&launch->defaults);
    gl_model_close(launch->model);
    return status;
}

static int work_for_rank_0(const gl_cluster_flags *flags, gl_job *job) {
    gl_ticket ticket;
    gl_error err;
    if (gl_job_broadcast(job, &ticket, sizeof ticket, &err) != GL_OK)
        return gl_failed_to_start(&err);
    return gl_work(&flags->device, job, &ticket);
}

/* mpirun can crash or hang if a rank exits while others are joining, so this one joins first. */
int gl_launch_decline(int status) {
    gl_job *job;
    gl_error ignored;
    if (status != GL_EXIT_OK && gl_job_launched() &&
        gl_job_start(gl_start_seconds(&(gl_device_flags){0}), &job, &ignored) == GL_OK)
        gl_job_abort(job, status);
    return status;
}

int gl_launch_run(const gl_cluster_flags *flags, gl_coordinate_fn *coordinate, void *context) {
    gl_launch launch = {.flags = *flags};
    gl_worker_place place;
    gl_error err;
    signal(SIGPIPE, SIG_IGN);
    if (gl_job_launched() &&
        gl_job_start(gl_start_seconds(&flags->device), &launch.job, &err) != GL_OK)
        return gl_failed_to_start(&err);
    /* A job of one process has no rank to be a worker, so it starts its own as if run by hand. */
    if (launch.job && gl_job_size(launch.job) == 1) {
        gl_job_finish(launch.job);
        launch.job = NULL;
    }
    if (launch.job && gl_job_form_workers(launch.job, true, &place, &err) != GL_OK)
        return gl_failed_to_start(&err);
    if (launch.job && gl_job_rank(launch.job) > 0)
        return work_for_rank_0(flags, launch.job);

    return end_launch(&launch, coordinate(&launch, context));
}
