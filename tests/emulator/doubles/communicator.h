// communicator.h: matches the sends and receives of one NCCL communicator.
//
// As in NCCL, its groups run one at a time in the order given, whatever their streams. Unlike
// NCCL's, a send never ends before its receive has begun. Callers hold the lock.
#ifndef GL_EMU_COMMUNICATOR_H
#define GL_EMU_COMMUNICATOR_H
#include <cstring>
#include <nccl.h>

#include "tests/emulator/doubles/mesh.h"
#include "tests/emulator/doubles/stream.h"

namespace emu {

constexpr unsigned nccl_poll_microseconds = 600;

struct Transfer {
    int peer;
    bool send;
    unsigned char *data;
    size_t bytes;
    bool matched = false, moved = false;
};

struct Identity {
    int worker; // its rank in the MPI job, or without one the number of its GPU
    int gpu;
    char host[128];

    bool shares_host(const Identity &other) const { return strcmp(host, other.host) == 0; }
};

class Communicator {
  public:
    Communicator(const ncclUniqueId &, int rank, int ranks);

    // Each of these returns true when it is over, well or not. Until then, call it again.
    bool meet_peers();
    // The first transfer each way between two ranks holds up the host until both have asked.
    bool open_connections(const std::vector<Transfer> &);
    bool move(std::vector<Transfer> &);

    // Tells the peers of a group that is starting.
    void announce(const std::vector<Transfer> &, bool captured);
    // Fails if a peer that the running group awaits is in a group of `other` that awaits this rank.
    void check_order(const std::vector<Transfer> &, Communicator &other);
    // Blocks until it has every rank's text, or has failed.
    std::vector<std::string> gather(const std::string &own);

    int size() const { return int(peers.size()); }
    const Identity &identity(int rank) const { return peers[rank].identity; }

    Mesh mesh;
    const int device;
    ncclResult_t error = ncclSuccess;
    bool aborted = false;

  private:
    struct Announcement {
        size_t bytes;
        bool send, captured;
    };

    // The arrays are indexed by whether this rank is the sender.
    struct Peer {
        Identity identity = {};
        bool met = false;
        bool asked[2] = {}, agreed[2] = {};
        std::deque<Announcement> unmatched[2];
        std::deque<std::string> data, gathered;
    };

    void read_messages();
    void match(Transfer &);
    void check_peer(int rank, bool waiting);
    void report_deadlock(const Transfer &);
    void fail(ncclResult_t, const std::string &why);

    std::vector<Peer> peers;
    bool introduced = false, group_captured = false;
};

Communicator &communicator_of(ncclComm_t);
// Keeps the text for ncclGetLastError, and reports it if it is a `mistake`. Returns `result`.
ncclResult_t nccl_failure(ncclResult_t result, const std::string &why, bool mistake = true);

} // namespace emu
#endif
