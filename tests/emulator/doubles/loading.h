// loading.h: lazy loading, and the other calls that may wait for a GPU's kernels to end.
//
// CUDA loads a kernel at its first launch. That may wait for the kernels that are running, and
// holds up other threads' calls on the same GPU meanwhile. Here it always does, but waits only for
// NCCL's transfers: running other work sooner would hide a missing wait. Callers hold the lock.
#ifndef GL_EMU_LOADING_H
#define GL_EMU_LOADING_H
#include <cstdint>

namespace emu {

// Waits for the current device's transfers, while its other threads wait for this one.
void synchronize_context(const char *call);
// Does that the first time that the current device is given this `kernel`.
void load_on_first_use(uint64_t kernel, const char *call);
// Returns when no other thread is synchronising the current device.
void await_context();

} // namespace emu
#endif
