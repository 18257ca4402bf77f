// settings.h: the emulated machine, as the GRAMLINE_EMU_ variables describe it, and its reports.
#ifndef GL_EMU_SETTINGS_H
#define GL_EMU_SETTINGS_H
#include <cstddef>
#include <vector>

namespace emu {

enum class Defect {
    none,
    wgmma, // it reads its second operand as if that were not swizzled
    wrong_stores,
    lost_stores,
    wrong_puts,
    lost_puts,
    stuck_window,
};

struct Settings {
    bool no_driver;
    std::vector<int> gpus; // the host's number of each visible device
    size_t memory;
    int driver_version; // 12040 is CUDA 12.4
    int capability;     // 89 is sm_89
    int built_for;      // the architecture that the kernels pass for having been compiled for
    bool has_wgmma;     // they were compiled for sm_90a
    int patience;       // seconds until a blocked thread is taken for a deadlock
    int hanging_rank;   // whose ncclCommAbort never returns
    int sms;
    int host_gpus;    // how many NCCL takes to be on one host
    int nccl_version; // 0 for that of the header
    Defect defect;
    bool reversed;      // blocks, warps and lanes run from the last to the first
    bool eager_streams; // streams that nobody awaits run first instead of last

    size_t shared_limit() const {
        return size_t(capability == 80 ? 163 : capability == 90 ? 227 : 99) * 1024;
    }
};

const Settings &settings();

// Prints one line to stderr.
void report(const char *format, ...) __attribute__((format(printf, 1, 2)));

// For what would hang or corrupt a real GPU with no error code.
template <typename... Values>
[[noreturn]] void fatal(const char *format, Values... values) {
    report(format, values...);
    __builtin_abort();
}

} // namespace emu
#endif
