/* config.c: a Parakeet's config.json. A missing key has the value of the 0.6B releases. */
#include "base/memory.h"
#include "model/config_keys.h"
#include "model/families/parakeet/parakeet.h"

enum {
    LONGEST_CLIP = 135000, /* three hours */
    MAX_MEL_BINS = 240,    /* so that its features fit one message to a worker */
    MAX_WIDTH = 1 << 16,
    MAX_CHANNELS = 4096,
    MAX_TAPS = 127,
    MAX_SYMBOLS = 100,
    MAX_DURATION = 1000,
};

static gl_status check_encoder(const json_t *json, const gl_parakeet_config *config,
                               gl_error *err) {
    GL_TRY(gl_require_silu(json, err));
    GL_TRY(gl_require_text(json, "subsampler_hidden_act", "relu", err));
    GL_TRY(gl_require_count(json, "subsampling_factor", GL_SUBSAMPLING, err));
    GL_TRY(gl_require_count(json, "subsampling_conv_kernel_size", 3, err));
    GL_TRY(gl_require_count(json, "subsampling_conv_stride", 2, err));
    if (config->width % config->heads != 0 || config->width % 2 != 0)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "hidden_size is %u, but must be even and divide among the %u heads",
                       config->width, config->heads);
    if (config->speech.mel_bins % GL_SUBSAMPLING != 0)
        return gl_fail(err, GL_UNIMPLEMENTED, "num_mel_bins is %u, but must be a multiple of %d",
                       config->speech.mel_bins, GL_SUBSAMPLING);
    if (config->taps % 2 == 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "conv_kernel_size is %u, but must be odd",
                       config->taps);
    return GL_OK;
}

static gl_status read_encoder(const json_t *json, gl_parakeet_config *config, uint32_t *layers,
                              gl_error *err) {
    if (json && !json_is_object(json))
        return gl_fail(err, GL_INVALID_ARGUMENT, "it must be an object");
    const gl_size_key sizes[] = {
        {"hidden_size", 2, MAX_WIDTH, &config->width},
        {"intermediate_size", 1, MAX_WIDTH, &config->ffn_width},
        {"num_hidden_layers", 1, GL_MAX_LAYERS, layers},
        {"num_attention_heads", 1, MAX_WIDTH, &config->heads},
        {"conv_kernel_size", 1, MAX_TAPS, &config->taps},
        {"subsampling_conv_channels", 1, MAX_CHANNELS, &config->channels},
        {"num_mel_bins", 1, MAX_MEL_BINS, &config->speech.mel_bins},
    };
    GL_TRY(gl_read_size_keys(json, sizes, GL_COUNT(sizes), err));
    GL_TRY(gl_json_optional_flag(json, "scale_input", &config->scale_input, err));
    GL_TRY(gl_json_optional_flag(json, "attention_bias", &config->attention_bias, err));
    GL_TRY(gl_json_optional_flag(json, "convolution_bias", &config->convolution_bias, err));
    return check_encoder(json, config, err);
}

static gl_status read_durations(const json_t *list, gl_tdt_config *tdt, gl_error *err) {
    size_t count = json_array_size(list);
    bool sound = count > 0 && count <= GL_MAX_DURATIONS;
    for (size_t i = 0; i < count && sound; i++) {
        const json_t *item = json_array_get(list, i);
        json_int_t frames = json_is_integer(item) ? json_integer_value(item) : -1;
        sound = frames >= 0 && frames <= MAX_DURATION;
        tdt->durations[i] = (uint32_t)frames;
    }
    if (!sound)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "durations must list 1 to %d whole numbers from 0 to %d", GL_MAX_DURATIONS,
                       MAX_DURATION);
    tdt->duration_count = (uint32_t)count;
    return GL_OK;
}

static gl_status read_tdt(const json_t *json, gl_tdt_config *tdt, gl_error *err) {
    *tdt = (gl_tdt_config){640, 2, 10, {0, 1, 2, 3, 4}, 5};
    const gl_size_key sizes[] = {
        {"decoder_hidden_size", 1, MAX_WIDTH, &tdt->width},
        {"num_decoder_layers", 1, GL_MAX_LSTM_LAYERS, &tdt->lstm_layers},
        {"max_symbols_per_step", 1, MAX_SYMBOLS, &tdt->max_symbols},
    };
    GL_TRY(gl_read_size_keys(json, sizes, GL_COUNT(sizes), err));
    GL_TRY(gl_require_text(json, "hidden_act", "relu", err));
    const json_t *durations = gl_json_field(json, "durations");
    return durations ? read_durations(durations, tdt, err) : GL_OK;
}

static gl_status read_head(const json_t *json, bool tdt, gl_parakeet_config *config,
                           gl_error *err) {
    const char *blank_key = tdt ? "blank_token_id" : "pad_token_id";
    uint32_t blank = tdt ? 8192 : 1024;
    config->vocab = blank + 1;
    const gl_size_key sizes[] = {{"vocab_size", 2, GL_MAX_VOCAB, &config->vocab},
                                 {blank_key, 0, GL_MAX_VOCAB, &blank}};
    GL_TRY(gl_read_size_keys(json, sizes, GL_COUNT(sizes), err));
    if (blank >= config->vocab)
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s is %u, but the vocabulary has %u tokens",
                       blank_key, blank, config->vocab);
    config->speech.blank = (int32_t)blank;
    config->speech.predicts_durations = tdt;
    return tdt ? read_tdt(json, &config->tdt, err) : GL_OK;
}

gl_status gl_parakeet_read_config(const json_t *json, void **out, gl_model_info *info,
                                  gl_error *err) {
    gl_parakeet_config *config = *out = gl_alloc(1, sizeof *config);
    *config = (gl_parakeet_config){.speech = {.mel_bins = 80,
                                              .sample_rate = 16000,
                                              .fft = 512,
                                              .window = 400,
                                              .hop = 160,
                                              .preemphasis = 0.97F},
                                   .width = 1024,
                                   .ffn_width = 4096,
                                   .heads = 8,
                                   .taps = 9,
                                   .channels = 256,
                                   .scale_input = true,
                                   .attention_bias = true,
                                   .convolution_bias = true};
    info->layers = 24;
    if (read_encoder(gl_json_field(json, "encoder_config"), config, &info->layers, err) != GL_OK)
        return gl_fail_within(err, "encoder_config");
    GL_TRY(read_head(json, strcmp(info->architecture, "ParakeetForTDT") == 0, config, err));
    config->speech.filter_reach = config->taps / 2;
    info->speech = config->speech;
    info->vocab = config->vocab;
    info->width = info->stream_width = config->width;
    info->max_context = LONGEST_CLIP;
    return GL_OK;
}
