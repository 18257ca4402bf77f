/* fusions.h: runs of operations that a device may do in fewer launches.
 *
 * A fusion means just what its operations do, so the reference has nothing to add. A device either
 * queues all of it and returns true, or queues nothing and returns false; the caller then queues
 * the operations. Work that is fused may round otherwise, so a deterministic device takes only
 * fusions that keep the bits. The rules at the top of ops.h hold. */
#ifndef GL_KERNELS_FUSIONS_H
#define GL_KERNELS_FUSIONS_H
#include "kernels/device.h"

/* This is `norm`; a matmul of its result by `down`, into `lowered`; an `activate` of the first
 * up->cols of each row, with GL_SILU and the scale 1 / copies; a matmul of that by `up`; and a
 * residual_mix into `out`. Only x, `out` and the rest of each row of `lowered` are sure to be
 * written. The norm's logits may lie in `lowered`. */
typedef struct {
    void *out;
    gl_residual_norm_op norm;
    const gl_matrix *down, *up; /* host */
    float *lowered;
    float *work; /* the shape of x */
} gl_residual_read_fusion;

/* This is `product`, which stores f32, and then `convolve`, whose input starts its rows. */
typedef struct {
    gl_matmul_op product;
    gl_convolve_op convolve;
} gl_convolved_product_fusion;

/* This is `store`, and then `select` on the same batch. */
typedef struct {
    gl_gqa_store_op store;
    gl_gqa_select_op select;
} gl_store_and_select_fusion;

/* This is a whole mixture of experts on one worker: a matmul of `in` by `router` into `logits`,
 * `route` with no destinations, `experts` from expert 0 on, the three products of the shared expert
 * if it has one, and `combine` into `out`. Choices past the last group are identity experts. Only
 * `out`, the choices and the loads are sure to be written. */
typedef struct {
    float *out;
    const void *in;
    float *logits;
    gl_route_op route;
    const gl_matrix *router, *gate_up, *down;                    /* host */
    const gl_matrix *shared_gate, *shared_gate_up, *shared_down; /* host; all may be NULL */
    void *shared_hidden;  /* act [rows, shared_down->cols] of working memory */
    float *shared_logits; /* [rows] likewise */
} gl_mixture_fusion;

/* This is a `norm` of x, a `gather` that widens `state`, a `norm` of that, and a `gather` that puts
 * each row's two results side by side. Only `out` is sure to be written. */
typedef struct {
    void *out; /* act [rows, 2, width] */
    const float *x;
    const void *state; /* act [rows, width] */
    const float *x_weight, *state_weight;
    uint32_t rows, width;
    float eps;
} gl_joined_norms_fusion;

#define GL_FUSIONS(X)                                                                              \
    X(residual_read) X(convolved_product) X(store_and_select) X(mixture) X(joined_norms)

#define GL_FUNCTION_TYPE(name)                                                                     \
    typedef bool gl_fuse_##name##_fn(gl_device *, gl_stream, const gl_##name##_fusion *);
GL_FUSIONS(GL_FUNCTION_TYPE)
#undef GL_FUNCTION_TYPE

struct gl_fusions {
#define GL_MEMBER(name) gl_fuse_##name##_fn *name; // NOLINT(bugprone-macro-parentheses)
    GL_FUSIONS(GL_MEMBER)
#undef GL_MEMBER
};

/* Offers a fusion to the device, and gives whether it has been queued. */
#define GL_FUSE(device, name, stream, fusion)                                                      \
    ((device)->fusions && (device)->fusions->name(device, stream, fusion))

#endif
