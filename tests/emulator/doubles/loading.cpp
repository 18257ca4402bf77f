#include "tests/emulator/doubles/loading.h"

#include <chrono>
#include <map>
#include <set>
#include <thread>

#include "tests/emulator/doubles/stream.h"

namespace emu {
namespace {

using Clock = std::chrono::steady_clock;
constexpr unsigned poll_microseconds = 600, second_thread_delay_microseconds = 100000;

struct Context {
    std::set<uint64_t> loaded;
    std::set<std::thread::id> launchers;
    std::thread::id holder;
    const char *held_for = nullptr;
};

Context &context() {
    static auto &of_device = *new std::map<int, Context>;
    return of_device[current_device()];
}

} // namespace

void await_context() {
    const Context &own = context();
    for (auto began = Clock::now(); own.held_for && own.holder != std::this_thread::get_id();) {
        if (Clock::now() - began > std::chrono::seconds(settings().patience))
            fatal("deadlock: %s has waited %d s for an NCCL transfer, and blocks another thread",
                  own.held_for, settings().patience);
        yield_lock(poll_microseconds);
    }
}

void synchronize_context(const char *call) {
    await_context();
    Context &own = context();
    own.holder = std::this_thread::get_id();
    own.held_for = call;
    finish_transfers();
    own.held_for = nullptr;
}

void load_on_first_use(uint64_t kernel, const char *call) {
    Context &own = context();
    // A second thread comes late, so that the first has time to start a transfer and block on it.
    if (own.launchers.insert(std::this_thread::get_id()).second && own.launchers.size() > 1) {
        yield_lock(second_thread_delay_microseconds);
        await_context();
    }
    if (own.loaded.insert(kernel).second)
        synchronize_context(call);
}

} // namespace emu
