#include "launch/job/cluster_flags.h"

#include "base/memory.h"
#include "launch/hub/download.h"

enum { MOST_WORKERS = 1024, MOST_THREADS = 1024 };

gl_deploy_options gl_deploy_options_of(const gl_cluster_flags *flags) {
    gl_deploy_options options = flags->sizes;
    options.dtype = (gl_dtype)flags->device.dtype;
    options.tables = (gl_table_place)flags->tables;
    options.draft = (gl_draft_mode)flags->draft;
    options.graphs = !flags->no_graphs;
    options.deterministic = flags->device.deterministic;
    options.no_checkpoint = flags->weights.random_weights;
    options.stages = flags->stages ? flags->stages : flags->split.count;
    options.split = flags->split.items;
    options.split_count = flags->split.count;
    return options;
}

uint32_t gl_workers_or_stages(const gl_cluster_flags *flags) {
    gl_deploy_options options = gl_deploy_options_of(flags);
    uint64_t one_lane = (uint64_t)GL_MAX(options.stages, 1) * GL_MAX(options.tp_size, 1);
    return flags->workers ? flags->workers : (uint32_t)GL_MIN(one_lane, MOST_WORKERS);
}

/* A draft layer of random weights guesses nothing, so it is made only when asked for by name. */
static gl_status open_model(const gl_cluster_flags *flags, gl_model **model, gl_error *err) {
    gl_model_flags weights = flags->weights;
    weights.draft_layer =
        flags->draft == GL_DRAFT_MTP || (flags->draft == GL_DRAFT_AUTO && !weights.random_weights);
    return gl_open_flagged_model(flags->model, &weights, model, err);
}

static gl_status download(const gl_cluster_flags *flags, gl_hub_need need, gl_error *err) {
    GL_TRY(gl_hub_download(flags->model, need, err));
    for (uint32_t i = 0; i < flags->weights.loras.count; i++) {
        const char *sign = strchr(flags->weights.loras.items[i], '=');
        if (sign)
            GL_TRY(gl_hub_download(sign + 1, GL_NEED_LORA, err));
    }
    return GL_OK;
}

gl_status gl_open_model_to_run(const gl_cluster_flags *flags, gl_model **model, gl_error *err) {
    *model = NULL;
    GL_TRY(
        download(flags, flags->weights.random_weights ? GL_NEED_TOKENIZER : GL_NEED_WEIGHTS, err));
    return open_model(flags, model, err);
}

/* Only the checkpoint's headers tell whether it has a draft layer, and whether weights are stored
 * wider than BF16, as they then stay in an f32 run. Nothing else depends on them. */
gl_status gl_open_model_to_plan(const gl_cluster_flags *flags, gl_model **model, gl_error *err) {
    *model = NULL;
    GL_TRY(download(flags, GL_NEED_CONFIG, err));
    bool wants_layer = flags->draft == GL_DRAFT_AUTO || flags->draft == GL_DRAFT_MTP;
    if ((flags->device.dtype == GL_F32 || wants_layer) && open_model(flags, model, err) == GL_OK)
        return GL_OK;
    gl_cluster_flags from_config = *flags;
    from_config.weights.random_weights = true;
    return open_model(&from_config, model, err);
}

gl_status gl_check_workers(const gl_cluster_flags *flags, gl_error *err) {
    if (flags->workers > MOST_WORKERS || flags->device.threads > MOST_THREADS)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--workers is at most %d, and --threads %d",
                       MOST_WORKERS, MOST_THREADS);
    if (flags->tensor_parallel && flags->sizes.tp_size == 0)
        return gl_fail(
            err, GL_INVALID_ARGUMENT,
            "--tensor-parallel is 0, but a lane needs a worker; start it with --tensor-parallel 1");
    return GL_OK;
}
