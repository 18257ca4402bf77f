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

/* How a LoRA applies: as a product beside the matrix's, or merged into a copy of the matrix. */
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
    bool unquantized;        /* never quantised, as a router should not be */
    bool fp8, scales;        /* gl_model_list_tensors marks one in FP8, and then its scales */
    gl_lora_use lora_use;    /* set by the block that loads it */
    float center, bound;     /* random values lie within center +- bound */
    const int64_t *integers; /* the values of an I64 vector, for `synth` */
} gl_tensor;

/* A random one multiplies the size of its input by about `gain`. */
gl_tensor gl_linear_tensor(uint64_t rows, uint32_t cols, double gain, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
gl_tensor gl_vector_tensor(uint32_t length, double center, double bound, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
/* The bias that goes with a weight: its name has "bias" for "weight". */
gl_tensor gl_bias_of(const gl_tensor *weight, uint32_t length);
/* `values` live as long as the model. */
gl_tensor gl_integer_tensor(const int64_t *values, uint32_t length, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Matrix `index` of a stored tensor of [count, rows, cols], such as fused experts. */
gl_tensor gl_slice(gl_tensor matrix, uint32_t count, uint32_t index);
/* The same elements in the same order, but under another shape in the checkpoint. */
gl_tensor gl_stored_as(gl_tensor tensor, uint32_t dims, const uint32_t *shape);

/* The shape as stored. Returns the number of dimensions. */
uint32_t gl_tensor_shape(const gl_tensor *tensor, uint64_t shape[GL_MAX_TENSOR_DIMS]);
/* The stored tensor's element at which this one starts. */
static inline uint64_t gl_tensor_start(const gl_tensor *tensor) {
    return tensor->slice * tensor->rows * tensor->cols;
}

/* As a release stores a tensor that gl_model_list_tensors gives, all its slices included. */
static inline gl_dtype gl_tensor_release_dtype(const gl_tensor *tensor) {
    return tensor->fp8 ? GL_FP8 : tensor->f32 ? GL_F32 : GL_BF16;
}
static inline uint64_t gl_tensor_release_bytes(const gl_tensor *tensor) {
    size_t size = tensor->integers ? sizeof *tensor->integers
                                   : gl_dtype_size(gl_tensor_release_dtype(tensor));
    return (tensor->slices ? tensor->slices : 1) * tensor->rows * tensor->cols * size;
}

/* For gl_random_weight. It depends on the name and slice alone, so every layout draws the same. */
uint64_t gl_tensor_key(const gl_tensor *tensor);
/* Writes `count` random elements, from element `first` on. 8-bit ones want gl_random_scale. */
void gl_tensor_randomize(const gl_tensor *tensor, uint64_t first, size_t count, gl_dtype dtype,
                         void *out);

#endif
