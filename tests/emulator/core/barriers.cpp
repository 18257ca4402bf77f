#include "tests/emulator/core/barriers.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>
#include <vector>

#include "tests/emulator/core/grid.h"
#include "tests/emulator/core/settings.h"

namespace emu {
namespace {

// Returns the running block's `State` for an address, which is new in each block.
template <typename State>
State &state_at(const void *address) {
    static auto &states = *new std::unordered_map<const void *, std::pair<uint64_t, State>>;
    auto &[block, state] = states[address];
    if (block != block_serial())
        state = {};
    block = block_serial();
    return state;
}

struct NamedBarrier {
    uint32_t threads, arrived, generation, lanes_arrived[1024 / warp_size];
};

// This counts registers for one thread of each warp.
struct RegisterPool {
    unsigned spare, of_warp[1024 / warp_size];
};

constexpr uint64_t initialised = 0x7265697272616221;
constexpr uint32_t most_count = (1 << 20) - 1;

struct Barrier {
    uint32_t arrivals, pending, phase, expected_bytes, copied_bytes;
    std::vector<AsyncCopy> in_flight, complete;
};

Barrier &barrier_at(void *address) {
    shared_address(address, 8, 8);
    Barrier &barrier = state_at<Barrier>(address);
    if (!barrier.arrivals || memcmp(address, &initialised, 8) != 0)
        fault("an mbarrier was not initialised, or has been overwritten");
    return barrier;
}

// After a phase without copies, which may have released memory, those who wait run at once, so that
// they show if it has ended too soon. A thread that starts copies runs on instead, as far as it
// can.
void end_phase_if_due(Barrier &barrier) {
    if (barrier.pending || barrier.copied_bytes < barrier.expected_bytes)
        return;
    if (barrier.copied_bytes > barrier.expected_bytes)
        fault("an mbarrier's copies bring more bytes than its phase expects");
    bool had_copies = !barrier.in_flight.empty();
    barrier.complete.insert(barrier.complete.end(), barrier.in_flight.begin(),
                            barrier.in_flight.end());
    barrier.in_flight.clear();
    barrier.pending = barrier.arrivals;
    barrier.expected_bytes = barrier.copied_bytes = 0;
    barrier.phase++;
    signal_block();
    if (!had_copies)
        give_way();
}

} // namespace

void reach_named_barrier(uint32_t id, uint32_t threads, bool wait) {
    if (id < 1 || id > 15 || !threads || threads % warp_size || threads > blockDim.x)
        fault("a named barrier needs an id from 1 to 15, and whole warps of the block");
    sync_warp();
    NamedBarrier &barrier = state_at<NamedBarrier>(block_memory + id);
    if (barrier.arrived && barrier.threads != threads)
        fault("warps disagree on a named barrier's count of threads");
    if (++barrier.lanes_arrived[threadIdx.x / warp_size] > warp_size)
        fault("a warp comes to a named barrier twice before it has opened");
    barrier.threads = threads;
    uint32_t generation = barrier.generation;
    if (++barrier.arrived == threads) {
        barrier = {0, 0, generation + 1, {}};
        signal_block();
    }
    while (wait && barrier.generation == generation)
        await_signal();
}

void set_registers(unsigned count, bool raising) {
    if (!settings().has_wgmma || blockDim.x % 128 || count % 8 || count < 24 || count > 256)
        fault("setmaxnreg needs sm_90a, whole warpgroups, and a multiple of 8 from 24 to 256");
    sync_warp();
    RegisterPool &pool = state_at<RegisterPool>(block_memory);
    unsigned &held = pool.of_warp[threadIdx.x / warp_size];
    held = held ? held : std::min(65536 / blockDim.x / 8 * 8, 256U);
    if (raising ? count < held : count > held)
        fault("setmaxnreg moves the count of registers the wrong way");
    while (count > held + pool.spare)
        await_signal();
    pool.spare += held - count;
    held = count;
    signal_block();
}

void init_barrier(void *barrier, uint32_t arrivals) {
    shared_address(barrier, 8, 8);
    if (!settings().has_wgmma || !arrivals || arrivals > most_count)
        fault("an mbarrier needs sm_90a, and from 1 to 2^20 - 1 arrivals");
    state_at<Barrier>(barrier) = {arrivals, arrivals, 0, 0, 0, {}, {}};
    memcpy(barrier, &initialised, 8);
}

void arrive(void *address, uint32_t expected_bytes) {
    Barrier &barrier = barrier_at(address);
    barrier.expected_bytes += expected_bytes;
    if (!barrier.pending-- || barrier.expected_bytes > most_count)
        fault("an mbarrier's phase gets too many arrivals, or expects too many bytes");
    end_phase_if_due(barrier);
}

void arrive_after_copies(void *address) {
    hand_over_copies(barrier_at(address).in_flight);
    arrive(address, 0);
}

void await_phase(void *address, uint32_t parity) {
    Barrier &barrier = barrier_at(address);
    if (parity > 1)
        fault("an mbarrier's parity is neither 0 nor 1");
    while (barrier.phase % 2 == parity)
        await_signal();
    for (const AsyncCopy &copy : barrier.complete)
        land_published(copy);
    barrier.complete.clear();
}

// Bits 4-6 of each shared address are XORed with its bits 7-9.
void load_box(void *to, const void *opaque, int32_t first_byte, int32_t first_row, void *address) {
    TensorMap map = {};
    memcpy(&map, opaque, sizeof map);
    if (uintptr_t(opaque) % 64 || map.mark != TensorMap::valid)
        fault("a tensor map is misaligned, or was not made by the driver");
    if (first_byte % 16)
        fault("a box starts at a global address that is not a multiple of 16");
    Barrier &barrier = barrier_at(address);
    uint32_t bytes = map.box_rows * 128, start = shared_address(to, bytes, 128);
    memset(to, 0xFF, bytes);
    for (uint32_t at = 0; at < bytes; at += 16) {
        uint64_t row = int64_t{first_row} + at / 128, byte = int64_t{first_byte} + at % 128;
        uint32_t place = at ^ ((start + at) >> 7 & 7) << 4;
        AsyncCopy copy = {static_cast<char *>(to) + place, {}, 16, 0};
        if (row < map.rows && byte < map.row_bytes)
            memcpy(&copy.value, map.start + row * map.row_stride + byte,
                   std::min<uint64_t>(16, map.row_bytes - byte));
        barrier.in_flight.push_back(copy);
    }
    barrier.copied_bytes += bytes;
    end_phase_if_due(barrier);
}

} // namespace emu
