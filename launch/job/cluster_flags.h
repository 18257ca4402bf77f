/* cluster_flags.h: the flags that describe a cluster, which serve, run, transcribe, bench and plan
 * all take. */
#ifndef GL_LAUNCH_JOB_CLUSTER_FLAGS_H
#define GL_LAUNCH_JOB_CLUSTER_FLAGS_H
#include "coordinator/cluster/sizing.h"
#include "launch/cli/model_flags.h"
#include "launch/job/worker_process.h"

/* A member that is zero takes its default. */
typedef struct {
    const char *model, *hostfile;
    const char *expert_loads, *save_expert_loads;
    const char *max_restarts, *grace; /* numbers, kept as text because 0 is not their default */
    const char *tensor_parallel;      /* as typed, which tells a 0 in `sizes` from no flag */
    uint32_t step_seconds;
    uint32_t workers, stages;
    gl_deploy_options sizes; /* rows fill those of its numbers that need no conversion */
    gl_number_list split;
    int tables; /* a gl_table_place */
    int draft;  /* a gl_draft_mode */
    bool no_prefix_cache, no_graphs;
    gl_model_flags weights;
    gl_device_flags device;
} gl_cluster_flags;

/* The rows of an option table that fill `flags`. */
// clang-format off
#define GL_CLUSTER_OPTIONS(flags)                                                                  \
    {"MODEL", NULL, "a checkpoint folder, or ORG/NAME on the Hugging Face hub",                    \
     .text = &(flags).model},                                                                      \
    {"--workers", "N", "worker processes (default: one a GPU; on CPU, P x T)", .least = 1,         \
     .number = &(flags).workers},                                                                  \
    {"--stages", "P", "pipeline stages, each with N/P workers (default: planned)", .least = 1,     \
     .number = &(flags).stages},                                                                   \
    {"--tensor-parallel", "T", "workers that split a lane's weights (default: planned, or 1)",     \
     .text = &(flags).tensor_parallel, .number = &(flags).sizes.tp_size},                          \
    {"--split", "A,B,...", "the layers of each stage (default: planned)", .least = 1,              \
     .numbers = &(flags).split},                                                                   \
    {"--user-speed", "TOKENS", "a second that each user is to get, for which the grid is planned", \
     .least = 1, .number = &(flags).sizes.user_speed},                                             \
    {"--typical-context", "N", "tokens of a sequence, when speeds are predicted (default: 2048)",  \
     .least = 1, .number = &(flags).sizes.typical_context},                                        \
    {"--expert-loads", "FILE", "place experts by these counts (default: in order)",                \
     .text = &(flags).expert_loads},                                                               \
    {"--save-expert-loads", "FILE", "add to this file how often each expert is chosen",            \
     .text = &(flags).save_expert_loads},                                                          \
    {"--redundant-experts", "N", "further copies of each layer's busiest experts (default: 0)",    \
     .number = &(flags).sizes.redundant_experts},                                                  \
    {"--acceptance", "PERCENT", "of the --draft-tokens that are kept, when speeds are predicted",  \
     .least = 1, .number = &(flags).sizes.acceptance},                                             \
    {"--hostfile", "FILE", "Open MPI hostfile for the workers; needs --workers",                   \
     .text = &(flags).hostfile},                                                                   \
    GL_DEVICE_OPTIONS((flags).device),                                                             \
    {"--tables", "auto|device|host|disk",                                                          \
     "where n-gram rows are kept (default: auto: host, else device, else disk)",                   \
     .choice = &(flags).tables},                                                                   \
    {"--table-cache", "SIZE", "a worker's memory for rows read from disk (default: 256M)",         \
     .size = &(flags).sizes.table_cache_bytes},                                                    \
    {"--max-batch-tokens", "N", "tokens in a lane's step (default: 512 on CPU, 8192 on CUDA)",     \
     .least = 1, .number = &(flags).sizes.max_batch_tokens},                                       \
    {"--kv-tokens", "N", "KV cache of a lane (default: all a GPU has left; 65536 on CPU)",         \
     .least = 1, .number = &(flags).sizes.kv_tokens},                                              \
    {"--state-slots", "N", "recurrent states of a lane, if the model has any (default: planned)",  \
     .least = 1, .number = &(flags).sizes.state_slots},                                            \
    {"--max-context", "N", "longest sequence, or clip in 80 ms frames (default: the model's)",     \
     .least = 1, .number = &(flags).sizes.max_context},                                            \
    {"--draft", "auto|off|mtp|lookup",                                                             \
     "guess tokens with the draft layer, or from earlier text (default: auto)",                    \
     .choice = &(flags).draft},                                                                    \
    {"--draft-tokens", "K", "always guess this many, up to 7 (default: as many as pay)",           \
     .least = 1, .number = &(flags).sizes.draft_tokens},                                           \
    {"--no-prefix-cache", NULL, "compute every prompt in full", .flag = &(flags).no_prefix_cache}, \
    {"--no-graphs", NULL, "launch decode steps without CUDA graphs", .flag = &(flags).no_graphs},  \
    {"--max-restarts", "N", "of failed workers, until they last 10 minutes (default: 10)",         \
     .text = &(flags).max_restarts},                                                               \
    {"--step-timeout", "SECONDS", "after which a step counts as stuck (default: 600)", .least = 1, \
     .number = &(flags).step_seconds},                                                             \
    {"--grace", "SECONDS", "that open requests get after SIGTERM (default: 30)",                   \
     .text = &(flags).grace},                                                                      \
    GL_MODEL_OPTIONS((flags).weights)
// clang-format on

/* The result points into `flags`. */
gl_deploy_options gl_deploy_options_of(const gl_cluster_flags *flags);
/* Returns --workers, or else the workers of one lane in all stages. */
uint32_t gl_workers_or_stages(const gl_cluster_flags *flags);
/* These two first download what they need and the Hugging Face cache lacks. */
gl_status gl_open_model_to_run(const gl_cluster_flags *flags, gl_model **model, gl_error *err);
/* Opens the model for a plan or a simulation, which needs only config.json. */
gl_status gl_open_model_to_plan(const gl_cluster_flags *flags, gl_model **model, gl_error *err);
/* Refuses numbers of workers or threads that no job has. */
gl_status gl_check_workers(const gl_cluster_flags *flags, gl_error *err);

#endif
