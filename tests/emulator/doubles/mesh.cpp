#include "tests/emulator/doubles/mesh.h"

#include <cerrno>
#include <cstring>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "tests/emulator/core/settings.h"

namespace emu {
namespace {

constexpr size_t header_bytes = 1 + sizeof(size_t);

// The sockets are files, so that hosts in network namespaces of their own can reach them.
sockaddr_un address_of(const std::string &name, int rank) {
    sockaddr_un address = {AF_UNIX, {}};
    snprintf(address.sun_path, sizeof address.sun_path, "/tmp/%s-%d", name.c_str(), rank);
    return address;
}

// Returns -1 on failure.
int open_socket(const std::string &name, int rank, decltype(connect) *bind_or_connect) {
    sockaddr_un address = address_of(name, rank);
    int opened = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (!bind_or_connect(opened, reinterpret_cast<sockaddr *>(&address), sizeof address))
        return opened;
    close(opened);
    return -1;
}

// A communicator that is still connecting at the end of its process would leave its file.
struct Leftovers {
    std::vector<sockaddr_un> addresses;

    ~Leftovers() {
        for (const sockaddr_un &address : addresses)
            unlink(address.sun_path);
    }
};

} // namespace

void Link::send(char kind, const void *body, size_t bytes) {
    outbox.append(1, kind).append(reinterpret_cast<const char *>(&bytes), sizeof bytes);
    outbox.append(static_cast<const char *>(body), bytes);
    pump();
}

void Link::pump() {
    if (socket < 0)
        return;
    ssize_t moved = flushed() ? 0 : ::send(socket, outbox.data(), outbox.size(), MSG_NOSIGNAL);
    if (moved > 0)
        outbox.erase(0, moved);
    static char buffer[1 << 16];
    while ((moved = recv(socket, buffer, sizeof buffer, 0)) > 0)
        inbox.append(buffer, moved);
    if (!moved || errno != EAGAIN)
        close();
    while (inbox.size() >= header_bytes) {
        size_t bytes = 0;
        memcpy(&bytes, &inbox[1], sizeof bytes);
        if (inbox.size() < header_bytes + bytes)
            break;
        received.push_back({inbox[0], inbox.substr(header_bytes, bytes)});
        inbox.erase(0, header_bytes + bytes);
    }
}

void Link::close() {
    if (socket >= 0)
        ::close(socket);
    socket = -1;
    closed = true;
}

Mesh::Mesh(std::string shared_name, int own_rank, int ranks)
    : rank(own_rank), links(ranks), name(std::move(shared_name)),
      listener(open_socket(name, rank, bind)) {
    if (listener < 0 || listen(listener, ranks))
        fatal("two processes claim NCCL rank %d", rank);
    static Leftovers leftovers;
    leftovers.addresses.push_back(address_of(name, rank));
}

// Each rank calls the lower ones, and says who it is.
bool Mesh::connect() {
    for (int caller = 0; (caller = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
        int peer = 0;
        if (recv(caller, &peer, sizeof peer, MSG_WAITALL) != sizeof peer ||
            size_t(peer) >= links.size())
            fatal("a peer of NCCL rank %d has died, or counts more ranks", rank);
        fcntl(caller, F_SETFL, O_NONBLOCK);
        links[peer].socket = caller;
    }
    bool complete = true;
    for (int peer = 0; size_t(peer) < links.size(); peer++) {
        Link &link = links[peer];
        if (peer < rank && link.socket < 0 && !link.closed) {
            link.socket = open_socket(name, peer, ::connect);
            if (link.socket >= 0)
                ::send(link.socket, &rank, sizeof rank, MSG_NOSIGNAL);
        }
        complete &= peer == rank || link.socket >= 0 || link.closed;
    }
    if (complete)
        unlink(address_of(name, rank).sun_path);
    return complete;
}

void Mesh::close() {
    for (Link &link : links)
        link.close();
    if (listener >= 0)
        ::close(listener);
    listener = -1;
    unlink(address_of(name, rank).sun_path);
}

} // namespace emu
