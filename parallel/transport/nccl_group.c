#include "parallel/transport/nccl_group.h"

bool gl_nccl_check(gl_cuda *cuda, ncclResult_t result, const char *doing) {
    if (result == ncclSuccess)
        return true;
    gl_error failure;
    gl_fail(&failure, GL_UNAVAILABLE, "NCCL failed while %s: %s (%s)", doing,
            ncclGetErrorString(result), ncclGetLastError(NULL));
    gl_cuda_fail(cuda, &failure);
    return false;
}

void gl_nccl_transfer(const gl_nccl_group *group, gl_stream stream, const gl_transfer *transfers,
                      size_t count) {
    gl_cuda *cuda = group->cuda;
    if (count == 0 || !gl_cuda_ready(cuda, stream))
        return;
    cudaStream_t on = cuda->streams[stream];
    gl_nccl_check(cuda, ncclGroupStart(), "starting an exchange");
    for (const gl_transfer *t = transfers; t < transfers + count; t++) {
        if (t->bytes == 0)
            continue;
        /* NCCL refuses a worker that is no member, as it does any rank that it lacks. */
        uint32_t offset = t->peer - group->first;
        int peer = offset % group->stride ? -1 : (int)(offset / group->stride);
        gl_nccl_check(cuda,
                      t->send ? ncclSend(t->data, t->bytes, ncclUint8, peer, group->comm, on)
                              : ncclRecv(t->data, t->bytes, ncclUint8, peer, group->comm, on),
                      "queuing a transfer");
    }
    gl_nccl_check(cuda, ncclGroupEnd(), "starting an exchange");
}
