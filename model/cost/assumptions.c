#include "model/cost/assumptions.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>

#include "kernels/sample_parts.h"
#include "model/cost/constants.h"

__attribute__((format(printf, 2, 3))) static void add(gl_assumptions *list, const char *format,
                                                      ...) {
    assert(list->count < GL_MOST_ASSUMPTIONS);
    va_list args;
    va_start(args, format);
    vsnprintf(list->items[list->count++], sizeof *list->items, format, args);
    va_end(args);
}

static void add_measured(gl_assumptions *list, const gl_gpu *gpu, const gl_rates *rates) {
    if (rates->device.dtype == GL_BF16)
        add(list, "Kernels run as timed on one H100: no fusions, and no wgmma for 8-bit weights or "
                  "attention. Between measured row counts, time is interpolated.");
    else
        add(list, "The f32 kernels have not been timed, and get %.0f%% of the maker's peak.",
            100 * GL_F32_SHARE);
    if (gpu != gl_measured_gpu())
        add(list,
            "The %s has not been timed. It gets the H100's rates, scaled by the makers' peaks.",
            gpu->title);
    if (rates->device.deterministic)
        add(list, "--deterministic has not been timed. Its tiled products get the rate of those "
                  "with 8-bit weights, and its prompts that of attention in decode.");
    add(list,
        "NCCL's send and receive take %.0f us and %.0f GB/s within a host, and %.0f us and %.0f "
        "GB/s between hosts, from figures that others published.",
        1e6 * rates->peer.latency_seconds, rates->peer.bytes_per_second / 1e9,
        1e6 * rates->network.latency_seconds, rates->network.bytes_per_second / 1e9);
    add(list, "Every token, drafts too, is sampled with top-p by one block, as was timed.");
    add(list, "Routing is uniform, and lanes wait for the worker that reads the most experts.");
}

static void add_wgmma(gl_assumptions *list) {
    double percent = 100 * GL_DESIGN_SHARE;
    add(list,
        "Products of FP8 weights and activations get %.0f%% of DeepGEMM's %.0f TFLOP/s, from 33 "
        "rows or 11 for an expert.",
        percent, GL_DEEPGEMM_RATE / 1e12);
    add(list,
        "Other products with 8-bit weights get half of that. Both read weights at %.0f%% of a "
        "copy's rate, unless the few-row kernel before them is slower.",
        percent);
    add(list,
        "Latent attention in decode gets %.0f%% of FlashMLA's %.0f TFLOP/s, and reads a page once "
        "for all heads and rows of a span.",
        percent, GL_FLASHMLA_RATE / 1e12);
    add(list, "Attention over prompts gets %.0f%% of FlashAttention-3's %.0f TFLOP/s.", percent,
        GL_FLASH_ATTENTION_RATE / 1e12);
}

static void add_design(gl_assumptions *list, const gl_gpu *gpu, const gl_rates *rates) {
    if (rates->fuses && gpu->wgmma)
        add_wgmma(list);
    if (rates->fuses)
        add(list, "A fusion saves the fixed time of each launch that it replaces.");
    add(list,
        "Sampling up to %d rows takes %d launches, and three readings of the logits at %.0f%% of a "
        "copy's rate.",
        GL_MOST_SHARED_ROWS, GL_SHARED_SAMPLE_LAUNCHES, 100 * GL_DESIGN_SHARE);
    add(list, "Within a host, a gather or an exchange by peer stores takes %.0f us and %.0f GB/s.",
        1e6 * rates->peer_store.latency_seconds, rates->peer_store.bytes_per_second / 1e9);
    add(list, "Between hosts, an exchange that kernels send takes %.0f us and %.0f GB/s.",
        1e6 * rates->network_store.latency_seconds, rates->network_store.bytes_per_second / 1e9);
}

gl_assumptions gl_list_assumptions(const gl_gpu *gpu, gl_device_traits device,
                                   gl_prediction prediction) {
    gl_assumptions list = {0};
    gl_rates rates = gl_gpu_rates(gpu, device, prediction);
    (prediction == GL_FOR_THE_DESIGN ? add_design : add_measured)(&list, gpu, &rates);
    return list;
}
