/* hash.h: the XOR hash that chooses a token's rows of one n-gram table. */
#ifndef GL_MODEL_FAMILIES_QWEN4_HASH_H
#define GL_MODEL_FAMILIES_QWEN4_HASH_H
#include "model/info.h"

/* Each order of n-gram, from 2 to `longest`, has `heads_per_order` heads, and each head has a run
 * of the table's rows to itself. */
typedef struct {
    uint32_t longest, heads_per_order;
    int32_t eos; /* stands for every id before itself, and before the sequence */
    int64_t multipliers[GL_MAX_HISTORY + 1];
    int64_t sizes[GL_MAX_TABLES], offsets[GL_MAX_TABLES];
} gl_qwen4_hash;

static inline uint32_t gl_qwen4_hash_heads(const gl_qwen4_hash *hash) {
    return (hash->longest - 1) * hash->heads_per_order;
}

/* Fills the three arrays as a new model has them: the sizes are the primes from *least_size up,
 * which is moved past them. Returns the rows that the heads use. */
uint64_t gl_qwen4_hash_derive(gl_qwen4_hash *hash, uint64_t seed, uint32_t vocab,
                              uint64_t *least_size);
/* Writes a row for each head. `recent` has the token, then the ids before it, newest first. */
void gl_qwen4_hash_rows(const gl_qwen4_hash *hash, const int32_t *recent, uint64_t first_row,
                        uint64_t *rows);

#endif
