#include "model/weights/formats.h"

#include "base/memory.h"
#include "model/weights/quantize.h"

#define ROW(id, text, ...) {.name = (text), .dtype = GL_##id, __VA_ARGS__},
static const gl_weight_format FORMATS[] = {GL_QUANTIZERS(ROW)};

const gl_weight_format *gl_weight_format_for(gl_quantize quantize) {
    size_t index = (size_t)quantize - 1;
    return index < GL_COUNT(FORMATS) ? &FORMATS[index] : NULL;
}

const gl_weight_format *gl_weight_format_of(gl_dtype dtype) {
    for (size_t i = 0; i < GL_COUNT(FORMATS); i++)
        if (FORMATS[i].dtype == dtype)
            return &FORMATS[i];
    return NULL;
}

const char *gl_quantize_name(gl_quantize quantize) {
    const gl_weight_format *format = gl_weight_format_for(quantize);
    return format ? format->name : "none";
}

size_t gl_weight_row_bytes(gl_dtype dtype, size_t cols) {
    const gl_weight_format *format = gl_weight_format_of(dtype);
    if (!format)
        return cols * gl_dtype_size(dtype);
    return GL_CEIL_DIV(cols * format->bits, 8) +
           GL_CEIL_DIV(cols, format->group) * gl_dtype_size(format->scale_dtype);
}
