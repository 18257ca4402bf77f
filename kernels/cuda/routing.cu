// routing.cu: chooses each row's experts, and sorts the choices by expert.
#include "kernels/cuda/routing.cuh"

namespace {

// One warp takes a row.
__global__ void __launch_bounds__(32) route(gl_route_op op) {
    start_next_kernel();
    gl_choice *choices = shared_memory<gl_choice>();
    choose_experts(op, blockIdx.x, choices);
    __syncwarp();
    for (uint32_t k = lane_id(); k < op.top_k; k += 32) {
        gl_choice choice = choices[k];
        count_load(op, choice);
        if (choice.expert >= 0)
            choice.expert = gl_destination(&op, blockIdx.x, choice.expert);
        op.choices[(size_t)blockIdx.x * op.top_k + k] = choice;
    }
}

struct sort_args {
    const gl_choice *choices;
    gl_records records;
    gl_expert_scratch to;
    gl_wave wave;
    uint32_t rows, top_k, first_expert, experts;
};

// Lists the rows after the last wave's, while their choices fit. A row takes the room of at least
// one. Returns how many there are.
__device__ uint32_t list_rows(const sort_args &args) {
    uint32_t indexes = gl_row_indexes(args.records, args.rows);
    uint32_t first = args.wave.number ? args.to.counts[GL_WAVE_END] : 0;
    uint64_t done = 0; // rows in the high half, choices in the low
    for (bool full = false; first < indexes && !full;) {
        uint32_t index = first + threadIdx.x, held = 0;
        int32_t row = index < indexes ? gl_row_at(args.records, args.rows, index) : -1;
        const gl_choice *choices =
            gl_choices_of(args.records, args.choices, args.top_k, max(row, 0));
#pragma unroll 4
        for (uint32_t k = 0; k < (row < 0 ? 0 : args.top_k); k++)
            held += (uint32_t)choices[k].expert - args.first_expert < args.experts;
        uint64_t own = row < 0 ? 0 : 1ULL << 32 | max(held, 1U);
        auto scan = block_scan(own);
        bool fits = (uint32_t)(done + scan.before + own) <= args.wave.slots.most;
        if (fits && row >= 0)
            args.to.rows[(done + scan.before) >> 32] = row;
        full = (uint32_t)(done + scan.total) > args.wave.slots.most;
        done += full ? block_reduce(fits ? own : 0, add_op()) : scan.total;
        first += full ? block_reduce<uint32_t>(fits, add_op()) : blockDim.x;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        args.to.counts[GL_WAVE_END] = first;
        args.to.counts[GL_WAVE_ROWS] = (uint32_t)(done >> 32);
    }
    return (uint32_t)(done >> 32);
}

// Calls visit(choice, group) for each of the wave's `count` choices. The group is out of range
// unless it is held here.
template <typename Visit>
__device__ void each_choice(const sort_args &args, uint32_t count, Visit visit) {
    constexpr uint32_t together = 8; // loads in flight
    for (uint32_t first = threadIdx.x; first < count; first += together * blockDim.x) {
        int32_t experts[together];
#pragma unroll
        for (uint32_t i = 0; i < together; i++) {
            uint32_t choice = min(first + i * blockDim.x, count - 1);
            const gl_choice *at = args.choices + choice;
            if (args.wave.rows.rows)
                at = gl_choices_of(args.records, args.choices, args.top_k,
                                   args.to.rows[choice / args.top_k]) +
                     choice % args.top_k;
            experts[i] = at->expert;
        }
#pragma unroll
        for (uint32_t i = 0; i < together; i++)
            if (first + i * blockDim.x < count)
                visit(first + i * blockDim.x, (uint32_t)experts[i] - args.first_expert);
    }
}

// Turns each expert's count into its first slot, and lists the tiles.
__device__ void lay_out_slots(const sort_args &args, uint32_t *counts) {
    uint64_t done = 0; // tiles in the high half, slots in the low
    for (uint32_t first = 0; first < args.experts; first += blockDim.x) {
        uint32_t group = first + threadIdx.x;
        uint32_t rows = group < args.experts ? counts[group] : 0;
        auto scan = block_scan((uint64_t)GL_CEIL_DIV(rows, args.wave.tile_rows) << 32 | rows);
        auto slot = (uint32_t)(done + scan.before);
        gl_row_tile *tile = args.to.tiles + ((done + scan.before) >> 32);
        for (uint32_t row = 0; row < rows; row += args.wave.tile_rows)
            *tile++ = {group, slot + row, min(rows - row, args.wave.tile_rows)};
        if (group < args.experts)
            counts[group] = slot;
        done += scan.total;
    }
    if (threadIdx.x == 0) {
        args.to.counts[GL_WAVE_TILES] = (uint32_t)(done >> 32);
        args.to.counts[GL_WAVE_SLOTS] = (uint32_t)done;
    }
}

// One block sorts the choices by counting. The order within an expert varies, which changes no
// row's result.
__global__ void __launch_bounds__(1024) sort_choices(sort_args args) {
    begin_kernel();
    uint32_t count = (args.wave.rows.rows ? list_rows(args) : args.rows) * args.top_k;
    uint32_t *counts = shared_memory<uint32_t>() + reduce_bytes / sizeof(uint32_t);
    for (uint32_t group = threadIdx.x; group < args.experts; group += blockDim.x)
        counts[group] = 0;
    __syncthreads();
    each_choice(args, count, [&](uint32_t /*choice*/, uint32_t group) {
        if (group < args.experts)
            atomicAdd(&counts[group], 1U);
    });
    __syncthreads();
    lay_out_slots(args, counts);
    __syncthreads();
    each_choice(args, count, [&](uint32_t choice, uint32_t group) {
        int32_t slot = group < args.experts ? (int32_t)atomicAdd(&counts[group], 1U) : -1;
        args.to.slot_of_choice[choice] = slot;
        uint32_t row = choice / args.top_k;
        if (slot >= 0)
            args.to.row_of_slot[slot] =
                args.wave.rounded ? row : gl_listed_row(args.wave.rows, row);
    });
}

} // namespace

void gl_cuda_route(gl_device *device, gl_stream stream, const gl_route_op *op) {
    launch(gl_cuda_of(device), stream, route, op->rows, 32, routing_bytes(*op), *op);
}

void gl_cuda_sort_choices(gl_cuda *cuda, gl_stream stream, const gl_experts_op *op,
                          const gl_wave *wave) {
    uint32_t experts = op->down->groups, work = op->rows * op->top_k / 8 + 1;
    if (op->records.regions)
        work = GL_MAX(gl_row_indexes(op->records, op->rows), wave->rows.most * op->top_k / 8);
    unsigned threads = GL_MIN(GL_ROUND_UP(GL_MAX(work, experts), 32), 1024);
    launch(cuda, stream, sort_choices, 1, threads, reduce_bytes + experts * sizeof(uint32_t),
           {op->choices, op->records, cuda->experts, *wave, op->rows, op->top_k, op->first_expert,
            experts});
}
