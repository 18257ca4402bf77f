/* loopback.c: preloaded into the mpirun of a job on one host, it turns a bind to every interface
 * into a bind to loopback. Open MPI has no setting for that, and cannot run without its port. */
#include <netinet/in.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved
int bind(int socket, __CONST_SOCKADDR_ARG wanted, socklen_t length) {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } address = {0};
    if (!wanted.__sockaddr__ || length > sizeof address)
        return (int)syscall(SYS_bind, socket, wanted.__sockaddr__, length);
    memcpy(&address, wanted.__sockaddr__, length);
    if (address.any.sa_family == AF_INET && address.v4.sin_addr.s_addr == htonl(INADDR_ANY))
        address.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    if (address.any.sa_family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&address.v6.sin6_addr))
        address.v6.sin6_addr = in6addr_loopback;
    return (int)syscall(SYS_bind, socket, &address, length);
}
