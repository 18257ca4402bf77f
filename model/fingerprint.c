#include "model/fingerprint.h"

#include <fcntl.h>
#include <stdlib.h>

#include "base/digest.h"
#include "base/memory.h"
#include "base/random.h"
#include "model/family.h"

/* Hashing WHOLE_BYTES takes about as long as SAMPLES reads of a cold SSD do. */
enum { WHOLE_BYTES = 1 << 30, SAMPLES = 16384, SAMPLE_BYTES = 4096, READ_BYTES = 256 << 10 };

/* A tensor is cut into stretches of `stride` bytes, and up to `bytes` are read of each. */
typedef struct {
    uint64_t stride, bytes;
} sampling;

typedef struct {
    uint64_t offset, bytes;
} extent;

static sampling choose_sampling(const gl_checkpoint *checkpoint) {
    uint64_t total = 0;
    for (size_t i = 0; i < checkpoint->tensor_count; i++)
        total += checkpoint->tensors[i].bytes;
    return total <= WHOLE_BYTES ? (sampling){READ_BYTES, READ_BYTES}
                                : (sampling){total / SAMPLES, SAMPLE_BYTES};
}

/* The place is random, so that samples do not fall in step with a matrix's rows. */
static extent sample_at(const gl_stored_tensor *tensor, sampling plan, uint64_t start) {
    uint64_t stretch = GL_MIN(plan.stride, tensor->bytes - start);
    uint64_t bytes = GL_MIN(plan.bytes, stretch);
    return (extent){start + gl_random(0, start) % (stretch - bytes + 1), bytes};
}

/* Asking for all of a file's samples first lets the disk fetch many at once. */
static void prefetch(const gl_stored_tensor *tensor, sampling plan) {
    for (uint64_t start = 0; start < tensor->bytes; start += plan.stride) {
        extent sample = sample_at(tensor, plan, start);
        posix_fadvise(tensor->shard->descriptor, (off_t)(tensor->offset + sample.offset),
                      (off_t)sample.bytes, POSIX_FADV_WILLNEED);
    }
}

/* Tensors are added up, so that it does not matter which file holds which. */
static gl_status add_tensor(const gl_stored_tensor *tensor, sampling plan, char *buffer,
                            uint64_t *sum, gl_error *err) {
    uint64_t digest = gl_digest_string(gl_digest_string(0, tensor->name), tensor->type_name);
    digest = gl_digest_bytes(digest, tensor->shape, tensor->dims * sizeof *tensor->shape);
    for (uint64_t start = 0; start < tensor->bytes; start += plan.stride) {
        extent sample = sample_at(tensor, plan, start);
        GL_TRY(gl_checkpoint_read_bytes(tensor, sample.offset, sample.bytes, buffer, err));
        digest = gl_digest_bytes(digest, buffer, sample.bytes);
    }
    *sum += digest;
    return GL_OK;
}

static gl_status digest_shard(const gl_checkpoint *checkpoint, const gl_shard *shard, sampling plan,
                              gl_model_file *file, gl_error *err) {
    const gl_stored_tensor *first = checkpoint->tensors, *end = first + checkpoint->tensor_count;
    for (const gl_stored_tensor *tensor = first; tensor < end && file->sampled; tensor++)
        if (tensor->shard == shard)
            prefetch(tensor, plan);
    char *buffer = gl_alloc(plan.bytes, 1);
    gl_status status = GL_OK;
    for (const gl_stored_tensor *tensor = first; tensor < end && status == GL_OK; tensor++)
        if (tensor->shard == shard)
            status = add_tensor(tensor, plan, buffer, &file->digest, err);
    free(buffer);
    return status;
}

static gl_model_file *add_file(gl_fingerprint *out, gl_model_file file) {
    out->files = gl_make_room(out->files, out->count, sizeof file);
    out->files[out->count] = file;
    return &out->files[out->count++];
}

static const gl_model_file *find_file(const gl_fingerprint *among, const gl_model_file *like) {
    for (size_t i = 0; among && i < among->count; i++)
        if (among->files[i].part == like->part && strcmp(among->files[i].path, like->path) == 0)
            return &among->files[i];
    return NULL;
}

static gl_status add_shards(const gl_checkpoint *checkpoint, uint32_t part,
                            const gl_fingerprint *known, gl_fingerprint *out, gl_error *err) {
    sampling plan = choose_sampling(checkpoint);
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        const gl_shard *shard = &checkpoint->shards[i];
        gl_model_file *file = add_file(out, (gl_model_file){.path = gl_format("%s", shard->path),
                                                            .part = part,
                                                            .sampled = plan.bytes < plan.stride,
                                                            .descriptor = shard->descriptor});
        GL_TRY(gl_file_stamp_take(file->descriptor, file->path, &file->stamp, err));
        const gl_model_file *twin = find_file(known, file);
        if (twin && twin->stamp.version == file->stamp.version &&
            twin->stamp.change == file->stamp.change)
            file->digest = twin->digest;
        else
            GL_TRY(digest_shard(checkpoint, shard, plan, file, err));
    }
    return GL_OK;
}

/* These keys say where and by what the file was saved, which changes no answer. */
static gl_model_file *add_config(const json_t *config, const char *folder, const char *name,
                                 uint32_t part, gl_fingerprint *out) {
    static const char *const provenance[] = {"_name_or_path", "base_model_name_or_path",
                                             "transformers_version", "peft_version"};
    json_t *rest = json_copy((json_t *)config);
    for (size_t i = 0; i < GL_COUNT(provenance); i++)
        json_object_del(rest, provenance[i]);
    gl_model_file file = {gl_format("%s/%s", folder, name), part, gl_digest_json(0, rest),
                          .descriptor = -1};
    json_decref(rest);
    return add_file(out, file);
}

gl_status gl_fingerprint_take(const gl_model *model, const gl_fingerprint *known,
                              gl_fingerprint *out, gl_error *err) {
    const gl_model_info *info = &model->info;
    *out = (gl_fingerprint){0};
    gl_model_file *file = add_config(model->json, info->folder, "config.json", GL_PART_CONFIG, out);
    /* This is the one setting that a speech model's preprocessor is free to choose. */
    file->digest =
        gl_digest_bytes(file->digest, &info->speech.preemphasis, sizeof info->speech.preemphasis);
    if (model->checkpoint)
        GL_TRY(add_shards(model->checkpoint, GL_PART_WEIGHTS, known, out, err));
    for (uint32_t i = 0; i < gl_lora_count(model->loras); i++) {
        const gl_lora_files *lora = &model->loras->items[i];
        add_config(lora->config, info->options.loras[i].folder, "adapter_config.json",
                   GL_PART_LORAS + i, out);
        GL_TRY(add_shards(lora->weights, GL_PART_LORAS + i, known, out, err));
    }
    return gl_fingerprint_check_files(out, err);
}

void gl_fingerprint_clear(gl_fingerprint *fingerprint) {
    for (size_t i = 0; i < fingerprint->count; i++)
        free(fingerprint->files[i].path);
    free(fingerprint->files);
    *fingerprint = (gl_fingerprint){0};
}

uint64_t gl_fingerprint_of_part(const gl_fingerprint *fingerprint, uint32_t part) {
    uint64_t sum = 0;
    for (size_t i = 0; i < fingerprint->count; i++)
        sum += fingerprint->files[i].part == part ? fingerprint->files[i].digest : 0;
    return sum;
}

gl_status gl_fingerprint_compare(const gl_fingerprint *own, const gl_fingerprint *coordinators,
                                 gl_error *err) {
    const gl_model_file *culprit = NULL;
    for (const gl_model_file *file = own->files; file < own->files + own->count; file++) {
        if (gl_fingerprint_of_part(own, file->part) ==
            gl_fingerprint_of_part(coordinators, file->part))
            continue;
        culprit = file;
        const gl_model_file *twin = find_file(coordinators, file);
        if (!twin || twin->digest != file->digest)
            break;
    }
    if (!culprit)
        return GL_OK;
    return gl_fail(err, GL_DATA_LOSS, "its %s differs from the one that the coordinator opened",
                   culprit->path);
}

gl_status gl_fingerprint_check_files(gl_fingerprint *fingerprint, gl_error *err) {
    for (size_t i = 0; i < fingerprint->count; i++) {
        gl_model_file *file = &fingerprint->files[i];
        if (file->descriptor >= 0)
            GL_TRY(gl_file_stamp_check(file->descriptor, file->path, &file->stamp, err));
    }
    return GL_OK;
}
