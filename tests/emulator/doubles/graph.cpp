// A graph's branches replay on streams of their own, so they are reordered as streams are.
#include "tests/emulator/doubles/graph.h"

#include <vector>

#include "tests/emulator/doubles/loading.h"
#include "tests/emulator/doubles/log.h"

namespace emu {

// A node is work, or else a wait for another branch.
struct Node {
    Stream *branch;
    Recipe recipe;
    Position awaited; // counted from the start of the graph
};

} // namespace emu

struct CUgraph_st {
    emu::Stream *origin;
    std::vector<emu::Node> nodes;
    uint64_t number;
};

struct CUgraphExec_st {
    CUgraph_st graph;
    std::map<emu::Stream *, emu::Stream *> side_streams; // by the stream captured
    emu::Position last_launch;
};

namespace emu {

struct Capture {
    CUgraph_st graph{};
    std::map<Stream *, Predecessors> branches;
    bool spoilt = false, ended = false;
};

namespace {

thread_local Capture *capture_of_thread;

cudaError_t add_node(Node node) {
    Capture &capture = *node.branch->capture;
    if (capture.spoilt)
        return fail(cudaErrorStreamCaptureInvalidated);
    capture.branches[node.branch][node.branch]++;
    capture.graph.nodes.push_back(std::move(node));
    return cudaSuccess;
}

} // namespace

uint64_t graph_recorded_on(const Stream *stream) {
    return stream->capture ? stream->capture->graph.number : 0;
}

cudaError_t spoil(Capture &capture, cudaError_t code, const char *why) {
    capture.spoilt = true;
    return refuse(code, "%s is illegal during stream capture", why);
}

cudaError_t check_not_capturing(const char *call) {
    if (!capture_of_thread)
        return cudaSuccess;
    return spoil(*capture_of_thread, cudaErrorStreamCaptureUnsupported, call);
}

cudaError_t submit(Stream *stream, Recipe recipe) {
    if (stream->capture)
        return add_node({stream, std::move(recipe), {}});
    enqueue(stream, recipe());
    return cudaSuccess;
}

CapturedPoint capture_point(Stream *stream) {
    return {stream->capture, stream, stream->capture->branches[stream]};
}

cudaError_t capture_wait(Stream *stream, const CapturedPoint &point) {
    Capture &capture = *point.capture;
    if (capture.ended)
        return refuse(cudaErrorInvalidValue, "a wait for an event of a capture that has ended");
    if (stream->capture && stream->capture != point.capture)
        return spoil(capture, cudaErrorStreamCaptureMerge, "a wait for another capture's event");
    stream->capture = point.capture;
    Predecessors &known = capture.branches[stream], learnt = point.before;
    for (auto [branch, nodes] : learnt)
        known[branch] = std::max(known[branch], nodes);
    return add_node({stream, nullptr, {point.stream, learnt[point.stream]}});
}

} // namespace emu

using namespace emu;

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    Lock lock;
    EMU_TRY(check_stream(stream));
    if (mode != cudaStreamCaptureModeThreadLocal)
        return refuse(cudaErrorInvalidValue, "only thread-local capture is emulated");
    if (stream->capture || capture_of_thread)
        return refuse(cudaErrorIllegalState, "a capture is begun within another");
    stream->capture = std::make_shared<Capture>();
    capture_of_thread = stream->capture.get();
    capture_of_thread->graph.origin = stream;
    static uint64_t captures;
    capture_of_thread->graph.number = ++captures;
    // Branches that fork at the very start wait for this, and so for all work before the graph.
    return submit_action(stream, [] {});
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *pGraph) {
    Lock lock;
    EMU_TRY(check_stream(stream));
    *pGraph = nullptr;
    std::shared_ptr<Capture> capture = stream->capture;
    if (!capture)
        return refuse(cudaErrorIllegalState, "a capture is ended that has not begun");
    if (capture->graph.origin != stream)
        return spoil(*capture, cudaErrorStreamCaptureUnmatched, "ending on another stream");
    if (capture.get() != capture_of_thread)
        return spoil(*capture, cudaErrorStreamCaptureWrongThread, "ending in another thread");
    capture_of_thread = nullptr;
    capture->ended = true;
    CUgraph_st graph = std::move(capture->graph);
    bool joined = true;
    for (auto &[branch, known] : capture->branches) {
        joined &= capture->branches[stream][branch] == known[branch];
        branch->capture = nullptr;
    }
    if (capture->spoilt)
        return fail(cudaErrorStreamCaptureInvalidated);
    if (!joined)
        return refuse(cudaErrorStreamCaptureUnjoined, "a capture ends with a stream not joined");
    *pGraph = new CUgraph_st(std::move(graph));
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *pGraphExec, cudaGraph_t graph,
                                 unsigned long long flags) {
    Lock lock;
    if (!graph)
        return refuse(cudaErrorInvalidValue, "a null graph is instantiated");
    for (const Node &node : graph->nodes)
        if (node.branch->priority != graph->origin->priority &&
            !(flags & cudaGraphInstantiateFlagUseNodePriority))
            return refuse(cudaErrorInvalidValue, "a graph would lose a stream's priority");
    synchronize_context("cudaGraphInstantiate");
    auto *exec = new CUgraphExec_st{*graph, {}, {}};
    for (const Node &node : graph->nodes)
        if (node.branch != graph->origin && !exec->side_streams.count(node.branch))
            exec->side_streams[node.branch] = Stream::create(node.branch->device);
    *pGraphExec = exec;
    return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t graphExec, cudaStream_t stream) {
    Lock lock;
    EMU_TRY(check_stream(stream));
    return graphExec ? cudaSuccess : refuse(cudaErrorInvalidValue, "a null graph is uploaded");
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
    Lock lock;
    EMU_TRY(check_stream(stream));
    if (!graphExec)
        return refuse(cudaErrorInvalidValue, "a null graph is launched");
    if (stream->capture)
        return spoil(*stream->capture, cudaErrorStreamCaptureUnsupported, "cudaGraphLaunch");
    log_replay(stream, graphExec->graph.number);
    enqueue_wait(stream, graphExec->last_launch);
    std::map<Stream *, Position> starts = {{graphExec->graph.origin, stream->end()}};
    for (auto [captured, side] : graphExec->side_streams)
        starts[captured] = side->end();
    for (const Node &node : graphExec->graph.nodes) {
        Stream *runs_on = starts[node.branch].stream;
        if (node.recipe) {
            enqueue(runs_on, node.recipe());
        } else {
            Position start = starts[node.awaited.stream];
            enqueue_wait(runs_on, {start.stream, start.items + node.awaited.items});
        }
    }
    graphExec->last_launch = stream->end();
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    Lock lock;
    delete graph;
    return graph ? cudaSuccess : refuse(cudaErrorInvalidValue, "a null graph is destroyed");
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
    Lock lock;
    delete graphExec;
    return graphExec ? cudaSuccess : refuse(cudaErrorInvalidValue, "a null graph is destroyed");
}
