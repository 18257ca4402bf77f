#include "tests/emulator/doubles/communicator.h"

#include <unistd.h>

#include "tests/emulator/doubles/log.h"

namespace emu {
namespace {

enum : char { identity_message, connect_message, group_message, data_message, gather_message };

Identity identity_of(int device) {
    const char *rank = getenv("OMPI_COMM_WORLD_RANK"), *given = getenv("NCCL_HOSTID");
    int gpu = settings().gpus[device];
    Identity own = {rank ? int(strtol(rank, nullptr, 10)) : gpu, gpu, {}};
    gethostname(own.host, sizeof own.host - 1);
    std::string host = given ? given : own.host;
    if (gpu >= settings().host_gpus)
        host += "/" + std::to_string(gpu / settings().host_gpus);
    snprintf(own.host, sizeof own.host, "%s", host.c_str());
    return own;
}

std::string rank_name(size_t rank) {
    return "rank " + std::to_string(rank);
}

} // namespace

Communicator::Communicator(const ncclUniqueId &id, int rank, int ranks)
    : mesh(id.internal, rank, ranks), device(current_device()), peers(ranks) {
    peers[rank].identity = identity_of(device);
    peers[rank].met = true;
}

void Communicator::fail(ncclResult_t result, const std::string &why) {
    if (!error)
        error = nccl_failure(result, rank_name(mesh.rank) + ": " + why);
}

void Communicator::read_messages() {
    for (size_t rank = 0; rank < peers.size(); rank++) {
        Link &link = mesh.links[rank];
        Peer &peer = peers[rank];
        for (link.pump(); !link.received.empty(); link.received.pop_front()) {
            auto &[kind, body] = link.received.front();
            if (kind == identity_message)
                memcpy(&peer.identity, body.data(), sizeof peer.identity);
            peer.met = true;
            if (kind == gather_message)
                peer.gathered.push_back(body);
            if (kind == connect_message)
                peer.agreed[!body[0]] = true;
            for (size_t at = 0; kind == group_message && at < body.size();
                 at += sizeof(Announcement)) {
                Announcement theirs = {};
                memcpy(&theirs, &body[at], sizeof theirs);
                peer.unmatched[!theirs.send].push_back(theirs);
            }
            if (kind == data_message)
                peer.data.push_back(std::move(body));
        }
    }
}

void Communicator::check_peer(int rank, bool waiting) {
    if (waiting && mesh.links[rank].closed && mesh.links[rank].received.empty())
        fail(ncclRemoteError, rank_name(rank) + " has gone");
}

// Each rank is in a group that can end only after the other's has.
void Communicator::report_deadlock(const Transfer &transfer) {
    fail(ncclInvalidUsage, "deadlock: this rank and " + rank_name(transfer.peer) +
                               " both wait to " + (transfer.send ? "send" : "receive"));
}

bool Communicator::meet_peers() {
    if (!mesh.connect())
        return false;
    const Identity &mine = identity(mesh.rank);
    for (size_t rank = 0; !introduced && rank < peers.size(); rank++)
        if (int(rank) != mesh.rank)
            mesh.links[rank].send(identity_message, &mine, sizeof mine);
    introduced = true;
    read_messages();
    for (size_t rank = 0; rank < peers.size(); rank++) {
        check_peer(int(rank), !peers[rank].met);
        if (!peers[rank].met)
            return error;
        const Identity &is = peers[rank].identity;
        for (size_t other = 0; other < rank; other++)
            if (peers[other].identity.shares_host(is) && peers[other].identity.gpu == is.gpu)
                fail(ncclInvalidUsage, "Duplicate GPU detected: " + rank_name(other) + " and " +
                                           rank_name(rank) + " both use GPU " +
                                           std::to_string(is.gpu));
    }
    return true;
}

bool Communicator::open_connections(const std::vector<Transfer> &transfers) {
    read_messages();
    for (const Transfer &transfer : transfers) {
        Peer &peer = peers[transfer.peer];
        if (!peer.asked[transfer.send])
            mesh.links[transfer.peer].send(connect_message, &transfer.send, 1);
        peer.asked[transfer.send] = true;
    }
    bool open = true;
    for (const Transfer &transfer : transfers) {
        const Peer &peer = peers[transfer.peer];
        bool waiting = !peer.agreed[transfer.send];
        if (waiting && peer.agreed[!transfer.send] && !peer.asked[!transfer.send])
            report_deadlock(transfer);
        check_peer(transfer.peer, waiting);
        open &= !waiting;
    }
    return open || error;
}

void Communicator::announce(const std::vector<Transfer> &transfers, bool captured) {
    group_captured = captured;
    std::vector<std::vector<Announcement>> lists(peers.size());
    for (const Transfer &transfer : transfers) {
        lists[transfer.peer].push_back({transfer.bytes, transfer.send, captured});
        if (!transfer.send)
            memset(transfer.data, 0xFF, transfer.bytes);
    }
    for (size_t rank = 0; rank < peers.size(); rank++)
        if (!lists[rank].empty())
            mesh.links[rank].send(group_message, lists[rank].data(),
                                  lists[rank].size() * sizeof(Announcement));
}

void Communicator::match(Transfer &transfer) {
    std::deque<Announcement> &theirs = peers[transfer.peer].unmatched[transfer.send];
    if (transfer.matched || theirs.empty())
        return;
    if (theirs.front().bytes != transfer.bytes)
        return fail(ncclInvalidUsage,
                    "size mismatch: " + std::to_string(transfer.bytes) + " bytes here, and " +
                        std::to_string(theirs.front().bytes) + " at " + rank_name(transfer.peer));
    if (theirs.front().captured != group_captured)
        return fail(ncclInvalidUsage, "only one end of a transfer with " +
                                          rank_name(transfer.peer) + " is in a graph");
    theirs.pop_front();
    transfer.matched = true;
    if (!transfer.send)
        return;
    log_traffic(identity(mesh.rank), identity(transfer.peer), "send", transfer.bytes);
    mesh.links[transfer.peer].send(data_message, transfer.data, transfer.bytes);
}

// The other's messages are read first, so whatever the peer announced here before them has come.
void Communicator::check_order(const std::vector<Transfer> &transfers, Communicator &other) {
    other.read_messages();
    read_messages();
    for (const Transfer &transfer : transfers) {
        const Peer &peer = peers[transfer.peer];
        if (transfer.matched || !peer.unmatched[transfer.send].empty())
            continue;
        for (const Peer &there : other.peers)
            if (there.identity.worker == peer.identity.worker &&
                !(there.unmatched[0].empty() && there.unmatched[1].empty()))
                fail(ncclInvalidUsage, "deadlock: this rank and " + rank_name(transfer.peer) +
                                           " use two communicators in different orders");
    }
}

std::vector<std::string> Communicator::gather(const std::string &own) {
    peers[mesh.rank].gathered.push_back(own);
    for (int rank = 0; rank < size(); rank++)
        if (rank != mesh.rank)
            mesh.links[rank].send(gather_message, own.data(), own.size());
    std::vector<std::string> all;
    while (int(all.size()) < size() && !error) {
        read_messages();
        std::deque<std::string> &next = peers[all.size()].gathered;
        check_peer(int(all.size()), next.empty());
        if (next.empty()) {
            yield_lock(nccl_poll_microseconds);
        } else {
            all.push_back(next.front());
            next.pop_front();
        }
    }
    return all;
}

// After a failure it hangs until it is aborted, as NCCL's kernel would.
bool Communicator::move(std::vector<Transfer> &transfers) {
    read_messages();
    bool over = true;
    for (Transfer &transfer : transfers) {
        match(transfer);
        std::deque<std::string> &data = peers[transfer.peer].data;
        if (transfer.matched && transfer.send) {
            transfer.moved = mesh.links[transfer.peer].flushed();
        } else if (transfer.matched && !transfer.moved && !data.empty()) {
            memcpy(transfer.data, data.front().data(), transfer.bytes);
            data.pop_front();
            transfer.moved = true;
        }
        over &= transfer.moved;
    }
    for (const Transfer &transfer : transfers) {
        const auto &theirs = peers[transfer.peer].unmatched;
        if (!transfer.matched && !theirs[!transfer.send].empty())
            report_deadlock(transfer);
        check_peer(transfer.peer, !transfer.moved);
    }
    return over && !error;
}

} // namespace emu
