#include "model/weights/source.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"

/* An FP8 release has one scale for each square block of this many rows and columns. */
enum { BLOCK = 128 };

static bool has_text(const json_t *object, const char *key, const char *wanted) {
    const char *text = json_string_value(json_object_get(object, key));
    return text && strcmp(text, wanted) == 0;
}

gl_status gl_source_configure(gl_source *source, const json_t *config, gl_error *err) {
    const json_t *settings = gl_json_field(config, "quantization_config");
    if (!settings)
        settings = gl_json_field(gl_json_field(config, "text_config"), "quantization_config");
    if (!settings)
        return GL_OK;
    const char *method = json_string_value(json_object_get(settings, "quant_method"));
    if (!has_text(settings, "quant_method", "fp8"))
        return gl_fail(err, GL_UNIMPLEMENTED,
                       "quantization_config.quant_method is %s, but only fp8 is supported; "
                       "--quantize narrows a BF16 release",
                       method ? method : "missing");
    if (gl_json_field(settings, "fmt") && !has_text(settings, "fmt", "e4m3"))
        return gl_fail(err, GL_UNIMPLEMENTED, "quantization_config.fmt must be e4m3");
    const json_t *block = json_object_get(settings, "weight_block_size");
    if (block &&
        (json_array_size(block) != 2 || json_integer_value(json_array_get(block, 0)) != BLOCK ||
         json_integer_value(json_array_get(block, 1)) != BLOCK))
        return gl_fail(err, GL_UNIMPLEMENTED,
                       "quantization_config.weight_block_size must be [%d, %d]", BLOCK, BLOCK);
    source->fp8_release = true;
    source->ignored = gl_json_field(settings, "ignored_layers");
    if (!source->ignored)
        source->ignored = gl_json_field(settings, "modules_to_not_convert");
    return GL_OK;
}

static bool release_would_quantize(const gl_source *source, const gl_tensor *tensor) {
    if (tensor->vector || tensor->filter || tensor->f32 || tensor->unquantized)
        return false;
    for (const char *const *pattern = source->fp8.tensors; pattern && *pattern; pattern++)
        if (fnmatch(*pattern, tensor->name, 0) == 0)
            return true;
    return false;
}

static bool is_ignored(const gl_source *source, const char *name) {
    for (size_t i = 0; i < json_array_size(source->ignored); i++) {
        const json_t *module = json_array_get(source->ignored, i);
        size_t length = json_string_length(module);
        if (length > 0 && strncmp(name, json_string_value(module), length) == 0 &&
            (name[length] == '.' || name[length] == '\0'))
            return true;
    }
    return false;
}

bool gl_is_fp8(const gl_checkpoint *checkpoint, const gl_tensor *tensor) {
    const gl_stored_tensor *stored = gl_checkpoint_find(checkpoint, tensor->name);
    return stored && stored->type == GL_STORED_FP8;
}

bool gl_stored_in_fp8(const gl_source *source, const gl_tensor *tensor) {
    if (source->checkpoint)
        return gl_is_fp8(source->checkpoint, tensor);
    return source->fp8_release && release_would_quantize(source, tensor) &&
           !is_ignored(source, tensor->name);
}

/* FP8 follows the family's own FP8 release, and leaves alone the tensors that the release does. */
static bool would_quantize(const gl_source *source, const gl_tensor *tensor) {
    GL_CHOOSES_AMONG_DTYPES(4);
    if (source->quantize == GL_QUANTIZE_FP8)
        return release_would_quantize(source, tensor);
    return !tensor->f32 && !tensor->unquantized;
}

gl_dtype gl_held_dtype(const gl_source *source, const gl_tensor *tensor, gl_dtype unquantized) {
    gl_dtype stored = gl_stored_in_fp8(source, tensor) ? GL_FP8 : unquantized;
    return would_quantize(source, tensor) ? gl_quantize_dtype(source->quantize, stored) : stored;
}

gl_tensor gl_scale_tensor(const gl_tensor *matrix) {
    gl_tensor scales =
        gl_linear_tensor(GL_CEIL_DIV(matrix->rows, BLOCK), GL_CEIL_DIV(matrix->cols, BLOCK), 0,
                         "%s_scale_inv", matrix->name);
    scales.center = gl_random_scale(GL_FP8, matrix->bound);
    scales.scales = true;
    return gl_slice(scales, matrix->slices, matrix->slice);
}

static gl_status read_stored(const gl_checkpoint *checkpoint, const gl_tensor *tensor,
                             uint64_t first, size_t count, gl_dtype dtype, void *out,
                             gl_error *err) {
    return gl_checkpoint_read(gl_checkpoint_find(checkpoint, tensor->name),
                              gl_tensor_start(tensor) + first, count, dtype, out, err);
}

static gl_status read_scales(const gl_checkpoint *checkpoint, const gl_tensor *blocks,
                             uint64_t first, size_t count, float *scales, gl_error *err) {
    GL_TRY(read_stored(checkpoint, blocks, first, count, GL_F32, scales, err));
    for (size_t i = 0; i < count; i++)
        if (!isfinite(scales[i]))
            return gl_fail(err, GL_DATA_LOSS, "tensor %s holds %g", blocks->name, scales[i]);
    return GL_OK;
}

gl_status gl_check_scales(const gl_checkpoint *checkpoint, const gl_tensor *scales, gl_error *err) {
    size_t count = scales->rows * scales->cols;
    float *values = gl_alloc(count, sizeof *values);
    gl_status status = read_scales(checkpoint, scales, 0, count, values, err);
    free(values);
    return status;
}

/* Reads the scales of `rows` rows. They are stored by blocks of rows, and repeated here for
 * each. */
static gl_status read_row_scales(const gl_checkpoint *checkpoint, const gl_tensor *tensor,
                                 uint64_t first_row, size_t rows, float *scales, gl_error *err) {
    gl_tensor blocks = gl_scale_tensor(tensor);
    for (uint64_t row = first_row; row < first_row + rows; row++, scales += blocks.cols) {
        if (row > first_row && row % BLOCK != 0) {
            memcpy(scales, scales - blocks.cols, blocks.cols * sizeof *scales);
            continue;
        }
        GL_TRY(
            read_scales(checkpoint, &blocks, row / BLOCK * blocks.cols, blocks.cols, scales, err));
    }
    return GL_OK;
}

static gl_status read_dequantized(const gl_checkpoint *checkpoint, const gl_tensor *tensor,
                                  uint64_t first, size_t count, gl_dtype dtype, void *out,
                                  gl_error *err) {
    size_t cols = tensor->cols, in_row = GL_CEIL_DIV(cols, BLOCK), skipped = first % cols;
    size_t rows = GL_CEIL_DIV(skipped + count, cols);
    float *scales = gl_alloc(rows * in_row, sizeof *scales), values[256];
    uint8_t *codes = gl_alloc(count, 1);
    for (size_t code = 0; code < GL_COUNT(values); code++)
        values[code] = gl_fp8_to_f32((uint8_t)code);
    gl_status status = read_row_scales(checkpoint, tensor, first / cols, rows, scales, err);
    if (status == GL_OK)
        status = read_stored(checkpoint, tensor, first, count, GL_FP8, codes, err);
    for (size_t i = 0; i < count && status == GL_OK;) {
        size_t row = (skipped + i) / cols, col = (skipped + i) % cols;
        size_t end = GL_MIN(count, i + GL_MIN(BLOCK - col % BLOCK, cols - col));
        for (float scale = scales[row * in_row + col / BLOCK]; i < end; i++)
            gl_store(out, dtype, i, values[codes[i]] * scale);
    }
    free(scales);
    free(codes);
    return status;
}

gl_status gl_read_tensor(const gl_checkpoint *checkpoint, const gl_tensor *tensor, uint64_t first,
                         size_t count, gl_dtype dtype, void *out, gl_error *err) {
    if (!checkpoint) {
        gl_tensor_randomize(tensor, first, count, dtype, out);
        return GL_OK;
    }
    return dtype != GL_FP8 && gl_is_fp8(checkpoint, tensor)
               ? read_dequantized(checkpoint, tensor, first, count, dtype, out, err)
               : read_stored(checkpoint, tensor, first, count, dtype, out, err);
}

gl_status gl_read_fp8_rows(const gl_checkpoint *checkpoint, const gl_tensor *matrix,
                           uint64_t first_row, size_t rows, void *out, float *scales,
                           gl_error *err) {
    assert(gl_format_of(GL_FP8).group == BLOCK && gl_format_of(GL_FP8).scale_dtype == GL_F32);
    GL_TRY(read_row_scales(checkpoint, matrix, first_row, rows, scales, err));
    return read_stored(checkpoint, matrix, first_row * matrix->cols, rows * matrix->cols, GL_FP8,
                       out, err);
}

typedef struct {
    char text[GL_MAX_DIMS * 22 + 1];
} shape_text;

static shape_text format_shape(const uint64_t *shape, uint32_t dims) {
    shape_text out = {""};
    for (size_t i = 0, used = 0; i < dims; i++)
        used += (size_t)snprintf(out.text + used, sizeof out.text - used, "%s%" PRIu64,
                                 i ? ", " : "", shape[i]);
    return out;
}

/* Returns NULL if the type will do, or else the names of those that would. */
static const char *wanted_types(const gl_tensor *tensor, gl_stored_type type) {
    bool real = type == GL_STORED_BF16 || type == GL_STORED_F16 || type == GL_STORED_F32;
    if (tensor->integers)
        return type == GL_STORED_I64 ? NULL : "I64";
    if (tensor->vector || tensor->filter || tensor->f32 || tensor->scales)
        return real ? NULL : "BF16, F16 or F32";
    return real || type == GL_STORED_FP8 ? NULL : "BF16, F16, F32 or F8_E4M3";
}

gl_status gl_find_tensor(const gl_checkpoint *checkpoint, const gl_tensor *tensor,
                         const gl_stored_tensor **out, gl_error *err) {
    const gl_stored_tensor *stored = *out = gl_checkpoint_find(checkpoint, tensor->name);
    if (!stored) {
        gl_fail(err, GL_DATA_LOSS, "tensor %s is missing", tensor->name);
        return GL_DATA_LOSS;
    }
    const char *wanted = wanted_types(tensor, stored->type);
    if (wanted)
        return gl_fail(err, GL_UNIMPLEMENTED, "tensor %s is %s, but must be %s", tensor->name,
                       stored->type_name, wanted);
    uint64_t shape[GL_MAX_TENSOR_DIMS];
    uint32_t dims = gl_tensor_shape(tensor, shape);
    bool scalar = stored->dims == 0 && dims == 1 && shape[0] == 1;
    if (scalar || (stored->dims == dims && memcmp(stored->shape, shape, dims * sizeof *shape) == 0))
        return GL_OK;
    return gl_fail(err, GL_DATA_LOSS, "tensor %s has shape [%s], but the config needs [%s]",
                   tensor->name, format_shape(stored->shape, stored->dims).text,
                   format_shape(shape, dims).text);
}

gl_status gl_read_integers(const gl_checkpoint *checkpoint, const gl_tensor *tensor, int64_t *out,
                           gl_error *err) {
    const gl_stored_tensor *stored;
    GL_TRY(gl_find_tensor(checkpoint, tensor, &stored, err));
    return gl_checkpoint_read_bytes(stored, 0, stored->bytes, out, err);
}
