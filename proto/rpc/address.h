/* address.h: HOST:PORT, as users write it. */
#ifndef GL_PROTO_RPC_ADDRESS_H
#define GL_PROTO_RPC_ADDRESS_H
#include <netinet/in.h>
#include <stdbool.h>

#include "base/status.h"

typedef struct {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } socket;
    socklen_t size;
    char host[80]; /* numeric, and in brackets for IPv6 */
    int port;
    bool loopback;
} gl_address;

/* Picks one of the host's addresses, IPv4 if it has any. */
gl_status gl_address_resolve(const char *text, gl_address *out, gl_error *err);
/* The HOST of an address that resolves, without brackets. The caller frees it. */
char *gl_address_name(const char *text);
/* Gives a socket that listens there and never blocks. Port 0 becomes the one that was picked. */
gl_status gl_address_listen(gl_address *address, int *listener, gl_error *err);

#endif
