/* checkpoint.h: the safetensors files of a Hugging Face checkpoint. */
#ifndef GL_MODEL_WEIGHTS_CHECKPOINT_H
#define GL_MODEL_WEIGHTS_CHECKPOINT_H
#include "base/dtype.h"
#include "base/status.h"
#include "model/weights/files.h"

enum { GL_MAX_DIMS = 8 };

typedef enum {
    GL_STORED_BF16,
    GL_STORED_F16,
    GL_STORED_F32,
    GL_STORED_FP8,
    GL_STORED_I64,
    GL_STORED_OTHER
} gl_stored_type;

typedef struct {
    char *path;
    int descriptor;
} gl_shard;

typedef struct {
    char *name;
    gl_stored_type type;
    char type_name[16];
    uint32_t dims;
    uint64_t shape[GL_MAX_DIMS];
    const gl_shard *shard;
    uint64_t offset, bytes; /* in the shard's file */
} gl_stored_tensor;

/* A checkpoint does not change once its model is open. The tensors are sorted by name. Each lies
 * within its file, overlaps no other, and has the bytes that its shape needs unless its type is
 * GL_STORED_OTHER. */
typedef struct {
    gl_shard *shards;
    gl_stored_tensor *tensors;
    size_t shard_count, tensor_count;
} gl_checkpoint;

/* Reads the headers of the files that `name`, a file or an index in the folder, stands for. A NULL
 * name finds the model's usual files. On failure *out is NULL. */
gl_status gl_checkpoint_open(const char *folder, const char *name, gl_checkpoint **out,
                             gl_error *err);
/* Accepts NULL. */
void gl_checkpoint_close(gl_checkpoint *checkpoint);
/* Returns NULL if there is no tensor of that name. */
const gl_stored_tensor *gl_checkpoint_find(const gl_checkpoint *checkpoint, const char *name);
bool gl_checkpoint_has_prefix(const gl_checkpoint *checkpoint, const char *prefix);
/* Names that start with `from` get `to` in its place. No name may start with `to` yet. */
void gl_checkpoint_rename(gl_checkpoint *checkpoint, const char *from, const char *to);
/* Reads `count` elements from element `first` on, as gl_convert_stored gives them. Any thread may
 * call these. */
gl_status gl_checkpoint_read(const gl_stored_tensor *tensor, uint64_t first, size_t count,
                             gl_dtype dtype, void *out, gl_error *err);
/* Reads the bytes as they are stored. `offset` counts from the tensor's start. */
gl_status gl_checkpoint_read_bytes(const gl_stored_tensor *tensor, uint64_t offset, size_t bytes,
                                   void *out, gl_error *err);

/* Returns the bytes that this process has read of any checkpoint, which shows that a load is
 * moving. */
uint64_t gl_checkpoint_bytes_read(void);

size_t gl_stored_size(gl_stored_type type);
/* Converts BF16, F16 or F32 elements, at any alignment, to GL_BF16 or GL_F32. FP8 ones can only be
 * copied, as GL_FP8. */
void gl_convert_stored(gl_stored_type type, const void *raw, size_t count, gl_dtype dtype,
                       void *out);

#endif
