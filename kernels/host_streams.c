#include "kernels/host_streams.h"

/* Most of what device.h passes has no meaning when work runs at once. */
#pragma GCC diagnostic ignored "-Wunused-parameter"

static void copy(gl_device *device, gl_stream stream, void *to, const void *from, size_t bytes) {
    if (bytes)
        memcpy(to, from, bytes);
}

static void write_bytes(gl_device *device, void *to, const void *staged, size_t bytes) {
    copy(device, GL_STREAM_MAIN, to, staged, bytes);
}

static void order(gl_device *device, gl_stream earlier, gl_stream later) {}

static gl_status poll_stream(gl_device *device, gl_stream stream, bool *idle, gl_error *err) {
    *idle = true;
    return GL_OK;
}

static gl_status finish(gl_device *device, gl_stream stream, gl_error *err) {
    return GL_OK;
}

void gl_install_host_streams(gl_device *device) {
    device->write = write_bytes;
    device->upload = device->download = device->copy = copy;
    device->order = order;
    device->poll = poll_stream;
    device->finish = finish;
}
