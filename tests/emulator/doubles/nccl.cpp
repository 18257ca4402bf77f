// NCCL's calls, for blocking and non-blocking communicators.
#include <algorithm>
#include <cstring>
#include <list>
#include <random>
#include <set>
#include <utility>

#include "tests/emulator/doubles/communicator.h"
#include "tests/emulator/doubles/loading.h"
#include "tests/emulator/doubles/log.h"
#include "tests/emulator/doubles/memory.h"

using namespace emu;

struct ncclComm {
    std::shared_ptr<Communicator> state;
    bool blocking;
    // A call that has returned ncclInProgress. It goes on only in ncclCommGetAsyncError.
    std::function<bool()> unfinished_call;
    std::set<std::pair<int, bool>> connected = {}; // by peer, and whether it sends
    // Each graph that has captured a group keeps a copy.
    std::shared_ptr<char> captures = std::make_shared<char>();
};

namespace {

constexpr char id_prefix[] = "gramline-emulated-nccl-";
constexpr int first_with_launch_order = 22602;

struct Group {
    ncclComm_t comm;
    cudaStream_t stream;
    std::vector<Transfer> transfers;
};

char last_failure[512];
thread_local int group_depth;
thread_local std::vector<Group> open_groups;

// These two are of all devices. The groups are those not yet done, in the order of their launches.
struct GroupWork;
std::list<GroupWork *> &pending_groups() {
    static auto &kept = *new std::list<GroupWork *>;
    return kept;
}

std::set<Communicator *> &communicators() {
    static auto &kept = *new std::set<Communicator *>;
    return kept;
}

int version() {
    return settings().nccl_version ? settings().nccl_version : NCCL_VERSION_CODE;
}

bool orders_launches() {
    const char *value = getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
    return value && strcmp(value, "1") == 0 && version() >= first_with_launch_order;
}

struct GroupWork : Work {
    std::shared_ptr<Communicator> state;
    std::vector<Transfer> transfers;
    bool captured, announced = false;

    GroupWork(std::shared_ptr<Communicator> of, std::vector<Transfer> given, bool in_graph)
        : state(std::move(of)), transfers(std::move(given)), captured(in_graph) {
        pending_groups().push_back(this);
    }
    GroupWork(const GroupWork &) = delete;
    ~GroupWork() override { pending_groups().remove(this); }

    bool communicates() const override { return true; }

    // A GPU runs one group at a time, as NCCL may even where it orders their launches.
    bool has_turn() const {
        const GroupWork *first = *std::find_if(
            pending_groups().begin(), pending_groups().end(), [this](const GroupWork *work) {
                return work->state->device == state->device && !work->state->aborted;
            });
        if (first->state != state && !orders_launches())
            fatal("two communicators may run at once, which can deadlock unless NCCL 2.26 or later "
                  "has NCCL_LAUNCH_ORDER_IMPLICIT=1");
        return first == this;
    }

    bool run(Stream &) override {
        if (state->aborted)
            return true;
        if (!has_turn())
            return false;
        if (!std::exchange(announced, true))
            state->announce(transfers, captured);
        if (state->move(transfers))
            return true;
        for (Communicator *other : communicators())
            if (other != state.get() && other->device == state->device)
                state->check_order(transfers, *other);
        return false;
    }
};

ncclResult_t begin_call(ncclComm_t comm, std::function<bool()> call) {
    if (!comm->blocking) {
        comm->unfinished_call = std::move(call);
        return ncclInProgress;
    }
    while (!call())
        yield_lock(nccl_poll_microseconds);
    return comm->state->error;
}

// A new connection allocates buffers, and the first also loads NCCL's kernel.
ncclResult_t begin_group(const Group &group) {
    for (const Transfer &transfer : group.transfers)
        if (group.comm->connected.insert({transfer.peer, transfer.send}).second)
            synchronize_context("NCCL's first transfer with a peer");
    return begin_call(group.comm, [group] {
        std::shared_ptr<Communicator> state = group.comm->state;
        if (!state->open_connections(group.transfers))
            return false;
        Recipe recipe = [state, transfers = group.transfers, kept = group.comm->captures,
                         captured = group.stream->capture != nullptr] {
            return std::make_unique<GroupWork>(state, transfers, captured);
        };
        log_work(group.stream, "nccl");
        if (!state->error && submit(group.stream, recipe))
            state->error = nccl_failure(ncclUnhandledCudaError, "a group cannot be queued");
        return true;
    });
}

ncclResult_t end_groups() {
    ncclResult_t result = ncclSuccess;
    for (const Group &group : std::exchange(open_groups, {})) {
        ncclResult_t one = begin_group(group);
        if (result == ncclSuccess || result == ncclInProgress)
            result = one ? one : result;
    }
    return result;
}

size_t size_of(ncclDataType_t type) {
    const size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    static_assert(std::size(sizes) == ncclNumTypes);
    return sizes[type];
}

ncclResult_t add_transfer(const void *buffer, size_t bytes, bool send, int peer, ncclComm_t comm,
                          cudaStream_t stream) {
    Lock lock;
    if (!comm || comm->unfinished_call)
        return nccl_failure(ncclInvalidArgument, "a communicator is null or still in progress");
    Communicator &state = *comm->state;
    EMU_TRY(state.error);
    if (peer < 0 || size_t(peer) >= state.mesh.links.size() || peer == state.mesh.rank)
        return nccl_failure(ncclInvalidArgument, "there is no peer " + std::to_string(peer));
    unsigned char *data = on_device(buffer, bytes, state.device);
    if (!data)
        return nccl_failure(ncclInvalidArgument, "a buffer is not within one device allocation");
    if (check_stream(stream) || stream->device != state.device)
        return nccl_failure(ncclInvalidArgument, "a stream is not of the communicator's device");
    auto group = std::find_if(open_groups.begin(), open_groups.end(),
                              [=](const Group &open) { return open.comm == comm; });
    if (group == open_groups.end())
        group = open_groups.insert(group, {comm, stream, {}});
    if (group->stream != stream)
        return nccl_failure(ncclInvalidUsage, "a group over several streams is not emulated");
    group->transfers.push_back({peer, send, data, bytes});
    return group_depth ? ncclSuccess : end_groups();
}

void end_communicator(ncclComm_t comm, const char *call) {
    if (comm->captures.use_count() > 1)
        fatal("%s would hang: NCCL waits until the graphs that use the communicator are destroyed",
              call);
    communicators().erase(comm->state.get());
    comm->state->aborted = true;
    comm->state->mesh.close();
    delete comm;
}

} // namespace

Communicator &emu::communicator_of(ncclComm_t comm) {
    if (!comm)
        fatal("a null communicator is used");
    return *comm->state;
}

ncclResult_t emu::nccl_failure(ncclResult_t result, const std::string &why, bool mistake) {
    snprintf(last_failure, sizeof last_failure, "%s", why.c_str());
    if (mistake)
        report("NCCL: %s", last_failure);
    return result;
}

ncclResult_t ncclGetVersion(int *version) {
    *version = ::version();
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
    std::random_device random;
    *uniqueId = {};
    snprintf(uniqueId->internal, sizeof uniqueId->internal, "%s%08x%08x", id_prefix, random(),
             random());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config) {
    Lock lock;
    const ncclConfig_t blank = NCCL_CONFIG_INITIALIZER;
    if (check_driver() || check_not_capturing("ncclCommInitRank"))
        return ncclUnhandledCudaError;
    if (rank < 0 || rank >= nranks || (config && config->magic != blank.magic) ||
        strncmp(commId.internal, id_prefix, strlen(id_prefix)) != 0)
        return nccl_failure(ncclInvalidArgument, "a rank, unique id or config is not valid");
    auto state = std::make_shared<Communicator>(commId, rank, nranks);
    *comm = new ncclComm{state, !config || config->blocking, {}};
    ncclResult_t result = begin_call(*comm, [state] { return state->meet_peers(); });
    if (result != ncclSuccess && result != ncclInProgress)
        delete std::exchange(*comm, nullptr);
    else
        communicators().insert(state.get());
    return result;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank) {
    return ncclCommInitRankConfig(comm, nranks, commId, rank, nullptr);
}

ncclResult_t ncclGroupStart() {
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    Lock lock;
    if (!group_depth)
        return nccl_failure(ncclInvalidUsage, "a group is ended that has not started");
    return --group_depth ? ncclSuccess : end_groups();
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return add_transfer(sendbuff, count * size_of(datatype), true, peer, comm, stream);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return add_transfer(recvbuff, count * size_of(datatype), false, peer, comm, stream);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    Lock lock(false);
    if (!comm)
        return nccl_failure(ncclInvalidArgument, "a null communicator is asked for its error");
    if (comm->unfinished_call && comm->unfinished_call())
        comm->unfinished_call = nullptr;
    *asyncError = comm->unfinished_call ? ncclInProgress : comm->state->error;
    if (comm->unfinished_call)
        yield_lock(nccl_poll_microseconds);
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    Lock lock(false);
    while (comm && comm->state->identity(comm->state->mesh.rank).worker == settings().hanging_rank)
        yield_lock(1000 * nccl_poll_microseconds);
    if (comm) {
        comm->unfinished_call = nullptr;
        end_communicator(comm, "ncclCommAbort");
    }
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    Lock lock;
    if (!comm)
        return ncclSuccess;
    if (comm->unfinished_call)
        return nccl_failure(ncclInvalidArgument, "a communicator in progress is destroyed");
    while (std::any_of(pending_groups().begin(), pending_groups().end(),
                       [=](const GroupWork *work) { return work->state == comm->state; }))
        yield_lock(nccl_poll_microseconds);
    end_communicator(comm, "ncclCommDestroy");
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    const char *const texts[] = {"no error",
                                 "unhandled cuda error",
                                 "unhandled system error",
                                 "internal error",
                                 "invalid argument",
                                 "invalid usage",
                                 "remote process exited or there was a network error",
                                 "NCCL operation in progress"};
    return result < std::size(texts) ? texts[result] : "unknown result code";
}

const char *ncclGetLastError(ncclComm_t) {
    return last_failure;
}
