/* Times the CPU's step that verifies drafts, against the bandwidth limit for the weights that it
 * reads. It runs a worker's real step on random weights, and counts the bytes of each matrix and of
 * each expert that the step's operations name. */
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/random.h"
#include "launch/bench/measure/figures.h"
#include "launch/cli/exit_status.h"
#include "launch/cli/options.h"
#include "model/model.h"
#include "worker/stage.h"

enum { MOST_ROWS = 1 + GL_MAX_DRAFTS, CHUNK_ROWS = 64, MOST_ROUNDS = 99 };

typedef struct {
    const char *model;
    uint32_t rows, context, rounds, threads;
} settings;

/* The device's own operations, and the bytes that the counting ones have seen. */
static gl_device plain;
static double weight_bytes;

static void count_matmul(gl_device *device, gl_stream stream, const gl_matmul_op *op) {
    weight_bytes += op->rows ? (double)device->matrix_bytes(device, op->matrix) : 0;
    plain.matmul(device, stream, op);
}

static void count_mla_attend(gl_device *device, gl_stream stream, const gl_mla_attend_op *op) {
    weight_bytes += (double)(device->matrix_bytes(device, op->key_up) +
                             device->matrix_bytes(device, op->value_up));
    plain.mla_attend(device, stream, op);
}

static void count_experts(gl_device *device, gl_stream stream, const gl_experts_op *op) {
    double all = (double)(device->matrix_bytes(device, op->gate_up) +
                          device->matrix_bytes(device, op->down));
    for (uint32_t group = 0; group < op->gate_up->groups; group++) {
        bool chosen = false;
        for (size_t i = 0; i < (size_t)op->rows * op->top_k; i++)
            chosen |= (uint32_t)op->choices[i].expert == op->first_expert + group;
        weight_bytes += chosen ? all / op->gate_up->groups : 0;
    }
    plain.experts(device, stream, op);
}

/* This is a lone worker, and one sequence of random tokens whose pages are in order. */
typedef struct {
    Gramline__Control__Share share, *shares[1];
    uint32_t host;
    gl_setup_message setup;
    gl_worker_context ctx;
    gl_stage *stage;
    int32_t *experts, *tokens, *pages;
    uint32_t page_count;
    uint64_t draws;
} sequence;

static gl_status run_span(sequence *s, uint32_t position, uint32_t rows, uint32_t drafts,
                          gl_error *err) {
    const gl_model_info *info = &s->ctx.model->info;
    for (uint32_t i = 0; i < rows; i++)
        s->tokens[position + i] = (int32_t)(gl_random(1, s->draws++) % info->vocab);
    gl_sampling_params greedy = gl_neutral_sampling();
    greedy.temperature = 0;
    uint32_t history = GL_MIN(position, info->history);
    gl_span_message *span = &(gl_span_message){
        .first_position = position,
        .n_tokens = rows,
        .tokens = s->tokens + position,
        .n_history = history,
        .history = s->tokens + position - history,
        .n_pages = s->page_count,
        .pages = s->pages,
        .sampling = &(gl_sampling_message){.params = {sizeof greedy, (uint8_t *)&greedy}},
        .drafts = drafts};
    gl_lane_message *lane = &(gl_lane_message){.n_spans = 1, .spans = &span};
    gl_step_result *result;
    gl_step_timer_begin(s->ctx.timer);
    return gl_stage_run(s->stage, &(gl_step_message){.n_lanes = 1, .lanes = &lane}, &result, err);
}

/* A round measures the limit and then times one step of each size, so that a change in the
 * machine's speed touches both. Each step keeps only its first row. */
static gl_status measure(sequence *s, const settings *wanted, gl_error *err) {
    static double seconds[MOST_ROWS][MOST_ROUNDS], bytes[MOST_ROWS][MOST_ROUNDS],
        shares[MOST_ROWS][MOST_ROUNDS], limits[MOST_ROUNDS];
    uint32_t least = wanted->rows ? wanted->rows : 1, most = wanted->rows ? least : MOST_ROWS;
    uint32_t rounds = wanted->rounds, position = wanted->context;
    for (uint32_t done = 0; done < position; done += CHUNK_ROWS)
        GL_TRY(run_span(s, done, GL_MIN(CHUNK_ROWS, position - done), 0, err));
    for (uint32_t round = 0; round < rounds; round++) {
        gl_device_peaks peaks;
        GL_TRY(plain.measure(s->ctx.device, &peaks, err));
        limits[round] = peaks.bytes_per_second;
        for (uint32_t rows = least; rows <= most; rows++) {
            double start = gl_seconds();
            weight_bytes = 0;
            GL_TRY(run_span(s, position++, rows, rows - 1, err));
            seconds[rows - 1][round] = gl_seconds() - start;
            bytes[rows - 1][round] = weight_bytes;
            shares[rows - 1][round] = weight_bytes / seconds[rows - 1][round] / limits[round];
        }
    }
    printf("%s, %u threads, a limit of %.1f GB/s\nrows  step ms  weights GB  share of the limit\n",
           plain.name, wanted->threads, gl_percentile(limits, rounds, 50) / 1e9);
    for (uint32_t i = least - 1; i < most; i++) {
        double median = gl_percentile(shares[i], rounds, 50); /* which sorts them */
        printf("%4u  %7.1f  %10.2f  %.0f%% (%.0f-%.0f)\n", i + 1,
               1e3 * gl_percentile(seconds[i], rounds, 50),
               gl_percentile(bytes[i], rounds, 50) / 1e9, 100 * median, 100 * shares[i][0],
               100 * shares[i][rounds - 1]);
    }
    return GL_OK;
}

static gl_status load_and_measure(sequence *s, const settings *wanted, gl_error *err) {
    gl_worker_context *ctx = &s->ctx;
    const gl_model_info *info = &ctx->model->info;
    uint32_t context = wanted->context + (wanted->rounds + 1) * MOST_ROWS;
    if (wanted->rows > MOST_ROWS || wanted->rounds > MOST_ROUNDS)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--rows is at most %d, and --rounds %d", MOST_ROWS,
                       MOST_ROUNDS);
    if (gl_is_speech_model(info) || GL_MAX(context, wanted->context) > info->max_context)
        return gl_fail(err, GL_INVALID_ARGUMENT, "this needs a text model with a longer context");
    s->tokens = gl_alloc(context, sizeof *s->tokens);
    s->page_count = GL_CEIL_DIV(context, GL_PAGE_TOKENS);
    s->pages = gl_alloc(s->page_count, sizeof *s->pages);
    for (uint32_t i = 0; i < s->page_count; i++)
        s->pages[i] = (int32_t)i;
    size_t slots = (size_t)info->layers * info->experts;
    s->experts = gl_alloc(slots, sizeof *s->experts);
    for (size_t i = 0; i < slots; i++)
        s->experts[i] = (int32_t)(i % info->experts);
    s->shares[0] = &s->share;
    s->share =
        (Gramline__Control__Share){.end_layer = info->layers, .end_table_row = info->table_rows};
    ctx->setup = &s->setup;
    s->setup = (gl_setup_message){.stages = 1,
                                  .lanes = 1,
                                  .tp_size = 1,
                                  .n_shares = 1,
                                  .shares = s->shares,
                                  .n_experts = slots,
                                  .experts = s->experts,
                                  .expert_slots = info->experts,
                                  .n_hosts = 1,
                                  .hosts = &s->host,
                                  .max_batch_tokens = CHUNK_ROWS,
                                  .max_sequences = 1,
                                  .max_context = context,
                                  .max_drafts = GL_MAX_DRAFTS};
    gl_device_options options = {
        .kind = GL_DEVICE_CPU, .dtype = GL_BF16, .threads = ctx->threads, .host_workers = 1};
    GL_TRY(gl_device_open(&options, &ctx->device, err));
    plain = *ctx->device;
    ctx->device->matmul = count_matmul;
    ctx->device->mla_attend = count_mla_attend;
    ctx->device->experts = count_experts;
    ctx->timer = gl_step_timer_create(ctx->device, 1);
    GL_TRY(gl_context_plan(ctx, err));
    GL_TRY(gl_stage_load(ctx, &s->stage, err));
    GL_TRY(gl_stage_allocate_cache(
        s->stage, &(gl_start_message){.kv_pages = s->page_count, .state_slots = 1}, err));
    return measure(s, wanted, err);
}

int main(int argc, char **argv) {
    settings wanted = {.context = 128, .rounds = 9, .threads = 2};
    const gl_option options[] = {
        {"MODEL", NULL, "a config.json, or a checkpoint's folder", .text = &wanted.model},
        {"--rows", "N", "in a step: one token and its drafts (default: each count in turn)",
         .least = 1, .number = &wanted.rows},
        {"--context", "N", "tokens before the first step (default: 128)", .least = 1,
         .number = &wanted.context},
        {"--rounds", "N", "of which to take the median (default: 9)", .least = 1,
         .number = &wanted.rounds},
        {"--threads", "N", "to compute with (default: 2)", .least = 1, .number = &wanted.threads},
    };
    const gl_command command = {"Times the CPU's step that verifies drafts, on random weights.",
                                "build/tests/verify_bench CONFIG --rows 4", options,
                                GL_COUNT(options)};
    int exit_status;
    if (!gl_parse_options(&command, argc, argv, &exit_status))
        return exit_status;
    gl_model *model;
    gl_error err;
    gl_status status =
        gl_model_open(wanted.model, &(gl_model_options){.random_weights = true}, &model, &err);
    sequence s = {.ctx = {.model = model, .threads = wanted.threads}};
    if (status == GL_OK)
        status = load_and_measure(&s, &wanted, &err);
    gl_stage_destroy(s.stage);
    gl_step_timer_destroy(s.ctx.timer);
    if (s.ctx.device)
        s.ctx.device->close(s.ctx.device);
    free(s.experts);
    free(s.tokens);
    free(s.pages);
    gl_model_close(model);
    if (status != GL_OK)
        gl_log("%s", err.message);
    return status == GL_OK ? GL_EXIT_OK : GL_EXIT_USAGE;
}
