#include "proto/rpc/address.h"

#include <errno.h>
#include <netdb.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"

static bool is_port(const char *text) {
    size_t digits = strspn(text, "0123456789");
    return digits >= 1 && digits <= 5 && !text[digits] && strtol(text, NULL, 10) <= UINT16_MAX;
}

static void describe(const struct addrinfo *found, gl_address *address) {
    char host[sizeof address->host - 2] = "";
    getnameinfo(found->ai_addr, found->ai_addrlen, host, sizeof host, NULL, 0, NI_NUMERICHOST);
    memcpy(&address->socket, found->ai_addr, found->ai_addrlen);
    address->size = found->ai_addrlen;
    if (found->ai_family == AF_INET) {
        snprintf(address->host, sizeof address->host, "%s", host);
        address->port = ntohs(address->socket.v4.sin_port);
        address->loopback = ntohl(address->socket.v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    } else {
        snprintf(address->host, sizeof address->host, "[%s]", host);
        address->port = ntohs(address->socket.v6.sin6_port);
        address->loopback = IN6_IS_ADDR_LOOPBACK(&address->socket.v6.sin6_addr);
    }
}

char *gl_address_name(const char *text) {
    bool bracketed = text[0] == '[';
    return gl_format("%.*s", (int)(strrchr(text, ':') - text) - 2 * bracketed, text + bracketed);
}

gl_status gl_address_resolve(const char *text, gl_address *out, gl_error *err) {
    const char *colon = strrchr(text, ':');
    int length = colon ? (int)(colon - text) : 0;
    bool bracketed = length > 2 && text[0] == '[' && text[length - 1] == ']';
    if (length == 0 || !is_port(colon + 1) || (!bracketed && strpbrk(text, "[:") != colon))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "the address \"%s\" is not HOST:PORT, such as 127.0.0.1:50051 or "
                       "[::1]:50051, with a port from 0 to 65535",
                       text);

    char *host = gl_address_name(text);
    struct addrinfo *found = NULL, wanted = {.ai_socktype = SOCK_STREAM};
    int fault = getaddrinfo(host, colon + 1, &wanted, &found);
    free(host);
    if (fault)
        return gl_fail(err, GL_NOT_FOUND, "cannot resolve %s: %s", text, gai_strerror(fault));
    const struct addrinfo *chosen = found;
    while (chosen->ai_family != AF_INET && chosen->ai_next)
        chosen = chosen->ai_next;
    describe(chosen->ai_family == AF_INET ? chosen : found, out);
    freeaddrinfo(found);
    return GL_OK;
}

gl_status gl_address_listen(gl_address *address, int *listener, gl_error *err) {
    int on = 1, off = 0, family = address->socket.any.sa_family;
    *listener = socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (*listener >= 0 && setsockopt(*listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
        (family == AF_INET ||
         setsockopt(*listener, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off) == 0) &&
        bind(*listener, &address->socket.any, address->size) == 0 &&
        listen(*listener, SOMAXCONN) == 0 &&
        getsockname(*listener, &address->socket.any, &address->size) == 0) {
        address->port =
            ntohs(family == AF_INET ? address->socket.v4.sin_port : address->socket.v6.sin6_port);
        return GL_OK;
    }
    gl_fail(err, GL_UNAVAILABLE, "cannot listen on %s:%d: %s", address->host, address->port,
            strerror(errno));
    if (*listener >= 0)
        close(*listener);
    *listener = -1;
    return GL_UNAVAILABLE;
}
