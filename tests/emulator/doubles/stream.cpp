// Decides which work runs next, in the order most likely to expose a missing wait.
#include "tests/emulator/doubles/stream.h"

#include <algorithm>
#include <thread>
#include <vector>

namespace emu {
namespace {

constexpr unsigned peer_poll_microseconds = 600, background_delay_microseconds = 2000;

struct Streams {
    std::deque<Stream> all;
    std::vector<Stream *> busy;
    uint64_t submissions = 0;
    bool background_running = false;
};

Streams &streams() {
    static Streams &kept = *new Streams;
    return kept;
}

struct Action : Work {
    std::function<void()> action;

    explicit Action(std::function<void()> given) : action(std::move(given)) {}
    bool run(Stream &) override {
        action();
        return true;
    }
};

struct Wait : Work {
    Position position;

    explicit Wait(Position given) : position(given) {}
    bool run(Stream &) override { return position.reached(); }
    Stream *blocker() const override { return position.stream; }
};

bool run_head(Stream *stream) {
    Work &head = *stream->queue.front();
    if (!head.run(*stream))
        return false;
    stream->communications -= head.communicates();
    stream->queue.pop_front();
    stream->done++;
    std::vector<Stream *> &busy = streams().busy;
    if (stream->queue.empty())
        busy.erase(std::find(busy.begin(), busy.end(), stream));
    return true;
}

// Runs the stream's next item, or one that it is waiting for.
bool step_needed(Stream *stream) {
    for (; stream; stream = stream->queue.front()->blocker())
        if (run_head(stream))
            return true;
    return false;
}

// Runs the item of another stream that was queued last.
bool step_others(const Stream *awaited) {
    std::vector<Stream *> others = streams().busy;
    std::sort(others.begin(), others.end(), [](const Stream *a, const Stream *b) {
        return a->queue.front()->submitted_at > b->queue.front()->submitted_at;
    });
    return std::any_of(others.begin(), others.end(),
                       [=](Stream *other) { return other != awaited && run_head(other); });
}

bool communicates(const Stream *stream) {
    return stream->communications;
}

bool step_communication() {
    std::vector<Stream *> busy = streams().busy;
    return std::any_of(busy.begin(), busy.end(),
                       [](Stream *stream) { return communicates(stream) && step_needed(stream); });
}

// A host that queues a send and turns to other things expects it to leave.
void communicate_in_background() {
    Lock lock(false);
    Streams &state = streams();
    while (std::any_of(state.busy.begin(), state.busy.end(), communicates)) {
        uint64_t before = state.submissions;
        yield_lock(background_delay_microseconds);
        while (state.submissions == before && step_communication())
            yield_lock();
    }
    state.background_running = false;
}

} // namespace

bool Position::reached() const {
    return !stream || stream->done >= items;
}

cudaError_t check_stream(const Stream *stream) {
    EMU_TRY(check_driver());
    if (!stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread)
        return refuse(cudaErrorInvalidResourceHandle, "work is given to the default stream");
    if (stream->destroyed)
        return refuse(cudaErrorInvalidResourceHandle, "a destroyed stream is used");
    return cudaSuccess;
}

void enqueue(Stream *stream, std::unique_ptr<Work> work) {
    Streams &state = streams();
    work->submitted_at = ++state.submissions;
    if (stream->queue.empty())
        state.busy.push_back(stream);
    stream->communications += work->communicates();
    if (work->communicates() && !state.background_running) {
        state.background_running = true;
        std::thread(communicate_in_background).detach();
    }
    stream->queue.push_back(std::move(work));
}

void enqueue_wait(Stream *stream, Position position) {
    enqueue(stream, std::make_unique<Wait>(position));
}

cudaError_t submit_action(Stream *stream, std::function<void()> action) {
    return submit(stream, [kept = std::move(action)] { return std::make_unique<Action>(kept); });
}

bool advance_to(Position position) {
    while (!position.reached()) {
        bool moved = (settings().eager_streams && step_others(position.stream)) ||
                     step_needed(position.stream) || step_communication();
        yield_lock(moved ? 0 : peer_poll_microseconds);
        if (!moved)
            return position.reached();
    }
    return true;
}

void finish(Position position) {
    while (!advance_to(position))
        continue;
}

void finish_device() {
    for (Stream *stream : std::vector<Stream *>(streams().busy))
        if (stream->device == current_device())
            finish(stream->end());
}

void finish_transfers() {
    for (Stream *stream : std::vector<Stream *>(streams().busy))
        while (stream->device == current_device() && communicates(stream))
            finish({stream, stream->done + 1});
}

} // namespace emu

CUstream_st *CUstream_st::create(int device) {
    CUstream_st &stream = emu::streams().all.emplace_back();
    stream.device = device;
    return &stream;
}
