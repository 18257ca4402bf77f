// runtime.h: what the doubles share: one lock, the current device, and refusals.
//
// Device work runs inside the calls that wait for it, under the lock, which changes hands between
// items of work. So one host thread's wait never starves another.
#ifndef GL_EMU_RUNTIME_H
#define GL_EMU_RUNTIME_H
#include <cuda_runtime_api.h>

#include "tests/emulator/core/settings.h"

namespace emu {

// Every entry point holds one. A call that needs the device's context also waits for that.
struct Lock {
    explicit Lock(bool needs_context = true);
    ~Lock();
    Lock(const Lock &) = delete;
};

// Lets the threads that wait for the lock have their turn.
void yield_lock(unsigned sleep_microseconds = 0);

int current_device();
/* Returns cudaSuccess if there is a driver and a device. */
cudaError_t check_driver();
// Keeps `code` for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t code);

/* This is for a call that was misused, and also prints why. */
template <typename... Values>
cudaError_t refuse(cudaError_t code, const char *format, Values... values) {
    report(format, values...);
    return fail(code);
}

#define EMU_TRY(call)                                                                              \
    do {                                                                                           \
        if (auto tried_ = (call))                                                                  \
            return tried_;                                                                         \
    } while (0)

} // namespace emu
#endif
