/* experts.c: sorts the choices by expert, runs two grouped products, and sums each row's results.
 * Grids are sized for the worst routing, so the host never reads a count. */
#include "kernels/cuda/gemm.h"
#include "kernels/cuda/ops.h"

enum { SMALLEST_TILE_ROWS = 8 };

static size_t most_tiles(size_t slots, uint32_t experts, uint32_t tile_rows) {
    return GL_MIN(slots, experts + slots / tile_rows);
}

void gl_cuda_reserve_experts(gl_cuda *cuda) {
    const gl_work_limits *limits = &cuda->limits;
    size_t choices = (size_t)limits->expert_rows * limits->top_k;
    size_t act = gl_dtype_size(cuda->device.dtype);
    size_t tiles = most_tiles(choices, limits->experts, SMALLEST_TILE_ROWS);
    cuda->experts = (gl_expert_scratch){
        .slot_of_choice = gl_cuda_scratch(cuda, choices, sizeof(int32_t)),
        .row_of_slot = gl_cuda_scratch(cuda, choices, sizeof(uint32_t)),
        .tiles = gl_cuda_scratch(cuda, tiles, sizeof(gl_row_tile)),
        .tile_count = gl_cuda_scratch(cuda, 1, sizeof(uint32_t)),
        .hidden = gl_cuda_scratch(cuda, choices * limits->expert_width, act),
        .outputs = gl_cuda_scratch(cuda, choices * limits->width, act),
    };
    if (limits->fp8_experts) {
        cuda->experts.in_scales = gl_cuda_scratch(
            cuda, (size_t)limits->expert_rows * GL_CEIL_DIV(limits->width, GL_INPUT_GROUP),
            sizeof(float));
        cuda->experts.hidden_scales = gl_cuda_scratch(
            cuda, choices * GL_CEIL_DIV(limits->expert_width, GL_INPUT_GROUP), sizeof(float));
    }
}

/* Allows for 1.5 times the rows that even routing gives, so that most experts need one tile. */
static uint32_t rows_per_expert(const gl_cuda *cuda, const gl_experts_op *op) {
    size_t options = GL_MAX(GL_MAX(cuda->limits.route_options, op->down->groups), 1);
    return (uint32_t)((size_t)op->rows * op->top_k * 3 / (2 * options));
}

/* The rounded inputs borrow the place of the outputs, which only the second product writes. */
static void run_products(gl_cuda *cuda, gl_stream stream, gl_gemm *gemms,
                         const gl_gemm_kernel *kernels, uint32_t rows) {
    const gl_expert_scratch *scratch = &cuda->experts;
    gl_gemm *gate_up = &gemms[0], *down = &gemms[1];
    if (gate_up->fp8_inputs)
        gl_gemm_round_inputs(cuda, stream, gate_up, kernels[0],
                             (gl_rounded_rows){scratch->outputs, scratch->in_scales}, rows);
    if (down->fp8_inputs && kernels[1].run == gl_gemm_hopper) {
        down->in_scales = gate_up->out_scales = scratch->hidden_scales;
        down->in_scale_stride = gate_up->out_scale_stride = down->rows;
    }
    kernels[0].run(cuda, stream, gate_up, kernels[0].tile_rows);
    if (down->fp8_inputs && !down->in_scales)
        gl_gemm_round_inputs(cuda, stream, down, kernels[1],
                             (gl_rounded_rows){scratch->hidden, scratch->hidden_scales},
                             down->rows);
    kernels[1].run(cuda, stream, down, kernels[1].tile_rows);
}

void gl_cuda_experts(gl_device *device, gl_stream stream, const gl_experts_op *op) {
    gl_cuda *cuda = gl_cuda_of(device);
    const gl_expert_scratch *scratch = &cuda->experts;
    uint32_t slots = op->down->groups ? op->rows * op->top_k : 0;
    gl_gemm gemms[2] = {gl_gemm_of(cuda, op->gate_up, scratch->hidden, op->in, slots),
                        gl_gemm_of(cuda, op->down, scratch->outputs, scratch->hidden, slots)};
    gemms[0].in_rows = scratch->row_of_slot;
    gl_gemm_kernel kernels[2];
    for (int i = 0; i < 2; i++) {
        gemms[i].tiles = scratch->tiles;
        gemms[i].tile_count = scratch->tile_count;
        kernels[i] = gl_gemm_choose(cuda, &gemms[i], rows_per_expert(cuda, op));
    }
    /* Both products use one list of tiles; a kernel takes any that are not too tall for it. */
    uint32_t tile_rows = GL_MIN(kernels[0].tile_rows, kernels[1].tile_rows);
    if (op->rows == 0)
        return;
    gl_cuda_sort_choices(cuda, stream, op, tile_rows);
    gemms[0].most_tiles = gemms[1].most_tiles =
        (uint32_t)most_tiles(slots, op->down->groups, tile_rows);
    if (slots)
        run_products(cuda, stream, gemms, kernels, op->rows);
    gl_cuda_sum_experts(cuda, stream, op);
}
