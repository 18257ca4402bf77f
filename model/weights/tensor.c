#include "model/weights/tensor.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/random.h"
#include "base/vector_clones.h"
#include "kernels/ops.h"
#include "model/weights/quantize.h"

enum { BLOCK = 256 };

gl_tensor_name gl_name(const char *format, ...) {
    gl_tensor_name name;
    va_list args;
    va_start(args, format);
    vsnprintf(name.text, sizeof name.text, format, args);
    va_end(args);
    return name;
}

gl_tensor gl_linear_tensor(uint64_t rows, uint32_t cols, double gain, const char *format, ...) {
    gl_tensor tensor = {.rows = rows, .cols = cols, .bound = (float)(gain * sqrt(3.0 / cols))};
    va_list args;
    va_start(args, format);
    vsnprintf(tensor.name, sizeof tensor.name, format, args);
    va_end(args);
    return tensor;
}

gl_tensor gl_vector_tensor(uint32_t length, double center, double bound, const char *format, ...) {
    gl_tensor tensor = {
        .rows = 1, .cols = length, .vector = true, .center = (float)center, .bound = (float)bound};
    va_list args;
    va_start(args, format);
    vsnprintf(tensor.name, sizeof tensor.name, format, args);
    va_end(args);
    return tensor;
}

gl_tensor gl_bias_of(const gl_tensor *weight, uint32_t length) {
    const char *word = strstr(weight->name, "weight");
    return gl_vector_tensor(length, 0, 0.1, "%.*sbias%s", (int)(word - weight->name), weight->name,
                            word + strlen("weight"));
}

gl_tensor gl_integer_tensor(const int64_t *values, uint32_t length, const char *format, ...) {
    gl_tensor tensor = {.rows = 1, .cols = length, .vector = true, .integers = values};
    va_list args;
    va_start(args, format);
    vsnprintf(tensor.name, sizeof tensor.name, format, args);
    va_end(args);
    return tensor;
}

gl_tensor gl_slice(gl_tensor matrix, uint32_t count, uint32_t index) {
    matrix.slices = count;
    matrix.slice = index;
    return matrix;
}

gl_tensor gl_stored_as(gl_tensor tensor, uint32_t dims, const uint32_t *shape) {
    tensor.dims = dims;
    memcpy(tensor.shape, shape, dims * sizeof *shape);
    return tensor;
}

uint32_t gl_tensor_shape(const gl_tensor *tensor, uint64_t shape[GL_MAX_TENSOR_DIMS]) {
    uint32_t dims = 0;
    for (; dims < tensor->dims; dims++)
        shape[dims] = tensor->shape[dims];
    if (dims > 0)
        return dims;
    if (tensor->slices)
        shape[dims++] = tensor->slices;
    if (!tensor->vector)
        shape[dims++] = tensor->rows;
    if (tensor->filter)
        shape[dims++] = 1;
    shape[dims++] = tensor->cols;
    return dims;
}

uint64_t gl_tensor_key(const gl_tensor *tensor) {
    uint64_t key = 0;
    for (const char *letter = tensor->name; *letter; letter++)
        key = gl_mix(key + (unsigned char)*letter);
    return tensor->slice ? gl_random(key, tensor->slice) : key;
}

/* Does gl_random_weight for BLOCK elements, from a multiple of 4 on, in loops that vectorise. */
GL_WIDEST_VECTORS static void fill_block(uint64_t key, uint64_t first, float bound, gl_bf16 *out) {
    union {
        uint64_t draws[BLOCK / 4];
        int16_t bits[BLOCK];
    } block;
    for (uint64_t i = 0; i < BLOCK / 4; i++)
        block.draws[i] = gl_random(key, first / 4 + i);
    for (size_t i = 0; i < BLOCK; i++)
        out[i] = gl_f32_to_bf16((float)block.bits[i] * (bound / 32768.0F));
}

/* Does gl_random_quantized for BLOCK elements of FP8, from a multiple of 8 on. */
GL_WIDEST_VECTORS static void fill_fp8_block(uint64_t key, uint64_t first, uint8_t *out) {
    uint64_t draws[BLOCK / 8];
    for (uint64_t i = 0; i < BLOCK / 8; i++)
        draws[i] = (gl_random(key, first / 8 + i) & 0x9F9F9F9F9F9F9F9FU) | 0x4040404040404040U;
    memcpy(out, draws, sizeof draws);
}

static void fill_quantized(uint64_t key, uint64_t first, size_t count, gl_dtype dtype,
                           uint8_t *out) {
    for (size_t i = 0; i < count;) {
        if (dtype == GL_FP8 && (first + i) % 8 == 0 && count - i >= BLOCK) {
            fill_fp8_block(key, first + i, out + i);
            i += BLOCK;
        } else {
            out[i] = gl_random_quantized(key, first + i, dtype);
            i++;
        }
    }
}

void gl_tensor_randomize(const gl_tensor *tensor, uint64_t first, size_t count, gl_dtype dtype,
                         void *out) {
    uint64_t key = gl_tensor_key(tensor);
    if (gl_is_quantized(dtype)) {
        fill_quantized(key, first, count, dtype, out);
        return;
    }
    bool bulk = tensor->center == 0;
    for (size_t i = 0; i < count;) {
        if (bulk && (first + i) % 4 == 0 && count - i >= BLOCK) {
            gl_bf16 block[BLOCK];
            fill_block(key, first + i, tensor->bound,
                       dtype == GL_BF16 ? (gl_bf16 *)out + i : block);
            if (dtype == GL_F32)
                gl_widen_bf16(block, BLOCK, (float *)out + i);
            i += BLOCK;
        } else {
            float noise = gl_bf16_to_f32(gl_random_weight(key, first + i, tensor->bound));
            gl_store(out, dtype, i++, gl_bf16_to_f32(gl_f32_to_bf16(tensor->center + noise)));
        }
    }
}
