/* device.h: the interface between a model and whatever computes it.
 *
 * Device addresses may be offset but never read by the host. Work is queued on a stream and runs
 * in order there; the CPU simply runs it at once. Queuing returns nothing: the first failure is
 * kept, later work is dropped, and `poll` and `finish` report it.
 * Threads: one thread drives a device. A second may use GL_STREAM_TABLE alone, for upload,
 * download, gather, poll and finish. */
#ifndef GL_KERNELS_DEVICE_H
#define GL_KERNELS_DEVICE_H
#include "base/status.h"
#include "kernels/ops_draft.h"
#include "kernels/ops_experts.h"
#include "kernels/ops_gqa.h"
#include "kernels/ops_recurrent.h"
#include "kernels/ops_residual.h"
#include "kernels/ops_speech.h"

typedef enum {
    GL_STREAM_MAIN,
    GL_STREAM_EXPERTS, /* the shortcut branch, beside the dense one */
    GL_STREAM_LINK,    /* traffic between workers */
    GL_STREAM_TABLE,   /* serves table rows without waiting for compute */
    GL_STREAM_COUNT
} gl_stream;

typedef enum { GL_DEVICE_AUTO, GL_DEVICE_CPU, GL_DEVICE_CUDA, GL_DEVICE_REFERENCE } gl_device_kind;

enum { GL_STAGING_BYTES = 8 << 20 };

typedef struct {
    gl_device_kind kind;
    gl_dtype dtype;
    bool deterministic;
    uint32_t threads;
    uint32_t host_rank, host_workers; /* this worker's place among its host's: picks the GPU */
    const char *cpu_path; /* the CPU's instruction set, by name; NULL for the best that it has */
} gl_device_options;

/* These are the largest operations that a stage will queue. A back end sizes its scratch memory
 * from them once, so that no step allocates. */
typedef struct {
    uint32_t rows;       /* of one lane's step */
    uint32_t context;    /* of one sequence */
    uint32_t cols;       /* of any matrix */
    uint32_t gated_rows; /* of any gated matrix given to matmul, which takes them on MAIN only */
    uint32_t fp8_cols;   /* of any matrix with `fp8_inputs` given to matmul, on any stream */
    bool fp8_experts;    /* `experts` may get matrices with `fp8_inputs` */
    gl_mla_shape mla;    /* attention runs on MAIN only */
    uint32_t expert_rows, experts, top_k, width, expert_width; /* one `experts` at a time */
    uint32_t wave_choices; /* see gl_wave_choices; 0 is as many as fit in 1 GiB */
    uint32_t route_options, sample_rows, vocab;
    gl_gqa_shape gqa; /* these three run on MAIN only */
    gl_index_shape index;
    gl_delta_shape delta;
    uint32_t relative_head_dim, glu_taps; /* of relative_attend and glu_convolve */
} gl_work_limits;

/* Returns how many choices a GPU's `experts` has room for. It takes more in several waves. */
static inline size_t gl_wave_choices(const gl_work_limits *limits, gl_dtype act) {
    size_t bytes = ((size_t)limits->width + limits->expert_width) * gl_dtype_size(act);
    size_t room = limits->wave_choices ? limits->wave_choices : (1U << 30) / (bytes + 1);
    size_t choices = (size_t)limits->expert_rows * limits->top_k;
    return choices <= room ? choices : room < limits->top_k ? limits->top_k : room;
}

typedef struct {
    double bytes_per_second; /* CPU: streaming reads. GPU: a copy's reads plus writes */
    double flops;            /* the best multiply-add rate for the dtype, two to a pair */
    double fp8_flops; /* the same with both operands in FP8, or 0 without such instructions */
} gl_device_peaks;

typedef struct {
    char uuid[16];
    uint32_t visible; /* how many GPUs this process sees */
    bool shared;      /* with other workers, as GRAMLINE_SHARE_GPU allows */
} gl_gpu_identity;

typedef struct gl_device gl_device;
typedef struct gl_graph gl_graph;
typedef struct gl_fusions gl_fusions;

/* This is the one list of operations. For the entry `matmul`, a model calls
 *
 *     device->matmul(device, stream, &(gl_matmul_op){...});
 *
 * and the back ends define gl_reference_matmul, GL_PATH(matmul) and gl_cuda_matmul. Their
 * declarations and installers are made from this list, so a back end that lacks one does not link.
 * The header named above each entry says what it computes. */
// clang-format off
#define GL_OPERATIONS(X)                                                                           \
    /* ops.h */                                                                                    \
    X(gather) X(norm) X(matmul) X(activate) X(mla_store) X(mla_attend)                             \
    X(sample)                                                                                      \
    /* ops_experts.h */                                                                            \
    X(route) X(dispatch) X(experts) X(reduce) X(combine)                                           \
    /* ops_draft.h */                                                                              \
    X(accept_drafts)                                                                               \
    /* ops_gqa.h */                                                                                \
    X(gqa_store) X(gqa_select) X(gqa_attend)                                                       \
    /* ops_recurrent.h */                                                                          \
    X(convolve) X(delta)                                                                           \
    /* ops_residual.h */                                                                           \
    X(residual_norm) X(residual_mix) X(residual_gate)                                              \
    /* ops_speech.h */                                                                             \
    X(layer_norm) X(glu_convolve) X(sinusoids) X(relative_attend) X(subsample_conv) X(flatten)     \
    X(best_token) X(lstm) X(tdt_join) X(tdt_advance)
// clang-format on

#define GL_FUNCTION_TYPE(name)                                                                     \
    typedef void gl_##name##_fn(gl_device *, gl_stream, const gl_##name##_op *);
GL_OPERATIONS(GL_FUNCTION_TYPE)
#undef GL_FUNCTION_TYPE

/* A back end embeds this as the first member of its own state, and fills in every function but
 * those that may be NULL. */
struct gl_device {
    gl_device_kind kind;
    gl_dtype dtype;
    bool deterministic;
    char name[96];       /* the GPU's model or the CPU's instruction set */
    gl_gpu_identity gpu; /* zero on a CPU */

    /* Frees all that the device allocated, and waits for no other worker. */
    void (*close)(gl_device *);
    gl_status (*measure)(gl_device *, gl_device_peaks *, gl_error *);

    /* These run at start-up. Memory is 256-byte aligned, uninitialised, and lives until `close`. */
    uint64_t (*free_bytes)(gl_device *);
    gl_status (*allocate)(gl_device *, size_t bytes, void **out, gl_error *);
    gl_status (*allocate_pinned)(gl_device *, size_t bytes, void **out, gl_error *);
    gl_status (*reserve)(gl_device *, const gl_work_limits *, gl_error *); /* call it once */
    size_t (*matrix_bytes)(gl_device *, const gl_matrix *);

    /* These load weights on MAIN, which must be finished before the first operation. Fill the host
     * buffer that `staging` returns (GL_STAGING_BYTES), and give its start to one `write` or
     * `write_rows`. That copy overlaps the filling of the next buffer. */
    void *(*staging)(gl_device *);
    void (*write)(gl_device *, void *to, const void *staged, size_t bytes);
    /* The rows are laid out as gl_staged_row says. */
    void (*write_rows)(gl_device *, const gl_matrix *, uint32_t group, uint32_t first_row,
                       uint32_t rows, const void *staged);
    /* Does what write_rows does, but from any memory and on the calling thread, so that several
     * threads can load at once. It is NULL unless the device's memory is the host's. */
    void (*pack_rows)(gl_device *, const gl_matrix *, uint32_t group, uint32_t first_row,
                      uint32_t rows, const void *values);
    /* Element i is gl_random_weight(key, first + i, bound). */
    void (*randomize)(gl_device *, void *to, gl_dtype, size_t count, uint64_t key, uint64_t first,
                      float bound);
    /* Element (r, c) is gl_random_weight(key, r * cols + c, bound). In a quantized matrix, byte i
     * of the staged codes is gl_random_quantized(key, i, dtype), all scales are gl_random_scale,
     * and all zero points are the middle code. */
    void (*randomize_matrix)(gl_device *, const gl_matrix *, uint32_t group, uint64_t key,
                             float bound);

    /* The host side is pinned, and is left alone until the stream has passed the copy. */
    void (*upload)(gl_device *, gl_stream, void *to, const void *pinned, size_t bytes);
    void (*download)(gl_device *, gl_stream, void *pinned, const void *from, size_t bytes);
    void (*copy)(gl_device *, gl_stream, void *to, const void *from, size_t bytes);
    /* Makes the work that `later` gets from here on wait for all that `earlier` has got so far. */
    void (*order)(gl_device *, gl_stream earlier, gl_stream later);
    gl_status (*poll)(gl_device *, gl_stream, bool *idle, gl_error *);
    gl_status (*finish)(gl_device *, gl_stream, gl_error *);

    /* These are NULL on a device without graphs. Work queued between begin and end is recorded, not
     * run. It starts on MAIN, and each stream that it reaches must be ordered back before MAIN. */
    void (*begin_graph)(gl_device *);
    gl_graph *(*end_graph)(gl_device *);
    void (*replay)(gl_device *, gl_graph *);

    /* These time the work, and are NULL where it runs at once. A mark takes the time when its
     * stream reaches it, in a graph too, and may be read after that. Keep indexes small. */
    void (*mark)(gl_device *, gl_stream, uint32_t index);
    double (*seconds_between)(gl_device *, uint32_t earlier, uint32_t later);

    const gl_fusions *fusions; /* may be NULL; see fusions.h */

    /* There is one member for each of GL_OPERATIONS, such as `matmul`. */
#define GL_MEMBER(name) gl_##name##_fn *name; // NOLINT(bugprone-macro-parentheses)
    GL_OPERATIONS(GL_MEMBER)
#undef GL_MEMBER
};

/* Returns the bytes of one element of the partial sums of dense rows; see GL_SUM_GRID. */
static inline size_t gl_partial_size(const gl_device *device) {
    return device->deterministic ? sizeof(double) : sizeof(float);
}

/* registry.c has the three functions below.
 *
 * AUTO becomes the CPU only if the host shows no GPU. A GPU that cannot be used still gives CUDA,
 * so that opening it fails with the cause. */
gl_device_kind gl_choose_device(gl_device_kind wanted);
/* The caller ends the device with its `close`. On failure *out is NULL. */
gl_status gl_device_open(const gl_device_options *options, gl_device **out, gl_error *err);
/* Fails, and says what is lacking, unless the host has at least one usable GPU. */
gl_status gl_count_gpus(uint32_t *count, gl_error *err);

#endif
