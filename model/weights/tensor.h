/* tensor.h: a tensor that a model expects, and its values under --random-weights. */
#ifndef GL_MODEL_WEIGHTS_TENSOR_H
#define GL_MODEL_WEIGHTS_TENSOR_H
#include <stdbool.h>

#include "base/dtype.h"

enum { GL_MAX_NAME_BYTES = 128, GL_MAX_TENSOR_DIMS = 4 };

typedef struct {
    char text[GL_MAX_NAME_BYTES];
} gl_tensor_name;

gl_tensor_name gl_name(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* A LoRA applies as a product beside the matrix's, or is merged into a copy of the matrix. */
typedef enum { GL_LORA_NONE, GL_LORA_BESIDE, GL_LORA_MERGED } gl_lora_use;

typedef struct {
    char name[GL_MAX_NAME_BYTES];
    uint64_t rows; /* 1 for a vector */
    uint32_t cols;
    uint32_t slices, slice;                   /* see gl_slice */
    uint32_t dims, shape[GL_MAX_TENSOR_DIMS]; /* see gl_stored_as */
    bool vector;
    bool filter;             /* a convolution's, stored as [rows, 1, cols] */
    bool f32;                /* released and held in F32, whatever the others are */
    bool unquantized;        /* whatever --quantize says, as a router should be */
    bool fp8, scales;        /* gl_model_list_tensors marks one in FP8, and then its scales */
    gl_lora_use lora_use;    /* set by the block that loads it */
    float center, bound;     /* random values lie within center +- bound */
    const int64_t *integers; /* the values of an I64 vector, for `synth` */
} gl_tensor;

/* Describes a matrix. With random weights it multiplies the size of its input by about `gain`. */
gl_tensor gl_linear_tensor(uint64_t rows, uint32_t cols, double gain, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
gl_tensor gl_vector_tensor(uint32_t length, double center, double bound, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
/* Describes the bias that goes with a weight: its name has "bias" for "weight". */
gl_tensor gl_bias_of(const gl_tensor *weight, uint32_t length);
/* Describes an I64 vector. `values` must live as long as the model. */
gl_tensor gl_integer_tensor(const int64_t *values, uint32_t length, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Describes matrix `index` of a stored tensor of [count, rows, cols], such as fused experts. */
gl_tensor gl_slice(gl_tensor matrix, uint32_t count, uint32_t index);
/* Gives a tensor another shape in the checkpoint, with the same elements in the same order. */
gl_tensor gl_stored_as(gl_tensor tensor, uint32_t dims, const uint32_t *shape);

/* Writes the shape as stored, and returns the number of dimensions. */
uint32_t gl_tensor_shape(const gl_tensor *tensor, uint64_t shape[GL_MAX_TENSOR_DIMS]);
/* Returns the element of the stored tensor at which this slice starts. */
static inline uint64_t gl_tensor_start(const gl_tensor *tensor) {
    return tensor->slice * tensor->rows * tensor->cols;
}

/* These two say how a release stores a tensor that gl_model_list_tensors gives, with all its
 * slices. */
static inline gl_dtype gl_tensor_release_dtype(const gl_tensor *tensor) {
    return tensor->fp8 ? GL_FP8 : tensor->f32 ? GL_F32 : GL_BF16;
}
static inline uint64_t gl_tensor_release_bytes(const gl_tensor *tensor) {
    size_t size = tensor->integers ? sizeof *tensor->integers
                                   : gl_dtype_size(gl_tensor_release_dtype(tensor));
    return (tensor->slices ? tensor->slices : 1) * tensor->rows * tensor->cols * size;
}

/* Returns the key for gl_random_weight. It depends on the name and slice alone, so every layout
 * draws the same weights. */
uint64_t gl_tensor_key(const gl_tensor *tensor);
/* Writes `count` random elements, from element `first` on. Quantized ones go with
 * gl_random_scale. */
void gl_tensor_randomize(const gl_tensor *tensor, uint64_t first, size_t count, gl_dtype dtype,
                         void *out);

#endif
