/* A ticket reads "JOB SECRET PORT ADDRESS...". One of the coordinator's addresses may mean another
 * machine where the worker is, so the listener first says JOB, and only then is sent SECRET. */
#include "parallel/control/rendezvous.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <limits.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/host/build.h"
#include "base/memory.h"
#include "parallel/transport/mpi_job.h"

enum { WORD_CHARS = 32, MAX_PENDING = 256, GREETING_SECONDS = 5 };

struct gl_rendezvous {
    int listener;
    char job[WORD_CHARS + 1], secret[WORD_CHARS + 1];
    gl_control *pending[MAX_PENDING]; /* yet to send Join; a newcomer displaces the oldest */
    size_t accepted;
    bool out_of_files;
};

static bool make_random_word(char *word) {
    uint8_t bytes[WORD_CHARS / 2];
    if (getrandom(bytes, sizeof bytes, 0) != (ssize_t)sizeof bytes)
        return false;
    for (size_t i = 0; i < sizeof bytes; i++)
        snprintf(word + 2 * i, 3, "%02x", bytes[i]);
    return true;
}

static void append_addresses(gl_ticket *ticket) {
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return;
    for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
        size_t used = strlen(ticket->text);
        if (!each->ifa_addr || each->ifa_addr->sa_family != AF_INET ||
            (each->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP ||
            used + 1 + INET_ADDRSTRLEN > sizeof ticket->text)
            continue;
        ticket->text[used] = ' ';
        inet_ntop(AF_INET, &((const struct sockaddr_in *)each->ifa_addr)->sin_addr,
                  ticket->text + used + 1, INET_ADDRSTRLEN);
    }
    freeifaddrs(all);
}

gl_status gl_rendezvous_open(bool other_hosts, gl_rendezvous **out, gl_ticket *ticket,
                             gl_error *err) {
    gl_rendezvous *place = gl_alloc(1, sizeof *place);
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_addr = {htonl(other_hosts ? INADDR_ANY : INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    *out = NULL;
    place->listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (place->listener < 0 || bind(place->listener, (struct sockaddr *)&address, length) != 0 ||
        listen(place->listener, SOMAXCONN) != 0 ||
        getsockname(place->listener, (struct sockaddr *)&address, &length) != 0 ||
        !make_random_word(place->job) || !make_random_word(place->secret)) {
        gl_fail(err, GL_UNAVAILABLE, "cannot listen for workers: %s", strerror(errno));
        gl_rendezvous_close(place);
        return GL_UNAVAILABLE;
    }
    *ticket = (gl_ticket){0};
    snprintf(ticket->text, sizeof ticket->text, "%s %s %u 127.0.0.1", place->job, place->secret,
             ntohs(address.sin_port));
    if (other_hosts)
        append_addresses(ticket);
    *out = place;
    return GL_OK;
}

void gl_rendezvous_close(gl_rendezvous *place) {
    if (!place)
        return;
    for (size_t i = 0; i < MAX_PENDING; i++)
        gl_control_close(place->pending[i]);
    if (place->listener >= 0)
        close(place->listener);
    free(place);
}

static void accept_connection(gl_rendezvous *place) {
    int socket = accept4(place->listener, NULL, NULL, SOCK_CLOEXEC);
    place->out_of_files = socket < 0 && (errno == EMFILE || errno == ENFILE);
    if (socket < 0)
        return;
    send(socket, place->job, WORD_CHARS, MSG_NOSIGNAL | MSG_DONTWAIT);
    gl_control **slot = &place->pending[place->accepted++ % MAX_PENDING];
    gl_control_close(*slot);
    *slot = gl_control_adopt(socket);
}

/* This takes the same time wherever the first difference is, so timing reveals nothing. */
static bool knows_secret(const gl_rendezvous *place, const gl_from_worker *message) {
    if (message->kind_case != GL_FROM_WORKER(JOIN) || message->join->secret.len != WORD_CHARS)
        return false;
    unsigned difference = 0;
    for (size_t i = 0; i < WORD_CHARS; i++)
        difference |= message->join->secret.data[i] ^ (uint8_t)place->secret[i];
    return difference == 0;
}

static gl_control *read_join(gl_rendezvous *place, size_t slot, gl_from_worker **join) {
    gl_control *link = place->pending[slot];
    gl_error ignored;
    if (gl_control_collect(link, join, &ignored) == GL_OK && !*join)
        return NULL;
    place->pending[slot] = NULL;
    if (*join && knows_secret(place, *join)) {
        gl_control_trust(link);
        return link;
    }
    gl_control_free(*join);
    *join = NULL;
    gl_control_close(link);
    return NULL;
}

gl_control *gl_rendezvous_accept(gl_rendezvous *place, int timeout_ms, gl_from_worker **join) {
    /* Only open links are listed, since poll refuses a list longer than the limit on open files. */
    struct pollfd fds[1 + MAX_PENDING] = {{.fd = place->listener, .events = POLLIN}};
    size_t slots[1 + MAX_PENDING], count = 1;
    *join = NULL;
    for (size_t slot = 0; slot < MAX_PENDING; slot++)
        if (place->pending[slot]) {
            slots[count] = slot;
            fds[count++] = gl_control_interest(place->pending[slot]);
        }
    if (poll(fds, count, timeout_ms) < 1)
        return NULL;
    for (size_t i = 1; i < count; i++) {
        gl_control *link = fds[i].revents ? read_join(place, slots[i], join) : NULL;
        if (link)
            return link;
    }
    if (fds[0].revents)
        accept_connection(place);
    return NULL;
}

gl_status gl_rendezvous_check(const gl_rendezvous *place, gl_error *err) {
    if (!place->out_of_files)
        return GL_OK;
    return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                   "cannot accept a worker: too many files are open; raise the limit (ulimit -n)");
}

static void limit_waits(int socket, time_t seconds) {
    struct timeval limit = {.tv_sec = seconds};
    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
}

/* Returns a socket whose other end has said `job`, or -1. */
static int connect_to(const char *host, const char *port, const char *job) {
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons((uint16_t)strtoul(port, NULL, 10))};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -1;
    char greeting[WORD_CHARS + 1] = {0};
    limit_waits(fd, GREETING_SECONDS);
    if (inet_pton(AF_INET, host, &address.sin_addr) != 1 ||
        connect(fd, (struct sockaddr *)&address, sizeof address) != 0 ||
        recv(fd, greeting, WORD_CHARS, MSG_WAITALL) != WORD_CHARS || strcmp(greeting, job) != 0) {
        close(fd);
        return -1;
    }
    limit_waits(fd, 0);
    return fd;
}

gl_status gl_control_connect(const gl_ticket *ticket, uint32_t rank, gl_control **out,
                             gl_error *err) {
    gl_ticket words = *ticket;
    char *rest = words.text;
    const char *job = strsep(&rest, " ");
    char *secret = strsep(&rest, " ");
    const char *port = strsep(&rest, " ");
    *out = NULL;
    if (!rest)
        return gl_fail(err, GL_INVALID_ARGUMENT, "the coordinator's ticket is damaged");
    const char *hosts = ticket->text + (rest - words.text);
    int fd = -1;
    while (fd < 0 && rest)
        fd = connect_to(strsep(&rest, " "), port, job);
    if (fd < 0)
        return gl_fail(err, GL_UNAVAILABLE, "cannot reach the coordinator on port %s of any of: %s",
                       port, hosts);

    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host);
    Gramline__Control__Join body = GRAMLINE__CONTROL__JOIN__INIT;
    gl_build_id build = gl_find_build_id(NULL);
    body.build = build.text;
    body.rank = rank;
    body.mpi_job = gl_job_number();
    body.host = host;
    body.pid = (uint32_t)getpid();
    body.secret = (ProtobufCBinaryData){strlen(secret), (uint8_t *)secret};
    gl_control *link = gl_control_adopt(fd);
    gl_control_trust(link);
    gl_status status = gl_control_send(link, GL_TO_COORDINATOR(JOIN, join, &body), err);
    if (status == GL_OK)
        *out = link;
    else
        gl_control_close(link);
    return status;
}
