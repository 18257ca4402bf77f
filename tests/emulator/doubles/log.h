// log.h: writes what the host queues to the file that GRAMLINE_EMU_LOG names, a JSON object a line.
//
// Callers hold the lock.
#ifndef GL_EMU_LOG_H
#define GL_EMU_LOG_H
#include "tests/emulator/core/grid.h"
#include "tests/emulator/doubles/stream.h"

namespace emu {

void log_kernel(const Stream *, const void *function, const Kernel &);
// Logs, once a kernel has run, how many of its blocks used cp.async, if any did.
void log_busy_blocks(const Stream *, const void *function, const Grid &);
// Logs other work, such as "cublas" or "upload". `size` counts its bytes, or a product's outputs.
void log_work(const Stream *, const char *kind, uint64_t size = 0);
void log_replay(const Stream *, uint64_t graph);

// Writes a line to the file that GRAMLINE_EMU_TRAFFIC names, if any.
struct Identity;
void log_traffic(const Identity &from, const Identity &to, const char *way, uint64_t bytes);

} // namespace emu
#endif
