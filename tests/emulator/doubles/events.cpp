// The runtime's calls on streams and events.
#include <chrono>

#include "tests/emulator/doubles/graph.h"

using namespace emu;
using Clock = std::chrono::steady_clock;

struct CUevent_st {
    int device;
    bool timed;
    Position position;
    CapturedPoint captured;
    std::shared_ptr<Clock::time_point> time;
};

namespace {

cudaError_t check_event(const CUevent_st *event) {
    return event ? cudaSuccess : refuse(cudaErrorInvalidResourceHandle, "a null event is used");
}

cudaError_t check_awaitable(cudaStream_t stream, const char *call) {
    EMU_TRY(check_stream(stream));
    if (stream->capture)
        return spoil(*stream->capture, cudaErrorStreamCaptureUnsupported, call);
    return check_not_capturing(call);
}

cudaError_t check_awaitable(cudaEvent_t event, const char *call) {
    EMU_TRY(check_event(event));
    if (event->captured.capture)
        return spoil(*event->captured.capture, cudaErrorCapturedEvent, call);
    return check_not_capturing(call);
}

} // namespace

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority) {
    EMU_TRY(check_driver());
    if (leastPriority)
        *leastPriority = 0;
    if (greatestPriority)
        *greatestPriority = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned flags) {
    Lock lock;
    EMU_TRY(check_driver());
    if (flags & ~cudaStreamNonBlocking)
        return refuse(cudaErrorInvalidValue, "unknown stream flags %#x", flags);
    *pStream = Stream::create(current_device());
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned flags, int priority) {
    EMU_TRY(cudaStreamCreateWithFlags(pStream, flags));
    (*pStream)->priority = priority;
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    Lock lock;
    EMU_TRY(check_stream(stream));
    stream->destroyed = true;
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    Lock lock;
    EMU_TRY(check_awaitable(stream, "cudaStreamQuery"));
    return advance_to(stream->end()) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    Lock lock;
    EMU_TRY(check_awaitable(stream, "cudaStreamSynchronize"));
    finish(stream->end());
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    Lock lock;
    EMU_TRY(check_driver());
    EMU_TRY(check_not_capturing("cudaDeviceSynchronize"));
    finish_device();
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    Lock lock;
    EMU_TRY(check_stream(stream));
    EMU_TRY(check_event(event));
    if (flags)
        return refuse(cudaErrorInvalidValue, "waits for external events are not emulated");
    if (event->captured.capture)
        return capture_wait(stream, event->captured);
    if (!event->position.stream)
        return cudaSuccess;
    if (stream->capture)
        return spoil(*stream->capture, cudaErrorStreamCaptureIsolation,
                     "a wait for an event recorded outside the graph");
    enqueue_wait(stream, event->position);
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    EMU_TRY(check_driver());
    *event = new CUevent_st{current_device(), !(flags & cudaEventDisableTiming), {}, {}, {}};
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    Lock lock;
    EMU_TRY(check_event(event));
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    Lock lock;
    EMU_TRY(check_stream(stream));
    EMU_TRY(check_event(event));
    if (event->device != stream->device)
        return refuse(cudaErrorInvalidResourceHandle, "an event is recorded on another device");
    *event = {event->device, event->timed, {}, {}, event->time};
    if (stream->capture) {
        event->captured = capture_point(stream);
        return cudaSuccess;
    }
    if (event->timed) {
        if (!event->time)
            event->time = std::make_shared<Clock::time_point>();
        EMU_TRY(submit_action(stream, [time = event->time] { *time = Clock::now(); }));
    }
    event->position = stream->end();
    return cudaSuccess;
}

// An external event is a node of the graph, and takes the time at each launch.
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    if (flags == cudaEventRecordDefault)
        return cudaEventRecord(event, stream);
    Lock lock;
    EMU_TRY(check_stream(stream));
    EMU_TRY(check_event(event));
    if (flags != cudaEventRecordExternal)
        return refuse(cudaErrorInvalidValue, "unknown flags %#x for recording an event", flags);
    if (!stream->capture)
        return refuse(cudaErrorIllegalState, "an external event is recorded outside a capture");
    if (!event->time)
        event->time = std::make_shared<Clock::time_point>();
    return submit_action(stream, [time = event->time] { *time = Clock::now(); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    Lock lock;
    EMU_TRY(check_awaitable(event, "cudaEventQuery"));
    return advance_to(event->position) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    Lock lock;
    EMU_TRY(check_awaitable(event, "cudaEventSynchronize"));
    finish(event->position);
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
    Lock lock;
    EMU_TRY(check_event(start));
    EMU_TRY(check_event(end));
    if (!start->time || !end->time || start->captured.capture || end->captured.capture)
        return refuse(cudaErrorInvalidResourceHandle, "an event has recorded no time");
    if (!start->position.reached() || !end->position.reached())
        return cudaErrorNotReady;
    *ms = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
    return cudaSuccess;
}
