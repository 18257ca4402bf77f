// routing.cu: chooses each row's experts, and sorts the choices by expert.
#include "kernels/cuda/routing.cuh"

namespace {

// One warp takes a row.
__global__ void __launch_bounds__(32) route(gl_route_op op) {
    start_next_kernel();
    gl_choice *choices = shared_memory<gl_choice>();
    choose_experts(op, blockIdx.x, choices);
    __syncwarp();
    for (uint32_t k = lane_id(); k < op.top_k; k += 32)
        op.choices[(size_t)blockIdx.x * op.top_k + k] = choices[k];
}

struct sort_args {
    const gl_choice *choices;
    gl_expert_scratch to;
    uint32_t count, top_k, first_expert, experts, tile_rows;
};

// Calls visit(choice, group) for each choice; the group is out of range unless it is held here.
template <typename Visit>
__device__ void each_choice(const sort_args &args, Visit visit) {
    constexpr uint32_t together = 8; // loads in flight
    for (uint32_t first = threadIdx.x; first < args.count; first += together * blockDim.x) {
        int32_t experts[together];
#pragma unroll
        for (uint32_t i = 0; i < together; i++)
            experts[i] = args.choices[min(first + i * blockDim.x, args.count - 1)].expert;
#pragma unroll
        for (uint32_t i = 0; i < together; i++)
            if (first + i * blockDim.x < args.count)
                visit(first + i * blockDim.x, (uint32_t)experts[i] - args.first_expert);
    }
}

// Turns each expert's count into its first slot, and lists the tiles.
__device__ void lay_out_slots(const sort_args &args, uint32_t *counts) {
    uint64_t done = 0; // tiles in the high half, slots in the low
    for (uint32_t first = 0; first < args.experts; first += blockDim.x) {
        uint32_t group = first + threadIdx.x;
        uint32_t rows = group < args.experts ? counts[group] : 0;
        auto scan = block_scan((uint64_t)GL_CEIL_DIV(rows, args.tile_rows) << 32 | rows);
        auto slot = (uint32_t)(done + scan.before);
        gl_row_tile *tile = args.to.tiles + ((done + scan.before) >> 32);
        for (uint32_t row = 0; row < rows; row += args.tile_rows)
            *tile++ = {group, slot + row, min(rows - row, args.tile_rows)};
        if (group < args.experts)
            counts[group] = slot;
        done += scan.total;
    }
    if (threadIdx.x == 0)
        *args.to.tile_count = (uint32_t)(done >> 32);
}

// One block sorts the choices by counting. The order within an expert varies, which changes no
// row's result.
__global__ void __launch_bounds__(1024) sort_choices(sort_args args) {
    begin_kernel();
    uint32_t *counts = shared_memory<uint32_t>() + reduce_bytes / sizeof(uint32_t);
    for (uint32_t group = threadIdx.x; group < args.experts; group += blockDim.x)
        counts[group] = 0;
    __syncthreads();
    each_choice(args, [&](uint32_t /*choice*/, uint32_t group) {
        if (group < args.experts)
            atomicAdd(&counts[group], 1U);
    });
    __syncthreads();
    lay_out_slots(args, counts);
    __syncthreads();
    each_choice(args, [&](uint32_t choice, uint32_t group) {
        int32_t slot = group < args.experts ? (int32_t)atomicAdd(&counts[group], 1U) : -1;
        args.to.slot_of_choice[choice] = slot;
        if (slot >= 0)
            args.to.row_of_slot[slot] = choice / args.top_k;
    });
}

} // namespace

void gl_cuda_route(gl_device *device, gl_stream stream, const gl_route_op *op) {
    launch(gl_cuda_of(device), stream, route, op->rows, 32, routing_bytes(*op), *op);
}

void gl_cuda_sort_choices(gl_cuda *cuda, gl_stream stream, const gl_experts_op *op,
                          uint32_t tile_rows) {
    uint32_t count = op->rows * op->top_k;
    uint32_t experts = op->down->groups;
    unsigned threads = GL_MIN(GL_ROUND_UP(GL_MAX(count / 8 + 1, experts), 32), 1024);
    launch(cuda, stream, sort_choices, 1, threads, reduce_bytes + experts * sizeof(uint32_t),
           {op->choices, cuda->experts, count, op->top_k, op->first_expert, experts, tile_rows});
}
