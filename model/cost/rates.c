#include "model/cost/rates.h"

#include <math.h>
#include <stdio.h>

#include "kernels/formats.h"
#include "model/cost/constants.h"

/* The CUDA back end expands the keys of a prompt's chunk from this many rows. */
enum { EXPANDED_ROWS = 192 };

double gl_curve_seconds(const gl_rate_curve *curve, double bytes, double flops) {
    if (bytes <= 0 || curve->count == 0)
        return 0;
    const double *x = curve->intensity, *y = curve->seconds_per_byte;
    double intensity = flops / bytes;
    uint32_t above = 0;
    while (above < curve->count && x[above] < intensity)
        above++;
    if (above == 0)
        return bytes * y[0];
    if (above == curve->count)
        return bytes * y[above - 1] * intensity / x[above - 1];
    double part = (intensity - x[above - 1]) / (x[above] - x[above - 1]);
    return bytes * (y[above - 1] + part * (y[above] - y[above - 1]));
}

/* Gives the curve of an operation that is bound either by bandwidth or by arithmetic. */
static gl_rate_curve roofline(double bytes_rate, double flops_rate) {
    return (gl_rate_curve){1, {flops_rate / bytes_rate}, {1 / bytes_rate}};
}

/* The measured limits of an H100, scaled to the GPU in hand. */
typedef struct {
    double copy, cublas;
} limits;

static double weight_bytes(gl_product_kind kind) {
    enum { COLS = 1024 };
    return (double)gl_weight_row_bytes(kind == GL_UNQUANTIZED ? GL_BF16 : GL_FP8, COLS) / COLS;
}

/* Adds that a product of so many rows takes `seconds` for each weight. On a GPU with less
 * arithmetic for its bandwidth than an H100, a few rows may already be bound by that. */
static void add_rows(gl_rate_curve *curve, gl_product_kind kind, limits gpu, double rows,
                     double seconds) {
    double least = curve->count ? curve->seconds_per_byte[curve->count - 1] : 0;
    curve->intensity[curve->count] = 2 * rows / weight_bytes(kind);
    curve->seconds_per_byte[curve->count++] =
        fmax(least, fmax(seconds, 2 * rows / gpu.cublas) / weight_bytes(kind));
}

static double stream_seconds(gl_product_kind kind, limits gpu) {
    double share = kind == GL_UNQUANTIZED ? GL_STREAM_SHARE : GL_QUANTIZED_STREAM_SHARE;
    return weight_bytes(kind) / (share * gpu.copy);
}

/* Only BF16 was timed at 16 and 32 rows. The kernel is the same for 8-bit weights, so those rows
 * are taken to add as much time for each weight. */
static gl_rate_curve few_rows(gl_product_kind kind, limits gpu) {
    gl_rate_curve curve = {0};
    double one = stream_seconds(kind, gpu), saved = stream_seconds(GL_UNQUANTIZED, gpu) - one;
    double bf16 = weight_bytes(GL_UNQUANTIZED) / gpu.copy;
    add_rows(&curve, kind, gpu, 1, one);
    add_rows(&curve, kind, gpu, 16, bf16 / GL_DENSE_16_SHARE - saved);
    add_rows(&curve, kind, gpu, 32, bf16 / GL_DENSE_32_SHARE - saved);
    return curve;
}

/* Between two measured row counts, time lies on the line that joins them. */
static void set_measured_products(gl_rates *rates, gl_product_kind kind, limits gpu) {
    bool tiled = kind != GL_UNQUANTIZED || rates->device.deterministic;
    gl_rate_curve *dense = &rates->dense[kind], *experts = &rates->experts[kind];
    *dense = few_rows(kind, gpu);
    add_rows(dense, kind, gpu, 4096,
             2 * 4096 / ((tiled ? GL_TILED_SHARE : GL_DENSE_4096_SHARE) * gpu.cublas));
    add_rows(experts, kind, gpu, 1, stream_seconds(kind, gpu));
    add_rows(experts, kind, gpu, 4,
             stream_seconds(kind, gpu) * GL_STREAM_SHARE / GL_EXPERTS_4_SHARE);
    add_rows(experts, kind, gpu, 256,
             2 * 256 / ((tiled ? GL_TILED_SHARE : GL_EXPERTS_256_SHARE) * gpu.cublas));
    add_rows(experts, kind, gpu, 512,
             2 * 512 / ((tiled ? GL_TILED_SHARE : GL_EXPERTS_512_SHARE) * gpu.cublas));
}

/* Keeps a curve's points up to so many rows, where `wgmma` takes over at the design's rates. */
static void hand_over(gl_rate_curve *curve, gl_product_kind kind, limits gpu, double rows,
                      double flops_rate) {
    while (curve->intensity[curve->count - 1] > 2 * rows / weight_bytes(kind))
        curve->count--;
    double per_byte = fmax(curve->seconds_per_byte[curve->count - 1], //
                           1 / (GL_DESIGN_SHARE * gpu.copy));
    curve->intensity[curve->count] = 2 * (rows + 1) / weight_bytes(kind);
    curve->seconds_per_byte[curve->count++] = per_byte;
    if (per_byte * flops_rate <= curve->intensity[curve->count - 1])
        return;
    curve->intensity[curve->count] = per_byte * flops_rate;
    curve->seconds_per_byte[curve->count++] = per_byte;
}

static void set_wgmma(gl_rates *rates, limits gpu) {
    double scale = GL_DESIGN_SHARE * gpu.cublas / GL_CUBLAS_RATE;
    for (gl_product_kind kind = GL_QUANTIZED; kind < GL_PRODUCT_KINDS; kind++) {
        /* Weights that are widened go through BF16 instructions, at half the rate. */
        double flops_rate = scale * GL_DEEPGEMM_RATE / (kind == GL_FP8_INPUTS ? 1 : 2);
        hand_over(&rates->dense[kind], kind, gpu, 32, flops_rate);
        hand_over(&rates->experts[kind], kind, gpu, 10, flops_rate);
    }
    rates->latent = roofline(GL_LATENT_SHARE * gpu.copy, scale * GL_FLASHMLA_RATE);
    rates->prompt = roofline(GL_GQA_SHARE * gpu.copy, scale * GL_FLASH_ATTENTION_RATE);
    rates->shares_pages = true;
}

static void set_measured_attention(gl_rates *rates, limits gpu) {
    double latent = GL_LATENT_SHARE * gpu.copy, gqa = GL_GQA_SHARE * gpu.copy;
    double decode_flops =
        GL_LATENT_SHARE * GL_COPY_RATE * GL_LATENT_INTENSITY * gpu.cublas / GL_CUBLAS_RATE;
    rates->latent = roofline(latent, decode_flops);
    rates->gqa = roofline(gqa, decode_flops);
    /* A deterministic device takes prompts with the kernels of decode. */
    bool fixed = rates->device.deterministic;
    rates->prompt = fixed ? rates->gqa : roofline(gqa, GL_PROMPT_SHARE * gpu.cublas);
    rates->expanded_rows = fixed ? UINT32_MAX : EXPANDED_ROWS;
}

static void set_one_curve(gl_rates *rates, gl_rate_curve curve) {
    for (gl_product_kind kind = 0; kind < GL_PRODUCT_KINDS; kind++)
        rates->dense[kind] = rates->experts[kind] = rates->head[kind] = curve;
    rates->latent = rates->gqa = rates->prompt = rates->state = curve;
}

static void set_kernels(gl_rates *rates, const gl_gpu *gpu, limits scaled, bool design) {
    gl_rate_curve f32 = roofline(GL_STATE_SHARE * scaled.copy, GL_F32_SHARE * gpu->f32_flops);
    if (rates->device.dtype != GL_BF16) {
        set_one_curve(rates, f32);
        rates->expanded_rows = UINT32_MAX;
        return;
    }
    rates->state = f32;
    for (gl_product_kind kind = 0; kind < GL_PRODUCT_KINDS; kind++)
        set_measured_products(rates, kind, scaled);
    set_measured_attention(rates, scaled);
    rates->fuses = design && !rates->device.deterministic;
    if (rates->fuses && gpu->wgmma)
        set_wgmma(rates, scaled);
    for (gl_product_kind kind = 0; kind < GL_PRODUCT_KINDS; kind++)
        rates->head[kind] = rates->dense[kind];
}

/* No latency is published for a kernel's own sends between hosts, so they keep NCCL's. */
static void set_stores(gl_rates *rates) {
    rates->store_reach = GL_STORES_IN_STAGE;
    rates->peer_store =
        (gl_link_rate){GL_DESIGN_SHARE * rates->peer.bytes_per_second, GL_PEER_STORE_SECONDS};
    rates->network_store = (gl_link_rate){GL_DESIGN_SHARE * rates->network.bytes_per_second,
                                          rates->network.latency_seconds};
}

gl_rates gl_gpu_rates(const gl_gpu *gpu, gl_device_traits device, gl_prediction prediction) {
    const gl_gpu *h100 = gl_measured_gpu();
    gpu = gpu ? gpu : h100;
    bool design = prediction == GL_FOR_THE_DESIGN;
    limits scaled = {GL_COPY_RATE * gpu->bytes_per_second / h100->bytes_per_second,
                     GL_CUBLAS_RATE * gpu->bf16_flops / h100->bf16_flops};
    gl_rates rates = {
        .device = device,
        .peaks = {gpu->bytes_per_second, device.dtype == GL_BF16 ? gpu->bf16_flops : gpu->f32_flops,
                  gpu->fp8_flops},
        .launch_seconds = GL_LAUNCH_SECONDS,
        .latent_seconds = GL_LATENT_SECONDS,
        .experts_seconds = GL_EXPERTS_SECONDS,
        .route_seconds = GL_ROUTE_SECONDS,
        .small_rate = scaled.copy,
        .logit_seconds = GL_SAMPLE_SECONDS,
        .sampled_at_once = (uint32_t)GL_MULTIPROCESSORS,
        .peer = {GL_NVLINK_RATE * gpu->peer_rate / h100->peer_rate, GL_NVLINK_SECONDS},
        .network = {GL_NETWORK_RATE * gpu->network_rate / h100->network_rate, GL_NETWORK_SECONDS},
        .table_row_seconds = GL_TABLE_ROW_SECONDS};
    rates.device.gpu = true;
    rates.peer_store = rates.peer;
    if (design) {
        set_stores(&rates);
        rates.shared_sample_rate = GL_DESIGN_SHARE * scaled.copy;
    }
    snprintf(rates.name, sizeof rates.name, "%s", gpu->title);
    set_kernels(&rates, gpu, scaled, design);
    return rates;
}

gl_rates gl_cpu_rates(gl_dtype dtype, uint32_t threads, uint32_t per_host) {
    double bandwidth = fmin(threads * GL_CPU_THREAD_RATE, GL_CPU_HOST_RATE / per_host);
    gl_link_rate shared = {GL_SHARED_MEMORY_RATE, GL_SHARED_MEMORY_SECONDS};
    gl_rates rates = {.name = "CPU",
                      .device.dtype = dtype,
                      .shares_pages = true,
                      .launch_seconds = GL_CPU_LAUNCH_SECONDS,
                      .small_rate = bandwidth,
                      .logit_seconds = sizeof(float) / GL_CPU_THREAD_RATE,
                      .sampled_at_once = threads,
                      .peer = shared,
                      .peer_store = shared,
                      .network = {GL_ETHERNET_RATE, GL_ETHERNET_SECONDS},
                      .table_row_seconds = GL_TABLE_ROW_SECONDS};
    set_one_curve(&rates, roofline(bandwidth, threads * GL_CPU_THREAD_FLOPS));
    return rates;
}
