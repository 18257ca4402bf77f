/* loader.h: puts a model's tensors and buffers on a device.
 *
 * A family states its tensors once, as calls to a loader. Without a device the same calls only
 * list and count, which gives the checkpoint's check, `synth` and the planner's costs.
 * The first failure is kept in `error`, and later calls do nothing. */
#ifndef GL_MODEL_WEIGHTS_LOADER_H
#define GL_MODEL_WEIGHTS_LOADER_H
#include "base/pool.h"
#include "kernels/device.h"
#include "model/weights/ranges.h"
#include "model/weights/source.h"

typedef gl_status gl_visit_tensor_fn(void *context, const gl_tensor *tensor, gl_error *err);

/* This is a worker's place among those of its lane, which split the dense weights. */
typedef struct {
    uint32_t rank, size;
} gl_tp;

/* All of a stage's LoRAs share this working memory. The first to be loaded allocates it. */
typedef struct {
    uint32_t rank, width; /* the largest in the model */
    bool allocated;
    float *reduced; /* [rows, rank] */
    void *owned;    /* act [rows, rank] */
    float *sums;    /* [rows, width] */
} gl_lora_work;

typedef struct {
    gl_device *device; /* NULL only lists and counts */
    gl_pool *pool;     /* reads and converts; may be NULL */
    gl_source source;
    gl_dtype act, weight_dtype;
    gl_tp tp; /* a family sets it from its plan, and the blocks split themselves by it */
    gl_device_options planned; /* without a device, the one whose buffers are to be counted */
    gl_visit_tensor_fn *visit; /* may be NULL */
    void *context;

    uint64_t weight_bytes, buffer_bytes, pinned_bytes;
    uint64_t f32_elements;    /* of matrices, for which a GPU may need more bytes */
    double flops;             /* to multiply one row by every matrix */
    double fp8_flops;         /* the part of those whose inputs are rounded to FP8 */
    uint64_t quantized_bytes; /* these two are the parts that quantized matrices have */
    double quantized_flops;
    uint64_t lookup_bytes; /* the part of the weights of which a token reads just one row */
    uint64_t gathers, gather_bytes;   /* the all-gathers of a pass, and their bytes for one row */
    uint64_t reduces, reduced_values; /* the same of its all-reduces, in values */
    gl_work_limits limits; /* the loader keeps those of matrices, and blocks add the rest */
    gl_lora_work lora;
    gl_error error;
} gl_loader;

/* Returns the rows of `parts` one below another. */
static inline uint32_t gl_stacked_rows(const gl_tensor *parts, size_t count) {
    uint64_t rows = 0;
    for (size_t i = 0; i < count; i++)
        rows += parts[i].rows;
    return (uint32_t)rows;
}

static inline bool gl_loader_ok(const gl_loader *loader) {
    return loader->error.status == GL_OK;
}

/* Returns whether the device, or the planned one, gives the same bits in every layout. */
static inline bool gl_loader_is_exact(const gl_loader *loader) {
    return loader->device ? loader->device->deterministic
                          : loader->planned.kind != GL_DEVICE_CUDA || loader->planned.deterministic;
}

/* Lists tensors that are not loaded through the calls below, such as I64 buffers. */
void gl_declare(gl_loader *loader, const gl_tensor *tensors, size_t count);

/* Allocates uninitialised working memory on the device. */
void *gl_load_buffer(gl_loader *loader, size_t rows, size_t row_bytes);
/* Allocates the same on the host, for uploads and downloads. */
void *gl_load_pinned(gl_loader *loader, size_t rows, size_t row_bytes);
/* Copies f32 or int32 values that are no weights, such as RoPE's frequencies, to the device. */
const void *gl_load_constants(gl_loader *loader, const void *values, uint32_t count);
/* Loads a tensor in f32, multiplied by `scale`. */
const float *gl_load_vector(gl_loader *loader, gl_tensor tensor, double scale);
/* Loads a tensor in f32, with each value put through `map` unless that is NULL. `transposed` gives
 * [cols, rows]. */
const float *gl_load_mapped(gl_loader *loader, gl_tensor tensor, float (*map)(float),
                            bool transposed);
/* Loads some values of a vector in f32, or some rows of any other tensor as [cols, rows]. */
const float *gl_load_picked(gl_loader *loader, gl_tensor tensor, gl_ranges picked);
/* These two are for weights that are combined on the host: read them, and then load the result.
 * Without a device the first leaves `out` alone. */
void gl_read_values(gl_loader *loader, gl_tensor tensor, float *out);
const float *gl_load_values(gl_loader *loader, const float *values, size_t count);
/* Loads the biases that go with some rows of `weights`, which lie one below another. */
const float *gl_load_biases(gl_loader *loader, const gl_tensor *weights, size_t count,
                            gl_ranges rows);
/* Loads some columns of a table for `gather`, such as an embedding: row-major, and in
 * `weight_dtype`. */
const void *gl_load_rows(gl_loader *loader, gl_tensor tensor, gl_range cols);
/* Loads elements [first, first + count) of a tensor into memory that the caller has allocated. */
void gl_load_elements(gl_loader *loader, const gl_tensor *tensor, uint64_t first, uint64_t count,
                      gl_dtype dtype, void *to);

/* Allocates experts for gl_fill_group to fill. Each group has the shape of `parts` one below
 * another. Their names choose the dtype, so every layout must give the same ones, such as expert
 * 0's. */
gl_matrix gl_new_matrix(gl_loader *loader, uint32_t groups, const gl_tensor *parts, size_t count,
                        bool gated);
void gl_fill_group(gl_loader *loader, const gl_matrix *matrix, uint32_t group,
                   const gl_tensor *parts, size_t count);
/* These two allocate and fill a matrix of one group. The first takes some rows of `parts` one
 * below another, and they have the values and scales that they would have in the whole. */
gl_matrix gl_load_stacked(gl_loader *loader, const gl_tensor *parts, size_t count, bool gated,
                          gl_ranges rows);
gl_matrix gl_load_matrix(gl_loader *loader, gl_tensor tensor);
/* Does the same for some columns of every row, which must start where a group of scales does. */
gl_matrix gl_load_columns(gl_loader *loader, const gl_tensor *tensor, gl_range cols);
/* Loads some rows of `parts`, which have one shape, as the columns of one matrix. */
gl_matrix gl_load_side_by_side(gl_loader *loader, const gl_tensor *parts, size_t count,
                               gl_range rows);
/* Cuts `tensor` into `groups` runs of rows. The first `top_rows` of each `held` run become a group
 * of `top`, transposed and times `top_scale`, and the others a group of `bottom`. Neither is ever
 * quantized. `lora`, which may be NULL, is merged in. */
void gl_load_split(gl_loader *loader, gl_tensor tensor, const gl_lora *lora, uint32_t groups,
                   gl_range held, uint32_t top_rows, float top_scale, gl_matrix *top,
                   gl_matrix *bottom);

/* Gives memory to a matrix of any shape and type. */
gl_matrix gl_place_matrix(gl_loader *loader, gl_matrix matrix);
/* Fills a group of an unquantized matrix from the host. Strides are in elements. */
void gl_write_group(gl_loader *loader, const gl_matrix *matrix, uint32_t group, const float *values,
                    size_t row_stride, size_t col_stride);

#endif
