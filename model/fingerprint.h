/* fingerprint.h: a hash of each file of a model, which tells whether two processes have opened the
 * same one. Result files keep these hashes, so the method must stay as it is. */
#ifndef GL_MODEL_FINGERPRINT_H
#define GL_MODEL_FINGERPRINT_H
#include "base/host/file_stamp.h"
#include "model/model.h"

/* Each file belongs to one part of the model. LoRA i is part GL_PART_LORAS + i. */
enum { GL_PART_CONFIG, GL_PART_WEIGHTS, GL_PART_LORAS };

typedef struct {
    char *path;
    uint32_t part;
    /* The digest covers each tensor's name, type and shape, and all the values of a checkpoint of
     * up to 1 GiB. A larger one is `sampled`: every tensor is read, but only at even intervals. */
    uint64_t digest;
    bool sampled;
    int descriptor;      /* the model's; -1 for a config, which is read once and not kept open */
    gl_file_stamp stamp; /* from before the digest was taken */
} gl_model_file;

typedef struct {
    gl_model_file *files;
    size_t count;
} gl_fingerprint;

/* Hashes the model's files. One that `known` has with the same stamp is not read again, so workers
 * that share the coordinator's file system read nothing. `known` may be NULL. Clear *out even after
 * a failure. */
gl_status gl_fingerprint_take(const gl_model *model, const gl_fingerprint *known,
                              gl_fingerprint *out, gl_error *err);
void gl_fingerprint_clear(gl_fingerprint *fingerprint);

/* Returns a hash that depends neither on paths nor on the division into files. It is 0 for random
 * weights. */
uint64_t gl_fingerprint_of_part(const gl_fingerprint *fingerprint, uint32_t part);
/* Fails with GL_DATA_LOSS, and names a file of `own`, unless every part is as in `coordinators`. */
gl_status gl_fingerprint_compare(const gl_fingerprint *own, const gl_fingerprint *coordinators,
                                 gl_error *err);
/* Fails if a file has been written to since it was hashed. The model must still be open. */
gl_status gl_fingerprint_check_files(gl_fingerprint *fingerprint, gl_error *err);

#endif
