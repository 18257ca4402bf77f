// A near peer's tally is a flag in its window, and a far peer's is one of its GIN signals, which
// NCCL raises only after the records have landed.
#include "parallel/transport/nccl_all_to_all.h"

#ifdef GL_NCCL_DEVICE_API
#include <nccl_device.h>

#include "parallel/transport/nccl_copy.cuh"
#include "parallel/transport/nccl_wait.cuh"

namespace {

constexpr unsigned threads = 256;
constexpr size_t block_bytes = 16384;
static_assert(threads >= GL_MAX_STAGE_WORKERS,
              "a thread waits for each peer, and one for the puts");

struct all_to_all_args {
    ncclDevComm gin;
    ncclWindow_t flags, regions;
    gl_all_to_all_state *state;
    uint32_t *counts;
    gl_wait_limit limit;
    size_t offset, region_bytes, record_bytes;
    uint32_t first_rank, own, first_near, near, put_peer;
    gl_leg_list legs;
};

__device__ uint64_t *tally_flag(ncclWindow_t flags, uint32_t near_member, uint32_t tally) {
    return static_cast<uint64_t *>(ncclGetLsaPointer(flags, 0, (int)near_member)) + tally;
}

// Blocks go down the grid by leg. With no bound on the blocks, GIN's code would spill.
__global__ __launch_bounds__(threads, 1) void send_records(all_to_all_args args) {
    begin_kernel();
    gl_short_leg leg = args.legs.at[blockIdx.y];
    auto &peer = args.state->peers[leg.member];
    uint32_t count = args.counts[leg.region];
    size_t bytes = count * args.record_bytes;
    size_t from = args.offset + leg.region * args.region_bytes;
    size_t to = args.offset + leg.peer_region * args.region_bytes;
    uint32_t near_member = leg.member - args.first_near;
    if (near_member < args.near) {
        copy_rows({static_cast<char *>(ncclGetLsaPointer(args.regions, to, (int)near_member)),
                   static_cast<char *>(ncclGetLocalPointer(args.regions, from)), 0, 0,
                   (uint32_t)bytes, 1},
                  blockIdx.x * threads + threadIdx.x, gridDim.x * threads);
        __syncthreads();
        if (threadIdx.x > 0)
            return;
        // The last block to finish tells the peer, once each has fenced its own stores.
        if (gridDim.x > 1) {
            fence_system();
            if (atomicAdd(&peer.blocks_done, 1U) < gridDim.x - 1)
                return;
            fence_system();
            peer.blocks_done = 0;
        }
        uint32_t turn = peer.sends++ % 2;
        store_release(tally_flag(args.flags, near_member, 2 * args.own + turn),
                      peer.sent[turn] += 1 + count);
    } else if (blockIdx.x == 0 && threadIdx.x == 0 && !has_failed(args.limit)) {
        ncclGin gin(args.gin, 0);
        ncclGin_SignalAdd signal = {2 * args.own + peer.sends++ % 2, 1 + count};
        ncclGin_DescriptorSmem descriptor = {shared_memory<ncclGinDescriptorSmem>()};
        if (bytes == 0) {
            gin.signal(ncclTeamWorld(args.gin), leg.member, signal, ncclCoopThread(), descriptor);
            return;
        }
        atomicAdd(&args.state->puts, 1ULL);
        gin.put(ncclTeamWorld(args.gin), leg.member, args.regions, to, args.regions, from, bytes,
                signal, ncclGin_CounterInc{0}, ncclCoopThread(), descriptor);
    }
}

// The last thread waits until the network has read what this worker sends, so that the regions may
// be written again.
__global__ __launch_bounds__(threads) void await_records(all_to_all_args args) {
    await_inputs();
    if (threadIdx.x < args.legs.count) {
        gl_short_leg leg = args.legs.at[threadIdx.x];
        auto &peer = args.state->peers[leg.member];
        uint32_t turn = peer.receives++ % 2;
        uint32_t tally = 2 * leg.member + turn;
        bool near = leg.member - args.first_near < args.near;
        const uint64_t *flag = tally_flag(args.flags, args.own - args.first_near, tally);
        uint64_t before = peer.seen[turn];
        uint64_t now = before;
        bool arrived = await_peer(args.limit, args.first_rank + leg.member, [&] {
            now = near ? load_acquire(flag) : ncclGin(args.gin, 0).readSignal(tally);
            return now != before;
        });
        peer.seen[turn] = now;
        // After a failure the tallies may be out of step, and the kernels behind trust the counts.
        args.counts[leg.region] =
            arrived && !has_failed(args.limit) ? (uint32_t)(now - before - 1) : 0;
    } else if (threadIdx.x == threads - 1 && args.put_peer) {
        uint64_t puts = args.state->puts;
        await_peer(args.limit, args.put_peer - 1,
                   [&] { return ncclGin(args.gin, 0).readCounter(0) >= puts; });
    }
    __syncthreads();
    start_next_kernel();
}

all_to_all_args describe(const gl_nccl_all_to_all *exchange) {
    const gl_nccl_stores *stores = exchange->stores;
    all_to_all_args args = {};
    if (stores->device_comm)
        args.gin = *stores->device_comm;
    args.flags = stores->windows[GL_WINDOW_FLAGS].handle;
    args.state = exchange->state;
    args.counts = exchange->counts;
    args.limit = stores->limit;
    args.first_rank = stores->group.members.first;
    args.own = stores->group.own;
    args.first_near = stores->first_near;
    args.near = stores->near;
    return args;
}

} // namespace

void gl_nccl_all_to_all_start(gl_nccl_all_to_all *exchange, gl_stream stream,
                              const gl_nccl_window *regions, const gl_all_to_all *op) {
    const gl_nccl_group *group = &exchange->stores->group;
    exchange->counts = op->counts;
    all_to_all_args args = describe(exchange);
    args.regions = regions->handle;
    args.offset = (size_t)(static_cast<char *>(op->regions) - regions->memory);
    args.region_bytes = op->region_bytes;
    args.record_bytes = op->record_bytes;
    uint32_t near_sends = 0;
    for (const gl_leg *leg = op->legs; leg < op->legs + op->leg_count; leg++) {
        uint32_t member = leg->peer - group->members.first;
        gl_leg_list &list = leg->send ? args.legs : exchange->receives;
        if (member >= group->members.count || list.count + 1 == group->members.count) {
            gl_error failure;
            gl_fail(&failure, GL_INTERNAL, "stores cannot reach worker %u", leg->peer);
            return gl_cuda_fail(group->cuda, &failure);
        }
        list.at[list.count++] = {(uint16_t)member, (uint16_t)leg->region,
                                 (uint16_t)leg->peer_region};
        if (leg->send && member - args.first_near < args.near)
            near_sends++;
        else if (leg->send)
            exchange->put_peer = 1 + leg->peer;
    }
    size_t wanted = GL_CEIL_DIV(op->most_records * op->record_bytes, block_bytes);
    size_t room = near_sends ? group->cuda->multiprocessors / near_sends : 1;
    auto blocks = (unsigned)GL_MAX(GL_MIN(wanted, room), (size_t)1);
    launch(group->cuda, stream, send_records, dim3(blocks, args.legs.count), threads,
           sizeof(ncclGinDescriptorSmem), args);
}

void gl_nccl_all_to_all_join(gl_nccl_all_to_all *exchange, gl_stream stream) {
    if (exchange->receives.count == 0 && !exchange->put_peer)
        return;
    all_to_all_args args = describe(exchange);
    args.legs = exchange->receives;
    args.put_peer = exchange->put_peer;
    launch(exchange->stores->group.cuda, stream, await_records, dim3(1), threads, 0, args);
    exchange->receives.count = exchange->put_peer = 0;
}

#else

// Stores reach nowhere in such a build, so no exchange is ever started.
void gl_nccl_all_to_all_start(gl_nccl_all_to_all *, gl_stream, const gl_nccl_window *,
                              const gl_all_to_all *) {}

void gl_nccl_all_to_all_join(gl_nccl_all_to_all *, gl_stream) {}

#endif
