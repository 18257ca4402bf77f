/* streams.c: copies, ordering between streams, and graphs. */
#include <stdlib.h>

#include "base/clock.h"
#include "kernels/cuda/ops.h"

struct gl_graph {
    cudaGraphExec_t work;
    bool uses_link_stream;
    gl_graph *next;
};

static void queue_copy(gl_device *device, gl_stream stream, void *to, const void *from,
                       size_t bytes, enum cudaMemcpyKind kind) {
    gl_cuda *cuda = gl_cuda_of(device);
    if (bytes && gl_cuda_ready(cuda, stream))
        gl_cuda_check(cuda, cudaMemcpyAsync(to, from, bytes, kind, cuda->streams[stream]),
                      "copying");
}

static void upload(gl_device *device, gl_stream stream, void *to, const void *from, size_t bytes) {
    queue_copy(device, stream, to, from, bytes, cudaMemcpyHostToDevice);
}

static void download(gl_device *device, gl_stream stream, void *to, const void *from,
                     size_t bytes) {
    queue_copy(device, stream, to, from, bytes, cudaMemcpyDeviceToHost);
}

static void copy(gl_device *device, gl_stream stream, void *to, const void *from, size_t bytes) {
    queue_copy(device, stream, to, from, bytes, cudaMemcpyDeviceToDevice);
}

static void order(gl_device *device, gl_stream earlier, gl_stream later) {
    gl_cuda *cuda = gl_cuda_of(device);
    cudaEvent_t mark = cuda->marks[earlier];
    cuda->link_stream_used |= later == GL_STREAM_LINK;
    if (gl_cuda_ready(cuda, earlier) &&
        gl_cuda_check(cuda, cudaEventRecord(mark, cuda->streams[earlier]), "ordering streams"))
        gl_cuda_check(cuda, cudaStreamWaitEvent(cuda->streams[later], mark, 0), "ordering streams");
}

static gl_status poll_stream(gl_device *device, gl_stream stream, bool *idle, gl_error *err) {
    gl_cuda *cuda = gl_cuda_of(device);
    *idle = false;
    if (gl_cuda_ready(cuda, stream)) {
        cudaError_t result = cudaStreamQuery(cuda->streams[stream]);
        *idle = result != cudaErrorNotReady && gl_cuda_check(cuda, result, "running a step");
    }
    return gl_cuda_status(cuda, err);
}

static gl_status finish(gl_device *device, gl_stream stream, gl_error *err) {
    gl_cuda *cuda = gl_cuda_of(device);
    double began = gl_seconds();
    for (bool busy = gl_cuda_ready(cuda, stream); busy;)
        busy = gl_cuda_keep_waiting(cuda, cudaStreamQuery(cuda->streams[stream]), began,
                                    "running a step");
    return gl_cuda_status(cuda, err);
}

static void begin_graph(gl_device *device) {
    gl_cuda *cuda = gl_cuda_of(device);
    cuda->link_stream_used = false;
    cuda->recording = true;
    /* The capture is thread-local, so that the table thread may go on using its stream. */
    gl_cuda_check(
        cuda,
        cudaStreamBeginCapture(cuda->streams[GL_STREAM_MAIN], cudaStreamCaptureModeThreadLocal),
        "recording a graph");
}

static gl_graph *end_graph(gl_device *device) {
    gl_cuda *cuda = gl_cuda_of(device);
    gl_graph *graph = gl_alloc(1, sizeof *graph);
    graph->uses_link_stream = cuda->link_stream_used;
    graph->next = cuda->graphs;
    cuda->graphs = graph;
    cuda->recording = false;
    cudaGraph_t recorded = NULL;
    if (gl_cuda_check(cuda, cudaStreamEndCapture(cuda->streams[GL_STREAM_MAIN], &recorded),
                      "recording a graph")) {
        /* Without the flag, all of a graph would run at the priority of MAIN. */
        gl_cuda_check(
            cuda,
            cudaGraphInstantiate(&graph->work, recorded, cudaGraphInstantiateFlagUseNodePriority),
            "building a graph");
        cudaGraphDestroy(recorded);
    }
    return graph;
}

static void replay(gl_device *device, gl_graph *graph) {
    gl_cuda *cuda = gl_cuda_of(device);
    /* A graph runs on none of our streams, so keep its transfers behind those already queued. */
    if (graph->uses_link_stream)
        order(device, GL_STREAM_LINK, GL_STREAM_MAIN);
    if (gl_cuda_ready(cuda, GL_STREAM_MAIN))
        gl_cuda_check(cuda, cudaGraphLaunch(graph->work, cuda->streams[GL_STREAM_MAIN]),
                      "replaying a graph");
}

void gl_cuda_streams_open(gl_cuda *cuda) {
    gl_device *device = &cuda->device;
    device->upload = upload;
    device->download = download;
    device->copy = copy;
    device->order = order;
    device->poll = poll_stream;
    device->finish = finish;
    device->begin_graph = begin_graph;
    device->end_graph = end_graph;
    device->replay = replay;
    gl_cuda_marks_open(cuda);

    int least = 0;
    int greatest = 0;
    gl_cuda_check(cuda, cudaDeviceGetStreamPriorityRange(&least, &greatest), "making a stream");
    for (int stream = 0; stream < GL_STREAM_COUNT; stream++) {
        /* These two streams get priority, because other workers wait for them. */
        bool urgent = stream == GL_STREAM_LINK || stream == GL_STREAM_TABLE;
        gl_cuda_check(cuda,
                      cudaStreamCreateWithPriority(&cuda->streams[stream], cudaStreamNonBlocking,
                                                   urgent ? greatest : least),
                      "making a stream");
        gl_cuda_check(cuda, cudaEventCreateWithFlags(&cuda->marks[stream], cudaEventDisableTiming),
                      "making an event");
    }
}

void gl_cuda_destroy_graphs(gl_cuda *cuda) {
    for (gl_graph *graph = cuda->graphs; graph; graph = graph->next) {
        if (graph->work)
            cudaGraphExecDestroy(graph->work);
        graph->work = NULL;
    }
}

void gl_cuda_streams_close(gl_cuda *cuda) {
    gl_cuda_destroy_graphs(cuda);
    while (cuda->graphs) {
        gl_graph *graph = cuda->graphs;
        cuda->graphs = graph->next;
        free(graph);
    }
    gl_cuda_marks_close(cuda);
    for (int stream = 0; stream < GL_STREAM_COUNT; stream++) {
        if (cuda->marks[stream])
            cudaEventDestroy(cuda->marks[stream]);
        if (cuda->streams[stream])
            cudaStreamDestroy(cuda->streams[stream]);
    }
}
