/* fusion_cases.c: each case offers a fusion, and queues its operations if that is refused. So the
 * reference gives what the operations do. Fused products round at other points than they do. */
#include "kernels/fusions.h"
#include "kernels/reference/reference.h"
#include "tests/kernels/cases.h"

static double fused_tolerance(const trial *t) {
    return t->act == GL_BF16 ? 1e-2 : product_tolerance(GL_INT8);
}

/* Returns `taken`, after checking that a GPU's fast mode takes just the cases that it should. */
static bool check_taken(trial *t, bool taken, bool refused) {
    bool fast = t->device->fusions && t->act == GL_BF16 && !t->device->deterministic;
    if (taken != (fast && !refused))
        trial_fault(t, "the fusion was %s", taken ? "taken" : "refused");
    return taken;
}

static void multiply(trial *t, const gl_matrix *matrix, uint32_t rows, const void *in,
                     gl_epilogue epilogue, void *out) {
    t->device->matmul(
        t->device, GL_STREAM_MAIN,
        &(gl_matmul_op){
            .out = out, .in = in, .matrix = matrix, .rows = rows, .epilogue = epilogue});
}

static gl_matrix matrix_of(trial *t, gl_matrix shape, uint64_t key) {
    return trial_matrix(t, shape, key, false);
}

static void read_in_steps(trial *t, const gl_residual_read_fusion *op, void *hidden) {
    gl_device *device = t->device;
    gl_residual_shape shape = op->norm.shape;
    device->residual_norm(device, GL_STREAM_MAIN, &op->norm);
    multiply(t, op->down, shape.rows, op->norm.out, GL_STORE_F32, op->lowered);
    device->activate(device, GL_STREAM_MAIN,
                     &(gl_activate_op){.out = hidden,
                                       .in = op->lowered,
                                       .rows = shape.rows,
                                       .width = op->up->cols,
                                       .in_stride = op->down->rows,
                                       .activation = GL_SILU,
                                       .scale = 1.0F / (float)shape.copies});
    multiply(t, op->up, shape.rows, hidden, GL_STORE_F32, op->work);
    device->residual_mix(device, GL_STREAM_MAIN,
                         &(gl_residual_mix_op){op->out, op->norm.out, op->work, shape});
}

/* The next norm turns the logits into shares, which are what must be close. */
static void record_shares(trial *t, const residual_read_case *c, const float *on_device) {
    size_t rows = c->shape.rows, copies = c->shape.copies, stride = c->rank + copies;
    const float *lowered = trial_fetch(t, on_device, rows * stride * sizeof *lowered);
    double *shares = trial_add_record(t, "shares", rows, copies, fused_tolerance(t) / 4);
    for (size_t i = 0; i < rows * copies; i++)
        shares[i] = gl_reference_sigmoid(lowered[i / copies * stride + c->rank + i % copies] /
                                         (double)copies);
}

void run_residual_read(trial *t, const void *parameters) {
    const residual_read_case *c = parameters;
    uint32_t copies = c->shape.copies, size = copies * c->shape.width, stride = c->rank + copies;
    size_t rows = c->shape.rows, width = c->shape.width, act = gl_dtype_size(t->act);
    trial_reserve(t, (gl_work_limits){.rows = c->shape.rows, .cols = size});
    gl_matrix down = matrix_of(t, (gl_matrix){1, stride, size, .dtype = GL_BF16}, 1);
    gl_matrix up = matrix_of(t, (gl_matrix){1, size, c->rank, .dtype = GL_BF16}, 2);
    float *values = trial_random(t, GL_F32, rows * size, 4);
    for (size_t i = 0; i < rows * size; i++) /* copies differ in size, and eps matters to some */
        values[i] *= i / width % 3 == 1 ? 1e-3F : (float)(1 + i / width % 3);
    float *x = trial_output(t, values, rows * size * sizeof *x);
    float *lowered =
        trial_output(t, trial_random(t, GL_F32, rows * stride, 8), rows * stride * sizeof *lowered);
    const float *addend = trial_random_input(t, GL_F32, rows * width, 3);
    void *out = trial_output(t, NULL, rows * width * act);
    void *hidden = trial_output(t, NULL, rows * c->rank * act);
    gl_residual_read_fusion op = {.norm = {.logit_stride = stride, .eps = 1e-5F, .shape = c->shape},
                                  .down = &down,
                                  .up = &up};
    op.norm.weight = trial_random_input(t, GL_F32, size, 2);
    op.norm.out = trial_output(t, NULL, rows * size * act);
    op.work = trial_output(t, NULL, rows * size * sizeof(float));
    for (trial_piece p = {0}; trial_next(t, c->shape.rows, &p);) {
        op.out = element_at(out, t->act, p.first * width);
        op.lowered = lowered + (size_t)p.first * stride;
        op.norm.x = x + (size_t)p.first * size;
        op.norm.addend = c->keep ? NULL : addend + p.first * width;
        op.norm.logits = op.lowered + c->rank;
        op.norm.shape.rows = p.rows;
        if (!check_taken(t, GL_FUSE(t->device, residual_read, GL_STREAM_MAIN, &op), c->refused))
            read_in_steps(t, &op, hidden);
    }
    trial_record_array(t, "x", x, GL_F32, rows, size, 1e-5);
    trial_record_array(t, "out", out, t->act, rows, width, fused_tolerance(t));
    record_shares(t, c, lowered);
}

/* Each sequence decodes from position 0 on, so that the history fills and then wraps. */
void run_convolved_product(trial *t, const void *parameters) {
    const convolved_product_case *c = parameters;
    enum { TAPS = 4, TOKENS = 6 };
    size_t rows = c->rows, all = TOKENS * rows;
    trial_reserve(t, (gl_work_limits){.rows = c->rows, .cols = c->cols});
    gl_matrix matrix = matrix_of(t, (gl_matrix){1, c->outs, c->cols, .dtype = c->weights}, 1);
    int32_t *numbers = trial_host(t, all, sizeof *numbers);
    for (size_t i = 0; i < all; i++)
        numbers[i] = i % rows == 2 ? -1 : (int32_t)(i / rows);
    const int32_t *positions = trial_input(t, numbers, all * sizeof *numbers);
    const int32_t *slots = trial_input(t, trial_shuffled(t, c->rows), rows * sizeof *slots);
    const void *in = trial_random_input(t, t->act, all * c->cols, 2);
    float *products = trial_output(t, NULL, all * c->outs * sizeof *products);
    float *out = trial_output(t, NULL, all * c->width * sizeof *out);
    gl_convolved_product_fusion op = {
        .product = {.matrix = &matrix, .epilogue = GL_STORE_F32},
        .convolve = {.width = c->width, .in_stride = c->outs, .taps = TAPS, .dilation = 1}};
    op.convolve.weights = trial_random_input(t, GL_F32, (size_t)TAPS * c->width, 1);
    size_t stride = GL_ROUND_UP(gl_history_rows(TAPS, 1) * c->width, 16);
    op.convolve.history = (gl_state){trial_output(t, NULL, rows * stride * sizeof(float)), stride};
    for (trial_piece p = {0}; trial_next(t, c->rows, &p);)
        for (size_t row = p.first; row < all; row += rows) {
            op.product.in = element_at(in, t->act, row * c->cols);
            op.convolve.in = op.product.out = products + row * c->outs;
            op.product.rows = p.rows;
            op.convolve.out = out + row * c->width;
            op.convolve.batch =
                (gl_batch){p.rows, .positions = positions + row, .state_slots = slots + p.first};
            if (check_taken(t, GL_FUSE(t->device, convolved_product, GL_STREAM_MAIN, &op),
                            c->refused))
                continue;
            t->device->matmul(t->device, GL_STREAM_MAIN, &op.product);
            t->device->convolve(t->device, GL_STREAM_MAIN, &op.convolve);
        }
    double tolerance = product_tolerance(c->weights);
    trial_record_array(t, "products", products, GL_F32, all, c->outs, tolerance);
    trial_record_array(t, "out", out, GL_F32, all, c->width, 2 * tolerance);
}

/* Each half of each row gets a norm of its own if the fusion is refused. Every mode takes it. */
void run_joined_norms(trial *t, const void *parameters) {
    const joined_norms_case *c = parameters;
    size_t count = (size_t)c->rows * c->width;
    trial_reserve(t, (gl_work_limits){.rows = c->rows});
    void *state = trial_random(t, t->act, count, 3e-3F); /* so small that eps matters */
    float *widened = trial_host(t, count, sizeof *widened);
    for (size_t i = 0; i < count; i++)
        widened[i] = gl_load(state, t->act, i);
    float *halves[] = {trial_output(t, trial_random(t, GL_F32, count, 4), count * sizeof(float)),
                       trial_output(t, widened, count * sizeof(float))};
    const float *weights[] = {trial_random_input(t, GL_F32, c->width, 2),
                              trial_random_input(t, GL_F32, c->width, 2)};
    const void *states = trial_input(t, state, count * gl_dtype_size(t->act));
    void *out = trial_output(t, NULL, 2 * count * gl_dtype_size(t->act));
    for (trial_piece p = {0}; trial_next(t, c->rows, &p);) {
        size_t first = (size_t)p.first * c->width;
        gl_joined_norms_fusion op = {.out = element_at(out, t->act, 2 * first),
                                     .x = halves[0] + first,
                                     .state = element_at(states, t->act, first),
                                     .x_weight = weights[0],
                                     .state_weight = weights[1],
                                     .rows = p.rows,
                                     .width = c->width,
                                     .eps = 1e-5F};
        bool taken = GL_FUSE(t->device, joined_norms, GL_STREAM_MAIN, &op);
        if (taken != (t->device->fusions && !c->refused))
            trial_fault(t, "the fusion was %s", taken ? "taken" : "refused");
        for (size_t i = 0; !taken && i < 2 * (size_t)p.rows; i++)
            t->device->norm(t->device, GL_STREAM_MAIN,
                            &(gl_norm_op){.out = element_at(op.out, t->act, i * c->width),
                                          .x = halves[i % 2] + first + i / 2 * c->width,
                                          .weight = weights[i % 2],
                                          .rows = 1,
                                          .width = c->width,
                                          .eps = op.eps});
    }
    trial_record_array(t, "out", out, t->act, 2 * (size_t)c->rows, c->width,
                       rounding_tolerance(t->act));
}

static void mix_in_steps(trial *t, const gl_mixture_fusion *op, void *partials, float *shared) {
    gl_device *device = t->device;
    uint32_t rows = op->route.rows, top_k = op->route.top_k;
    multiply(t, op->router, rows, op->in, GL_STORE_F32, op->logits);
    device->route(device, GL_STREAM_MAIN, &op->route);
    device->experts(device, GL_STREAM_MAIN,
                    &(gl_experts_op){partials, op->in, op->route.choices, op->gate_up, op->down,
                                     rows, .top_k = top_k});
    if (op->shared_down) {
        multiply(t, op->shared_gate, rows, op->in, GL_STORE_F32, op->shared_logits);
        multiply(t, op->shared_gate_up, rows, op->in, GL_STORE_ACT, op->shared_hidden);
        multiply(t, op->shared_down, rows, op->shared_hidden, GL_STORE_F32, shared);
    }
    device->combine(device, GL_STREAM_MAIN,
                    &(gl_combine_op){op->out, partials, op->in, op->route.choices, rows,
                                     op->down->rows, top_k, op->down->groups,
                                     op->shared_down ? shared : NULL,
                                     .shared_logits = op->shared_logits});
}

/* With a shared expert it routes as Qwen does, and without one as LongCat does. */
void run_mixture(trial *t, const void *parameters) {
    const mixture_case *c = parameters;
    size_t rows = c->rows, count = rows * c->width;
    uint32_t width = c->width, options = c->experts + c->identities;
    trial_reserve(t, (gl_work_limits){.rows = c->rows,
                                      .cols = GL_MAX(width, GL_MAX(c->inner, c->shared)),
                                      .gated_rows = 2 * c->shared,
                                      .expert_rows = c->rows,
                                      .experts = c->experts,
                                      .top_k = c->top_k,
                                      .width = width,
                                      .expert_width = c->inner,
                                      .route_options = options});
    gl_dtype router_dtype = c->shared ? GL_BF16 : GL_F32;
    gl_matrix router = matrix_of(t, (gl_matrix){1, options, width, .dtype = router_dtype}, 1);
    gl_matrix gate_up =
        matrix_of(t, (gl_matrix){c->experts, 2 * c->inner, width, c->weights, .gated = true}, 1000);
    gl_matrix down =
        matrix_of(t, (gl_matrix){c->experts, width, c->inner, .dtype = c->weights}, 2000);
    gl_mixture_fusion op = {
        .route = {.options = options, .top_k = c->top_k, .scale = 2, .normalize = c->shared > 0},
        .router = &router,
        .gate_up = &gate_up,
        .down = &down};
    gl_matrix shared[3];
    if (c->shared) {
        shared[0] = matrix_of(t, (gl_matrix){1, 1, width, .dtype = GL_BF16}, 2);
        shared[1] = matrix_of(t, (gl_matrix){1, 2 * c->shared, width, GL_BF16, .gated = true}, 3);
        shared[2] = matrix_of(t, (gl_matrix){1, width, c->shared, .dtype = GL_BF16}, 4);
        op.shared_gate = &shared[0];
        op.shared_gate_up = &shared[1];
        op.shared_down = &shared[2];
        op.shared_hidden = trial_output(t, NULL, rows * c->shared * gl_dtype_size(t->act));
        op.shared_logits = trial_output(t, NULL, rows * sizeof(float));
    } else {
        op.route.bias = trial_random_input(t, GL_F32, options, 1 / (float)options);
    }
    int32_t *numbers = trial_host(t, rows, sizeof *numbers);
    for (size_t r = 0; r < rows; r++)
        numbers[r] = r == 2 ? -1 : 0;
    const int32_t *positions = trial_input(t, numbers, rows * sizeof *numbers);
    const void *in = trial_random_input(t, t->act, count, 2);
    float *out = trial_output(t, NULL, count * sizeof *out);
    op.route.logits = op.logits = trial_output(t, NULL, rows * options * sizeof(float));
    op.route.choices = trial_output(t, NULL, rows * c->top_k * sizeof(gl_choice));
    op.route.loads = zeroed_loads(t, options);
    void *partials = trial_output(t, NULL, count * gl_partial_size(t->device));
    float *shared_out = trial_output(t, NULL, count * sizeof *shared_out);
    for (trial_piece p = {0}; trial_next(t, c->rows, &p);) {
        op.out = out + (size_t)p.first * width;
        op.in = element_at(in, t->act, (size_t)p.first * width);
        op.route.positions = positions + p.first;
        op.route.rows = p.rows;
        if (!check_taken(t, GL_FUSE(t->device, mixture, GL_STREAM_MAIN, &op), c->refused))
            mix_in_steps(t, &op, partials, shared_out);
    }
    trial_record_array(t, "out", out, GL_F32, rows, width, fused_tolerance(t));
    record_loads(t, op.route.loads, options);
}
