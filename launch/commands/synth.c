/* synth.c: writes a checkpoint of random weights, laid out like a release. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/host/cores.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/pool.h"
#include "launch/cli/exit_status.h"
#include "launch/cli/options.h"
#include "launch/commands/commands.h"
#include "model/model.h"
#include "model/tensors.h"

enum { PIECE_BYTES = 1 << 20 };
static const uint64_t SHARD_BYTES = 4000000000;

typedef struct {
    gl_tensor tensor;
    uint32_t shard;
    uint64_t offset; /* in the shard's data */
} entry;

typedef struct {
    const char *folder;
    entry *entries;
    size_t count;
    uint32_t shards;
    uint64_t bytes, shard_bytes; /* of all, and of the last shard */
    gl_pool *pool;
    char *pieces; /* one for each thread */
} checkpoint_plan;

static gl_status add_entry(void *context, const gl_tensor *tensor, gl_error *err) {
    (void)err;
    checkpoint_plan *plan = context;
    plan->entries = gl_resize(plan->entries, plan->count + 1, sizeof *plan->entries);
    if (plan->count == 0 || plan->shard_bytes + gl_tensor_release_bytes(tensor) > SHARD_BYTES) {
        plan->shards++;
        plan->shard_bytes = 0;
    }
    plan->entries[plan->count++] = (entry){*tensor, plan->shards - 1, plan->shard_bytes};
    plan->shard_bytes += gl_tensor_release_bytes(tensor);
    plan->bytes += gl_tensor_release_bytes(tensor);
    return GL_OK;
}

/* Returns 0 or an errno. */
static int write_at(int file, const void *data, size_t bytes, uint64_t offset) {
    for (size_t done = 0; done < bytes;) {
        ssize_t wrote =
            pwrite(file, (const char *)data + done, bytes - done, (off_t)(offset + done));
        if (wrote < 0 && errno != EINTR)
            return errno;
        done += (size_t)GL_MAX(wrote, 0);
    }
    return 0;
}

typedef struct {
    const checkpoint_plan *plan;
    const entry *entry;
    int file;
    uint64_t data_start;
    atomic_int failure; /* an errno */
} shard_writer;

static void write_piece(void *context, size_t task, uint32_t thread) {
    shard_writer *writer = context;
    if (writer->failure)
        return;
    const gl_tensor *tensor = &writer->entry->tensor;
    char *piece = writer->plan->pieces + (size_t)thread * PIECE_BYTES;
    uint64_t first = task * PIECE_BYTES, size = gl_dtype_size(gl_tensor_release_dtype(tensor));
    size_t bytes = GL_MIN(gl_tensor_release_bytes(tensor) - first, (uint64_t)PIECE_BYTES);
    if (tensor->integers)
        memcpy(piece, (const char *)tensor->integers + first, bytes);
    else
        gl_tensor_randomize(tensor, first / size, bytes / size, gl_tensor_release_dtype(tensor),
                            piece);
    int failure =
        write_at(writer->file, piece, bytes, writer->data_start + writer->entry->offset + first);
    if (failure)
        writer->failure = failure;
}

static json_t *describe(const entry *item) {
    const gl_tensor *tensor = &item->tensor;
    const char *type = tensor->integers ? "I64"
                       : tensor->fp8    ? "F8_E4M3"
                       : tensor->f32    ? "F32"
                                        : "BF16";
    uint64_t sizes[GL_MAX_TENSOR_DIMS];
    json_t *shape = json_array();
    for (uint32_t i = 0, dims = gl_tensor_shape(tensor, sizes); i < dims; i++)
        json_array_append_new(shape, json_integer((json_int_t)sizes[i]));
    json_int_t offset = (json_int_t)item->offset;
    return json_pack("{s:s, s:o, s:[II]}", "dtype", type, "shape", shape, "data_offsets", offset,
                     offset + (json_int_t)gl_tensor_release_bytes(tensor));
}

static void write_header(shard_writer *writer, const entry *first, const entry *end) {
    json_t *header = json_pack("{s:{s:s}}", "__metadata__", "format", "pt");
    for (const entry *item = first; item < end; item++)
        json_object_set_new(header, item->tensor.name, describe(item));
    uint64_t length = GL_ROUND_UP(json_dumpb(header, NULL, 0, JSON_COMPACT), 8);
    writer->data_start = sizeof length + length;
    char *text = memset(gl_alloc(writer->data_start, 1), ' ', writer->data_start);
    memcpy(text, &length, sizeof length);
    json_dumpb(header, text + sizeof length, length, JSON_COMPACT);
    writer->failure = write_at(writer->file, text, writer->data_start, 0);
    free(text);
    json_decref(header);
}

static gl_status cannot_write(const char *path, int code, gl_error *err) {
    return gl_fail(err, GL_FAILED_PRECONDITION, "cannot write %s: %s", path, strerror(code));
}

static gl_status write_shard(const checkpoint_plan *plan, const char *path, const entry *first,
                             const entry *end, gl_error *err) {
    shard_writer writer = {.plan = plan,
                           .file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)};
    if (writer.file < 0)
        return cannot_write(path, errno, err);
    write_header(&writer, first, end);
    for (writer.entry = first; writer.entry < end && !writer.failure; writer.entry++)
        gl_pool_run(plan->pool,
                    GL_CEIL_DIV(gl_tensor_release_bytes(&writer.entry->tensor), PIECE_BYTES),
                    write_piece, &writer);
    if (close(writer.file) != 0 && !writer.failure)
        writer.failure = errno;
    return writer.failure ? cannot_write(path, writer.failure, err) : GL_OK;
}

static gl_status write_json(const char *folder, const char *name, const json_t *json,
                            gl_error *err) {
    char *path = gl_format("%s/%s", folder, name);
    gl_status status = json_dump_file(json, path, JSON_INDENT(2) | JSON_REAL_PRECISION(15)) == 0
                           ? GL_OK
                           : cannot_write(path, errno, err);
    free(path);
    return status;
}

/* The index comes last, so a folder that was cut short is never taken for a checkpoint. */
static gl_status write_tensors(const checkpoint_plan *plan, gl_error *err) {
    json_t *map = json_object();
    json_t *index = json_pack("{s:{s:I}, s:o}", "metadata", "total_size", (json_int_t)plan->bytes,
                              "weight_map", map);
    gl_status status = GL_OK;
    const entry *next = plan->entries, *end = next + plan->count;
    for (uint32_t shard = 0; shard < plan->shards && status == GL_OK; shard++) {
        char *path =
            gl_format("%s/model-%05u-of-%05u.safetensors", plan->folder, shard + 1, plan->shards);
        const entry *first = next;
        for (; next < end && next->shard == shard; next++)
            json_object_set_new(map, next->tensor.name, json_string(strrchr(path, '/') + 1));
        status = write_shard(plan, path, first, next, err);
        free(path);
    }
    if (status == GL_OK)
        status = write_json(plan->folder, GL_CHECKPOINT_INDEX, index, err);
    json_decref(index);
    return status;
}

static gl_status prepare_folder(const checkpoint_plan *plan, gl_error *err) {
    bool made = mkdir(plan->folder, 0777) == 0;
    DIR *folder = made || errno == EEXIST ? opendir(plan->folder) : NULL;
    if (!folder)
        return cannot_write(plan->folder, errno, err);
    size_t names = 0;
    for (const struct dirent *item; (item = readdir(folder));)
        names += strcmp(item->d_name, ".") != 0 && strcmp(item->d_name, "..") != 0;
    closedir(folder);
    if (names > 0)
        return gl_fail(err, GL_FAILED_PRECONDITION, "%s is not empty; name a new folder",
                       plan->folder);
    struct statvfs disk;
    if (statvfs(plan->folder, &disk) != 0 || disk.f_bavail * disk.f_frsize >= plan->bytes)
        return GL_OK;
    if (made)
        rmdir(plan->folder);
    return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                   "the checkpoint takes %.1f GB, but %s has room for %.1f GB; --random-weights "
                   "runs a config with no checkpoint",
                   (double)plan->bytes / 1e9, plan->folder,
                   (double)(disk.f_bavail * disk.f_frsize) / 1e9);
}

static gl_status synthesize(const gl_model *model, checkpoint_plan *plan, gl_error *err) {
    GL_TRY(gl_model_list_tensors(model, add_entry, plan, err));
    if (model->info.no_draft_layer)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--draft-layer: %s", model->info.no_draft_layer);
    if (model->info.draft_layer)
        GL_TRY(gl_list_draft_tensors(model, add_entry, plan, err));
    GL_TRY(prepare_folder(plan, err));
    GL_TRY(gl_pool_create(gl_host_cores(), &plan->pool, err));
    plan->pieces = gl_alloc(gl_pool_threads(plan->pool), PIECE_BYTES);
    GL_TRY(write_json(plan->folder, "config.json", model->json, err));
    return write_tensors(plan, err);
}

int gl_synth_main(int argc, char **argv) {
    const char *config = NULL;
    checkpoint_plan plan = {0};
    gl_model_options wanted = {.random_weights = true};
    const gl_option options[] = {
        {.name = "CONFIG", .help = "a config.json, or a folder that has one", .text = &config},
        {.name = "DIR", .help = "a new or empty folder", .text = &plan.folder},
        {.name = "--draft-layer",
         .help = "also write the release's draft (MTP) layer",
         .flag = &wanted.draft_layer},
    };
    const gl_command command = {
        .summary = "Writes a checkpoint of random weights for a config, for benchmarks.",
        .example = "gramline synth model/longcat/configs/lite-slice.json /tmp/lite-slice",
        .options = options,
        .option_count = GL_COUNT(options)};
    int exit_status = GL_EXIT_OK;
    if (!gl_parse_options(&command, argc, argv, &exit_status))
        return exit_status;

    double start = gl_seconds();
    gl_model *model = NULL;
    gl_error err;
    if (gl_model_open(config, &wanted, &model, &err) == GL_OK &&
        synthesize(model, &plan, &err) == GL_OK) {
        gl_log("wrote %zu tensors, %.2f GB, to %s in %.1f s", plan.count, (double)plan.bytes / 1e9,
               plan.folder, gl_seconds() - start);
    } else {
        gl_log("%s", err.message);
        exit_status = GL_EXIT_USAGE;
    }
    gl_pool_destroy(plan.pool);
    free(plan.pieces);
    free(plan.entries);
    gl_model_close(model);
    return exit_status;
}
