#include "model/families/qwen4/hash.h"

#include "base/random.h"

static bool is_prime(uint64_t number) {
    for (uint64_t divisor = 2; divisor * divisor <= number; divisor += divisor == 2 ? 1 : 2)
        if (number % divisor == 0)
            return false;
    return number >= 2;
}

uint64_t gl_qwen4_hash_derive(gl_qwen4_hash *hash, uint64_t seed, uint32_t vocab,
                              uint64_t *least_size) {
    for (uint64_t i = 0; i < hash->longest; i++) {
        uint64_t draw = gl_mix(seed + (i + 2) * 0x9E3779B97F4A7C15ULL);
        hash->multipliers[i] = (int64_t)(2 * (draw % (uint64_t)(INT64_MAX / vocab / 2)) + 1);
    }
    uint64_t used = 0;
    for (uint32_t head = 0; head < gl_qwen4_hash_heads(hash); head++) {
        while (!is_prime(*least_size))
            ++*least_size;
        hash->offsets[head] = (int64_t)used;
        hash->sizes[head] = (int64_t)*least_size;
        used += (*least_size)++;
    }
    return used;
}

void gl_qwen4_hash_rows(const gl_qwen4_hash *hash, const int32_t *recent, uint64_t first_row,
                        uint64_t *rows) {
    uint64_t key = (uint64_t)recent[0] * (uint64_t)hash->multipliers[0];
    bool ended = false;
    for (uint32_t back = 1, head = 0; back < hash->longest; back++) {
        ended = ended || recent[back] == hash->eos;
        key ^= (uint64_t)(ended ? hash->eos : recent[back]) * (uint64_t)hash->multipliers[back];
        for (; head < back * hash->heads_per_order; head++)
            rows[head] =
                first_row + (uint64_t)hash->offsets[head] + key % (uint64_t)hash->sizes[head];
    }
}
