// twin_probes.h: runs the probes as the emulated GPU does, with no CUDA runtime.
#ifndef GL_EMU_TWIN_PROBES_H
#define GL_EMU_TWIN_PROBES_H
#include <cstddef>
#include <cstdint>
#include <cuda.h>

constexpr unsigned probe_threads = 256, probe_words = 128; // of input and of output, a thread
constexpr size_t probe_shared_bytes = 64 << 10;

// `map` describes the input as a matrix with a row for each thread, less its last 16 bytes.
constexpr unsigned probe_row_stride = 4 * probe_words, probe_row_bytes = probe_row_stride - 16;
constexpr unsigned probe_panel_rows = 16;

struct ProbeArguments {
    const uint32_t *in;
    uint32_t *out;
    CUtensorMap map;
};

void run_twin(size_t probe, const uint32_t *in, uint32_t *out);

#endif
