/* parakeet.h: NVIDIA's Parakeet: a conformer encoder under a CTC or a TDT head. */
#ifndef GL_MODEL_FAMILIES_PARAKEET_PARAKEET_H
#define GL_MODEL_FAMILIES_PARAKEET_PARAKEET_H
#include "model/family.h"

enum { GL_MAX_LSTM_LAYERS = 8, GL_MAX_DURATIONS = 32 };

typedef struct {
    uint32_t width, lstm_layers, max_symbols;
    uint32_t durations[GL_MAX_DURATIONS], duration_count;
} gl_tdt_config;

typedef struct {
    gl_speech_info speech;
    uint32_t vocab, width, ffn_width, heads, taps, channels;
    bool scale_input, attention_bias, convolution_bias;
    gl_tdt_config tdt; /* if speech.predicts_durations */
} gl_parakeet_config;

gl_status gl_parakeet_read_config(const json_t *json, void **out, gl_model_info *info,
                                  gl_error *err);

#endif
