#include "tests/emulator/core/grid.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <cxxabi.h>
#include <utility>
#include <vector>

#include "tests/emulator/core/fiber.h"
#include "tests/emulator/core/settings.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim; // NOLINT(cert-err58-cpp): the constructor is constexpr

namespace emu {

unsigned char *block_memory;

namespace {

constexpr uint32_t all_lanes = ~0U;
constexpr uint32_t shared_window_start = 1024; // a GPU keeps the first kilobyte
constexpr size_t shared_alignment = 1024, shared_capacity = 228 << 10;

struct Thread {
    void **stack = nullptr;
    std::vector<AsyncCopy> copies;
    unsigned copy_groups = 0;
    uint32_t publications = 0;
};

// An arrival records the last copy to 16 bytes of shared memory.
struct Arrival {
    uint32_t thread, publications_before;
};

// Each lane that is not running has its bit in one of the masks.
struct Warp {
    uint32_t ready, at_instruction, at_barrier, at_inputs, at_signal, at_peer, giving_way, exited;
    unsigned first_thread;
    WarpInstruction *instruction; // null for __syncwarp
    void *operands[warp_size];
    void *fibers[warp_size];
};

} // namespace

// Kept for reuse. Several are in use at once when kernels start early.
struct Block {
    Grid *grid = nullptr;
    uint64_t serial = 0;
    uint3 index{};
    bool inputs_ready = false, signalled = false;
    std::vector<Warp> warps;
    std::vector<Thread> threads;
    Arrival arrivals[shared_capacity / sizeof(uint4)] = {};
    unsigned char *shared_end = map_guarded(shared_capacity) + shared_capacity;
    unsigned char *shared = shared_end;
};

namespace {

Block *running;
Warp *warp;
void *scheduler;
bool reversed;

std::vector<Block *> &idle_blocks() {
    static auto &blocks = *new std::vector<Block *>;
    return blocks;
}

unsigned lane() {
    return threadIdx.x % warp_size;
}

// Switches to the next lane of the warp that can run, or else to the scheduler.
inline void switch_from(void **fiber) {
    if (!warp->ready)
        return emu_switch_fiber(fiber, scheduler);
    unsigned next = reversed ? 31 - __builtin_clz(warp->ready) : __builtin_ctz(warp->ready);
    warp->ready ^= 1U << next;
    threadIdx.x = warp->first_thread + next;
    if (fiber != &warp->fibers[next])
        emu_switch_fiber(fiber, warp->fibers[next]);
}

inline void stop_at(uint32_t &place) {
    place |= 1U << lane();
    if (!warp->ready && warp->at_instruction &&
        (warp->at_instruction | warp->exited) == all_lanes) {
        if (warp->instruction && warp->exited)
            fault("a warp-wide instruction is reached by only part of its warp");
        if (warp->instruction)
            warp->instruction(warp->operands);
        std::swap(warp->ready, warp->at_instruction);
    }
    switch_from(&warp->fibers[lane()]);
}

void run_thread() {
    running->grid->kernel.body();
    stop_at(warp->exited);
}

size_t count_blocks(const Kernel &kernel) {
    return size_t(kernel.grid.x) * kernel.grid.y * kernel.grid.z;
}

void reset(Block &block, size_t order) {
    const Kernel &kernel = block.grid->kernel;
    static uint64_t blocks_begun = 0;
    block.serial = ++blocks_begun;
    dim3 grid = kernel.grid;
    size_t at = settings().reversed ? count_blocks(kernel) - 1 - order : order;
    block.index = {unsigned(at % grid.x), unsigned(at / grid.x % grid.y),
                   unsigned(at / grid.x / grid.y)};
    block.warps.assign(round_up(kernel.threads, warp_size) / warp_size, Warp{});
    for (unsigned t = 0; t < kernel.threads; t++) {
        Thread &thread = block.threads[t];
        thread.copies.clear();
        thread.publications++;
        Warp &home = block.warps[t / warp_size];
        home.first_thread = t - t % warp_size;
        home.fibers[t % warp_size] = new_fiber(thread.stack, run_thread);
        home.ready |= 1U << t % warp_size;
        home.exited = ~home.ready;
    }
    std::fill_n(block.shared, kernel.shared_bytes, 0xFF);
}

bool release(Block &block, uint32_t Warp::*place) {
    bool any = false;
    for (Warp &each : block.warps) {
        any |= each.*place != 0;
        each.ready |= std::exchange(each.*place, 0);
    }
    return any;
}

bool any_at(const Block &block, uint32_t Warp::*place) {
    return std::any_of(block.warps.begin(), block.warps.end(),
                       [&](const Warp &each) { return each.*place != 0; });
}

// Lets some threads go on once all have stopped. Returns false if none may.
bool wake(Block &block) {
    if ((std::exchange(block.signalled, false) && release(block, &Warp::at_signal)) ||
        release(block, &Warp::giving_way))
        return true;
    if (any_at(block, &Warp::at_inputs) || any_at(block, &Warp::at_peer))
        return false;
    for (const Warp &each : block.warps)
        if (each.at_signal) {
            threadIdx.x = each.first_thread + __builtin_ctz(each.at_signal);
            fault("a deadlock: it waits for a barrier or for registers that nobody will bring");
        }
    return release(block, &Warp::at_barrier);
}

// Returns when the block has ended, or can go no further without its inputs or a peer.
void run(Block &block) {
    const Kernel &kernel = block.grid->kernel;
    running = &block;
    reversed = settings().reversed;
    block_memory = block.shared;
    blockIdx = block.index;
    blockDim = dim3(kernel.threads);
    gridDim = kernel.grid;
    do {
        for (size_t i = 0, count = block.warps.size(); i < count; i++) {
            warp = &block.warps[reversed ? count - 1 - i : i];
            if (warp->ready)
                switch_from(&scheduler);
            if (warp->at_instruction &&
                !(warp->at_inputs | warp->at_signal | warp->at_peer | warp->giving_way))
                fault("a warp-wide instruction is reached by only part of its warp");
        }
    } while (wake(block));
    running = nullptr;
}

Block *take_block(Grid *grid) {
    if (idle_blocks().empty())
        idle_blocks().push_back(new Block);
    Block *block = idle_blocks().back();
    idle_blocks().pop_back();
    const Kernel &kernel = grid->kernel;
    block->grid = grid;
    block->inputs_ready = false;
    while (block->threads.size() < kernel.threads)
        block->threads.push_back({new_stack(), {}, 0, 0});
    size_t padded = round_up(kernel.shared_bytes, shared_alignment);
    block->shared = block->shared_end - padded;
    std::fill(block->shared + kernel.shared_bytes, block->shared_end, 0xFF);
    forbid(block->shared + kernel.shared_bytes, padded - kernel.shared_bytes);
    forbid(block->shared - shared_alignment, shared_alignment);
    return block;
}

Arrival &arrival_at(const void *chunk) {
    return running->arrivals[(uintptr_t(chunk) - uintptr_t(block_memory)) / sizeof(uint4)];
}

const char *name_of(const Kernel &kernel) {
    return abi::__cxa_demangle(kernel.arguments->name(), nullptr, nullptr, nullptr);
}

void give_back(Block *block) {
    const Kernel &kernel = block->grid->kernel;
    unsigned char *before = block->shared - shared_alignment;
    allow(before, block->shared_end - before);
    if (std::any_of(block->shared + kernel.shared_bytes, block->shared_end,
                    [](unsigned char byte) { return byte != 0xFF; }))
        fatal("the kernel of %s writes past its shared memory", name_of(kernel));
    idle_blocks().push_back(block);
}

} // namespace

void Grid::start() {
    if (block)
        return;
    block = take_block(this);
    reset(*block, 0);
    run(*block);
}

bool Grid::finish() {
    start();
    block->inputs_ready = true;
    release(*block, &Warp::at_inputs);
    release(*block, &Warp::at_peer);
    for (run(*block);; run(*block)) {
        if (any_at(*block, &Warp::at_peer))
            return false;
        if (++blocks_done == count_blocks(kernel))
            break;
        reset(*block, blocks_done);
    }
    // Otherwise the next kernel's wait would end before the work ahead of this one has.
    if (!awaited_inputs)
        fatal("no thread of the kernel of %s calls await_inputs", name_of(kernel));
    give_back(block);
    return true;
}

void report_from_thread(const char *what) {
    if (running)
        report("in the kernel of %s, block (%u, %u, %u), thread %u: %s",
               name_of(running->grid->kernel), blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x,
               what);
    else
        report("in host code: %s", what);
}

void fault(const char *what) {
    report_from_thread(what);
    abort();
}

uint64_t block_serial() {
    return running->serial;
}

void sync_block() {
    stop_at(warp->at_barrier);
}

void run_in_warp(WarpInstruction *instruction, void *operands) {
    if (warp->at_instruction && warp->instruction != instruction)
        fault("the lanes of a warp reach different warp-wide instructions");
    warp->instruction = instruction;
    warp->operands[lane()] = operands;
    stop_at(warp->at_instruction);
}

void sync_warp() {
    run_in_warp(nullptr, nullptr);
}

void await_inputs() {
    running->grid->awaited_inputs = true;
    if (!running->inputs_ready)
        stop_at(warp->at_inputs);
}

void start_next_kernel() {
    running->grid->started_next = true;
}

void await_signal() {
    stop_at(warp->at_signal);
}

void signal_block() {
    running->signalled = true;
}

void give_way() {
    stop_at(warp->giving_way);
}

// Either mistake can keep off the GPU a kernel of another stream, for which the peer is waiting.
void pause_for_peer() {
    if (running->grid->started_next)
        fault("it waits for a peer after letting the next kernel start");
    if (count_blocks(running->grid->kernel) > size_t(std::max(settings().sms / 2, 1)))
        fault("it waits for a peer with blocks for more than half of the multiprocessors");
    stop_at(warp->at_peer);
}

uint32_t shared_address(const void *pointer, size_t bytes, size_t alignment) {
    size_t offset = uintptr_t(pointer) - uintptr_t(block_memory);
    if (offset > shared_capacity || offset + bytes > running->grid->kernel.shared_bytes)
        fault("an instruction's address is outside the block's shared memory");
    if (offset & (alignment - 1))
        fault("an instruction's shared address is misaligned");
    return uint32_t(offset) + shared_window_start;
}

void copy_async(void *to, const uint4 &value, unsigned bytes) {
    Thread &thread = running->threads[threadIdx.x];
    shared_address(to, bytes, bytes);
    memset(to, 0xFF, bytes);
    thread.copies.push_back({to, value, bytes, thread.copy_groups});
    running->grid->copying_blocks += running->grid->last_copier != running->serial;
    running->grid->last_copier = running->serial;
}

void hand_over_copies(std::vector<AsyncCopy> &list) {
    std::vector<AsyncCopy> &copies = running->threads[threadIdx.x].copies;
    list.insert(list.end(), copies.begin(), copies.end());
    copies.clear();
}

void land_published(const AsyncCopy &copy) {
    memcpy(copy.to, &copy.value, copy.bytes);
    arrival_at(copy.to) = {UINT32_MAX, 0};
}

void commit_copies() {
    running->threads[threadIdx.x].copy_groups++;
}

void await_copies(unsigned pending) {
    Thread &thread = running->threads[threadIdx.x];
    auto copy = thread.copies.begin();
    for (; copy != thread.copies.end() && thread.copy_groups - copy->group > pending; ++copy) {
        memcpy(copy->to, &copy->value, copy->bytes);
        arrival_at(copy->to) = {threadIdx.x, thread.publications};
    }
    thread.copies.erase(thread.copies.begin(), copy);
}

void publish_copies() {
    running->threads[threadIdx.x].publications++;
}

const unsigned char *published_chunk(uint32_t address) {
    const unsigned char *chunk = block_memory + address - shared_window_start;
    shared_address(chunk, sizeof(uint4));
    Arrival last = arrival_at(chunk);
    if (last.thread < blockDim.x &&
        running->threads[last.thread].publications == last.publications_before)
        fault("wgmma reads a copy that its thread has not published");
    return chunk;
}

} // namespace emu
