#include "parallel/transport/nccl_stores.h"

#ifdef GL_NCCL_DEVICE_API
#include <nccl_device.h>
#include <stdlib.h>

#include "kernels/cuda/common.cuh"

// These are weak, so that the module also loads with an NCCL that lacks them.
extern "C" {
// NOLINTBEGIN(readability-redundant-declaration)
[[gnu::weak]] decltype(ncclMemAlloc) ncclMemAlloc;
[[gnu::weak]] decltype(ncclMemFree) ncclMemFree;
[[gnu::weak]] decltype(ncclCommWindowRegister) ncclCommWindowRegister;
[[gnu::weak]] decltype(ncclCommWindowDeregister) ncclCommWindowDeregister;
[[gnu::weak]] decltype(ncclDevCommCreate) ncclDevCommCreate;
[[gnu::weak]] decltype(ncclDevCommDestroy) ncclDevCommDestroy;
[[gnu::weak]] ncclTeam_t ncclTeamLsa(ncclComm_t);
// NOLINTEND(readability-redundant-declaration)
}

namespace {

struct locate_args {
    ncclWindow_t window;
    char **places;
    uint32_t first;
};

__global__ void locate_windows(locate_args args) {
    begin_kernel();
    args.places[threadIdx.x] =
        static_cast<char *>(ncclGetLsaPointer(args.window, 0, (int)(args.first + threadIdx.x)));
}

} // namespace

gl_status gl_nccl_stores_supported(gl_error *err) {
    int loaded = 0;
    GL_TRY(gl_nccl_status(ncclGetVersion(&loaded), "starting", err));
    if (loaded == NCCL_VERSION_CODE)
        return GL_OK;
    return gl_fail(err, GL_FAILED_PRECONDITION,
                   "the kernels were built for the device API of NCCL %d.%d.%d, but this is NCCL "
                   "%d.%d.%d",
                   NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH, loaded / 10000, loaded / 100 % 100,
                   loaded % 100);
}

gl_status gl_nccl_stores_open(gl_nccl_stores *stores, gl_error *err) {
    ncclTeam_t near = ncclTeamLsa(stores->group.comm);
    stores->near = (uint32_t)near.nRanks;
    stores->first_near = stores->group.own - (uint32_t)near.rank;
#ifdef NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER
    ncclDevCommRequirements needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
#else
    ncclDevCommRequirements needs = {};
#endif
    needs.lsaBarrierCount = 1; // unused, but NCCL's own examples never ask for nothing at all
    bool gin = gl_nccl_stores_use_gin(stores);
    if (gin) {
        needs.ginForceEnable = true;
        needs.ginContextCount = 1;
        needs.ginSignalCount = 2 * (int)stores->group.members.count;
        needs.ginCounterCount = 1;
    }
    // Stores need no device communicator, but only this call fails where GPUs cannot map each
    // other's memory. Registering a window succeeds there, and gives one that faults.
    ncclDevComm made = {};
    GL_TRY(gl_nccl_status(ncclDevCommCreate(stores->group.comm, &needs, &made),
                          gin ? "letting kernels use the network (GIN)"
                              : "letting the GPUs map each other's memory",
                          err));
    stores->device_comm = static_cast<ncclDevComm *>(gl_duplicate(&made, 1, sizeof made));
    if (gin && made.ginContextCount == 0)
        return gl_fail(err, GL_UNAVAILABLE, "NCCL cannot let kernels use this network (GIN)");
    return GL_OK;
}

gl_status gl_nccl_window_allocate(gl_nccl_window *window, size_t bytes, gl_error *err) {
    void *memory = nullptr;
    if (gl_nccl_status(ncclMemAlloc(&memory, bytes), "allocating a window", err) != GL_OK)
        return gl_fail_within(err, "%.1f MiB", (double)bytes / 0x1p20);
    window->memory = static_cast<char *>(memory);
    return GL_OK;
}

gl_status gl_nccl_window_register(const gl_nccl_stores *stores, gl_nccl_window *window,
                                  size_t bytes, gl_error *err) {
    return gl_nccl_status(ncclCommWindowRegister(stores->group.comm, window->memory, bytes,
                                                 &window->handle, NCCL_WIN_DEFAULT),
                          "registering a window", err);
}

void gl_nccl_window_locate(const gl_nccl_stores *stores, const gl_nccl_window *window,
                           uint32_t first_member, uint32_t count, char **pinned) {
    launch(stores->group.cuda, GL_STREAM_MAIN, locate_windows, dim3(1), count, 0,
           locate_args{window->handle, pinned, first_member - stores->first_near});
}

void gl_nccl_stores_close(gl_nccl_stores *stores) {
    ncclComm_t comm = stores->group.comm;
    if (comm)
        cudaDeviceSynchronize();
    for (gl_nccl_window &window : stores->windows) {
        if (window.handle)
            ncclCommWindowDeregister(comm, window.handle);
        if (window.memory)
            ncclMemFree(window.memory);
        window = {};
    }
    if (stores->device_comm)
        ncclDevCommDestroy(comm, stores->device_comm);
    if (comm)
        ncclCommAbort(comm);
    free(stores->device_comm);
    stores->device_comm = nullptr;
    stores->group.comm = nullptr;
}

#else

gl_status gl_nccl_stores_supported(gl_error *err) {
    return gl_fail(err, GL_UNIMPLEMENTED,
                   "this build lacks NCCL's device API, which takes CUDA 12.2 or later and the "
                   "headers of NCCL 2.28.7 to 2.29");
}

gl_status gl_nccl_stores_open(gl_nccl_stores *, gl_error *err) {
    return gl_nccl_stores_supported(err);
}

gl_status gl_nccl_window_allocate(gl_nccl_window *, size_t, gl_error *err) {
    return gl_nccl_stores_supported(err);
}

gl_status gl_nccl_window_register(const gl_nccl_stores *, gl_nccl_window *, size_t, gl_error *err) {
    return gl_nccl_stores_supported(err);
}

void gl_nccl_window_locate(const gl_nccl_stores *, const gl_nccl_window *, uint32_t, uint32_t,
                           char **) {}

void gl_nccl_stores_close(gl_nccl_stores *) {}

#endif
