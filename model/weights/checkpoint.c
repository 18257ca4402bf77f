#include "model/weights/checkpoint.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/json.h"
#include "base/memory.h"
#include "model/weights/quantize.h"

enum { MAX_HEADER_BYTES = 100 << 20, CONVERT_BYTES = 64 << 10, SPARE_DESCRIPTORS = 64 };

static _Atomic uint64_t bytes_read;

static const struct {
    const char *name;
    size_t size;
} TYPES[GL_STORED_OTHER] = {[GL_STORED_BF16] = {"BF16", 2},
                            [GL_STORED_F16] = {"F16", 2},
                            [GL_STORED_F32] = {"F32", 4},
                            [GL_STORED_FP8] = {"F8_E4M3", 1},
                            [GL_STORED_I64] = {"I64", 8}};

size_t gl_stored_size(gl_stored_type type) {
    return TYPES[type].size;
}

static gl_stored_type type_named(const char *name) {
    gl_stored_type type = 0;
    while (type < GL_STORED_OTHER && strcmp(TYPES[type].name, name) != 0)
        type++;
    return type;
}

static gl_status read_exactly(const gl_shard *shard, uint64_t offset, size_t bytes, void *out,
                              gl_error *err) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got =
            pread(shard->descriptor, (char *)out + done, bytes - done, (off_t)(offset + done));
        if (got > 0)
            done += (size_t)got;
        else if (got == 0)
            return gl_fail(err, GL_DATA_LOSS, "the file ends too soon");
        else if (errno != EINTR)
            return gl_fail(err, GL_DATA_LOSS, "%s", strerror(errno));
    }
    atomic_fetch_add_explicit(&bytes_read, bytes, memory_order_relaxed);
    return GL_OK;
}

uint64_t gl_checkpoint_bytes_read(void) {
    return atomic_load_explicit(&bytes_read, memory_order_relaxed);
}

/* Reads `array`, and returns whether it holds at most `capacity` integers, none negative. */
static bool parse_sizes(const json_t *array, size_t capacity, uint64_t *out) {
    if (!json_is_array(array) || json_array_size(array) > capacity)
        return false;
    for (size_t i = 0; i < json_array_size(array); i++) {
        const json_t *item = json_array_get(array, i);
        if (!json_is_integer(item) || json_integer_value(item) < 0)
            return false;
        out[i] = (uint64_t)json_integer_value(item);
    }
    return true;
}

static bool shape_fits_bytes(const gl_stored_tensor *tensor) {
    uint64_t bytes = gl_stored_size(tensor->type);
    for (uint32_t i = 0; i < tensor->dims; i++)
        if (__builtin_mul_overflow(bytes, tensor->shape[i], &bytes))
            return false;
    return bytes == tensor->bytes;
}

static gl_status parse_tensor(const json_t *entry, uint64_t data_start, uint64_t file_bytes,
                              gl_stored_tensor *tensor, gl_error *err) {
    const char *type = json_string_value(json_object_get(entry, "dtype"));
    const json_t *shape = json_object_get(entry, "shape");
    const json_t *offsets = json_object_get(entry, "data_offsets");
    uint64_t range[2] = {0};
    if (!type)
        return gl_fail(err, GL_DATA_LOSS, "it has no dtype");
    if (!parse_sizes(shape, GL_MAX_DIMS, tensor->shape))
        return gl_fail(err, GL_DATA_LOSS, "its shape is damaged");
    if (json_array_size(offsets) != 2 || !parse_sizes(offsets, 2, range) || range[0] > range[1])
        return gl_fail(err, GL_DATA_LOSS, "its data_offsets are damaged");
    if (range[1] > file_bytes - data_start)
        return gl_fail(err, GL_DATA_LOSS,
                       "it ends at byte %" PRIu64 " of a file of %" PRIu64
                       "; was the download cut short?",
                       data_start + range[1], file_bytes);
    snprintf(tensor->type_name, sizeof tensor->type_name, "%s", type);
    tensor->type = type_named(type);
    tensor->dims = (uint32_t)json_array_size(shape);
    tensor->offset = data_start + range[0];
    tensor->bytes = range[1] - range[0];
    if (tensor->type != GL_STORED_OTHER && !shape_fits_bytes(tensor))
        return gl_fail(err, GL_DATA_LOSS, "its %" PRIu64 " bytes do not match its shape and dtype",
                       tensor->bytes);
    return GL_OK;
}

static int by_offset(const void *left, const void *right) {
    const gl_stored_tensor *a = left, *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static int by_name(const void *left, const void *right) {
    return strcmp(((const gl_stored_tensor *)left)->name, ((const gl_stored_tensor *)right)->name);
}

static gl_status add_tensors(gl_checkpoint *checkpoint, const gl_shard *shard, json_t *header,
                             uint64_t data_start, uint64_t file_bytes, gl_error *err) {
    json_object_del(header, "__metadata__");
    size_t count = json_object_size(header);
    checkpoint->tensors = gl_resize(checkpoint->tensors, checkpoint->tensor_count + count,
                                    sizeof *checkpoint->tensors);
    gl_stored_tensor *added = checkpoint->tensors + checkpoint->tensor_count;
    const char *name;
    json_t *entry;
    json_object_foreach(header, name, entry) {
        gl_stored_tensor *tensor = &checkpoint->tensors[checkpoint->tensor_count++];
        *tensor = (gl_stored_tensor){.name = gl_format("%s", name), .shard = shard};
        if (parse_tensor(entry, data_start, file_bytes, tensor, err) != GL_OK)
            return gl_fail_within(err, "tensor %s", name);
    }
    qsort(added, count, sizeof *added, by_offset);
    for (size_t i = 1; i < count; i++)
        if (added[i].offset < added[i - 1].offset + added[i - 1].bytes)
            return gl_fail(err, GL_DATA_LOSS, "tensors %s and %s overlap", added[i - 1].name,
                           added[i].name);
    return GL_OK;
}

static gl_status read_header(const gl_shard *shard, uint64_t file_bytes, json_t **header,
                             uint64_t *data_start, gl_error *err) {
    uint64_t length = 0;
    GL_TRY(read_exactly(shard, 0, sizeof length, &length, err));
    if (memcmp(&length, "version ", sizeof length) == 0)
        return gl_fail(err, GL_DATA_LOSS, "it is a Git LFS pointer; run `git lfs pull`");
    if (length > MAX_HEADER_BYTES || length + sizeof length > file_bytes)
        return gl_fail(err, GL_DATA_LOSS,
                       "it claims a header of %" PRIu64 " bytes in a file of %" PRIu64, length,
                       file_bytes);
    *data_start = sizeof length + length;
    char *text = gl_alloc(length, 1);
    gl_status status = read_exactly(shard, sizeof length, length, text, err);
    json_error_t syntax;
    if (status == GL_OK && !(*header = json_loadb(text, length, JSON_REJECT_DUPLICATES, &syntax)))
        status = gl_fail(err, GL_DATA_LOSS, "its header is damaged: %s", syntax.text);
    free(text);
    if (status == GL_OK && !json_is_object(*header))
        return gl_fail(err, GL_DATA_LOSS, "its header is not a JSON object");
    return status;
}

static gl_status open_shard(gl_checkpoint *checkpoint, const char *folder, const char *name,
                            gl_error *err) {
    gl_shard *shard = &checkpoint->shards[checkpoint->shard_count++];
    shard->path = gl_format("%s/%s", folder, name);
    /* Without O_NONBLOCK, a FIFO of that name would hang us. */
    shard->descriptor = open(shard->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat file;
    if (shard->descriptor < 0 || fstat(shard->descriptor, &file) != 0)
        return gl_fail(err, errno == ENOENT ? GL_NOT_FOUND : GL_FAILED_PRECONDITION,
                       "cannot read %s: %s", shard->path, strerror(errno));
    if (!S_ISREG(file.st_mode))
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s is not a regular file", shard->path);
    json_t *header = NULL;
    uint64_t data_start = 0, file_bytes = (uint64_t)file.st_size;
    gl_status status = read_header(shard, file_bytes, &header, &data_start, err);
    if (status == GL_OK)
        status = add_tensors(checkpoint, shard, header, data_start, file_bytes, err);
    json_decref(header);
    return status == GL_OK ? GL_OK : gl_fail_within(err, "%s", shard->path);
}

/* Every shard stays open, so a large set gets descriptors beyond those that the process had. */
static gl_status allow_shards(const char *folder, size_t count, gl_error *err) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) != 0 || count <= files.rlim_cur / 4)
        return GL_OK;
    files.rlim_cur = GL_MIN(files.rlim_cur + count, files.rlim_max);
    if (count + SPARE_DESCRIPTORS <= files.rlim_cur && setrlimit(RLIMIT_NOFILE, &files) == 0)
        return GL_OK;
    return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                   "%s has %zu shards, which stay open, but the limit on open files is %ju; raise "
                   "it with `ulimit -n`",
                   folder, count, (uintmax_t)files.rlim_max);
}

static gl_status open_shards(gl_checkpoint *checkpoint, const char *folder, json_t *files,
                             gl_error *err) {
    GL_TRY(allow_shards(folder, json_object_size(files), err));
    checkpoint->shards = gl_alloc(json_object_size(files), sizeof *checkpoint->shards);
    for (void *file = json_object_iter(files); file; file = json_object_iter_next(files, file))
        GL_TRY(open_shard(checkpoint, folder, json_object_iter_key(file), err));
    gl_stored_tensor *tensors = checkpoint->tensors;
    if (checkpoint->tensor_count == 0)
        return gl_fail(err, GL_DATA_LOSS, "%s holds no tensors", folder);
    qsort(tensors, checkpoint->tensor_count, sizeof *tensors, by_name);
    for (size_t i = 1; i < checkpoint->tensor_count; i++)
        if (by_name(&tensors[i - 1], &tensors[i]) == 0)
            return gl_fail(err, GL_DATA_LOSS, "tensor %s is in both %s and %s", tensors[i].name,
                           tensors[i - 1].shard->path, tensors[i].shard->path);
    return GL_OK;
}

gl_status gl_checkpoint_open(const char *folder, const char *name, gl_checkpoint **out,
                             gl_error *err) {
    *out = gl_alloc(1, sizeof **out);
    json_t *files = json_object();
    gl_status status = gl_list_weight_files(folder, name, files, err);
    if (status == GL_OK)
        status = open_shards(*out, folder, files, err);
    json_decref(files);
    if (status != GL_OK) {
        gl_checkpoint_close(*out);
        *out = NULL;
    }
    return status;
}

void gl_checkpoint_close(gl_checkpoint *checkpoint) {
    if (!checkpoint)
        return;
    for (size_t i = 0; i < checkpoint->tensor_count; i++)
        free(checkpoint->tensors[i].name);
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        if (checkpoint->shards[i].descriptor >= 0)
            close(checkpoint->shards[i].descriptor);
        free(checkpoint->shards[i].path);
    }
    free(checkpoint->tensors);
    free(checkpoint->shards);
    free(checkpoint);
}

const gl_stored_tensor *gl_checkpoint_find(const gl_checkpoint *checkpoint, const char *name) {
    gl_stored_tensor wanted = {.name = (char *)name};
    return bsearch(&wanted, checkpoint->tensors, checkpoint->tensor_count, sizeof wanted, by_name);
}

bool gl_checkpoint_has_prefix(const gl_checkpoint *checkpoint, const char *prefix) {
    for (size_t i = 0; i < checkpoint->tensor_count; i++)
        if (strncmp(checkpoint->tensors[i].name, prefix, strlen(prefix)) == 0)
            return true;
    return false;
}

void gl_checkpoint_rename(gl_checkpoint *checkpoint, const char *from, const char *to) {
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        char *name = checkpoint->tensors[i].name;
        if (strncmp(name, from, strlen(from)) == 0) {
            checkpoint->tensors[i].name = gl_format("%s%s", to, name + strlen(from));
            free(name);
        }
    }
    qsort(checkpoint->tensors, checkpoint->tensor_count, sizeof *checkpoint->tensors, by_name);
}

static float f16_to_f32(uint16_t half) {
    uint32_t magnitude = half & 0x7FFFU, bits;
    if (magnitude < 0x0400U) {
        float subnormal = (float)magnitude * 0x1p-24F;
        memcpy(&bits, &subnormal, sizeof bits);
    } else {
        uint32_t exponent_bias = magnitude < 0x7C00U ? 127 - 15 : 255 - 31;
        bits = (magnitude << 13) + (exponent_bias << 23);
    }
    bits |= (uint32_t)(half & 0x8000U) << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static bool is_held_as_stored(gl_stored_type type, gl_dtype dtype) {
    return type == (dtype == GL_BF16  ? GL_STORED_BF16
                    : dtype == GL_F32 ? GL_STORED_F32
                                      : GL_STORED_FP8);
}

void gl_convert_stored(gl_stored_type type, const void *raw, size_t count, gl_dtype dtype,
                       void *out) {
    size_t size = gl_stored_size(type);
    if (is_held_as_stored(type, dtype)) {
        memcpy(out, raw, count * size);
        return;
    }
    assert(gl_dtype_size(dtype) > 1 && (size == 2 || size == 4));
    if (type == GL_STORED_BF16) {
        gl_widen_bf16(raw, count, out);
        return;
    }
    if (type == GL_STORED_F32) {
        gl_round_to_bf16(raw, count, out);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        uint16_t half;
        memcpy(&half, (const char *)raw + i * sizeof half, sizeof half);
        gl_store(out, dtype, i, f16_to_f32(half));
    }
}

gl_status gl_checkpoint_read_bytes(const gl_stored_tensor *tensor, uint64_t offset, size_t bytes,
                                   void *out, gl_error *err) {
    if (read_exactly(tensor->shard, tensor->offset + offset, bytes, out, err) == GL_OK)
        return GL_OK;
    return gl_fail_within(err, "cannot read tensor %s from %s", tensor->name, tensor->shard->path);
}

gl_status gl_checkpoint_read(const gl_stored_tensor *tensor, uint64_t first, size_t count,
                             gl_dtype dtype, void *out, gl_error *err) {
    size_t size = gl_stored_size(tensor->type), most = CONVERT_BYTES / size;
    if (is_held_as_stored(tensor->type, dtype))
        return gl_checkpoint_read_bytes(tensor, first * size, count * size, out, err);
    _Alignas(64) char raw[CONVERT_BYTES];
    for (size_t done = 0; done < count; done += most) {
        size_t chunk = GL_MIN(count - done, most);
        GL_TRY(gl_checkpoint_read_bytes(tensor, (first + done) * size, chunk * size, raw, err));
        gl_convert_stored(tensor->type, raw, chunk, dtype,
                          (char *)out + done * gl_dtype_size(dtype));
    }
    return GL_OK;
}
