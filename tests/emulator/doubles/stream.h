// stream.h: streams are queues of work that runs only when something waits for it.
//
// Callers hold the lock.
#ifndef GL_EMU_STREAM_H
#define GL_EMU_STREAM_H
#include <deque>
#include <functional>
#include <memory>

#include "tests/emulator/doubles/runtime.h"

namespace emu {

using Stream = CUstream_st;
struct Capture;

struct Work {
    virtual ~Work() = default;
    // False if it must be tried again, once another stream or process has moved.
    virtual bool run(Stream &) = 0;
    /* Returns the stream that it waits for, if any. */
    virtual Stream *blocker() const { return nullptr; }
    // A peer may be waiting for it, so it cannot stay lazy for ever.
    virtual bool communicates() const { return false; }

    uint64_t submitted_at = 0;
};

// A graph keeps these, and makes its work anew at each launch.
using Recipe = std::function<std::unique_ptr<Work>()>;

/* A position is reached when `stream` has done that many items. */
struct Position {
    Stream *stream = nullptr;
    uint64_t items = 0;

    bool reached() const;
};

// Refuses the default stream too: it would serialise the others.
cudaError_t check_stream(const Stream *);
// For the calls that CUDA forbids to a thread that is capturing.
cudaError_t check_not_capturing(const char *call);

// Queues the work, or records it if the stream is being captured.
cudaError_t submit(Stream *, Recipe);
cudaError_t submit_action(Stream *, std::function<void()>);
void enqueue(Stream *, std::unique_ptr<Work>);
void enqueue_wait(Stream *, Position);

// Runs work until the position is reached, and returns false if a peer is needed first.
bool advance_to(Position);
void finish(Position);
/* Finishes all streams of the current device. */
void finish_device();
// The same, but each only as far as its last transfer.
void finish_transfers();

} // namespace emu

// Never freed, since positions outlive their streams.
struct CUstream_st {
    int device = 0, priority = 0;
    bool destroyed = false;
    std::deque<std::unique_ptr<emu::Work>> queue;
    uint64_t done = 0;
    unsigned communications = 0; // in the queue
    std::shared_ptr<emu::Capture> capture;

    static CUstream_st *create(int device);
    emu::Position end() { return {this, done + queue.size()}; }
};

#endif
