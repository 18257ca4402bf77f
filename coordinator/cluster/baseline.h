/* baseline.h: what every worker must have in common with the first ones: the model's files, and the
 * kind of processor. Then neither where a request runs nor a restart changes a bit of its result.
 *
 * Threads: it belongs to whichever starts the workers. Any may read the name and the identity. */
#ifndef GL_COORDINATOR_CLUSTER_BASELINE_H
#define GL_COORDINATOR_CLUSTER_BASELINE_H
#include "coordinator/cluster/identity.h"
#include "parallel/control/messages.h"

typedef struct gl_baseline {
    const char *name; /* of the model, as the user typed it */
    gl_identity identity;
    gl_fingerprint files; /* the coordinator's */
    json_t *stamps;       /* the bytes of each sampled file's stamp, by host and path */
    char device[96];      /* the CPU's instruction set or the GPU's model */
    bool has_loaded;      /* some workers have been ready for steps, so `device` is settled */
} gl_baseline;

/* `name` must outlive it. Clear it even after a failure. */
gl_status gl_baseline_take(const char *name, const gl_model *model, const gl_tokenizer *tokenizer,
                           const gl_chat *chat, const gl_api_request *defaults, gl_dtype dtype,
                           gl_baseline *out, gl_error *err);
void gl_baseline_clear(gl_baseline *baseline);

/* Large files are fingerprinted from samples, which can miss a small change. So this fails, with
 * GL_DATA_LOSS, if a sampled file that a worker has loaded is not the very file that its host had
 * before. */
gl_status gl_baseline_check_stamps(gl_baseline *baseline, const char *host,
                                   const Gramline__Control__Loaded *loaded, gl_error *err);

#endif
