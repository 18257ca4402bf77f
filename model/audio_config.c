#include "model/audio_config.h"

#include <stdlib.h>

#include "base/memory.h"
#include "model/config_keys.h"

static gl_status read_settings(const json_t *json, gl_speech_info *speech, gl_error *err) {
    if (gl_require_count(json, "feature_size", speech->mel_bins, err) != GL_OK)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "feature_size must be %u, as num_mel_bins is in config.json",
                       speech->mel_bins);
    GL_TRY(gl_require_count(json, "sampling_rate", speech->sample_rate, err));
    GL_TRY(gl_require_count(json, "n_fft", speech->fft, err));
    GL_TRY(gl_require_count(json, "win_length", speech->window, err));
    GL_TRY(gl_require_count(json, "hop_length", speech->hop, err));
    double preemphasis =
        json_is_null(json_object_get(json, "preemphasis")) ? 0 : speech->preemphasis;
    GL_TRY(gl_json_optional_number(json, "preemphasis", 0, 1, &preemphasis, err));
    speech->preemphasis = (float)preemphasis;
    return GL_OK;
}

/* Returns GL_NOT_FOUND if the file is absent, or has no settings. */
static gl_status read_file(const char *folder, const char *name, bool nested_only,
                           gl_speech_info *speech, gl_error *err) {
    char *path = gl_format("%s/%s", folder, name);
    json_t *json = NULL;
    gl_status status = gl_json_load(path, &json, err);
    const json_t *nested = gl_json_field(json, "feature_extractor");
    if (!nested)
        nested = gl_json_field(json, "audio_processor");
    if (status == GL_OK && nested_only && !nested)
        status = GL_NOT_FOUND;
    if (status == GL_OK && read_settings(nested ? nested : json, speech, err) != GL_OK)
        status = gl_fail_within(err, "%s", path);
    json_decref(json);
    free(path);
    return status;
}

/* As in transformers, the processor's settings hide the older file altogether. */
gl_status gl_read_audio_config(const char *folder, gl_speech_info *speech, gl_error *err) {
    gl_status status = read_file(folder, "processor_config.json", true, speech, err);
    if (status == GL_NOT_FOUND)
        status = read_file(folder, "preprocessor_config.json", false, speech, err);
    return status == GL_NOT_FOUND ? GL_OK : status;
}
