/* ngram.c: the n-gram tables, and the hash that chooses a token's row in each. */
#include <math.h>

#include "model/families/longcat/longcat.h"

/* With the limits on the vocabulary and the order, this keeps a hash's sum within 64 bits. */
static const double MAX_TABLE_ROWS = 0x1p36;

static const char *spelling(const json_t *json, const char *usual, const char *other) {
    return !gl_json_field(json, usual) && gl_json_field(json, other) ? other : usual;
}

/* Reads the id that ends an n-gram. It may stand alone in a list. */
static gl_status read_eos(const json_t *json, gl_longcat_config *config, gl_error *err) {
    const json_t *field = gl_json_field(json, "eos_token_id");
    const json_t *id = json_array_size(field) == 1 ? json_array_get(field, 0) : field;
    if (!json_is_integer(id) || json_integer_value(id) < 0 ||
        json_integer_value(id) >= config->vocab)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "eos_token_id must be the one id, from 0 to %u, at which n-grams restart; "
                       "list any others in generation_config.json",
                       config->vocab - 1);
    config->eos = (int32_t)json_integer_value(id);
    return GL_OK;
}

gl_status gl_longcat_read_tables(const json_t *json, gl_longcat_config *config, gl_error *err) {
    uint32_t longest = 0, splits = 0;
    double ratio = 0;
    GL_TRY(gl_json_count(json, spelling(json, "emb_neighbor_num", "oe_neighbor_num"), 2,
                         GL_MAX_HISTORY + 1, &longest, err));
    GL_TRY(gl_json_count(json, spelling(json, "emb_split_num", "oe_split_num"), 1,
                         GL_MAX_TABLES / (longest - 1), &splits, err));
    GL_TRY(gl_json_number(json, spelling(json, "ngram_vocab_size_ratio", "oe_vocab_size_ratio"), 0,
                          MAX_TABLE_ROWS / config->vocab, &ratio, err));
    GL_TRY(read_eos(json, config, err));
    config->table_count = splits * (longest - 1);
    if (config->width % config->table_count != 0)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "hidden_size is %u, which does not divide among the %u n-gram tables",
                       config->width, config->table_count);
    uint64_t first_row = 0;
    for (uint32_t i = 0; i < config->table_count; i++) {
        gl_longcat_table *table = &config->tables[i];
        table->order = 2 + i / splits;
        table->first_row = first_row;
        table->rows = (uint64_t)(ratio * config->vocab) + 2 * i + 1;
        table->powers[0] = 1;
        for (uint32_t back = 1; back < table->order; back++)
            table->powers[back] = table->powers[back - 1] * config->vocab % table->rows;
        first_row += table->rows;
    }
    return GL_OK;
}

gl_tensor gl_longcat_table_tensor(const void *opaque, uint32_t index) {
    const gl_longcat_config *config = opaque;
    uint32_t width = config->width / config->table_count;
    return gl_linear_tensor(config->tables[index].rows, width, sqrt(width),
                            "model.ngram_embeddings.embedders.%u.weight", index);
}

/* A window has the ids that an n-gram may use, newest first, and 0 where there is none. */
typedef struct {
    int32_t ids[GL_MAX_HISTORY + 1];
} window;

static void advance(window *recent, int32_t token, int32_t eos) {
    if (recent->ids[0] == eos)
        *recent = (window){0};
    memmove(recent->ids + 1, recent->ids, sizeof recent->ids - sizeof *recent->ids);
    recent->ids[0] = token;
}

void gl_longcat_hash(const void *opaque, const int32_t *history, size_t history_count,
                     const int32_t *tokens, size_t count, uint64_t *rows) {
    const gl_longcat_config *config = opaque;
    window recent = {0};
    for (size_t i = 0; i < history_count; i++)
        advance(&recent, history[i], config->eos);
    for (size_t i = 0; i < count; i++) {
        advance(&recent, tokens[i], config->eos);
        for (uint32_t index = 0; index < config->table_count; index++) {
            const gl_longcat_table *table = &config->tables[index];
            uint64_t sum = 0;
            for (uint32_t back = 0; back < table->order; back++)
                sum += (uint64_t)recent.ids[back] * table->powers[back];
            *rows++ = table->first_row + sum % table->rows;
        }
    }
}
