#include "launch/cli/model_flags.h"

#include <stdlib.h>

#include "base/memory.h"

_Static_assert(GL_COUNT(((gl_text_list *)0)->items) <= GL_MAX_LORAS, "--lora may repeat");

gl_status gl_open_flagged_model(const char *name, const gl_model_flags *flags, gl_model **out,
                                gl_error *err) {
    gl_model_options options = {.random_weights = flags->random_weights,
                                .draft_layer = flags->draft_layer,
                                .quantize = (gl_quantize)flags->quantize,
                                .fp8_activations = flags->activations != 0};
    gl_status status = GL_OK;
    *out = NULL;
    for (uint32_t i = 0; i < flags->loras.count && status == GL_OK; i++) {
        const char *text = flags->loras.items[i], *sign = strchr(text, '=');
        if (!sign || sign == text || sign[1] == '\0')
            status = gl_fail(err, GL_INVALID_ARGUMENT, "--lora takes NAME=DIR, not '%s'", text);
        else
            options.loras[options.lora_count++] =
                (gl_lora_place){gl_format("%.*s", (int)(sign - text), text), sign + 1};
    }
    if (status == GL_OK)
        status = gl_model_open(name, &options, out, err);
    for (uint32_t i = 0; i < options.lora_count; i++)
        free((char *)options.loras[i].name);
    return status;
}
