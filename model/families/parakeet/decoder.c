#include "model/families/parakeet/decoder.h"

#include <math.h>

#include "base/memory.h"

gl_decoder gl_load_decoder(gl_loader *loader, const gl_parakeet_config *config,
                           uint32_t tile_rows) {
    gl_decoder decoder = {.config = config, .tile_rows = tile_rows};
    uint32_t width = config->width;
    decoder.rounded = gl_load_buffer(loader, tile_rows, width * gl_dtype_size(loader->act));
    if (config->speech.predicts_durations) {
        decoder.projector = gl_load_unquantized_affine(
            loader, gl_module_weight("encoder_projector", config->tdt.width, width, 0));
        decoder.tdt = gl_load_tdt(loader, config);
    } else {
        decoder.projector = gl_load_unquantized_affine(
            loader, gl_module_weight("ctc_head", config->vocab, width, 1));
        decoder.logits = gl_load_buffer(loader, tile_rows, config->vocab * sizeof(float));
    }
    return decoder;
}

gl_decoder_buffers gl_load_decoder_buffers(gl_loader *loader, const gl_parakeet_config *config,
                                           uint32_t frames, uint32_t clips) {
    if (config->speech.predicts_durations)
        return (gl_decoder_buffers){.tdt = gl_load_tdt_buffers(loader, config, frames, clips)};
    gl_decoder_buffers buffers = {.pinned_emissions =
                                      gl_load_pinned(loader, frames, sizeof(gl_emission))};
    buffers.best = gl_load_buffer(loader, frames, sizeof(gl_best_token));
    buffers.pinned_best = gl_load_pinned(loader, frames, sizeof(gl_best_token));
    return buffers;
}

static void project(const gl_decoder *decoder, gl_device *device, const float *x, uint32_t rows,
                    float *out) {
    uint32_t width = decoder->config->width;
    device->activate(device, GL_STREAM_MAIN,
                     &(gl_activate_op){.out = decoder->rounded,
                                       .in = x,
                                       .rows = rows,
                                       .width = width,
                                       .in_stride = width,
                                       .scale = 1});
    gl_run_affine(
        device, &decoder->projector,
        (gl_matmul_op){.out = out, .in = decoder->rounded, .rows = rows, .epilogue = GL_STORE_F32});
}

/* Merges each run of one token and drops the blanks, as CTC asks. A NaN is always reported, since
 * it fails the clip. */
static gl_clip_tokens collapse(const gl_best_token *best, gl_frame_range frames, int32_t blank,
                               gl_emission *out) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < frames.count; i++) {
        gl_best_token current = best[i];
        if (isnan(current.logprob) ||
            (current.token != blank && (i == 0 || current.token != best[i - 1].token)))
            out[count++] = (gl_emission){current.token, current.logprob, frames.first + i, 1};
        else if (current.token != blank)
            out[count - 1].duration++;
    }
    return (gl_clip_tokens){out, count};
}

static gl_status read_ctc(const gl_decoder *decoder, const gl_decoder_buffers *buffers,
                          const gl_decoding *decoding, uint32_t rows, gl_clip_tokens *heard,
                          gl_error *err) {
    const gl_speech_pass *pass = decoding->pass;
    pass->device->download(pass->device, GL_STREAM_MAIN, buffers->pinned_best, buffers->best,
                           rows * sizeof(gl_best_token));
    GL_TRY(pass->links->finish(pass->links, GL_STREAM_MAIN, err));
    for (uint32_t i = 0, row = 0; i < pass->count; row += decoding->frames[i++].count)
        heard[i] = collapse(buffers->pinned_best + row, decoding->frames[i],
                            decoder->config->speech.blank, buffers->pinned_emissions + row);
    return GL_OK;
}

gl_status gl_run_decoder(const gl_decoder *decoder, gl_decoder_buffers *buffers,
                         const gl_decoding *decoding, gl_speech_rows rows, gl_clip_tokens *heard,
                         gl_error *err) {
    const gl_parakeet_config *config = decoder->config;
    gl_device *device = decoding->pass->device;
    bool tdt = config->speech.predicts_durations;
    for (size_t first = 0; first < rows.count; first += decoder->tile_rows) {
        uint32_t count = GL_MIN(rows.count - (uint32_t)first, decoder->tile_rows);
        project(decoder, device, rows.x + first * config->width, count,
                tdt ? buffers->tdt.encoded + first * config->tdt.width : decoder->logits);
        if (!tdt)
            device->best_token(
                device, GL_STREAM_MAIN,
                &(gl_best_token_op){buffers->best + first, decoder->logits, count, config->vocab});
    }
    return tdt ? gl_run_tdt(&decoder->tdt, config, &buffers->tdt, decoding, heard, err)
               : read_ctc(decoder, buffers, decoding, rows.count, heard, err);
}
