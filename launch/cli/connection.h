/* connection.h: the flags by which a command reaches a server, and by which a server listens. */
#ifndef GL_LAUNCH_CLI_CONNECTION_H
#define GL_LAUNCH_CLI_CONNECTION_H
#include "coordinator/server/server.h"
#include "launch/cli/options.h"
#include "proto/rpc/client.h"

// clang-format off
/* The rows of an option table that fill a gl_rpc_connection, which starts zeroed. */
#define GL_CONNECTION_OPTIONS(to)                                                                  \
    {"--server", "HOST:PORT", "the server (default: " GL_DEFAULT_ADDRESS ")",                      \
     .text = &(to).address},                                                                       \
    GL_CREDENTIAL_OPTIONS(to)
#define GL_CREDENTIAL_OPTIONS(to)                                                                  \
    {"--token-file", "FILE", "send the token in this file", .text = &(to).files.token},            \
    {"--tls", NULL, "use TLS, which each of the next four implies", .flag = &(to).tls},            \
    {"--tls-ca", "FILE", "who signed the server's certificate (default: the system's list)",       \
     .text = &(to).files.authority},                                                               \
    {"--tls-name", "NAME", "the name in that certificate (default: the HOST of --server)",         \
     .text = &(to).name},                                                                          \
    {"--tls-cert", "FILE", "a client certificate, in PEM", .text = &(to).files.certificate},       \
    {"--tls-key", "FILE", "its private key", .text = &(to).files.key}

/* Those that fill a gl_server_options. */
#define GL_LISTEN_OPTIONS(server)                                                                  \
    {"--listen", "HOST:PORT", "port 0 picks one (default: " GL_DEFAULT_ADDRESS ")",                \
     .text = &(server).rpc.address},                                                               \
    {"--token-file", "FILE", "admit only calls that bear one of these tokens, one a line",         \
     .text = &(server).rpc.files.token},                                                           \
    {"--tls-cert", "FILE", "serve TLS with this certificate, in PEM",                              \
     .text = &(server).rpc.files.certificate},                                                     \
    {"--tls-key", "FILE", "its private key", .text = &(server).rpc.files.key},                     \
    {"--tls-client-ca", "FILE", "admit only clients with a certificate that this one signed",      \
     .text = &(server).rpc.files.authority},                                                       \
    {"--insecure", NULL, "allow addresses beyond loopback, with no authentication",                \
     .flag = &(server).rpc.insecure},                                                              \
    {"--max-message", "SIZE", "the largest message from a client (default: 1536M)",                \
     .size = &(server).rpc.max_message},                                                           \
    {"--max-queue", "N", "requests waiting or running (default: 65536)", .least = 1,               \
     .number = &(server).max_queue},                                                               \
    {"--queue-memory", "SIZE", "for all that calls hold (default: a quarter of what is free)",     \
     .size = &(server).rpc.memory}
// clang-format on

#endif
