// NCCL's device API. A window is a file in memory, which every rank of the communicator maps.
#include "tests/emulator/doubles/windows.h"

#include <cstring>
#include <fcntl.h>
#include <map>
#include <numeric>
#include <set>
#include <sys/mman.h>
#include <unistd.h>
#include <utility>

#include "tests/emulator/core/fiber.h"
#include "tests/emulator/doubles/communicator.h"
#include "tests/emulator/doubles/log.h"
#include "tests/emulator/doubles/memory.h"
#include "tests/emulator/twins/nccl_device.h"

using namespace emu;

namespace {

constexpr size_t poisoned_bytes = 1 << 20;
constexpr int faulty_worker = 1; // planted faults strike only what is sent to this one

// One rank's part of a window, as another reaches it.
struct Mapping {
    unsigned char *start;
    size_t bytes;
    Identity from, to;
    uint64_t stored = 0;

    bool has(Defect defect) const {
        return settings().defect == defect && to.worker == faulty_worker &&
               from.worker != to.worker;
    }
};

struct Put {
    Mapping *to;
    size_t offset;
    const unsigned char *from;
    size_t bytes;
    uint64_t *signal, value;
};

} // namespace

struct ncclWindow_vidmem {
    std::vector<Mapping> of_rank;
    int rank;
    ncclTeam_t near;
    // These two are of a device communicator, whose window holds its signals.
    std::vector<Put> puts;
    uint64_t counter = 0;
};

namespace {

using Window = ncclWindow_vidmem;

struct Registry {
    std::map<const void *, int> files; // of ncclMemAlloc
    std::set<const void *> windows;
    std::map<const void *, Mapping *> mappings;
    std::vector<Mapping *> stored_to;
};

Registry &registry() {
    static Registry &kept = *new Registry;
    return kept;
}

Mapping *mapping_of(const void *pointer) {
    auto after = registry().mappings.upper_bound(pointer);
    if (after == registry().mappings.begin())
        return nullptr;
    Mapping *before = (--after)->second;
    return pointer < before->start + before->bytes ? before : nullptr;
}

bool disabled(const char *variable) {
    const char *value = getenv(variable);
    return value && strcmp(value, "0") == 0;
}

// As in NCCL, all teams have one size, and consecutive ranks of one host.
ncclTeam_t near_team(const Communicator &state) {
    int size = state.size();
    for (int rank = 1; rank < state.size(); rank++)
        if (!state.identity(rank).shares_host(state.identity(rank - 1)))
            size = std::gcd(size, rank);
    return {size, state.mesh.rank % size, 1}; // NOLINT(clang-analyzer-core.DivideZero)
}

bool lacks_symmetric_memory(const Communicator &state) {
    return disabled("NCCL_WIN_ENABLE") ||
           (near_team(state).nRanks < state.size() && disabled("NCCL_GIN_ENABLE"));
}

int make_file(size_t bytes) {
    int file = memfd_create("emulated-window", MFD_CLOEXEC);
    if (ftruncate(file, off_t(bytes)))
        fatal("the host has no memory for a window");
    return file;
}

void map_file(unsigned char *pages, size_t bytes, int file) {
    if (mmap(pages, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED)
        fatal("the host cannot map a window of %zu bytes", bytes);
}

ncclResult_t share_file(Communicator &state, int file, size_t bytes, Window **out) {
    std::string size = std::to_string(bytes) + " ";
    std::vector<std::string> offers =
        state.gather(size + "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(file));
    EMU_TRY(state.error);
    for (const std::string &offer : offers)
        if (offer.compare(0, size.size(), size) != 0)
            return nccl_failure(ncclInvalidUsage, "the ranks' windows differ in size");
    auto *window = *out = new Window{{}, state.mesh.rank, near_team(state), {}};
    for (int rank = 0; rank < state.size(); rank++) {
        int theirs = open(&offers[rank][size.size()], O_RDWR | O_CLOEXEC);
        unsigned char *pages = map_guarded(round_up(bytes, page_bytes));
        map_file(pages, round_up(bytes, page_bytes), theirs);
        close(theirs);
        window->of_rank.push_back(
            {pages, bytes, state.identity(window->rank), state.identity(rank)});
    }
    registry().windows.insert(window);
    for (Mapping &mapping : window->of_rank)
        registry().mappings[mapping.start] = &mapping;
    state.gather(""); // after which the file may be closed
    return state.error;
}

void destroy(Window *window) {
    finish_device();
    for (const Mapping &mapping : window->of_rank) {
        registry().mappings.erase(mapping.start);
        unmap_guarded(mapping.start, round_up(mapping.bytes, page_bytes));
    }
    registry().windows.erase(window);
    delete window;
}

unsigned char *reach(Window *window, int rank, size_t offset, size_t bytes) {
    if (!registry().windows.count(window) || size_t(rank) >= window->of_rank.size())
        fault("there is no such window, or no such rank");
    const Mapping &mapping = window->of_rank[rank];
    if (offset > mapping.bytes || bytes > mapping.bytes - offset)
        fault("an address is outside its window");
    return mapping.start + offset;
}

uint64_t *signal_of(Window *signals, int rank, size_t signal) {
    return reinterpret_cast<uint64_t *>(
        reach(signals, rank, signal * sizeof(uint64_t), sizeof(uint64_t)));
}

void deliver(Window &signals) {
    for (const Put &put : std::exchange(signals.puts, {})) {
        if (put.to->has(Defect::lost_puts))
            continue;
        if (put.bytes) {
            memcpy(put.to->start + put.offset, put.from, put.bytes);
            put.to->start[put.offset] ^= put.to->has(Defect::wrong_puts);
            log_traffic(put.to->from, put.to->to, "put", put.bytes);
            signals.counter++;
        }
        __atomic_fetch_add(put.signal, put.value, __ATOMIC_RELEASE);
    }
}

} // namespace

bool emu::reaches_peers(const void *pointer) {
    return registry().windows.count(pointer) || mapping_of(pointer);
}

void emu::note_store(void *to, size_t bytes) {
    Mapping *mapping = mapping_of(to);
    if (!mapping || mapping->from.worker == mapping->to.worker)
        return;
    if (!mapping->stored) {
        registry().stored_to.push_back(mapping);
        *static_cast<unsigned char *>(to) ^= mapping->has(Defect::wrong_stores);
    }
    mapping->stored += bytes;
}

void emu::log_stores() {
    for (Mapping *mapping : std::exchange(registry().stored_to, {}))
        log_traffic(mapping->from, mapping->to, "store", std::exchange(mapping->stored, 0));
}

bool emu::loses_flag(const void *flag) {
    const Mapping *mapping = mapping_of(flag);
    return mapping && mapping->has(Defect::lost_stores);
}

void *ncclGetLocalPointer(Window *window, size_t offset) {
    return ncclGetLsaPointer(window, offset,
                             registry().windows.count(window) ? window->near.rank : 0);
}

void *ncclGetLsaPointer(Window *window, size_t offset, int peer) {
    if (!registry().windows.count(window) || peer < 0 || peer >= window->near.nRanks)
        fault("stores cannot reach that rank of a window");
    return reach(window, window->rank - window->near.rank + peer, offset, 0);
}

ncclGin::ncclGin(const ncclDevComm &of, int context) : comm(of) {
    if (context >= comm.ginContextCount)
        fault("GIN is used without a context");
}

void ncclGin::put(ncclTeam_t, int peer, Window *to, size_t to_offset, Window *from,
                  size_t from_offset, size_t bytes, ncclGin_SignalAdd signal, ncclGin_CounterInc,
                  ncclCoopThread, ncclGin_DescriptorSmem room) const {
    shared_address(room.descriptor, sizeof *room.descriptor);
    reach(to, peer, to_offset, bytes);
    comm.signals->puts.push_back({&to->of_rank[peer], to_offset,
                                  reach(from, comm.rank, from_offset, bytes), bytes,
                                  signal_of(comm.signals, peer, signal.signal), signal.value});
}

void ncclGin::signal(ncclTeam_t team, int peer, ncclGin_SignalAdd signal, ncclCoopThread coop,
                     ncclGin_DescriptorSmem room) const {
    put(team, peer, comm.signals, 0, comm.signals, 0, 0, signal, {}, coop, room);
}

uint64_t ncclGin::readSignal(uint32_t signal) const {
    return __atomic_load_n(signal_of(comm.signals, comm.rank, signal), __ATOMIC_ACQUIRE);
}

uint64_t ncclGin::readCounter(uint32_t) const {
    deliver(*comm.signals);
    return comm.signals->counter;
}

// These are marked as C, for an nccl.h that is too old to declare them.
extern "C" {

ncclResult_t ncclMemAlloc(void **ptr, size_t size) {
    size_t span = round_up(size, page_bytes);
    if (cudaMalloc(ptr, span))
        return ncclUnhandledCudaError;
    Lock lock;
    unsigned char *pages = on_device(*ptr, span, current_device());
    map_file(pages, span, registry().files[*ptr] = make_file(span));
    memset(pages, 0xFF, std::min(span, poisoned_bytes));
    return ncclSuccess;
}

ncclResult_t ncclMemFree(void *ptr) {
    {
        Lock lock;
        close(registry().files.at(ptr));
        registry().files.erase(ptr);
    }
    return cudaFree(ptr) ? ncclUnhandledCudaError : ncclSuccess;
}

#if NCCL_VERSION_CODE >= 22807 // earlier headers have another type of window
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buff, size_t size, Window **win, int) {
    Lock lock;
    Communicator &state = communicator_of(comm);
    *win = static_cast<Window *>(buff); // as in NCCL, this is no window if there can be none
    if (!registry().files.count(buff) || !on_device(buff, size, state.device))
        return nccl_failure(ncclInvalidArgument, "a window's memory is not from ncclMemAlloc");
    while (settings().defect == Defect::stuck_window)
        yield_lock(100000);
    return lacks_symmetric_memory(state) ? ncclSuccess
                                         : share_file(state, registry().files[buff], size, win);
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t, Window *win) {
    Lock lock;
    destroy(win);
    return ncclSuccess;
}
#endif

ncclTeam_t ncclTeamLsa(ncclComm_t comm) {
    Lock lock;
    return near_team(communicator_of(comm));
}

ncclResult_t ncclDevCommCreate(ncclComm_t comm, const ncclDevCommRequirements *needs,
                               ncclDevComm *out) {
    Lock lock;
    Communicator &state = communicator_of(comm);
    if (lacks_symmetric_memory(state))
        return nccl_failure(ncclInvalidUsage, "there is no symmetric memory, or no GIN", false);
    *out = {state.mesh.rank, state.size(), needs->ginForceEnable, needs->ginSignalCount, nullptr};
    size_t bytes = std::max(needs->ginSignalCount, 1) * sizeof(uint64_t);
    int file = make_file(bytes);
    ncclResult_t result = share_file(state, file, bytes, &out->signals);
    close(file);
    return result;
}

ncclResult_t ncclDevCommDestroy(ncclComm_t, const ncclDevComm *made) {
    Lock lock;
    destroy(made->signals);
    return ncclSuccess;
}

} // extern "C"
