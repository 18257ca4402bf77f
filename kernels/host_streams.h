/* host_streams.h: the streams of a back end that runs work on the host as it is queued. */
#ifndef GL_KERNELS_HOST_STREAMS_H
#define GL_KERNELS_HOST_STREAMS_H
#include "kernels/device.h"

/* Fills in the copies, which are memcpy, and the waits, which have nothing to wait for. */
void gl_install_host_streams(gl_device *device);

#endif
