#include "tests/emulator/checks/probes.cuh"

void run_twin(size_t probe, const uint32_t *in, uint32_t *out) {
    ProbeArguments on_host = {in, out, {}};
    emu::TensorMap map = {emu::TensorMap::valid, reinterpret_cast<const unsigned char *>(in),
                          probe_threads,         probe_row_bytes,
                          probe_row_stride,      probe_panel_rows};
    memcpy(&on_host.map, &map, sizeof map);
    auto body = [&] { probes[probe].kernel(on_host); };
    emu::Grid({body, &typeid(on_host), 1, probe_threads, probe_shared_bytes}).finish();
}
