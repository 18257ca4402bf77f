/* credentials.h: tokens, certificates and keys: read from files, and checked against calls. */
#ifndef GL_PROTO_RPC_CREDENTIALS_H
#define GL_PROTO_RPC_CREDENTIALS_H
#include <openssl/ssl.h>
#include <stdbool.h>

#include "base/status.h"
#include "proto/rpc/core.h"

/* The files' contents, with NULL for each that was not given. */
typedef struct {
    char *tokens; /* each ends with a newline */
    char *certificate, *key, *authority;
} gl_credentials;

/* Reads and checks the files. It says what is wrong with one, which gRPC would not. Free *out even
 * after a failure. */
gl_status gl_credentials_load(const gl_credential_files *files, gl_credentials *out, gl_error *err);
/* Loads them again. Where a file is a pipe, which can be read only once, it keeps what `old` has.
 */
gl_status gl_credentials_reload(const gl_credential_files *files, const gl_credentials *old,
                                gl_credentials *out, gl_error *err);
void gl_credentials_free(gl_credentials *credentials);

/* The caller releases what each of these makes. *tls is NULL if there is no certificate. */
gl_status gl_credentials_for_server(const gl_credential_files *files,
                                    const gl_credentials *credentials, SSL_CTX **tls,
                                    gl_error *err);
grpc_channel_credentials *gl_credentials_for_channel(const gl_credentials *credentials, bool tls);
/* The value of the header "authorization", with the first token; or NULL. The caller frees it. */
char *gl_credentials_header(const gl_credentials *credentials);

/* Readies a connection for its client's handshake, which may choose only that version of HTTP. */
void gl_credentials_accept(SSL *connection, bool is_http1);

/* Digests of what a client showed. They are zero for what the server does not ask for. */
typedef struct {
    uint8_t token[SHA256_DIGEST_LENGTH], certificate[SHA256_DIGEST_LENGTH];
} gl_shown_credentials;

/* Whether the client of a connection has a certificate that `tls` trusts today. */
bool gl_credentials_trust(SSL_CTX *tls, SSL *connection, gl_shown_credentials *shown);
/* Whether a call has all that a server with these credentials asks for. */
gl_status gl_credentials_check(const gl_credentials *credentials, bool has_certificate,
                               const grpc_metadata_array *headers, gl_shown_credentials *shown,
                               gl_error *err);

#endif
