#include "coordinator/cluster/deploy.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "coordinator/cluster/planning.h"
#include "kernels/cpu_paths.h"
#include "kernels/device.h"
#include "parallel/planner/link_memory.h"

static gl_status await_devices(gl_cluster *cluster, gl_layout_worker *memories, bool *gpus,
                               gl_error *err) {
    gl_from_worker **replies;
    GL_TRY(gl_cluster_ask(cluster, NULL, GL_FROM_WORKER(HELLO), &replies, err));
    *gpus = replies[0]->hello->device_kind == GL_DEVICE_CUDA;
    gl_status status = GL_OK;
    for (uint32_t rank = 0; rank < cluster->worker_count && status == GL_OK; rank++) {
        const Gramline__Control__Hello *hello = replies[rank]->hello;
        gl_worker_info *worker = &cluster->workers[rank];
        snprintf(worker->device, sizeof worker->device, "%s", hello->device_name);
        worker->threads = hello->threads;
        memories[rank] = (gl_layout_worker){0, hello->host_free_bytes, hello->device_free_bytes,
                                            gl_nccl_channels(gl_recognize_gpu(worker->device))};
        while (strcmp(cluster->workers[memories[rank].host].host, worker->host) != 0)
            memories[rank].host++;
        if (hello->device_kind != replies[0]->hello->device_kind) {
            gl_fail(err, GL_FAILED_PRECONDITION,
                    "it chose %s, but worker 0 chose %s; name one kind with --device",
                    worker->device, cluster->workers[0].device);
            status = gl_cluster_blame(cluster, rank, err);
        } else if (strcmp(hello->cuda_build, replies[0]->hello->cuda_build) != 0 && *gpus) {
            gl_fail(err, GL_FAILED_PRECONDITION,
                    "its libgramline-cuda.so is build %s, but worker 0's is %s; copy one build to "
                    "every host",
                    hello->cuda_build, replies[0]->hello->cuda_build);
            status = gl_cluster_blame(cluster, rank, err);
        }
    }
    gl_cluster_free_replies(cluster, replies);
    return status;
}

/* Returns the best instruction set that every worker has. A CPU that has one in the list has the
 * later ones too. */
static const char *find_common_cpu_path(const gl_cluster *cluster) {
    static const char *const best_first[] = {GL_CPU_PATH_NAMES};
    const char *common = cluster->workers[0].device;
    for (size_t i = 1; i < GL_COUNT(best_first); i++)
        for (uint32_t rank = 0; rank < cluster->worker_count; rank++)
            if (strcmp(cluster->workers[rank].device, best_first[i]) == 0)
                common = best_first[i];
    return common;
}

/* Unlike processors round differently, so a request's bits would depend on where it ran, and a
 * restart could change them half way. CPUs can agree on one path. GPUs can only be refused. */
static gl_status agree_on_device(gl_cluster *cluster, bool gpus, bool deterministic,
                                 gl_error *err) {
    gl_baseline *baseline = cluster->baseline;
    if (!baseline->has_loaded)
        snprintf(baseline->device, sizeof baseline->device, "%s",
                 gpus ? cluster->workers[0].device : find_common_cpu_path(cluster));
    for (uint32_t rank = 0; rank < cluster->worker_count; rank++) {
        gl_worker_info *worker = &cluster->workers[rank];
        if (!gpus) {
            snprintf(worker->device, sizeof worker->device, "%s", baseline->device);
        } else if (deterministic && strcmp(worker->device, baseline->device) != 0) {
            gl_fail(err, GL_FAILED_PRECONDITION,
                    "its GPU (%s) is unlike the job's first (%s), and --deterministic needs one "
                    "model of GPU",
                    worker->device, baseline->device);
            return gl_cluster_blame(cluster, rank, err);
        }
    }
    return GL_OK;
}

/* Returns the GPU that all workers have, or NULL if they differ or it is not a known one. */
static const gl_gpu *find_common_gpu(const gl_cluster *cluster) {
    for (uint32_t rank = 1; rank < cluster->worker_count; rank++)
        if (strcmp(cluster->workers[rank].device, cluster->workers[0].device) != 0)
            return NULL;
    return gl_recognize_gpu(cluster->workers[0].device);
}

static void place_experts(gl_cluster *cluster) {
    const gl_model_info *info = cluster->sizing.costs->info;
    gl_expert_room room = cluster->expert_room =
        gl_room_for_experts(info->experts, cluster->sizing.options.redundant_experts,
                            gl_stage_workers(gl_layout_grid(&cluster->layout)));
    cluster->experts = gl_expert_loads_place(cluster->expert_loads, info->layers, room);
    for (uint32_t rank = 0; rank < cluster->worker_count; rank++) {
        gl_worker_info *worker = &cluster->workers[rank];
        for (size_t layer = worker->first_layer; layer < worker->end_layer; layer++) {
            size_t first = (layer * room.workers + rank % room.workers) * room.slots;
            for (size_t slot = first; slot < first + room.slots; slot++)
                worker->experts += cluster->experts[slot] >= 0;
        }
    }
}

static gl_status plan(gl_cluster *cluster, const gl_model *model, const gl_deploy_options *options,
                      gl_layout_worker *memories, gl_error *err) {
    bool gpus;
    GL_TRY(await_devices(cluster, memories, &gpus, err));
    GL_TRY(agree_on_device(cluster, gpus, options->deterministic, err));
    const gl_worker_info *first = &cluster->workers[0];
    if (gpus)
        gl_log("using device cuda (%s)", first->device);
    else
        gl_log("using device cpu (%s); threads per worker: %u", first->device, first->threads);
    cluster->sizing = gl_fit_sizing(model, gpus, options, memories, cluster->worker_count);
    if (cluster->sizing.no_draft_layer)
        gl_log("drafting by lookup, without a draft layer: %s", cluster->sizing.no_draft_layer);
    gl_planned_workers workers = {memories, cluster->worker_count, find_common_gpu(cluster),
                                  first->threads};
    GL_TRY(gl_plan_layout(&cluster->sizing, workers, &cluster->layout, err));
    if (options->user_speed || (cluster->worker_count > 1 && !options->stages))
        gl_log("chose %s because %s", gl_name_grid(gl_layout_grid(&cluster->layout)).text,
               cluster->layout.why);
    for (uint32_t rank = 0; rank < cluster->worker_count; rank++) {
        const gl_layout_share *share = &cluster->layout.shares[rank];
        gl_worker_info *worker = &cluster->workers[rank];
        gl_grid_place place = gl_grid_place_of(gl_layout_grid(&cluster->layout), rank);
        worker->stage = place.stage;
        worker->lane = place.lane;
        worker->tp_rank = place.tp_rank;
        worker->first_layer = share->first_layer;
        worker->end_layer = share->end_layer;
        worker->table_rows = share->end_table_row - share->first_table_row;
    }
    place_experts(cluster);
    return GL_OK;
}

/* The caller frees the result, and the list in `setup`. */
static Gramline__Control__ModelFile *list_files(const gl_fingerprint *own,
                                                gl_setup_message *setup) {
    Gramline__Control__ModelFile *files = gl_alloc(own->count, sizeof *files);
    setup->files = gl_alloc(own->count, sizeof *setup->files);
    setup->n_files = own->count;
    for (size_t i = 0; i < own->count; i++) {
        gramline__control__model_file__init(setup->files[i] = &files[i]);
        files[i].path = own->files[i].path;
        files[i].part = own->files[i].part;
        files[i].digest = own->files[i].digest;
        files[i].version = own->files[i].stamp.version;
        files[i].change = own->files[i].stamp.change;
    }
    return files;
}

static gl_status load(gl_cluster *cluster, gl_from_worker ***replies, gl_error *err) {
    const gl_sizing *sizing = &cluster->sizing;
    Gramline__Control__Share *shares = gl_alloc(cluster->worker_count, sizeof *shares);
    gl_setup_message setup = GRAMLINE__CONTROL__SETUP__INIT;
    setup.n_shares = cluster->worker_count;
    setup.shares = gl_alloc(cluster->worker_count, sizeof *setup.shares);
    setup.n_hosts = cluster->worker_count;
    setup.hosts = gl_alloc(cluster->worker_count, sizeof *setup.hosts);
    for (uint32_t rank = 0; rank < cluster->worker_count; rank++) {
        const gl_layout_share *planned = &cluster->layout.shares[rank];
        Gramline__Control__Share *share = setup.shares[rank] = &shares[rank];
        gramline__control__share__init(share);
        setup.hosts[rank] = planned->host;
        share->first_layer = planned->first_layer;
        share->end_layer = planned->end_layer;
        share->first_table_row = planned->first_table_row;
        share->end_table_row = planned->end_table_row;
    }
    setup.model = (char *)gl_model_describe(sizing->model)->path;
    const gl_model_options *options = &gl_model_describe(sizing->model)->options;
    setup.random_weights = options->random_weights;
    setup.quantize = options->quantize;
    setup.fp8_activations = options->fp8_activations;
    Gramline__Control__Lora loras[GL_MAX_LORAS], *listed[GL_MAX_LORAS];
    for (uint32_t i = 0; i < options->lora_count; i++) {
        gramline__control__lora__init(listed[i] = &loras[i]);
        loras[i].name = (char *)options->loras[i].name;
        loras[i].folder = (char *)options->loras[i].folder;
    }
    setup.loras = listed;
    setup.n_loras = options->lora_count;
    setup.stages = cluster->layout.stages;
    setup.lanes = cluster->layout.lanes;
    setup.tp_size = cluster->layout.tp_size;
    setup.experts = cluster->experts;
    setup.expert_slots = cluster->expert_room.slots;
    setup.n_experts =
        (size_t)sizing->costs->info->layers * cluster->expert_room.workers * setup.expert_slots;
    setup.tables_on_device = cluster->layout.tables == GL_TABLES_DEVICE;
    setup.tables_on_disk = cluster->layout.tables == GL_TABLES_DISK;
    setup.table_cache_bytes = sizing->table_cache_bytes;
    setup.max_batch_tokens = sizing->max_batch_tokens;
    setup.max_sequences = sizing->max_sequences;
    setup.max_context = gl_sizing_longest(sizing);
    setup.cpu_path = cluster->baseline->device;
    setup.max_drafts = sizing->max_drafts;
    setup.draft_layer = gl_model_describe(sizing->model)->draft_layer;
    setup.graphs = sizing->options.graphs;
    Gramline__Control__ModelFile *files = list_files(&cluster->baseline->files, &setup);

    gl_status status = gl_cluster_ask(cluster, GL_TO_WORKER(SETUP, setup, &setup),
                                      GL_FROM_WORKER(LOADED), replies, err);
    free(setup.files);
    free(files);
    free(setup.hosts);
    free(setup.shares);
    free(shares);
    return status;
}

/* Once a GPU has loaded its weights, the room that it reports replaces the planner's estimate. */
static gl_status check_room(gl_cluster *cluster, uint32_t rank, uint64_t spare_bytes,
                            gl_error *err) {
    const gl_sizing *sizing = &cluster->sizing;
    gl_layout_share *share = &cluster->layout.shares[rank];
    share->room.bytes = (double)spare_bytes;
    uint64_t needed =
        sizing->least_kv_tokens * share->kv_bytes + sizing->least_state_slots * share->state_bytes;
    if (needed <= spare_bytes)
        return GL_OK;
    gl_fail(err, GL_RESOURCE_EXHAUSTED,
            "its GPU has %.1f MiB left, and a KV cache of %u tokens%s needs %.1f; lower "
            "--kv-tokens, --max-context or --max-batch-tokens, or add workers",
            (double)spare_bytes / 0x1p20, sizing->least_kv_tokens,
            share->state_bytes ? " with the state pool" : "", (double)needed / 0x1p20);
    return gl_cluster_blame(cluster, rank, err);
}

static void size_caches(gl_cluster *cluster) {
    gl_cache_size caches = gl_sizing_caches(&cluster->sizing, &cluster->layout);
    cluster->pages = caches.kv_tokens / GL_PAGE_TOKENS;
    cluster->state_slots = caches.state_slots;
}

static gl_status check_loaded(gl_cluster *cluster, gl_from_worker *const *loaded, gl_error *err) {
    for (uint32_t rank = 0; rank < cluster->worker_count; rank++) {
        cluster->workers[rank].bytes = loaded[rank]->loaded->weight_bytes;
        if (gl_baseline_check_stamps(cluster->baseline, cluster->workers[rank].host,
                                     loaded[rank]->loaded, err) != GL_OK)
            return gl_cluster_blame(cluster, rank, err);
        if (cluster->sizing.gpus)
            GL_TRY(check_room(cluster, rank, loaded[rank]->loaded->spare_bytes, err));
    }
    size_caches(cluster);
    return GL_OK;
}

static gl_status start(gl_cluster *cluster, gl_error *err) {
    gl_start_message body = GRAMLINE__CONTROL__START__INIT;
    body.kv_pages = cluster->pages;
    body.state_slots = cluster->state_slots;
    gl_from_worker **replies;
    GL_TRY(gl_cluster_ask(cluster, GL_TO_WORKER(START, start, &body), GL_FROM_WORKER(READY),
                          &replies, err));
    gl_cluster_free_replies(cluster, replies);
    return GL_OK;
}

gl_status gl_deploy_plan(gl_cluster *cluster, const gl_model *model,
                         const gl_deploy_options *options, gl_error *err) {
    gl_layout_worker *memories = gl_alloc(cluster->worker_count, sizeof *memories);
    gl_status status = plan(cluster, model, options, memories, err);
    free(memories);
    return status;
}

gl_status gl_deploy_load(gl_cluster *cluster, gl_error *err) {
    const gl_layout *layout = &cluster->layout;
    bool tables = gl_model_describe(cluster->sizing.model)->table_rows > 0;
    gl_log("loading on a grid of %s%s%s", gl_name_grid(gl_layout_grid(layout)).text,
           tables ? ", tables " : "", tables ? gl_table_place_phrase(layout->tables) : "");
    double began = gl_seconds();
    gl_from_worker **loaded;
    GL_TRY(load(cluster, &loaded, err));
    gl_status status = check_loaded(cluster, loaded, err);
    gl_cluster_free_replies(cluster, loaded);
    GL_TRY(status);
    GL_TRY(start(cluster, err));
    cluster->baseline->has_loaded = true;
    if (gl_is_speech_model(cluster->sizing.costs->info))
        gl_log("loaded in %.1f s; a lane has room for a whole clip of %u frames",
               gl_seconds() - began, cluster->pages * GL_PAGE_TOKENS);
    else
        gl_log("loaded in %.1f s; the KV cache holds %u tokens a lane", gl_seconds() - began,
               cluster->pages * GL_PAGE_TOKENS);
    return GL_OK;
}
