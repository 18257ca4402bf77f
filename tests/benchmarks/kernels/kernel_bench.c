/* kernel_bench.c: times each operation at real models' sizes, against the device's peaks. */
#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/benchmarks/kernels/hybrid_workloads.h"
#include "tests/benchmarks/kernels/speech_workloads.h"
#include "tests/kernels/arguments.h"

static const char usage[] =
    "usage: kernel_bench --device cpu|cuda [--small] [--deterministic] [--threads N]\n"
    "                    [--weights int8|fp8] [--activations fp8] [PATTERN...]\n"
    "Times each operation in bf16, and gives its share of the peaks measured in the same run.\n"
    "  --small   toy sizes, to rehearse on a slow or emulated device\n"
    "  --weights of the dense products and the experts, in place of bf16\n"
    "  --activations  fp8 also rounds their inputs, and needs --weights fp8\n"
    "  PATTERN   keeps rows whose name contains it, such as 'matmul*rows=1 '\n";

static const model_shape lite = {.width = 3072,
                                 .dense_width = 6144,
                                 .vocab = 131072,
                                 .max_context = 32768,
                                 .experts = 256,
                                 .expert_width = 1024,
                                 .route_options = 384,
                                 .top_k = 12,
                                 .real_choices = 8,
                                 .mla = {32, 1536, 512, 128, 64, 128}};
static const model_shape toy = {.width = 64,
                                .dense_width = 64,
                                .vocab = 256,
                                .max_context = 256,
                                .experts = 4,
                                .expert_width = 64,
                                .route_options = 16,
                                .top_k = 3,
                                .real_choices = 2,
                                .mla = {1, 64, 512, 128, 64, 128}};

static const hybrid_shape smollm2 = {.ffn_width = 1536, .turned = 64, .gqa = {9, 3, 64}};
static const hybrid_shape llama = {.turned = 128, .gqa = {32, 8, 128}};
static const hybrid_shape qwen = {.width = 2560,
                                  .copies = 4,
                                  .turned = 64,
                                  .taps = 4,
                                  .table_width = 160,
                                  .table_heads = 16,
                                  .gqa = {24, 2, 256},
                                  .index = {4, 128, 4, 512},
                                  .delta = {16, 48, 128, 128}};
static const hybrid_shape toy_hybrid = {.width = 32,
                                        .copies = 2,
                                        .ffn_width = 32,
                                        .turned = 8,
                                        .taps = 4,
                                        .table_width = 16,
                                        .table_heads = 2,
                                        .gqa = {2, 1, 16},
                                        .index = {2, 16, 4, 4},
                                        .delta = {1, 1, 16, 16}};

static const speech_shape parakeet = {.heads = 8,
                                      .head_dim = 128,
                                      .ffn_width = 4096,
                                      .taps = 9,
                                      .bins = 128,
                                      .channels = 256,
                                      .vocab = 1025};
static const speech_shape toy_speech = {
    .heads = 1, .head_dim = 64, .ffn_width = 64, .taps = 3, .bins = 8, .channels = 8, .vocab = 33};

typedef struct {
    stopwatch watch;
    const model_shape *model;
    gl_device_peaks peaks;
    char **patterns;
    char name[80]; /* of the row in hand */
    unsigned printed;
} bench;

static uint32_t scaled(const bench *b, uint32_t count) {
    return b->watch.small && count > 64 ? 65 + count / 256 : count;
}

/* Names the next row, and says whether it is wanted. The space lets a pattern end a number. */
__attribute__((format(printf, 2, 3))) static bool next_row(bench *b, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(b->name, sizeof b->name, format, args);
    va_end(args);
    return is_selected(b->name, b->patterns);
}

static void print_row(bench *b, timing t) {
    double bytes_rate = t.bytes / t.seconds, flops_rate = t.flops / t.seconds;
    printf("%-46s %10.1f %8.1f %5.0f%% %8.2f %5.0f%%\n", b->name, 1e6 * t.seconds, bytes_rate / 1e9,
           100 * bytes_rate / b->peaks.bytes_per_second, flops_rate / 1e12,
           100 * flops_rate / b->peaks.flops);
    b->printed++;
}

static void time_dense(bench *b, uint32_t rows) {
    const model_shape *m = b->model;
    const gl_mla_shape *a = &m->mla;
    const struct {
        const char *name;
        uint32_t outs, cols, in_a_layer;
        gl_epilogue epilogue;
        gl_dtype dtype;
        bool gated;
    } products[] = {
        {"latents", a->q_rank + a->kv_rank + a->rope_dim, m->width, 2, GL_STORE_F32, GL_BF16,
         false},
        {"queries", a->heads * (a->nope_dim + a->rope_dim), a->q_rank, 2, GL_STORE_ACT, GL_BF16,
         false},
        {"attention_out", m->width, a->heads * a->v_dim, 2, GL_ADD_F32, GL_BF16, false},
        {"gate_up", 2 * m->dense_width, m->width, 2, GL_STORE_ACT, GL_BF16, true},
        {"down", m->width, m->dense_width, 2, GL_ADD_F32, GL_BF16, false},
        {"router", m->route_options, m->width, 1, GL_STORE_F32, GL_F32, false},
        {"head", m->vocab, m->width, 0, GL_STORE_F32, GL_BF16, false},
    };
    timing layer = {0};
    bool whole_layer = true;
    for (size_t i = 0; i < GL_COUNT(products); i++) {
        gl_matrix shape = {1, products[i].outs, products[i].cols, products[i].dtype,
                           .gated = products[i].gated};
        if (shape.dtype == GL_BF16)
            shape.dtype = b->watch.weights;
        uint32_t times = products[i].in_a_layer;
        if (!next_row(b, "matmul %s %ux%u rows=%u ", products[i].name, shape.rows, shape.cols,
                      rows)) {
            whole_layer &= times == 0;
            continue;
        }
        timing t = time_matmul(&b->watch, shape, products[i].epilogue, rows);
        print_row(b, t);
        layer = (timing){layer.seconds + times * t.seconds, layer.bytes + times * t.bytes,
                         layer.flops + times * t.flops};
    }
    next_row(b, "all matmuls of a layer rows=%u", rows);
    if (whole_layer)
        print_row(b, layer);
}

/* A wide row has twice the model's heads, as LongCat-Flash has twice Lite's. */
static void time_latent_decodes(bench *b) {
    static const struct {
        uint32_t sequences, each, context;
        bool wide;
    } steps[] = {{1, 1, 256, false},   {1, 1, 4096, false},   {1, 1, 32768, false},
                 {32, 1, 1024, false}, {128, 1, 4096, false}, {64, 2, 4096, false},
                 {128, 1, 4096, true}, {64, 2, 4096, true}};
    for (size_t i = 0; i < GL_COUNT(steps); i++) {
        uint32_t sequences = GL_CEIL_DIV(steps[i].sequences, b->watch.small ? 16 : 1);
        uint32_t each = steps[i].each, context = scaled(b, steps[i].context);
        model_shape model = *b->model;
        model.mla.heads *= steps[i].wide ? 2 : 1;
        if (next_row(b, "mla_decode context=%u rows=%u %s%s", context, sequences * each,
                     each > 1 ? "in pairs " : "", steps[i].wide ? "wide " : ""))
            print_row(b, time_mla_decode(&b->watch, &model, sequences, each, context));
    }
}

static void time_all(bench *b) {
    static const uint32_t dense_rows[] = {1, 8, 16, 32, 64, 512, 4096};
    static const struct {
        const char *name;
        workload_fn *time;
        uint32_t rows[8]; /* end with 0 */
    } others[] = {
        {"mla_prefill", time_mla_prefill, {512, 4096}},
        {"experts", time_experts, {1, 16, 128, 2048, 4096, 8192, 16384}},
        {"norm", time_norm, {1, 64, 4096}},
        {"mla_store", time_mla_store, {1, 64, 4096}},
        {"route", time_route, {1, 64, 4096}},
        {"combine", time_combine, {1, 64, 4096}},
        {"sample greedy", time_greedy, {1, 64}},
        {"sample top_p", time_top_p, {1, 64}},
    };
    for (size_t i = 0; i < GL_COUNT(dense_rows); i++)
        time_dense(b, scaled(b, dense_rows[i]));
    time_latent_decodes(b);
    for (size_t i = 0; i < GL_COUNT(others); i++)
        for (const uint32_t *rows = others[i].rows; *rows; rows++)
            if (next_row(b, "%s rows=%u ", others[i].name, scaled(b, *rows)))
                print_row(b, others[i].time(&b->watch, b->model, scaled(b, *rows)));
}

static void time_hybrids(bench *b) {
    static const struct {
        const char *name;
        hybrid_workload_fn *time;
        const hybrid_shape *model;
        step_shape steps[9]; /* end with zeros */
    } rows[] = {
        // clang-format off
        {"gqa_attend smollm2", time_gqa_attend, &smollm2,
         {{1, 1, 64}, {1, 1, 512}, {1, 1, 8192}, {16, 1, 256}, {1, 512, 512}, {1, 4096, 4096}}},
        {"gqa_attend llama", time_gqa_attend, &llama, {{1, 1, 5000}, {1, 4096, 4096}}},
        {"gqa_attend qwen", time_gqa_attend, &qwen,
         {{1, 1, 2048}, {1, 1, 16384}, {16, 1, 2048}, {16, 1, 16384}, {1, 256, 2048}, {1, 256, 16384},
          {1, 256, 16640}, {1, 4096, 4096}}},
        {"gqa_select", time_gqa_select, &qwen, {{1, 1, 16384}, {1, 1, 262144}, {1, 256, 16384}}},
        {"gqa_store smollm2", time_gqa_store, &smollm2, {{1, 1, 30}, {16, 1, 30}, {1, 512, 512}}},
        {"gqa_store qwen", time_gqa_store, &qwen, {{1, 1, 30}, {1, 512, 512}}},
        {"convolve", time_convolve, &qwen, {{1, 1, 30}, {16, 1, 30}, {1, 512, 512}}},
        {"delta", time_delta, &qwen, {{1, 1, 30}, {16, 1, 30}, {1, 512, 512}}},
        {"residual_norm", time_residual_norm, &qwen, {{1, 1, 1}, {1, 512, 512}}},
        {"residual_mix", time_residual_mix, &qwen, {{1, 1, 1}, {1, 512, 512}}},
        {"residual_gate", time_residual_gate, &qwen, {{1, 1, 1}, {1, 512, 512}}},
        {"activate", time_activate, &smollm2, {{1, 1, 1}, {1, 512, 512}}},
        {"gather fp8", time_fp8_gather, &qwen, {{1, 1, 1}, {1, 512, 512}}},
        // clang-format on
    };
    for (size_t i = 0; i < GL_COUNT(rows); i++)
        for (const step_shape *real = rows[i].steps; real->each; real++) {
            step_shape step = {GL_CEIL_DIV(real->sequences, b->watch.small ? 8 : 1),
                               scaled(b, real->each), scaled(b, real->context)};
            if (next_row(b, "%s context=%u %s=%u ", rows[i].name, step.context,
                         step.each > 1 ? "prefill" : "rows", step.sequences * step.each))
                print_row(
                    b, rows[i].time(&b->watch, b->watch.small ? &toy_hybrid : rows[i].model, step));
        }
}

static void time_speech(bench *b) {
    static const struct {
        const char *name;
        speech_workload_fn *time;
        uint32_t frames[4]; /* end with 0 */
        gl_key_mask mask;
    } rows[] = {
        {"relative_attend full", time_relative_attend, .frames = {125, 375, 2048}},
        {"relative_attend local", time_relative_attend, {2048, 8192}, {GL_MASK_LOCAL, 128, 128}},
        {"relative_attend chunked", time_relative_attend, {2048}, {GL_MASK_CHUNKED, 70, 13}},
        {"feed_forward", time_feed_forward, .frames = {125, 375, 2048}},
        {"glu_convolve", time_glu_convolve, .frames = {375}},
        {"layer_norm", time_layer_norm, .frames = {375}},
        {"subsample", time_subsample, .frames = {375}},
        {"best_token", time_best_token, .frames = {375}},
    };
    for (size_t i = 0; i < GL_COUNT(rows); i++)
        for (const uint32_t *frames = rows[i].frames; *frames; frames++) {
            gl_clip_span clip = {0, scaled(b, *frames), rows[i].mask};
            if (next_row(b, "speech %s frames=%u ", rows[i].name, clip.rows))
                print_row(b,
                          rows[i].time(&b->watch, b->watch.small ? &toy_speech : &parakeet, clip));
        }
}

static void measure_peaks(bench *b) {
    gl_device *device = NULL;
    gl_error err;
    stopwatch_must(gl_device_open(&b->watch.options, &device, &err), &err);
    /* A device's peak is that of the weights that it holds. */
    b->watch.device = device;
    stopwatch_matrix(&b->watch, (gl_matrix){1, 64, 64, .dtype = b->watch.weights});
    stopwatch_must(device->finish(device, GL_STREAM_MAIN, &err), &err);
    stopwatch_must(device->measure(device, &b->peaks, &err), &err);
    if (b->watch.fp8_inputs && b->peaks.fp8_flops > 0)
        b->peaks.flops = b->peaks.fp8_flops;
    printf("%s%s: peaks of %.1f GB/s and %.2f TFLOP/s\n", device->name,
           device->deterministic ? ", deterministic" : "", b->peaks.bytes_per_second / 1e9,
           b->peaks.flops / 1e12);
    printf("%-46s %10s %8s %6s %8s %6s\n", "", "us", "GB/s", "share", "TFLOP/s", "share");
    device->close(device);
}

static bool parse_arguments(int argc, char **argv, stopwatch *watch) {
    static const struct option options[] = {{"device", required_argument, NULL, 'd'},
                                            {"small", no_argument, NULL, 's'},
                                            {"deterministic", no_argument, NULL, 'e'},
                                            {"threads", required_argument, NULL, 't'},
                                            {"weights", required_argument, NULL, 'w'},
                                            {"activations", required_argument, NULL, 'a'},
                                            {0}};
    watch->options = (gl_device_options){
        .dtype = GL_BF16, .threads = (uint32_t)sysconf(_SC_NPROCESSORS_ONLN), .host_workers = 1};
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        if (option == 'd')
            watch->options.kind = device_named(optarg);
        else if (option == 's')
            watch->small = true;
        else if (option == 'e')
            watch->options.deterministic = true;
        else if (option == 't')
            watch->options.threads = (uint32_t)strtoul(optarg, NULL, 10);
        else if (option == 'w' && strcmp(optarg, "int8") == 0)
            watch->weights = GL_INT8;
        else if (option == 'w' && strcmp(optarg, "fp8") == 0)
            watch->weights = GL_FP8;
        else if (option == 'a' && strcmp(optarg, "fp8") == 0)
            watch->fp8_inputs = true;
        else
            return false;
    }
    return watch->options.kind != GL_DEVICE_AUTO && watch->options.threads > 0 &&
           (!watch->fp8_inputs || watch->weights == GL_FP8);
}

int main(int argc, char **argv) {
    bench b = {0};
    if (!parse_arguments(argc, argv, &b.watch)) {
        fputs(usage, stderr);
        return 2;
    }
    b.model = b.watch.small ? &toy : &lite;
    b.patterns = argv + optind;
    setvbuf(stdout, NULL, _IOLBF, 0);
    measure_peaks(&b);
    time_all(&b);
    time_hybrids(&b);
    time_speech(&b);
    if (!b.printed)
        fputs("kernel_bench: no row matches\n", stderr);
    return b.printed ? 0 : 2;
}
