// One kernel packs this worker's columns into its slot of the staging buffer, NCCL sends that slot
// to the others, and a second kernel spreads their slots over the rows.
#include "parallel/transport/nccl_gather.h"

#include "parallel/transport/nccl_copy.cuh"
#include "parallel/transport/nccl_ptx.cuh"

namespace {

constexpr unsigned threads = 256;
constexpr size_t block_bytes = 16384;

// A piece is some rows of a gather, and at most a slot's bytes of each worker's columns.
struct gather_args {
    char *whole;
    const char *own;
    char *slots;
    gl_gather_clock *clock;
    size_t stride, own_stride, slot_bytes;
    uint32_t rows, own_part;
    size_t starts[GL_MAX_TP_SIZE];
    uint32_t widths[GL_MAX_TP_SIZE];
};

__device__ bool first_thread() {
    return blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0;
}

__device__ void copy_by_blocks(const row_copy &copy) {
    copy_rows(copy, blockIdx.x * threads + threadIdx.x, gridDim.x * threads);
}

__global__ __launch_bounds__(threads) void pack_part(gather_args args) {
    begin_kernel();
    if (first_thread())
        args.clock->began = global_nanoseconds();
    uint32_t width = args.widths[args.own_part];
    copy_by_blocks({args.slots + args.own_part * args.slot_bytes, args.own, width, args.own_stride,
                    width, args.rows});
}

// Blocks go down the grid by part.
__global__ __launch_bounds__(threads) void spread_parts(gather_args args) {
    begin_kernel();
    uint32_t part = blockIdx.y;
    uint32_t width = args.widths[part];
    copy_by_blocks({args.whole + args.starts[part], args.slots + part * args.slot_bytes,
                    args.stride, width, width, args.rows});
    if (first_thread())
        args.clock->total += global_nanoseconds() - args.clock->began;
}

void send_slots(const gl_nccl_gather *gather, gl_stream stream, const gather_args &args) {
    const gl_nccl_group *lane = gather->lane;
    gl_transfer transfers[2 * GL_MAX_TP_SIZE];
    size_t count = 0;
    for (uint32_t peer = 0; peer < lane->size; peer++)
        for (uint32_t part : {lane->own, peer})
            if (peer != lane->own)
                transfers[count++] = {lane->first + peer, part == lane->own,
                                      args.slots + part * args.slot_bytes,
                                      (size_t)args.rows * args.widths[part]};
    gl_device *device = &lane->cuda->device;
    if (gather->on_link_stream)
        device->order(device, stream, GL_STREAM_LINK);
    gl_nccl_transfer(lane, gather->on_link_stream ? GL_STREAM_LINK : stream, transfers, count);
    if (gather->on_link_stream)
        device->order(device, GL_STREAM_LINK, stream);
}

void gather_piece(const gl_nccl_gather *gather, gl_stream stream, const gather_args &args,
                  size_t widest) {
    gl_cuda *cuda = gather->lane->cuda;
    auto blocks = (unsigned)GL_CEIL_DIV(args.rows * widest, block_bytes);
    launch(cuda, stream, pack_part, dim3(blocks), threads, 0, args);
    send_slots(gather, stream, args);
    launch(cuda, stream, spread_parts, dim3(blocks, gather->lane->size), threads, 0, args);
}

} // namespace

void gl_nccl_gather_open(gl_nccl_gather *gather) {
    gl_cuda *cuda = gather->lane->cuda;
    gl_device *device = &cuda->device;
    size_t clock_bytes = GL_GATHER_STREAMS * sizeof(gl_gather_clock);
    void *pinned = nullptr;
    gather->staging = (char *)gl_cuda_scratch(cuda, GL_GATHER_STREAMS, GL_GATHER_STAGING_BYTES);
    gather->clocks = (gl_gather_clock *)gl_cuda_scratch(cuda, 1, clock_bytes);
    if (device->allocate_pinned(device, clock_bytes, &pinned, nullptr) != GL_OK)
        return;
    gather->pinned_clocks = (gl_gather_clock *)memset(pinned, 0, clock_bytes);
    device->upload(device, GL_STREAM_MAIN, gather->clocks, pinned, clock_bytes);
}

void gl_nccl_gather_run(const gl_nccl_gather *gather, gl_stream stream, const gl_all_gather *op) {
    const gl_nccl_group *lane = gather->lane;
    size_t slot_bytes = (size_t)GL_GATHER_STAGING_BYTES / lane->size / 256 * 256;
    size_t widest = 0;
    for (uint32_t part = 0; part < lane->size; part++)
        widest = GL_MAX(widest, op->starts[part + 1] - op->starts[part]);
    size_t which = stream == GL_STREAM_MAIN ? 0 : 1;
    gather_args args = {};
    args.slots = gather->staging + which * GL_GATHER_STAGING_BYTES;
    args.clock = gather->clocks + which;
    args.stride = op->starts[lane->size];
    args.own_stride = op->own_stride;
    args.slot_bytes = slot_bytes;
    args.own_part = lane->own;
    for (size_t col = 0; col < widest; col += slot_bytes) {
        size_t width = GL_MIN(widest - col, slot_bytes);
        for (uint32_t part = 0; part < lane->size; part++) {
            args.starts[part] = GL_MIN(op->starts[part] + col, op->starts[part + 1]);
            args.widths[part] = (uint32_t)GL_MIN(op->starts[part + 1] - args.starts[part], width);
        }
        for (size_t row = 0; row < op->rows; row += args.rows) {
            args.rows = (uint32_t)GL_MIN(op->rows - row, slot_bytes / width);
            args.whole = (char *)op->whole + row * args.stride;
            args.own = (const char *)op->own + row * op->own_stride + col;
            gather_piece(gather, stream, args, width);
        }
    }
}

void gl_nccl_gather_read_clocks(const gl_nccl_gather *gather, gl_stream stream) {
    gl_device *device = &gather->lane->cuda->device;
    if (gather->pinned_clocks)
        device->download(device, stream, gather->pinned_clocks, gather->clocks,
                         GL_GATHER_STREAMS * sizeof(gl_gather_clock));
}

double gl_nccl_gather_seconds(const gl_nccl_gather *gather) {
    const gl_gather_clock *clocks = gather->pinned_clocks;
    return clocks ? 1e-9 * (double)(clocks[0].total + clocks[1].total) : 0;
}
