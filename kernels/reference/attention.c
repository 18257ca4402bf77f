/* attention.c: multi-head latent attention, in its absorbed form. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/reference/reference.h"

/* Returns the index in the cache at which a position of the row's sequence starts. */
static size_t slot_start(const gl_mla_shape *shape, const gl_batch *batch, size_t row,
                         int32_t position) {
    size_t page = (size_t)batch->pages[batch->page_starts[row] + position / GL_PAGE_TOKENS];
    return (page * GL_PAGE_TOKENS + position % GL_PAGE_TOKENS) * (shape->kv_rank + shape->rope_dim);
}

static void rotate(double *values, const gl_mla_cache *cache, int32_t position) {
    for (size_t j = 0; j < cache->shape.rope_dim / 2; j++) {
        double angle = (float)position * cache->frequencies[j];
        double even = values[2 * j], odd = values[2 * j + 1];
        values[2 * j] = even * cos(angle) - odd * sin(angle);
        values[2 * j + 1] = even * sin(angle) + odd * cos(angle);
    }
}

void gl_reference_mla_store(gl_device *device, gl_stream stream, const gl_mla_store_op *op) {
    const gl_mla_shape *shape = &op->cache.shape;
    double *key = gl_alloc(shape->rope_dim, sizeof *key);
    for (size_t r = 0; r < op->batch.rows; r++) {
        const float *query = op->latents + r * (shape->q_rank + shape->kv_rank + shape->rope_dim);
        const float *latent = query + shape->q_rank;
        gl_reference_rms_norm(op->q_latent, device->dtype, r * shape->q_rank, query, op->q_norm,
                              shape->q_rank, op->eps);
        int32_t position = op->batch.positions[r];
        if (position < 0)
            continue;
        size_t slot = slot_start(shape, &op->batch, r, position);
        gl_reference_rms_norm(op->cache.slots, device->dtype, slot, latent, op->kv_norm,
                              shape->kv_rank, op->eps);
        gl_reference_widen(key, latent, GL_F32, shape->kv_rank, shape->rope_dim);
        rotate(key, &op->cache, position);
        for (size_t i = 0; i < shape->rope_dim; i++)
            gl_store(op->cache.slots, device->dtype, slot + shape->kv_rank + i, (float)key[i]);
    }
    free(key);
}

/* mixed = the mean of the row's cached latents, weighted by softmax(scale * query . slot). */
static void mix_latents(double *mixed, const double *query, const gl_mla_attend_op *op,
                        gl_dtype act, size_t row) {
    const gl_mla_shape *shape = &op->cache.shape;
    int32_t keys = op->batch.positions[row] + 1;
    double *scores = gl_alloc((size_t)keys, sizeof *scores);
    double largest = -INFINITY, total = 0;
    for (int32_t p = 0; p < keys; p++) {
        size_t slot = slot_start(shape, &op->batch, row, p);
        double sum = 0;
        for (size_t i = 0; i < shape->kv_rank + shape->rope_dim; i++)
            sum += query[i] * gl_load(op->cache.slots, act, slot + i);
        scores[p] = op->scale * sum;
        largest = fmax(largest, scores[p]);
    }
    for (int32_t p = 0; p < keys; p++)
        total += exp(scores[p] - largest);
    memset(mixed, 0, shape->kv_rank * sizeof *mixed);
    for (int32_t p = 0; p < keys; p++) {
        size_t slot = slot_start(shape, &op->batch, row, p);
        double share = exp(scores[p] - largest) / total;
        for (size_t i = 0; i < shape->kv_rank; i++)
            mixed[i] += share * gl_load(op->cache.slots, act, slot + i);
    }
    free(scores);
}

static void attend_head(double *out, const gl_mla_attend_op *op, gl_dtype act, size_t row,
                        uint32_t head) {
    const gl_mla_shape *shape = &op->cache.shape;
    size_t first = (row * shape->heads + head) * (shape->nope_dim + shape->rope_dim);
    double *nope = gl_alloc(shape->nope_dim, sizeof *nope);
    double *query = gl_alloc(shape->kv_rank + shape->rope_dim, sizeof *query);
    double *mixed = gl_alloc(shape->kv_rank, sizeof *mixed);
    gl_reference_widen(nope, op->queries, act, first, shape->nope_dim);
    gl_reference_project(query, op->key_up, head, nope);
    gl_reference_widen(query + shape->kv_rank, op->queries, act, first + shape->nope_dim,
                       shape->rope_dim);
    rotate(query + shape->kv_rank, &op->cache, op->batch.positions[row]);
    mix_latents(mixed, query, op, act, row);
    gl_reference_project(out, op->value_up, head, mixed);
    free(nope);
    free(query);
    free(mixed);
}

void gl_reference_mla_attend(gl_device *device, gl_stream stream, const gl_mla_attend_op *op) {
    const gl_mla_shape *shape = &op->cache.shape;
    double *out = gl_alloc(shape->v_dim, sizeof *out);
    for (size_t r = 0; r < op->batch.rows; r++)
        for (uint32_t head = 0; head < shape->heads; head++) {
            bool padding = op->batch.positions[r] < 0;
            if (!padding)
                attend_head(out, op, device->dtype, r, head);
            for (size_t i = 0; i < shape->v_dim; i++)
                gl_store(op->out, device->dtype, (r * shape->heads + head) * shape->v_dim + i,
                         padding ? 0 : (float)out[i]);
        }
    free(out);
}
