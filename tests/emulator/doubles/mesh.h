// mesh.h: messages between the processes of one communicator, over Unix sockets. Nothing blocks.
#ifndef GL_EMU_MESH_H
#define GL_EMU_MESH_H
#include <deque>
#include <string>
#include <vector>

namespace emu {

struct Message {
    char kind;
    std::string body;
};

class Link {
  public:
    Link() = default;
    Link(const Link &) = delete;
    ~Link() { close(); }

    void send(char kind, const void *body, size_t bytes);
    // Moves what the socket will take and give.
    void pump();
    void close();
    bool flushed() const { return outbox.empty(); }

    int socket = -1;
    bool closed = false;
    std::deque<Message> received;

  private:
    std::string outbox, inbox;
};

class Mesh {
  public:
    // Processes that give the same name find each other.
    Mesh(std::string shared_name, int own_rank, int ranks);
    ~Mesh() { close(); }

    /* Returns true once there is a link to every other rank. */
    bool connect();
    void close();

    const int rank;
    std::deque<Link> links; // by rank

  private:
    std::string name;
    int listener;
};

} // namespace emu
#endif
