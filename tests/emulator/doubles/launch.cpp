#include "tests/emulator/doubles/launch.h"

#include <cstring>
#include <map>

#include "tests/emulator/doubles/loading.h"
#include "tests/emulator/doubles/log.h"
#include "tests/emulator/doubles/memory.h"
#include "tests/emulator/doubles/stream.h"
#include "tests/emulator/doubles/windows.h"

namespace emu {
namespace {

// Changing page protection is slow, and what a kernel writes early seldom depends on its data.
constexpr int guarded_launches = 8;
constexpr size_t most_kernels_ahead = 3;

struct KernelWork : Work {
    const void *function;
    Grid grid;
    bool early, has_peers;
    std::vector<Allocation> guarded;

    KernelWork(const void *code, const Kernel &kernel, bool starts_early, bool reaches_peers,
               std::vector<Allocation> memory)
        : function(code), grid(kernel), early(starts_early), has_peers(reaches_peers),
          guarded(std::move(memory)) {}

    bool communicates() const override { return has_peers; }

    void start() {
        for (const Allocation &memory : guarded)
            memory.set_writable(false);
        grid.start();
        for (const Allocation &memory : guarded)
            memory.set_writable(true);
        guarded.clear();
    }

    // Kernels that may start early do so before this one has done anything, so whatever they read
    // before await_inputs is stale.
    bool run(Stream &stream) override {
        start();
        for (size_t at = 1; at <= most_kernels_ahead && at < stream.queue.size(); at++) {
            auto *next = dynamic_cast<KernelWork *>(stream.queue[at].get());
            if (!next || !next->early)
                break;
            next->start();
            if (!next->grid.started_next)
                break;
        }
        if (!grid.finish())
            return false;
        log_stores();
        log_busy_blocks(&stream, function, grid);
        return true;
    }
};

cudaError_t check_shape(const Launch &asked) {
    const Kernel &kernel = asked.kernel;
    dim3 grid = kernel.grid;
    if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535 ||
        !kernel.threads || kernel.threads > 1024)
        return refuse(cudaErrorInvalidConfiguration,
                      "a launch of (%u, %u, %u) blocks of %u threads", grid.x, grid.y, grid.z,
                      kernel.threads);
    if (kernel.shared_bytes > settings().shared_limit())
        return refuse(cudaErrorInvalidValue, "a launch wants %zu bytes of shared memory, of %zu",
                      kernel.shared_bytes, settings().shared_limit());
    if (settings().built_for > settings().capability)
        return fail(cudaErrorNoKernelImageForDevice);
    if (asked.early && settings().built_for < 90)
        return refuse(cudaErrorInvalidValue,
                      "kernels start early only if built for sm_90 or later");
    if (asked.stream->device != current_device())
        return refuse(cudaErrorInvalidResourceHandle,
                      "a launch on a stream of device %d, from a thread whose device is %d",
                      asked.stream->device, current_device());
    return cudaSuccess;
}

// Returns the device memory that the arguments point into.
std::vector<Allocation> rewrite_pointers(const Launch &asked, bool &has_peers) {
    std::vector<Allocation> reached;
    for (size_t offset : asked.pointer_offsets) {
        char *field = static_cast<char *>(asked.arguments) + offset;
        void *pointer = nullptr;
        memcpy(&pointer, field, sizeof pointer);
        if (reaches_peers(pointer)) {
            has_peers = true;
            continue;
        }
        const Allocation *held = allocation_of(pointer, 0);
        if (held && held->device >= 0)
            reached.push_back(*held);
        pointer = for_kernel(pointer, asked.stream->device);
        memcpy(field, &pointer, sizeof pointer);
    }
    return reached;
}

} // namespace

cudaError_t launch(const Launch &asked) {
    Lock lock;
    EMU_TRY(check_stream(asked.stream));
    EMU_TRY(check_shape(asked));
    load_on_first_use(uintptr_t(asked.function), "a kernel's first launch");
    log_kernel(asked.stream, asked.function, asked.kernel);
    static auto &launches = *new std::map<const void *, uint64_t>;
    bool has_peers = false;
    std::vector<Allocation> reached = rewrite_pointers(asked, has_peers);
    return submit(asked.stream, [kernel = asked.kernel, early = asked.early, reached, has_peers,
                                 function = asked.function] {
        bool guard = launches[function]++ < guarded_launches;
        return std::make_unique<KernelWork>(function, kernel, early, has_peers,
                                            guard ? reached : std::vector<Allocation>());
    });
}

} // namespace emu
