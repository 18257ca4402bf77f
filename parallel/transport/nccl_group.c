#include "parallel/transport/nccl_group.h"

#include <stdlib.h>

gl_status gl_nccl_status(ncclResult_t result, const char *doing, gl_error *err) {
    if (result == ncclSuccess)
        return GL_OK;
    return gl_fail(err, GL_UNAVAILABLE, "NCCL failed while %s: %s (%s)", doing,
                   ncclGetErrorString(result), ncclGetLastError(NULL));
}

bool gl_nccl_check(gl_cuda *cuda, ncclResult_t result, const char *doing) {
    gl_error failure;
    if (gl_nccl_status(result, doing, &failure) != GL_OK)
        gl_cuda_fail(cuda, &failure);
    return result == ncclSuccess;
}

gl_nccl_group gl_nccl_group_of(const gl_links_options *options, gl_ranks members) {
    return (gl_nccl_group){.cuda = gl_cuda_of(options->device),
                           .options = options,
                           .members = members,
                           .own = (options->rank - members.first) / members.stride};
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
        uint32_t offset = t->peer - group->members.first, stride = group->members.stride;
        int peer = offset % stride ? -1 : (int)(offset / stride);
        gl_nccl_check(cuda,
                      t->send ? ncclSend(t->data, t->bytes, ncclUint8, peer, group->comm, on)
                              : ncclRecv(t->data, t->bytes, ncclUint8, peer, group->comm, on),
                      "queuing a transfer");
    }
    gl_nccl_check(cuda, ncclGroupEnd(), "starting an exchange");
}

/* The call blocks until the peers have made theirs. A non-blocking communicator would allow a
 * deadline too, but would let NCCL hand every later transfer to a thread. */
static gl_status run_with_peers(gl_nccl_group *group, void (*call)(void *), gl_error *err) {
    double seconds = group->options->timeout_seconds;
    GL_TRY(gl_cuda_status(group->cuda, err));
    if (gl_cuda_run_within(group->cuda, seconds, call, group))
        return gl_cuda_status(group->cuda, err);
    return gl_fail(err, GL_UNAVAILABLE,
                   "NCCL has not connected the workers in %g s; NCCL_DEBUG=INFO shows which "
                   "interface it tries, and NCCL_SOCKET_IFNAME names another",
                   seconds);
}

static void init_communicator(void *context) {
    gl_nccl_group *group = context;
    gl_nccl_check(
        group->cuda,
        ncclCommInitRank(&group->comm, (int)group->members.count, group->id, (int)group->own),
        "connecting the workers");
}

gl_status gl_nccl_group_connect(gl_nccl_group *group, gl_error *err) {
    const gl_links_options *options = group->options;
    ncclUniqueId *ids = gl_alloc(group->members.count, sizeof *ids);
    gl_status status = group->own ? GL_OK : gl_nccl_status(ncclGetUniqueId(ids), "starting", err);
    if (status == GL_OK)
        status = options->share(options->context, group->members, ids, sizeof *ids, err);
    group->id = ids[0];
    free(ids);
    GL_TRY(status);
    return run_with_peers(group, init_communicator, err);
}

static void greet(const gl_nccl_group *group, bool chain) {
    uint32_t own = group->own;
    char *bytes = gl_cuda_scratch(group->cuda, group->members.count, 1);
    gl_transfer *transfers = gl_alloc(2 * (size_t)group->members.count, sizeof *transfers);
    size_t count = 0;
    for (uint32_t member = 0; bytes && member < group->members.count; member++) {
        uint32_t peer = group->members.first + member * group->members.stride;
        if (chain ? member == own + 1 : member != own)
            transfers[count++] = (gl_transfer){peer, true, bytes + own, 1};
        if (chain ? member + 1 == own : member != own)
            transfers[count++] = (gl_transfer){peer, false, bytes + member, 1};
    }
    gl_nccl_transfer(group, GL_STREAM_MAIN, transfers, count);
    free(transfers);
}

static void greet_neighbours(void *group) {
    greet(group, true);
}

static void greet_all(void *group) {
    greet(group, false);
}

gl_status gl_nccl_group_warm_up(gl_nccl_group *group, bool chain, gl_error *err) {
    return run_with_peers(group, chain ? greet_neighbours : greet_all, err);
}
