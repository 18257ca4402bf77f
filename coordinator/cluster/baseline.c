#include "coordinator/cluster/baseline.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"

/* Returns whether the file is as the host last had it. */
static bool note_stamp(gl_baseline *baseline, const char *host, const char *path,
                       gl_file_stamp now) {
    char *key = gl_format("%s:%s", host, path);
    const char *noted = json_string_value(json_object_get(baseline->stamps, key));
    gl_file_stamp earlier = now;
    if (noted)
        memcpy(&earlier, noted, sizeof earlier);
    json_object_set_new_nocheck(baseline->stamps, key,
                                json_stringn_nocheck((const char *)&now, sizeof now));
    free(key);
    return !gl_file_stamps_differ(earlier, now);
}

gl_status gl_baseline_take(const char *name, const gl_model *model, const gl_tokenizer *tokenizer,
                           const gl_chat *chat, const gl_api_request *defaults, gl_dtype dtype,
                           gl_baseline *out, gl_error *err) {
    *out = (gl_baseline){.name = name, .stamps = json_object()};
    GL_TRY(gl_fingerprint_take(model, NULL, &out->files, err));
    out->identity =
        gl_identity_of(gl_model_describe(model), &out->files, tokenizer, chat, defaults, dtype);
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host);
    for (size_t i = 0; i < out->files.count; i++)
        if (out->files.files[i].sampled)
            note_stamp(out, host, out->files.files[i].path, out->files.files[i].stamp);
    return GL_OK;
}

void gl_baseline_clear(gl_baseline *baseline) {
    free(baseline->identity.parts);
    gl_fingerprint_clear(&baseline->files);
    json_decref(baseline->stamps);
    *baseline = (gl_baseline){0};
}

gl_status gl_baseline_check_stamps(gl_baseline *baseline, const char *host,
                                   const Gramline__Control__Loaded *loaded, gl_error *err) {
    for (size_t i = 0; i < loaded->n_sampled_files; i++) {
        const Gramline__Control__ModelFile *file = loaded->sampled_files[i];
        gl_file_stamp now = {file->version, file->change, file->attributes};
        if (!note_stamp(baseline, host, file->path, now))
            return gl_fail(err, GL_DATA_LOSS, "its %s has changed since the job started",
                           file->path);
    }
    return GL_OK;
}
