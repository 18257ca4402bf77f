#include "launch/bench/measure/remote.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "launch/bench/measure/client.h"

enum { MOST_WORKERS = 1 << 16 };

typedef struct {
    gl_bench_target base;
    gl_rpc_client *client;
    gl_deployment *deployment;
    Gramline__V1__ModelInfo *info;
    uint64_t restarts; /* when it gave those */
} remote;

typedef struct {
    gl_worker_times **workers;
    uint32_t count;
    double clock_offset;
} snapshot;

static void free_snapshot(snapshot *times) {
    for (uint32_t rank = 0; rank < times->count; rank++)
        gl_message_free(times->workers[rank]);
    free(times->workers);
}

/* Free the snapshot even after a failure. */
static gl_status take_snapshot(remote *self, uint64_t first_step, snapshot *times, gl_error *err) {
    uint32_t workers = gl_grid_workers(gl_deployment_grid(self->deployment));
    gl_step_times_request request = GRAMLINE__V1__GET_STEP_TIMES_REQUEST__INIT;
    request.first_step = first_step;
    request.most_steps = GL_STEPS_KEPT;
    times->workers = gl_alloc(workers, sizeof *times->workers);
    double asked = gl_seconds();
    gl_rpc_stream *stream = gl_rpc_stream_start(self->client, GL_GET_STEP_TIMES, &request.base, 0);
    bool agree = true;
    for (gl_worker_times *one;
         (one = gl_rpc_stream_read(stream, &gramline__v1__worker_times__descriptor));) {
        if (times->count == workers) {
            gl_message_free(one);
            continue;
        }
        times->workers[times->count++] = one;
        agree &= self->info->max_audio_seconds > 0 || one->n_steps == times->workers[0]->n_steps;
    }
    GL_TRY(gl_rpc_stream_finish(stream, err));
    if (times->count == 0 || times->count < workers || !agree)
        return gl_fail(err, GL_INTERNAL, "the server's step times do not match its grid");
    times->clock_offset = gl_clock_offset(times->workers[0]->clock, asked, gl_seconds());
    return GL_OK;
}

static uint64_t fewest_steps_run(const snapshot *times) {
    uint64_t fewest = UINT64_MAX;
    for (uint32_t rank = 0; rank < times->count; rank++)
        fewest = GL_MIN(fewest, times->workers[rank]->steps_run);
    return fewest;
}

static void even_out_steps(gl_recording *recording, uint32_t workers) {
    size_t most = 0;
    for (uint32_t rank = 0; rank < workers; rank++)
        most = GL_MAX(most, recording->workers[rank].count);
    gl_step_time empty = GRAMLINE__V1__STEP_TIME__INIT;
    for (uint32_t i = 0; i < recording->request_count; i++)
        empty.began = fmax(empty.began, recording->requests[i].ended);
    for (uint32_t rank = 0; rank < workers; rank++)
        while (recording->workers[rank].count < most)
            gl_record_step(recording, rank, &empty);
}

static void record_steps(gl_recording *recording, const snapshot *before, const snapshot *after,
                         double began) {
    for (uint32_t rank = 0; rank < after->count; rank++) {
        const gl_worker_times *earlier = before->workers[rank], *later = after->workers[rank];
        uint64_t made = later->steps_run - earlier->steps_run, kept = GL_MIN(made, later->n_steps);
        for (size_t i = later->n_steps - kept; i < later->n_steps; i++) {
            later->steps[i]->began += after->clock_offset - began;
            gl_record_step(recording, rank, later->steps[i]);
        }
        recording->steps_lost = GL_MAX(recording->steps_lost, made - kept);
        recording->minor_faults += later->minor_faults - earlier->minor_faults;
        recording->major_faults += later->major_faults - earlier->major_faults;
        recording->peak_resident_bytes += later->peak_resident_bytes;
    }
    even_out_steps(recording, after->count);
}

typedef struct {
    uint64_t restarts;
    gl_draft_counts drafts;
} counters;

static gl_status read_counters(remote *self, counters *out, gl_error *err) {
    Gramline__V1__GetStatusRequest request = GRAMLINE__V1__GET_STATUS_REQUEST__INIT;
    void *reply;
    GL_TRY(gl_rpc_unary(self->client, GL_GET_STATUS, &request.base,
                        &gramline__v1__status__descriptor, &reply, err));
    const Gramline__V1__Counters *all = ((const Gramline__V1__Status *)reply)->counters;
    *out = all ? (counters){all->restarts, {all->drafted_tokens, all->accepted_tokens}}
               : (counters){0};
    gl_message_free(reply);
    return GL_OK;
}

/* New workers count their steps afresh, and may be another grid. */
static gl_status record_counters(remote *self, counters before, gl_recording *recording,
                                 gl_error *err) {
    counters now;
    GL_TRY(read_counters(self, &now, err));
    if (now.restarts != self->restarts)
        return gl_fail(err, GL_UNAVAILABLE,
                       "the server restarted its workers during the benchmark");
    recording->drafts = (gl_draft_counts){now.drafts.drafted - before.drafts.drafted,
                                          now.drafts.accepted - before.drafts.accepted};
    return GL_OK;
}

static gl_status run(gl_bench_target *target, const gl_workload *workload, gl_recording *recording,
                     gl_error *err) {
    remote *self = (remote *)target;
    *recording = gl_recording_create(workload->list.count, gl_deployment_grid(self->deployment));
    counters counted;
    GL_TRY(read_counters(self, &counted, err));
    snapshot before = {0}, after = {0};
    double began = 0;
    gl_status status = take_snapshot(self, UINT64_MAX, &before, err);
    if (status == GL_OK)
        status = gl_bench_send(self->client, workload, recording, &began, err);
    if (status == GL_OK)
        status = take_snapshot(self, fewest_steps_run(&before), &after, err);
    if (status == GL_OK)
        status = record_counters(self, counted, recording, err);
    if (status == GL_OK)
        record_steps(recording, &before, &after, began);
    free_snapshot(&before);
    free_snapshot(&after);
    return status;
}

/* It takes as long as the slowest worker does, so the call has no deadline. */
static gl_status measure_peaks(gl_bench_target *target, gl_peaks *peaks, gl_error *err) {
    Gramline__V1__MeasurePeaksRequest request = GRAMLINE__V1__MEASURE_PEAKS_REQUEST__INIT;
    gl_rpc_stream *stream =
        gl_rpc_stream_start(((remote *)target)->client, GL_MEASURE_PEAKS, &request.base, 0);
    gramline__v1__peaks__init(peaks);
    for (gl_peaks *reply; (reply = gl_rpc_stream_read(stream, &gramline__v1__peaks__descriptor));) {
        peaks->bytes_per_second = reply->bytes_per_second;
        peaks->flops = reply->flops;
        peaks->fp8_flops = reply->fp8_flops;
        gl_message_free(reply);
    }
    return gl_rpc_stream_finish(stream, err);
}

static gl_status step_limit(gl_bench_target *target, const gl_step_limit_request *request,
                            gl_step_limit *limit, gl_error *err) {
    void *reply;
    GL_TRY(gl_rpc_unary(((remote *)target)->client, GL_GET_STEP_LIMIT, &request->base,
                        &gramline__v1__step_limit__descriptor, &reply, err));
    *limit = *(gl_step_limit *)reply;
    gl_message_free(reply);
    return GL_OK;
}

static void close_remote(gl_bench_target *target) {
    remote *self = (remote *)target;
    gl_rpc_client_destroy(self->client);
    gl_message_free(self->deployment);
    gl_message_free(self->info);
    free(self);
}

static gl_status introduce(remote *self, const gl_rpc_connection *server, gl_error *err) {
    Gramline__V1__GetModelInfoRequest about_model = GRAMLINE__V1__GET_MODEL_INFO_REQUEST__INIT;
    Gramline__V1__GetDeploymentRequest about_grid = GRAMLINE__V1__GET_DEPLOYMENT_REQUEST__INIT;
    void *reply;
    GL_TRY(gl_rpc_client_connect(server, &self->client, err));
    GL_TRY(gl_rpc_unary(self->client, GL_GET_MODEL_INFO, &about_model.base,
                        &gramline__v1__model_info__descriptor, &reply, err));
    self->info = reply;
    counters counted;
    GL_TRY(read_counters(self, &counted, err));
    self->restarts = counted.restarts;
    GL_TRY(gl_rpc_unary(self->client, GL_GET_DEPLOYMENT, &about_grid.base,
                        &gramline__v1__deployment__descriptor, &reply, err));
    self->deployment = reply;
    gl_grid grid = gl_deployment_grid(self->deployment);
    double workers = (double)grid.stages * grid.lanes * grid.tp_size;
    if (workers == 0 || workers > MOST_WORKERS || self->info->vocab_size == 0)
        return gl_fail(err, GL_INTERNAL, "%s describes an impossible grid or model",
                       server->address);
    self->base = (gl_bench_target){.deployment = self->deployment,
                                   .model = self->info->path,
                                   .vocab = self->info->vocab_size,
                                   .max_context = self->info->max_context,
                                   .max_audio_seconds = self->info->max_audio_seconds,
                                   .run = run,
                                   .measure_peaks = measure_peaks,
                                   .step_limit = step_limit,
                                   .close = close_remote};
    return GL_OK;
}

gl_status gl_bench_connect(const gl_rpc_connection *server, gl_bench_target **out, gl_error *err) {
    remote *self = gl_alloc(1, sizeof *self);
    gl_status status = introduce(self, server, err);
    *out = status == GL_OK ? &self->base : NULL;
    if (status != GL_OK)
        close_remote(&self->base);
    return status;
}
