// graph.h: stream capture. Callers hold the lock.
#ifndef GL_EMU_GRAPH_H
#define GL_EMU_GRAPH_H
#include <map>

#include "tests/emulator/doubles/stream.h"

namespace emu {

// How many of each captured stream's nodes come before some point.
using Predecessors = std::map<Stream *, uint64_t>;

// What an event holds once it is recorded in a capture.
struct CapturedPoint {
    std::shared_ptr<Capture> capture;
    Stream *stream = nullptr;
    Predecessors before;
};

// Returns the number of the graph that the stream is recording, from 1, or else 0.
uint64_t graph_recorded_on(const Stream *);
CapturedPoint capture_point(Stream *);
// Draws `stream` into the point's capture, if it is not there yet.
cudaError_t capture_wait(Stream *stream, const CapturedPoint &);
// Refuses an illegal call, which spoils the capture.
cudaError_t spoil(Capture &, cudaError_t code, const char *why);

} // namespace emu
#endif
