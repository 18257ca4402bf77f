// A staging buffer has a slot for each worker's columns. One kernel packs this worker's into its
// slot, and a second spreads the slots over the rows. Between them NCCL sends the slot to the
// others, unless the first kernel can store it into their windows.
//
// An all-reduce fills the slots with partial sums, and its second kernel adds them up.
//
// With stores, a buffer is free again after two pieces: a worker pushes a piece only when it has
// had every peer's last one, which each pushed after it had spread the one before.
#include "parallel/transport/nccl_gather.h"

#include "parallel/transport/nccl_copy.cuh"
#include "parallel/transport/nccl_wait.cuh"

namespace {

constexpr unsigned threads = 512;
constexpr size_t block_bytes = 32768;
static_assert(threads >= GL_MAX_TP_SIZE * GL_GATHER_BLOCKS, "a thread waits for each flag");
static_assert(threads >= GL_MAX_TP_SIZE * 32, "a warp copies for each worker");

// A piece is some rows of a gather, and at most a slot's bytes of each worker's columns. A piece
// of an all-reduce is one row, and `starts` and `widths` give the partials that each worker adds.
struct gather_args {
    char *whole;
    const char *own;
    gl_gather_state *state;
    size_t stride, own_stride, slot_bytes;
    uint32_t rows, own_part, parts, first_rank;
    size_t starts[GL_MAX_TP_SIZE];
    uint32_t widths[GL_MAX_TP_SIZE];
    char *slots[GL_MAX_TP_SIZE];     // each worker's staging; only one's own without stores
    uint64_t *flags[GL_MAX_TP_SIZE]; // each worker's: [sender, block], the last piece stored
    gl_wait_limit limit;
    bool reduces, adds;
    gl_dtype act;
};

__device__ bool first_thread() {
    return blockIdx.x == 0 && threadIdx.x == 0;
}

// The grid's warps are dealt out to the parts in turn, so that all parts move at once.
struct share_of_part {
    uint32_t part, thread, threads;
};

__device__ share_of_part deal_warps(uint32_t parts) {
    uint32_t warp = blockIdx.x * (threads / 32) + warp_id();
    uint32_t warps = gridDim.x * (threads / 32);
    uint32_t part = warp % parts;
    return {part, warp / parts * 32 + lane_id(), (warps - part + parts - 1) / parts * 32};
}

__global__ __launch_bounds__(threads) void push_part(gather_args args) {
    begin_kernel();
    bool stores = args.flags[0] != nullptr;
    uint64_t piece = stores ? args.state->gathered + 1 : 0;
    if (first_thread()) {
        args.state->began = global_nanoseconds();
        args.state->pushed = piece;
    }
    share_of_part share = deal_warps(stores ? args.parts : 1);
    uint32_t to = stores ? share.part : args.own_part;
    char *slots = args.slots[to] + piece % 2 * GL_GATHER_STAGING_BYTES;
    uint32_t width = args.widths[args.reduces ? to : args.own_part];
    copy_rows({slots + args.own_part * args.slot_bytes,
               args.own + (args.reduces ? args.starts[to] : 0), width, args.own_stride, width,
               args.rows},
              share.thread, share.threads);
    __syncthreads();
    if (stores && threadIdx.x < args.parts && threadIdx.x != args.own_part)
        store_release(args.flags[threadIdx.x] + args.own_part * GL_GATHER_BLOCKS + blockIdx.x,
                      piece);
}

// Returns the piece's number once all of its slots are filled.
__device__ uint64_t await_parts(const gather_args &args) {
    await_inputs();
    uint64_t piece = args.state->pushed;
    uint32_t sender = threadIdx.x / GL_GATHER_BLOCKS;
    if (piece && sender < args.parts && sender != args.own_part &&
        threadIdx.x % GL_GATHER_BLOCKS < gridDim.x) {
        const uint64_t *flag = args.flags[args.own_part] + threadIdx.x;
        await_peer(args.limit, args.first_rank + sender,
                   [=] { return load_acquire(flag) >= piece; });
    }
    __syncthreads();
    start_next_kernel();
    return piece;
}

__device__ void end_piece(const gather_args &args, uint64_t piece) {
    if (first_thread()) {
        args.state->gathered = piece;
        args.state->total += global_nanoseconds() - args.state->began;
    }
}

__global__ __launch_bounds__(threads) void spread_parts(gather_args args) {
    uint64_t piece = await_parts(args);
    share_of_part share = deal_warps(args.parts);
    const char *slots = args.slots[args.own_part] + piece % 2 * GL_GATHER_STAGING_BYTES;
    uint32_t width = args.widths[share.part];
    copy_rows({args.whole + args.starts[share.part], slots + share.part * args.slot_bytes,
               args.stride, width, width, args.rows},
              share.thread, share.threads);
    end_piece(args, piece);
}

// Like copy_rows, this passes the L1 cache by.
template <int N>
__device__ pack<N> load_from_slot(const char *slot, gl_dtype act, uint32_t index) {
    if constexpr (N == 1) {
        if (act == GL_BF16)
            return {{low_bf16(__ldcg(reinterpret_cast<const uint16_t *>(slot) + index))}};
        return {{__ldcg(reinterpret_cast<const float *>(slot) + index)}};
    } else {
        if (act == GL_BF16) {
            uint4 v = __ldcg(reinterpret_cast<const uint4 *>(slot) + index / 8);
            return {{low_bf16(v.x), high_bf16(v.x), low_bf16(v.y), high_bf16(v.y), low_bf16(v.z),
                     high_bf16(v.z), low_bf16(v.w), high_bf16(v.w)}};
        }
        float4 a = __ldcg(reinterpret_cast<const float4 *>(slot) + index / 4);
        float4 b = __ldcg(reinterpret_cast<const float4 *>(slot) + index / 4 + 1);
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
}

template <int N>
__device__ void add_values(const gather_args &args, const char *slots, uint32_t first,
                           uint32_t end) {
    for (uint32_t at = first + (blockIdx.x * threads + threadIdx.x) * N; at < end;
         at += gridDim.x * threads * N) {
        pack<N> sums = args.adds ? load_pack<N>(args.whole, GL_F32, at) : pack<N>{};
#pragma unroll 4
        for (uint32_t part = 0; part < args.parts; part++) {
            pack<N> partial = load_from_slot<N>(slots + part * args.slot_bytes, args.act, at);
            for (int i = 0; i < N; i++)
                sums.at[i] += partial.at[i];
        }
        store_pack<N>(args.whole, GL_F32, at, sums);
    }
}

__global__ __launch_bounds__(threads) void add_parts(gather_args args) {
    uint64_t piece = await_parts(args);
    const char *slots = args.slots[args.own_part] + piece % 2 * GL_GATHER_STAGING_BYTES;
    uint32_t count = args.widths[args.own_part] / (uint32_t)gl_dtype_size(args.act);
    uint32_t packed = reinterpret_cast<uintptr_t>(args.whole) % 16 ? 0 : count / 8 * 8;
    add_values<8>(args, slots, 0, packed);
    add_values<1>(args, slots, packed, count);
    end_piece(args, piece);
}

gl_transfer transfer_with(const gather_args &args, uint32_t peer, bool send) {
    uint32_t from = send ? args.own_part : peer;
    uint32_t to = send ? peer : args.own_part;
    char *data = args.reduces && send ? const_cast<char *>(args.own) + args.starts[to]
                                      : args.slots[args.own_part] + from * args.slot_bytes;
    return {args.first_rank + peer, send, data,
            (size_t)args.rows * args.widths[args.reduces ? to : from]};
}

void send_slots(const gl_nccl_gather *gather, gl_stream stream, const gather_args &args) {
    gl_transfer transfers[2 * GL_MAX_TP_SIZE];
    size_t count = 0;
    for (uint32_t peer = 0; peer < args.parts; peer++)
        for (bool send : {true, false})
            if (peer != args.own_part)
                transfers[count++] = transfer_with(args, peer, send);
    gl_device *device = &gather->lane->cuda->device;
    if (gather->on_link_stream)
        device->order(device, stream, GL_STREAM_LINK);
    gl_nccl_transfer(gather->lane, gather->on_link_stream ? GL_STREAM_LINK : stream, transfers,
                     count);
    if (gather->on_link_stream)
        device->order(device, GL_STREAM_LINK, stream);
}

void gather_piece(const gl_nccl_gather *gather, gl_stream stream, const gather_args &args,
                  size_t widest) {
    gl_cuda *cuda = gather->lane->cuda;
    size_t blocks = GL_CEIL_DIV(args.rows * widest * args.parts, block_bytes);
    if (gather->stores) // whose blocks wait, and so must leave most of the GPU to the others
        blocks = GL_MIN(blocks, (size_t)gather->waiting_blocks);
    launch(cuda, stream, push_part, dim3((unsigned)blocks), threads, 0, args);
    if (!gather->stores)
        send_slots(gather, stream, args);
    launch(cuda, stream, args.reduces ? add_parts : spread_parts, dim3((unsigned)blocks), threads,
           0, args);
}

gather_args describe(const gl_nccl_gather *gather, gl_stream stream) {
    size_t which = stream == GL_STREAM_MAIN ? 0 : 1;
    gather_args args = {};
    args.state = gather->states + which;
    args.own_part = gather->lane->own;
    args.parts = gather->lane->members.count;
    args.first_rank = gather->lane->members.first;
    args.slot_bytes = (size_t)GL_GATHER_STAGING_BYTES / args.parts / 256 * 256;
    if (!gather->stores) {
        args.slots[args.own_part] = gather->staging + which * GL_GATHER_STAGING_BYTES;
        return args;
    }
    args.limit = gather->stores->limit;
    for (uint32_t part = 0; part < args.parts; part++) {
        char *window = gather->windows[part];
        args.flags[part] =
            reinterpret_cast<uint64_t *>(window) + which * GL_MAX_TP_SIZE * GL_GATHER_BLOCKS;
        args.slots[part] = window + GL_GATHER_FLAG_BYTES + which * 2 * GL_GATHER_STAGING_BYTES;
    }
    return args;
}

constexpr size_t state_bytes = GL_GATHER_STREAMS * sizeof(gl_gather_state);

} // namespace

void gl_nccl_gather_open(gl_nccl_gather *gather) {
    gl_cuda *cuda = gather->lane->cuda;
    gl_device *device = &cuda->device;
    void *states = nullptr;
    void *windows = nullptr;
    gather->states = static_cast<gl_gather_state *>(gl_cuda_scratch(cuda, 1, state_bytes));
    if (device->allocate_pinned(device, state_bytes, &states, nullptr) != GL_OK ||
        device->allocate_pinned(device, GL_MAX_TP_SIZE * sizeof(char *), &windows, nullptr) !=
            GL_OK)
        return;
    gather->pinned_states = static_cast<gl_gather_state *>(memset(states, 0, state_bytes));
    gather->windows = static_cast<char **>(windows);
    device->upload(device, GL_STREAM_MAIN, gather->states, states, state_bytes);
}

void gl_nccl_gather_run(const gl_nccl_gather *gather, gl_stream stream, const gl_all_gather *op) {
    gather_args args = describe(gather, stream);
    args.stride = op->starts[args.parts];
    args.own_stride = op->own_stride;
    size_t widest = 0;
    for (uint32_t part = 0; part < args.parts; part++)
        widest = GL_MAX(widest, op->starts[part + 1] - op->starts[part]);
    for (size_t col = 0; col < widest; col += args.slot_bytes) {
        size_t width = GL_MIN(widest - col, args.slot_bytes);
        for (uint32_t part = 0; part < args.parts; part++) {
            args.starts[part] = GL_MIN(op->starts[part] + col, op->starts[part + 1]);
            args.widths[part] = (uint32_t)GL_MIN(op->starts[part + 1] - args.starts[part], width);
        }
        for (size_t row = 0; row < op->rows; row += args.rows) {
            args.rows = (uint32_t)GL_MIN(op->rows - row, args.slot_bytes / width);
            args.whole = static_cast<char *>(op->whole) + row * args.stride;
            args.own = static_cast<const char *>(op->own) + row * op->own_stride + col;
            gather_piece(gather, stream, args, width);
        }
    }
}

// The rows count as one, which is cut into slices at whole packs.
void gl_nccl_gather_reduce(const gl_nccl_gather *gather, const gl_all_reduce *op) {
    gather_args args = describe(gather, GL_STREAM_MAIN);
    args.own = static_cast<const char *>(op->partials);
    args.rows = 1;
    args.reduces = true;
    args.adds = op->adds;
    args.act = gather->lane->cuda->device.dtype;
    size_t size = gl_dtype_size(args.act);
    size_t count = (size_t)op->rows * op->width;
    bool at_once = gl_reduces_at_once(op->rows, args.parts, args.act);
    size_t slice = at_once ? count : GL_ROUND_UP(GL_CEIL_DIV(count, args.parts), 8);
    for (size_t done = 0; done < slice; done += args.slot_bytes / size) {
        size_t most = GL_MIN(slice - done, args.slot_bytes / size);
        for (uint32_t part = 0; part < args.parts; part++) {
            size_t first = GL_MIN((at_once ? 0 : part * slice) + done, count);
            args.starts[part] = first * size;
            args.widths[part] = (uint32_t)(GL_MIN(count - first, most) * size);
        }
        args.whole = reinterpret_cast<char *>(op->out + args.starts[args.own_part] / size);
        gather_piece(gather, GL_STREAM_MAIN, args, most * size);
    }
    if (at_once)
        return;
    gl_all_gather totals = {op->out, nullptr, count * sizeof(float), 1, {}};
    for (uint32_t part = 0; part <= args.parts; part++)
        totals.starts[part] = GL_MIN(part * slice, count) * sizeof(float);
    totals.own = op->out + totals.starts[args.own_part] / sizeof(float);
    gl_nccl_gather_run(gather, GL_STREAM_MAIN, &totals);
}

void gl_nccl_gather_read_clocks(const gl_nccl_gather *gather, gl_stream stream) {
    gl_device *device = &gather->lane->cuda->device;
    if (gather->pinned_states)
        device->download(device, stream, gather->pinned_states, gather->states, state_bytes);
}

double gl_nccl_gather_seconds(const gl_nccl_gather *gather) {
    const gl_gather_state *states = gather->pinned_states;
    return states ? 1e-9 * (double)(states[0].total + states[1].total) : 0;
}
