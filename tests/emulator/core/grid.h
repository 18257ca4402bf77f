// grid.h: runs a kernel's threads as fibers, one block at a time.
//
// Each warp runs as far ahead of the others as barriers let it, so that a missing one shows.
// Threads: one host thread at a time.
#ifndef GL_EMU_GRID_H
#define GL_EMU_GRID_H
#include <cstdint>
#include <functional>
#include <typeinfo>
#include <vector>
#include <vector_types.h>

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace emu {

constexpr int warp_size = 32;

struct Kernel {
    std::function<void()> body;
    const std::type_info *arguments; // names the kernel in reports
    dim3 grid;
    unsigned threads;
    size_t shared_bytes;
};

struct Block;

/* A grid runs one launch of a kernel. */
class Grid {
  public:
    explicit Grid(Kernel launched) : kernel(std::move(launched)) {}
    // Runs the first block until its threads stop at await_inputs. Later calls do nothing.
    void start();
    // Returns false while a thread waits for another GPU. Until then, call it again.
    bool finish();

    const Kernel kernel;
    bool awaited_inputs = false, started_next = false;
    uint64_t copying_blocks = 0, last_copier = 0; // how many have used cp.async, and which last

  private:
    Block *block = nullptr;
    size_t blocks_done = 0;
};

// Says which thread of which kernel is running, if any, and what it did.
void report_from_thread(const char *what);

// The rest is for the running thread.

[[noreturn]] void fault(const char *what);
/* Returns a number that differs for every block that has ever run. */
uint64_t block_serial();
void sync_block();
void sync_warp();
void await_inputs();
void start_next_kernel();

// Sleeps until some thread of the block calls signal_block. If none can, that is a deadlock.
void await_signal();
void signal_block();
// Lets the block's other warps run as far as they can first.
void give_way();
// Sleeps until the grid is tried again, so that other streams and processes can move.
void pause_for_peer();

// Waits for the whole warp, then calls `instruction` once with each lane's operands.
using WarpInstruction = void(void *const *operands);
void run_in_warp(WarpInstruction *instruction, void *operands);

extern unsigned char *block_memory;
// The address in the shared window. Faults unless `bytes` there are shared memory, so aligned.
uint32_t shared_address(const void *pointer, size_t bytes = 0, size_t alignment = 1);

struct AsyncCopy {
    void *to;
    uint4 value;
    unsigned bytes, group;
};

// cp.async: `to` is NaN until its group is awaited.
void copy_async(void *to, const uint4 &value, unsigned bytes = 16);
// Moves this thread's unfinished copies to the end of `list`, whose keeper will land them.
void hand_over_copies(std::vector<AsyncCopy> &list);
void land_published(const AsyncCopy &);
void commit_copies();
void await_copies(unsigned pending);
// fence.proxy.async
void publish_copies();
// 16 bytes as wgmma sees them. Faults if they were copied there and not yet published.
const unsigned char *published_chunk(uint32_t address);

} // namespace emu
#endif
