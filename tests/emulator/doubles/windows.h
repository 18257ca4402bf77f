// windows.h: what kernels and launches need to know of NCCL's windows. Callers hold the lock.
#ifndef GL_EMU_WINDOWS_H
#define GL_EMU_WINDOWS_H
#include <cstddef>

namespace emu {

// Returns whether a kernel that is given this can reach another GPU: it is a window, or in one.
bool reaches_peers(const void *pointer);
// Counts a store if it was to a peer, and plants any fault in it.
void note_store(void *to, size_t bytes);
// Writes the stores that have been counted to the log of traffic.
void log_stores();
// Returns whether a planted fault keeps a store of this flag from arriving.
bool loses_flag(const void *flag);

} // namespace emu
#endif
