/* experts.c: sorts the choices by expert, runs two grouped products, and sums each row's results.
 *
 * The host never reads a count. Scratch memory holds a wave, which is as many rows as have room for
 * their choices, and the host launches the waves that the worst routing would need. Grids are sized
 * for the likely routing, and their blocks take turns with whatever there is. */
#include "kernels/cuda/gemm.h"
#include "kernels/cuda/ops.h"

enum { SMALLEST_TILE_ROWS = 8 };
/* A kernel that wants a block for each tile of a wave must find room for them in its grid. */
enum { MOST_SLOTS = 1 << 21 };
/* The later waves of records are mostly empty, so they launch only blocks enough to fill the GPU.
 */
enum { LATER_ROWS_PER_MULTIPROCESSOR = 8 };

static size_t most_tiles(size_t slots, uint32_t experts, uint32_t tile_rows) {
    return GL_MIN(slots, experts + slots / tile_rows);
}

void gl_cuda_reserve_experts(gl_cuda *cuda) {
    const gl_work_limits *limits = &cuda->limits;
    size_t slots = gl_wave_choices(limits, cuda->device.dtype);
    size_t rows = GL_MIN(limits->expert_rows, slots), act = gl_dtype_size(cuda->device.dtype);
    size_t tiles = most_tiles(slots, limits->experts, SMALLEST_TILE_ROWS);
    cuda->experts = (gl_expert_scratch){
        .rows = gl_cuda_scratch(cuda, rows, sizeof(uint32_t)),
        .slot_of_choice = gl_cuda_scratch(cuda, rows * limits->top_k, sizeof(int32_t)),
        .row_of_slot = gl_cuda_scratch(cuda, slots, sizeof(uint32_t)),
        .tiles = gl_cuda_scratch(cuda, tiles, sizeof(gl_row_tile)),
        .counts = gl_cuda_scratch(cuda, GL_WAVE_COUNTS, sizeof(uint32_t)),
        .hidden = gl_cuda_scratch(cuda, slots * limits->expert_width, act),
        .outputs = gl_cuda_scratch(cuda, slots * limits->width, act),
    };
    if (limits->fp8_experts) {
        cuda->experts.in_scales =
            gl_cuda_scratch(cuda, rows * GL_CEIL_DIV(limits->width, GL_INPUT_GROUP), sizeof(float));
        cuda->experts.hidden_scales = gl_cuda_scratch(
            cuda, slots * GL_CEIL_DIV(limits->expert_width, GL_INPUT_GROUP), sizeof(float));
    }
}

/* Allows for 1.5 times the rows that even routing gives, so that most experts need one tile. */
static uint32_t rows_per_expert(const gl_cuda *cuda, const gl_experts_op *op) {
    size_t options = GL_MAX(GL_MAX(cuda->limits.route_options, op->down->groups), 1);
    size_t rows = op->records.regions ? op->routed_rows : op->rows;
    return (uint32_t)(rows * op->top_k * 3 / (2 * options));
}

/* Fills in the bounds of a wave, and returns how many waves there may have to be. */
static size_t plan_waves(const gl_cuda *cuda, const gl_experts_op *op, gl_wave *wave) {
    const gl_expert_scratch *scratch = &cuda->experts;
    bool records = op->records.regions > 0;
    uint32_t rows = records ? op->records.total : op->rows, groups = GL_MAX(op->down->groups, 1);
    size_t of_row = GL_MAX(records ? GL_MIN(op->top_k, groups) : op->top_k, 1);
    size_t choices = rows * of_row, room = gl_wave_choices(&cuda->limits, cuda->device.dtype);
    room = GL_MIN(room, MOST_SLOTS);
    uint32_t slots = (uint32_t)GL_MIN(choices, room);
    uint32_t likely = (uint32_t)GL_MIN((rows_per_expert(cuda, op) + 1ULL) * groups, slots);
    wave->slots = (gl_row_list){NULL, scratch->counts + GL_WAVE_SLOTS, slots, slots};
    wave->rows = (gl_row_list){.most = GL_MIN(rows, slots), .likely = GL_MIN(rows, slots)};
    if (records || choices > room) {
        wave->rows.rows = scratch->rows;
        wave->rows.count = scratch->counts + GL_WAVE_ROWS;
    }
    if (records) {
        wave->slots.likely = likely;
        wave->rows.likely = GL_MIN(likely, rows);
    }
    /* A wave ends at a row that does not fit, so it may stay short by all but one of its slots. */
    return choices > room ? GL_CEIL_DIV(choices, room - of_row + 1) : rows > 0;
}

/* The rounded inputs borrow the place of the outputs, which only the second product writes. */
static void run_products(gl_cuda *cuda, gl_stream stream, gl_gemm gate_up, gl_gemm down,
                         const gl_gemm_kernel *kernels, const gl_wave *wave) {
    const gl_expert_scratch *scratch = &cuda->experts;
    if (gate_up.fp8_inputs)
        gl_gemm_round_inputs(cuda, stream, &gate_up, kernels[0],
                             (gl_rounded_rows){scratch->outputs, scratch->in_scales}, wave->rows);
    if (down.fp8_inputs && kernels[1].run == gl_gemm_hopper) {
        down.in_scales = gate_up.out_scales = scratch->hidden_scales;
        down.in_scale_stride = gate_up.out_scale_stride = down.rows;
    }
    kernels[0].run(cuda, stream, &gate_up, kernels[0].tile_rows);
    if (down.fp8_inputs && !down.in_scales)
        gl_gemm_round_inputs(cuda, stream, &down, kernels[1],
                             (gl_rounded_rows){scratch->hidden, scratch->hidden_scales},
                             wave->slots);
    kernels[1].run(cuda, stream, &down, kernels[1].tile_rows);
}

void gl_cuda_experts(gl_device *device, gl_stream stream, const gl_experts_op *op) {
    gl_cuda *cuda = gl_cuda_of(device);
    const gl_expert_scratch *scratch = &cuda->experts;
    gl_wave wave = {0};
    size_t waves = plan_waves(cuda, op, &wave);
    uint32_t slots = wave.slots.most, groups = op->down->groups;
    gl_gemm gemms[2] = {gl_gemm_of(cuda, op->gate_up, scratch->hidden, op->in, slots),
                        gl_gemm_of(cuda, op->down, scratch->outputs, scratch->hidden, slots)};
    gemms[0].in_rows = scratch->row_of_slot;
    gemms[0].in_stride = gl_row_stride(op->records, op->down->rows, device->dtype);
    wave.rounded = gemms[0].fp8_inputs;
    gl_gemm_kernel kernels[2];
    for (int i = 0; i < 2; i++) {
        gemms[i].tiles = scratch->tiles;
        gemms[i].tile_count = scratch->counts + GL_WAVE_TILES;
        kernels[i] = gl_gemm_choose(cuda, &gemms[i], rows_per_expert(cuda, op));
    }
    /* Both products use one list of tiles; a kernel takes any that are not too tall for it. */
    wave.tile_rows = GL_MIN(kernels[0].tile_rows, kernels[1].tile_rows);
    for (int i = 0; i < 2; i++) {
        gemms[i].most_tiles = (uint32_t)most_tiles(slots, groups, wave.tile_rows);
        gemms[i].likely_tiles = (uint32_t)most_tiles(wave.slots.likely, groups, wave.tile_rows);
    }
    for (; wave.number < waves; wave.number++) {
        gl_cuda_sort_choices(cuda, stream, op, &wave);
        if (groups)
            run_products(cuda, stream, gemms[0], gemms[1], kernels, &wave);
        gl_cuda_sum_experts(cuda, stream, op, wave.rows);
        if (op->records.regions) {
            uint32_t rows = LATER_ROWS_PER_MULTIPROCESSOR * cuda->multiprocessors;
            wave.rows.likely = GL_MIN(wave.rows.likely, rows);
            wave.slots.likely = GL_MIN(wave.slots.likely, rows);
        }
    }
}
