/* trial.h: one run of one case on one device.
 *
 * A case makes seeded inputs, queues its operation and records what came out. The same code runs on
 * the reference and on the device under test, and the records are compared afterwards. */
#ifndef GL_TESTS_KERNELS_TRIAL_H
#define GL_TESTS_KERNELS_TRIAL_H
#include "base/memory.h"
#include "kernels/device.h"

enum { TRIAL_BUFFERS = 32, TRIAL_RECORDS = 6, POISON = 0xFF /* NaN in every float format */ };

typedef enum {
    TRIAL_WHOLE,
    TRIAL_SPLIT,  /* the rows go in uneven pieces, and the limits are loose */
    TRIAL_REPLAY, /* runs on decoy inputs, as a graph if it can, and then again on the real ones */
} trial_variant;

typedef struct {
    const char *name;
    double *values;
    size_t rows, width;
    double tolerance;        /* of |error| / (|value| + the root mean square of its row) */
    double median_tolerance; /* which half of the values must meet, rows of zeros aside */
} trial_record;

typedef struct {
    char *data;
    size_t bytes;
    const void *constant; /* host; what an input must still hold at the end */
    bool guarded;
} trial_buffer;

typedef struct {
    gl_device *device;
    gl_dtype act;
    trial_variant variant;
    bool decoy; /* the first round of a replay; buffers must have the same sizes in both */
    char fault[200];
    trial_record records[TRIAL_RECORDS];
    size_t record_count;

    uint64_t draws;
    void *pinned;
    gl_graph *graph;
    trial_buffer buffers[TRIAL_BUFFERS];
    size_t buffer_count;
    void **host_blocks;
    size_t host_block_count;
} trial;

typedef struct {
    uint32_t number; /* from 1 */
    uint32_t first, rows;
} trial_piece;

typedef void case_fn(trial *, const void *parameters);

/* Runs the case, checks the guards and closes the device. The records live until trial_free. */
void trial_run(trial *, gl_device *, trial_variant, case_fn *, const void *parameters);
void trial_free(trial *);

/* Ends the process if a call failed, since a GPU's errors outlast the device that met them. */
void trial_must(gl_status, const gl_error *);
/* Keeps the first fault. */
void trial_fault(trial *, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Allocates host memory, which belongs to the trial. */
void *trial_host(trial *, size_t count, size_t size);
uint32_t trial_below(trial *, uint32_t limit);
float trial_uniform(trial *, float bound);
void *trial_random(trial *, gl_dtype, size_t count, float bound);
/* Returns the numbers below `count`, in random order. */
int32_t *trial_shuffled(trial *, uint32_t count);

/* Device memory. An input has its exact size, so that a sanitizer sees a read past its end. An
 * output lies between guards, and is poisoned if `initial` is NULL. */
void trial_reserve(trial *, gl_work_limits);
const void *trial_input(trial *, const void *values, size_t bytes);
const void *trial_random_input(trial *, gl_dtype, size_t count, float bound);
void *trial_output(trial *, const void *initial, size_t bytes);
/* Group g holds the weights that `key + g` names, which keep a product as large as its input. */
gl_matrix trial_matrix(trial *, gl_matrix shape, uint64_t key, bool randomized);

/* Steps through the pieces in which to queue `rows` rows; start from a zeroed piece. The loop's
 * body may be recorded as a graph, so it must do nothing but queue work. */
bool trial_next(trial *, uint32_t rows, trial_piece *);

void *trial_fetch(trial *, const void *from, size_t bytes);
/* Adds a record, and returns its values for the caller to fill. */
double *trial_add_record(trial *, const char *name, size_t rows, size_t width, double tolerance);
/* Does the same for the sums of experts that have `fp8_inputs`. */
double *trial_add_fp8_experts_record(trial *, const char *name, size_t rows, size_t width);
void trial_record_array(trial *, const char *name, const void *from, gl_dtype, size_t rows,
                        size_t width, double tolerance);

/* One rounding step of the format, or for f32 a few. */
static inline double rounding_tolerance(gl_dtype dtype) {
    return dtype == GL_BF16 ? 0x1p-7 : 2e-6;
}

/* Of a product in f32. Tensor cores truncate as they add, over thousands of terms, where TF32
 * inputs would give 5e-4. With GL_INT8 weights, the inputs may be rounded to 15 bits. */
static inline double product_tolerance(gl_dtype weights) {
    return weights == GL_INT8 ? 3e-4 : 4e-5;
}

/* Of a product in f32 with `fp8_inputs`. Every back end rounds the inputs alike, but Hopper's FP8
 * instructions keep 14 bits as they add a group. Unrounded inputs would give 5e-2. */
static inline double fp8_product_tolerance(const trial *t) {
    return t->device->kind == GL_DEVICE_CUDA ? 0x1p-8 : product_tolerance(GL_FP8);
}

static inline void *element_at(const void *array, gl_dtype dtype, size_t index) {
    return (char *)array + index * gl_dtype_size(dtype);
}

#endif
