/* gqa.c: grouped-query attention, and the indexer that makes it sparse. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/reference/reference.h"

static size_t page_of(const gl_batch *batch, size_t row, int32_t position) {
    return (size_t)batch->pages[batch->page_starts[row] + position / GL_PAGE_TOKENS];
}

/* A token's slot has its key heads, then its value heads. */
static size_t slot_start(const gl_gqa_shape *shape, const gl_batch *batch, size_t row,
                         int32_t position) {
    return (page_of(batch, row, position) * GL_PAGE_TOKENS + position % GL_PAGE_TOKENS) * 2 *
           shape->kv_heads * shape->head_dim;
}

typedef struct {
    uint32_t dim;
    const float *norm; /* may be NULL */
    float eps;
    gl_rotation rotation;
} head_recipe;

/* Normalises and rotates one head, into out[first...]. */
static void finish_head(void *out, gl_dtype dtype, size_t first, const float *in,
                        head_recipe recipe, int32_t position) {
    float *head = gl_alloc(recipe.dim, sizeof *head);
    memcpy(head, in, recipe.dim * sizeof *head);
    if (recipe.norm)
        gl_reference_rms_norm(head, GL_F32, 0, in, recipe.norm, recipe.dim, recipe.eps);
    size_t half = recipe.rotation.dims / 2;
    for (size_t i = 0; i < half; i++) {
        double angle = (float)position * recipe.rotation.frequencies[i];
        double low = head[i], high = head[i + half];
        head[i] = (float)(low * cos(angle) - high * sin(angle));
        head[i + half] = (float)(high * cos(angle) + low * sin(angle));
    }
    for (size_t i = 0; i < recipe.dim; i++)
        gl_store(out, dtype, first + i, head[i]);
    free(head);
}

void gl_reference_gqa_store(gl_device *device, gl_stream stream, const gl_gqa_store_op *op) {
    const gl_gqa_shape *shape = &op->cache.shape;
    size_t dim = shape->head_dim, kv_width = shape->kv_heads * dim;
    head_recipe query = {shape->head_dim, op->q_norm, op->eps, op->rotation};
    head_recipe key = {shape->head_dim, op->k_norm, op->eps, op->rotation};
    for (size_t r = 0; r < op->batch.rows; r++) {
        int32_t position = op->batch.positions[r];
        const float *row = op->projected + r * op->row_stride;
        for (size_t h = 0; h < shape->heads; h++)
            finish_head(op->queries, device->dtype, (r * shape->heads + h) * dim,
                        row + h * op->query_stride, query, position);
        if (position < 0)
            continue;
        const float *keys = row + (size_t)shape->heads * op->query_stride;
        size_t slot = slot_start(shape, &op->batch, r, position);
        for (size_t h = 0; h < shape->kv_heads; h++)
            finish_head(op->cache.pages, device->dtype, slot + h * dim, keys + h * dim, key,
                        position);
        for (size_t i = kv_width; i < 2 * kv_width; i++)
            gl_store(op->cache.pages, device->dtype, slot + i, keys[i]);
    }
}

/* Returns the element of the pages at which the key of a position's block starts. */
static size_t block_start(const gl_gqa_select_op *op, size_t row, int32_t position) {
    size_t token = page_of(&op->batch, row, position) * GL_PAGE_TOKENS + position % GL_PAGE_TOKENS;
    return token / op->shape.block_tokens * op->shape.head_dim;
}

static float *raw_key_at(const gl_gqa_select_op *op, size_t row, int32_t position) {
    return op->raw_keys.values + op->batch.state_slots[row] * op->raw_keys.slot_stride +
           (size_t)(position % gl_raw_key_rows(op->shape)) * op->shape.head_dim;
}

static void add_raw_key(const gl_gqa_select_op *op, gl_dtype act, size_t row) {
    const gl_index_shape *shape = &op->shape;
    int32_t position = op->batch.positions[row], place = position % (int32_t)shape->block_tokens;
    memcpy(raw_key_at(op, row, position),
           op->projected + row * op->row_stride + (size_t)shape->heads * shape->head_dim,
           shape->head_dim * sizeof(float));
    if (place + 1 < (int32_t)shape->block_tokens)
        return;
    float *mean = gl_alloc(shape->head_dim, sizeof *mean);
    for (size_t i = 0; i < shape->head_dim; i++) {
        for (int32_t each = position - place; each <= position; each++)
            mean[i] += raw_key_at(op, row, each)[i];
        mean[i] /= (float)shape->block_tokens;
    }
    finish_head(op->pages, act, block_start(op, row, position), mean,
                (head_recipe){shape->head_dim, op->k_norm, op->eps, op->rotation},
                position - place);
    free(mean);
}

static int compare_blocks(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

static void choose_blocks(const gl_gqa_select_op *op, gl_dtype act, size_t row) {
    const gl_index_shape *shape = &op->shape;
    int32_t position = op->batch.positions[row];
    uint32_t count = (uint32_t)(position + 1) / shape->block_tokens;
    float *scores = gl_alloc(count, sizeof *scores);
    void *query = gl_alloc(shape->head_dim, sizeof(float));
    for (size_t h = 0; h < shape->heads; h++) {
        finish_head(query, act, 0, op->projected + row * op->row_stride + h * shape->head_dim,
                    (head_recipe){shape->head_dim, op->q_norm, op->eps, op->rotation}, position);
        for (uint32_t block = 0; block < count; block++) {
            size_t key = block_start(op, row, (int32_t)(block * shape->block_tokens));
            double sum = 0;
            for (size_t i = 0; i < shape->head_dim; i++)
                sum += (double)gl_load(query, act, i) * gl_load(op->pages, act, key + i);
            scores[block] += (float)fmax(sum, 0);
        }
    }
    int32_t *ranked = gl_reference_rank(scores, count);
    size_t kept = GL_MIN(count, shape->most_blocks);
    qsort(ranked, kept, sizeof *ranked, compare_blocks);
    memcpy(op->blocks + row * shape->most_blocks, ranked, kept * sizeof *ranked);
    free(ranked);
    free(query);
    free(scores);
}

void gl_reference_gqa_select(gl_device *device, gl_stream stream, const gl_gqa_select_op *op) {
    for (size_t r = 0; r < op->batch.rows; r++)
        if (op->batch.positions[r] >= 0) {
            add_raw_key(op, device->dtype, r);
            if (op->blocks)
                choose_blocks(op, device->dtype, r);
        }
}

/* Writes the slot of each key that the row sees, and returns how many there are. */
static size_t list_visible(size_t *slots, const gl_gqa_attend_op *op, size_t row) {
    uint32_t keys = (uint32_t)(op->batch.positions[row] + 1), tail = 0;
    size_t count = 0;
    if (op->blocks) {
        uint32_t complete = keys / op->block_tokens;
        tail = complete * op->block_tokens;
        for (size_t b = 0; b < GL_MIN(complete, op->most_blocks); b++)
            for (int32_t i = 0; i < (int32_t)op->block_tokens; i++)
                slots[count++] = slot_start(
                    &op->cache.shape, &op->batch, row,
                    op->blocks[row * op->most_blocks + b] * (int32_t)op->block_tokens + i);
    }
    for (uint32_t p = tail; p < keys; p++)
        slots[count++] = slot_start(&op->cache.shape, &op->batch, row, (int32_t)p);
    return count;
}

static void attend_head(const gl_gqa_attend_op *op, gl_dtype act, size_t row, size_t head,
                        const size_t *slots, size_t count) {
    const gl_gqa_shape *shape = &op->cache.shape;
    size_t dim = shape->head_dim, first = (row * shape->heads + head) * dim;
    size_t key = head / (shape->heads / shape->kv_heads) * dim, value = key + shape->kv_heads * dim;
    double *shares = gl_alloc(count, sizeof *shares);
    double largest = -INFINITY, total = 0;
    for (size_t k = 0; k < count; k++) {
        for (size_t i = 0; i < dim; i++)
            shares[k] += (double)gl_load(op->queries, act, first + i) *
                         gl_load(op->cache.pages, act, slots[k] + key + i);
        shares[k] *= op->scale;
        largest = fmax(largest, shares[k]);
    }
    for (size_t k = 0; k < count; k++) {
        shares[k] = exp(shares[k] - largest);
        total += shares[k];
    }
    for (size_t i = 0; i < dim; i++) {
        double sum = 0;
        for (size_t k = 0; k < count; k++)
            sum += shares[k] / total * gl_load(op->cache.pages, act, slots[k] + value + i);
        if (op->gates && count > 0)
            sum *=
                gl_reference_sigmoid(op->gates[row * op->row_stride + head * op->gate_stride + i]);
        gl_store(op->out, act, first + i, (float)sum);
    }
    free(shares);
}

void gl_reference_gqa_attend(gl_device *device, gl_stream stream, const gl_gqa_attend_op *op) {
    for (size_t r = 0; r < op->batch.rows; r++) {
        size_t *slots = gl_alloc((size_t)op->batch.positions[r] + 1, sizeof *slots);
        size_t count = list_visible(slots, op, r);
        for (size_t head = 0; head < op->cache.shape.heads; head++)
            attend_head(op, device->dtype, r, head, slots, count);
        free(slots);
    }
}
