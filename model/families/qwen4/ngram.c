/* ngram.c: the n-gram tables: their sizes, their tensors, and a token's rows in them. */
#include <inttypes.h>
#include <math.h>

#include "base/memory.h"
#include "model/families/qwen4/qwen4.h"

enum { DEFAULT_SEED = 1234, SEED_STEP = 10007, MAX_SHARDS = 4096 };

const gl_qwen4_table *gl_qwen4_table_of(const gl_qwen4_config *config, uint32_t layer) {
    for (uint32_t i = 0; i < config->table_count; i++)
        if (config->tables[i].layer == layer)
            return &config->tables[i];
    return NULL;
}

static gl_status read_layers(const json_t *json, gl_qwen4_config *config, gl_error *err) {
    const json_t *ids = gl_json_field(json, "ple_layer_ids");
    if (ids && !json_is_array(ids))
        return gl_fail(err, GL_INVALID_ARGUMENT, "ple_layer_ids must be a list");
    bool listed[GL_MAX_LAYERS] = {false};
    for (size_t i = 0; i < json_array_size(ids); i++) {
        json_int_t id = json_integer_value(json_array_get(ids, i));
        if (id < 1 || id > config->layers || config->attends[id - 1])
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "ple_layer_ids[%zu] must be a linear_attention layer, from 1 to %u", i,
                           config->layers);
        listed[id - 1] = true;
    }
    for (uint32_t layer = 0; layer < config->layers; layer++) {
        if (!listed[layer])
            continue;
        if (config->table_count == GL_QWEN4_MAX_PLES)
            return gl_fail(err, GL_UNIMPLEMENTED, "ple_layer_ids has more than %d layers",
                           GL_QWEN4_MAX_PLES);
        config->tables[config->table_count++].layer = layer;
    }
    return GL_OK;
}

/* Reads what the hashes of all a model's tables have in common. */
static gl_status read_hash(const json_t *json, const gl_qwen4_config *config, gl_qwen4_hash *hash,
                           gl_error *err) {
    uint32_t most_heads = GL_MAX_TABLES / config->table_count;
    GL_TRY(gl_json_count(json, "ngram_size", 2, GL_MIN(GL_MAX_HISTORY, most_heads) + 1,
                         &hash->longest, err));
    GL_TRY(gl_json_count(json, "heads_per_ngram", 1, most_heads / (hash->longest - 1),
                         &hash->heads_per_order, err));
    const json_t *field = gl_json_field(json, "eos_token_id");
    const json_t *eos = json_is_array(field) ? json_array_get(field, 0) : field;
    if (!json_is_integer(eos) || json_integer_value(eos) < 0 ||
        json_integer_value(eos) >= config->vocab)
        return gl_fail(
            err, GL_INVALID_ARGUMENT,
            "eos_token_id must start with the id, from 0 to %u, at which n-grams restart",
            config->vocab - 1);
    hash->eos = (int32_t)json_integer_value(eos);
    return GL_OK;
}

static gl_status size_tables(const json_t *json, gl_qwen4_config *config, const gl_qwen4_hash *hash,
                             gl_error *err) {
    uint32_t base = 0, multiple = 0, parts = 0;
    GL_TRY(gl_json_count(json, "ngram_vocab_size_base", 1, 1U << 31, &base, err));
    GL_TRY(gl_json_count(json, "make_ngram_vocab_size_divisible_by", 1, 1 << 24, &multiple, err));
    GL_TRY(gl_json_count(json, "split_ngram_parts", 1, MAX_SHARDS, &parts, err));
    const json_t *given = gl_json_field(json, "seed");
    if (given && !json_is_integer(given))
        return gl_fail(err, GL_INVALID_ARGUMENT, "seed must be a whole number");
    uint64_t seed = given ? (uint64_t)json_integer_value(given) : DEFAULT_SEED;
    uint64_t least_size = base, first_row = 0;
    for (uint32_t i = 0; i < config->table_count; i++, seed += SEED_STEP) {
        gl_qwen4_table *table = &config->tables[i];
        table->hash = *hash;
        uint64_t used = gl_qwen4_hash_derive(&table->hash, seed, config->vocab, &least_size);
        table->first_row = first_row;
        table->rows = GL_ROUND_UP(used, multiple);
        table->shard_rows = GL_CEIL_DIV(table->rows, parts);
        table->shards = (uint32_t)GL_CEIL_DIV(table->rows, table->shard_rows);
        first_row += table->rows;
    }
    return GL_OK;
}

gl_status gl_qwen4_read_tables(const json_t *json, gl_qwen4_config *config, gl_model_info *info,
                               gl_error *err) {
    GL_TRY(read_layers(json, config, err));
    if (config->table_count == 0)
        return GL_OK;
    gl_qwen4_hash hash = {0};
    GL_TRY(read_hash(json, config, &hash, err));
    GL_TRY(size_tables(json, config, &hash, err));
    GL_TRY(gl_json_count(json, "ple_conv_kernel_size", 1, 8, &config->ple_taps, err));
    config->ple_width = config->width;
    if (gl_json_field(json, "ple_embed_dim"))
        GL_TRY(gl_json_count(json, "ple_embed_dim", 1, GL_MAX_WIDTH, &config->ple_width, err));
    uint32_t heads = gl_qwen4_hash_heads(&hash);
    if (config->ple_width % heads != 0)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "ple_embed_dim is %u, which does not divide among the %u n-gram heads",
                       config->ple_width, heads);
    info->table_width = config->ple_width / heads;
    info->history = hash.longest - 1;
    for (uint32_t i = 0; i < config->table_count; i++) {
        for (uint32_t head = 0; head < heads; head++)
            info->table_layers[info->tables++] = config->tables[i].layer;
        info->table_parts += config->tables[i].shards;
        info->table_rows += config->tables[i].rows;
    }
    return GL_OK;
}

static gl_tensor_name embedding_name(const gl_qwen4_config *config, uint32_t layer) {
    return gl_name("%s.layers.%u.ple.ple_embedding", config->prefix, layer);
}

gl_tensor gl_qwen4_table_shard(const void *opaque, uint32_t part) {
    const gl_qwen4_config *config = opaque;
    const gl_qwen4_table *table = config->tables;
    for (; part >= table->shards; table++)
        part -= table->shards;
    uint32_t width = config->ple_width / gl_qwen4_hash_heads(&table->hash);
    return gl_linear_tensor(GL_MIN(table->shard_rows, table->rows - part * table->shard_rows),
                            width, sqrt(width), "%s.ngram_embedding.%sweight",
                            embedding_name(config, table->layer).text,
                            table->whole ? "" : gl_name("shard_%u.", part).text);
}

void gl_qwen4_find_whole_tables(gl_qwen4_config *config, const gl_checkpoint *checkpoint,
                                gl_model_info *info) {
    for (uint32_t i = 0; i < config->table_count; i++) {
        gl_qwen4_table *table = &config->tables[i];
        gl_tensor_name module = embedding_name(config, table->layer);
        table->whole =
            gl_checkpoint_find(checkpoint, gl_name("%s.ngram_embedding.weight", module.text).text);
        if (table->whole) {
            info->table_parts -= table->shards - 1;
            table->shards = 1;
            table->shard_rows = table->rows;
        }
    }
}

gl_tensor gl_qwen4_table_scale(const void *opaque, uint32_t layer) {
    return gl_vector_tensor(1, 1, 0, "%s.ngram_embedding.weight_scale",
                            embedding_name(opaque, layer).text);
}

typedef struct {
    gl_tensor multipliers, sizes, offsets;
} hash_tensors;

static hash_tensors name_hash(const gl_qwen4_config *config, const gl_qwen4_table *table) {
    const gl_qwen4_hash *hash = &table->hash;
    gl_tensor_name name = embedding_name(config, table->layer);
    uint32_t heads = gl_qwen4_hash_heads(hash);
    return (hash_tensors){
        gl_integer_tensor(hash->multipliers, hash->longest, "%s.layer_multipliers", name.text),
        gl_integer_tensor(hash->sizes, heads, "%s.ngram_heads_vocab_sizes", name.text),
        gl_integer_tensor(hash->offsets, heads, "%s.ngram_heads_offsets", name.text)};
}

void gl_qwen4_declare_hash(gl_loader *loader, const gl_qwen4_config *config,
                           const gl_qwen4_table *table) {
    hash_tensors tensors = name_hash(config, table);
    gl_declare(loader, (gl_tensor[]){tensors.multipliers, tensors.sizes, tensors.offsets}, 3);
}

static gl_status check_hash(const gl_qwen4_table *table, const hash_tensors *tensors,
                            uint32_t vocab, gl_error *err) {
    const gl_qwen4_hash *hash = &table->hash;
    for (uint32_t i = 0; i < hash->longest; i++)
        if (hash->multipliers[i] < 0 || hash->multipliers[i] > INT64_MAX / vocab)
            return gl_fail(err, GL_DATA_LOSS,
                           "tensor %s has %" PRId64 ", but must lie from 0 to 2^63 / vocab_size",
                           tensors->multipliers.name, hash->multipliers[i]);
    for (uint32_t head = 0; head < gl_qwen4_hash_heads(hash); head++) {
        int64_t size = hash->sizes[head], offset = hash->offsets[head];
        if (size < 1 || offset < 0 || size > (int64_t)table->rows - offset)
            return gl_fail(err, GL_DATA_LOSS,
                           "tensor %s gives head %u %" PRId64 " rows from row %" PRId64
                           " (ngram_heads_offsets), which do not fit the table's %" PRIu64,
                           tensors->sizes.name, head, size, offset, table->rows);
    }
    return GL_OK;
}

gl_status gl_qwen4_read_hashes(gl_qwen4_config *config, const gl_checkpoint *checkpoint,
                               gl_error *err) {
    for (uint32_t i = 0; i < config->table_count; i++) {
        gl_qwen4_table *table = &config->tables[i];
        hash_tensors tensors = name_hash(config, table);
        GL_TRY(gl_read_integers(checkpoint, &tensors.multipliers, table->hash.multipliers, err));
        GL_TRY(gl_read_integers(checkpoint, &tensors.sizes, table->hash.sizes, err));
        GL_TRY(gl_read_integers(checkpoint, &tensors.offsets, table->hash.offsets, err));
        GL_TRY(check_hash(table, &tensors, config->vocab, err));
    }
    return GL_OK;
}

void gl_qwen4_hash_tokens(const void *opaque, const int32_t *history, size_t history_count,
                          const int32_t *tokens, size_t count, uint64_t *rows) {
    const gl_qwen4_config *config = opaque;
    const gl_qwen4_hash *common = &config->tables[0].hash;
    int32_t recent[GL_MAX_HISTORY + 1];
    for (size_t back = 0; back < GL_COUNT(recent); back++)
        recent[back] = back < history_count ? history[history_count - 1 - back] : common->eos;
    for (size_t i = 0; i < count; i++) {
        memmove(recent + 1, recent, sizeof recent - sizeof *recent);
        recent[0] = tokens[i];
        for (uint32_t table = 0; table < config->table_count; table++) {
            gl_qwen4_hash_rows(&config->tables[table].hash, recent, config->tables[table].first_row,
                               rows);
            rows += gl_qwen4_hash_heads(common);
        }
    }
}
