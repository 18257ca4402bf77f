/* model_flags.h: the flags that say which weights a model is to have. */
#ifndef GL_LAUNCH_CLI_MODEL_FLAGS_H
#define GL_LAUNCH_CLI_MODEL_FLAGS_H
#include "launch/cli/options.h"
#include "model/model.h"

typedef struct {
    bool random_weights;
    bool draft_layer; /* which no option sets; see gl_model_options */
    int quantize;     /* a gl_quantize */
    int activations;  /* 0 is auto, and 1 is fp8 */
    gl_text_list loras;
} gl_model_flags;

/* The rows of an option table that fill `flags`. */
// clang-format off
#define GL_WEIGHT_OPTIONS(flags)                                                                   \
    {"--quantize", GL_QUANTIZE_CHOICES,                                                            \
     "narrow the matrices to 8 bits while loading (default: none)", .choice = &(flags).quantize},  \
    {"--activations", "auto|fp8",                                                                  \
     "fp8 rounds the inputs of products with FP8 weights (default: auto)",                         \
     .choice = &(flags).activations},                                                              \
    {"--lora", "NAME=DIR", "load a PEFT adapter that requests may choose; repeat it for more",     \
     .texts = &(flags).loras}
#define GL_MODEL_OPTIONS(flags)                                                                    \
    {"--random-weights", NULL, "make weights in place from config.json alone",                     \
     .flag = &(flags).random_weights},                                                             \
    GL_WEIGHT_OPTIONS(flags)
// clang-format on

/* Opens the model as gl_model_open does, with the options that the flags give. */
gl_status gl_open_flagged_model(const char *name, const gl_model_flags *flags, gl_model **out,
                                gl_error *err);

#endif
