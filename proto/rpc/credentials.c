#include "proto/rpc/credentials.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/memory.h"

/* A system's whole bundle of authorities has about 200 KiB. gRPC takes 8 KiB of headers. */
enum { MAX_FILE_BYTES = 4 << 20, MAX_TOKEN_BYTES = 4096 };

static const char SCHEME[] = "Bearer ";

/* The file may be a pipe, so its size is not known beforehand. */
static gl_status read_text(const char *path, const char *old, char **text, gl_error *err) {
    struct stat about;
    if (!path)
        return GL_OK;
    if (old && stat(path, &about) == 0 && (S_ISFIFO(about.st_mode) || S_ISCHR(about.st_mode))) {
        *text = gl_format("%s", old);
        return GL_OK;
    }
    FILE *file = fopen(path, "re");
    if (!file)
        return gl_fail(err, GL_NOT_FOUND, "cannot open %s: %s", path, strerror(errno));
    *text = gl_alloc(MAX_FILE_BYTES + 1, 1);
    size_t size = fread(*text, 1, MAX_FILE_BYTES, file);
    int fault = ferror(file) ? errno : 0;
    fclose(file);
    if (fault)
        return gl_fail(err, GL_INVALID_ARGUMENT, "cannot read %s: %s", path, strerror(fault));
    if (size == MAX_FILE_BYTES || strlen(*text) < size)
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s is not ASCII text of under %d MiB", path,
                       MAX_FILE_BYTES >> 20);
    return GL_OK;
}

/* Leaves one token a line and nothing else. No message may show any part of one. */
static gl_status tidy_tokens(const char *path, char *text, gl_error *err) {
    static const char BLANK[] = " \t\r\n", BYTE_ORDER_MARK[] = "\xEF\xBB\xBF";
    char *to = text, *from = text;
    if (strncmp(from, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        from += strlen(BYTE_ORDER_MARK);
    for (from += strspn(from, BLANK); *from;) {
        size_t length = 0;
        while (from[length] > ' ' && from[length] <= '~')
            length++;
        char after = from[length + strspn(from + length, " \t\r")];
        if (length > MAX_TOKEN_BYTES || (after && after != '\n'))
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "%s must have one token a line: up to %d printable ASCII characters, "
                           "with no spaces",
                           path, MAX_TOKEN_BYTES);
        char *next = from + length + strspn(from + length, BLANK);
        bool is_last = !*next;
        memmove(to, from, length);
        to += length;
        *to++ = '\n';
        if (is_last)
            break;
        from = next;
    }
    *to = '\0';
    return to > text ? GL_OK : gl_fail(err, GL_INVALID_ARGUMENT, "%s has no token", path);
}

static gl_status read_certificate(const char *path, const char *text, X509 **first, gl_error *err) {
    BIO *source = BIO_new_mem_buf(text, -1);
    *first = PEM_read_bio_X509(source, NULL, NULL, "");
    BIO_free(source);
    return *first ? GL_OK
                  : gl_fail(err, GL_INVALID_ARGUMENT, "%s has no certificate in PEM form", path);
}

static gl_status check_key(const gl_credential_files *files, const char *text, X509 *certificate,
                           gl_error *err) {
    BIO *source = BIO_new_mem_buf(text, -1);
    EVP_PKEY *key = PEM_read_bio_PrivateKey(source, NULL, NULL, ""); /* the empty passphrase */
    gl_status status = GL_OK;
    if (!key)
        status = gl_fail(err, GL_INVALID_ARGUMENT,
                         "%s has no private key in PEM form, or needs a passphrase", files->key);
    else if (X509_check_private_key(certificate, key) != 1)
        status = gl_fail(err, GL_INVALID_ARGUMENT, "%s is not the key of the certificate %s",
                         files->key, files->certificate);
    EVP_PKEY_free(key);
    BIO_free(source);
    return status;
}

static gl_status check_dates(const char *path, const X509 *certificate, gl_error *err) {
    if (X509_cmp_current_time(X509_get0_notAfter(certificate)) < 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "the certificate %s has expired", path);
    return GL_OK;
}

static gl_status check_pem(const gl_credential_files *files, const gl_credentials *texts,
                           gl_error *err) {
    X509 *authority = NULL, *own = NULL;
    gl_status status = GL_OK;
    if (texts->authority)
        status = read_certificate(files->authority, texts->authority, &authority, err);
    if (status == GL_OK && texts->certificate)
        status = read_certificate(files->certificate, texts->certificate, &own, err);
    if (status == GL_OK && own)
        status = check_dates(files->certificate, own, err);
    if (status == GL_OK && own)
        status = check_key(files, texts->key, own, err);
    X509_free(authority);
    X509_free(own);
    ERR_clear_error(); /* or gRPC would take them for its own */
    return status;
}

gl_status gl_credentials_load(const gl_credential_files *files, gl_credentials *out,
                              gl_error *err) {
    return gl_credentials_reload(files, &(gl_credentials){0}, out, err);
}

gl_status gl_credentials_reload(const gl_credential_files *files, const gl_credentials *old,
                                gl_credentials *out, gl_error *err) {
    *out = (gl_credentials){0};
    if (!files->certificate != !files->key)
        return gl_fail(err, GL_INVALID_ARGUMENT, "give both --tls-cert and --tls-key, or neither");
    GL_TRY(read_text(files->token, old->tokens, &out->tokens, err));
    if (out->tokens)
        GL_TRY(tidy_tokens(files->token, out->tokens, err));
    GL_TRY(read_text(files->certificate, old->certificate, &out->certificate, err));
    GL_TRY(read_text(files->key, old->key, &out->key, err));
    GL_TRY(read_text(files->authority, old->authority, &out->authority, err));
    return out->certificate || out->authority ? check_pem(files, out, err) : GL_OK;
}

void gl_credentials_free(gl_credentials *credentials) {
    free(credentials->tokens);
    free(credentials->certificate);
    free(credentials->key);
    free(credentials->authority);
}

void gl_credentials_accept(SSL *connection, bool is_http1) {
    /* Each of ALPN's names follows its length. */
    SSL_set_app_data(connection, is_http1 ? "\10http/1.1\10http/1.0" : "\2h2");
    SSL_set_accept_state(connection);
}

static int choose_protocol(SSL *connection, const unsigned char **chosen, unsigned char *size,
                           const unsigned char *offered, unsigned offered_size, void *context) {
    (void)context;
    const char *own = SSL_get_app_data(connection);
    int result = SSL_select_next_proto((unsigned char **)chosen, size, (const unsigned char *)own,
                                       (unsigned)strlen(own), offered, offered_size);
    return result == OPENSSL_NPN_NEGOTIATED ? SSL_TLSEXT_ERR_OK : SSL_TLSEXT_ERR_ALERT_FATAL;
}

static int use_own_certificate(SSL_CTX *tls, X509 *certificate) {
    return SSL_CTX_get0_certificate(tls) ? (int)SSL_CTX_add1_chain_cert(tls, certificate)
                                         : SSL_CTX_use_certificate(tls, certificate);
}

static int use_authority(SSL_CTX *tls, X509 *certificate) {
    return X509_STORE_add_cert(SSL_CTX_get_cert_store(tls), certificate) &&
           SSL_CTX_add_client_CA(tls, certificate);
}

/* Returns false unless every certificate in the text could be used. */
static bool use_each(SSL_CTX *tls, const char *text, int (*use)(SSL_CTX *, X509 *)) {
    BIO *source = BIO_new_mem_buf(text, -1);
    bool used = true;
    for (X509 *next; used && (next = PEM_read_bio_X509(source, NULL, NULL, "")); X509_free(next))
        used = use(tls, next) == 1;
    BIO_free(source);
    return used && ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
}

static bool use_key(SSL_CTX *tls, const char *text) {
    BIO *source = BIO_new_mem_buf(text, -1);
    EVP_PKEY *key = PEM_read_bio_PrivateKey(source, NULL, NULL, "");
    bool used = SSL_CTX_use_PrivateKey(tls, key) == 1;
    EVP_PKEY_free(key);
    BIO_free(source);
    return used;
}

gl_status gl_credentials_for_server(const gl_credential_files *files,
                                    const gl_credentials *credentials, SSL_CTX **tls,
                                    gl_error *err) {
    *tls = NULL;
    if (!credentials->certificate)
        return GL_OK;
    SSL_CTX *made = SSL_CTX_new(TLS_server_method());
    const char *bad = NULL;
    if (!made || !use_each(made, credentials->certificate, use_own_certificate))
        bad = files->certificate;
    else if (!use_key(made, credentials->key))
        bad = files->key;
    else if (credentials->authority && !use_each(made, credentials->authority, use_authority))
        bad = files->authority;
    const char *cause = ERR_reason_error_string(ERR_peek_last_error());
    ERR_clear_error();
    if (bad) {
        SSL_CTX_free(made);
        return gl_fail(err, GL_INVALID_ARGUMENT, "cannot use %s: %s", bad,
                       cause ? cause : "it is damaged");
    }
    /* HTTP/2 demands this version, these ciphers, and that it is chosen by ALPN. */
    SSL_CTX_set_min_proto_version(made, TLS1_2_VERSION);
    SSL_CTX_set_cipher_list(made, "ECDHE+AESGCM:ECDHE+CHACHA20");
    SSL_CTX_set_alpn_select_cb(made, choose_protocol, NULL);
    /* No session is resumed, so that every connection shows its certificate anew. */
    SSL_CTX_set_options(made, SSL_OP_NO_RENEGOTIATION | SSL_OP_NO_TICKET);
    SSL_CTX_set_session_cache_mode(made, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_num_tickets(made, 0);
    SSL_CTX_set_mode(made, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                               SSL_MODE_RELEASE_BUFFERS | SSL_MODE_NO_AUTO_CHAIN);
    /* A client with no certificate may connect, since health is open to all. One that is shown
     * must be good, or the handshake fails. */
    SSL_CTX_set_verify(made, credentials->authority ? SSL_VERIFY_PEER : SSL_VERIFY_NONE, NULL);
    *tls = made;
    return GL_OK;
}

grpc_channel_credentials *gl_credentials_for_channel(const gl_credentials *credentials, bool tls) {
    if (!tls)
        return grpc_insecure_credentials_create();
    grpc_ssl_pem_key_cert_pair own = {credentials->key, credentials->certificate};
    return grpc_ssl_credentials_create_ex(credentials->authority, credentials->key ? &own : NULL,
                                          NULL, NULL);
}

char *gl_credentials_header(const gl_credentials *credentials) {
    const char *tokens = credentials->tokens;
    return tokens ? gl_format("%s%.*s", SCHEME, (int)strcspn(tokens, "\n"), tokens) : NULL;
}

/* Digests are compared, so that the time taken tells nothing of a token, not even its length. */
static bool is_among(const char *tokens, const uint8_t *shown, size_t size, uint8_t *theirs) {
    uint8_t ours[SHA256_DIGEST_LENGTH];
    bool found = false;
    if (!SHA256(shown, size, theirs))
        return false;
    for (size_t length; *tokens; tokens += length + 1) {
        length = strcspn(tokens, "\n");
        found |= SHA256((const uint8_t *)tokens, length, ours) &&
                 CRYPTO_memcmp(theirs, ours, sizeof ours) == 0;
    }
    return found;
}

static gl_status check_token(const char *tokens, const grpc_metadata_array *headers,
                             uint8_t *digest, gl_error *err) {
    for (size_t i = 0, skip = strlen(SCHEME); i < headers->count; i++) {
        const grpc_metadata *header = &headers->metadata[i];
        const uint8_t *value = GRPC_SLICE_START_PTR(header->value);
        size_t size = GRPC_SLICE_LENGTH(header->value);
        if (grpc_slice_str_cmp(header->key, "authorization") != 0 || size < skip ||
            strncasecmp((const char *)value, SCHEME, skip) != 0)
            continue;
        return is_among(tokens, value + skip, size - skip, digest)
                   ? GL_OK
                   : gl_fail(err, GL_UNAUTHENTICATED, "the token is not one of the server's");
    }
    return gl_fail(err, GL_UNAUTHENTICATED,
                   "the server needs a token: give --token-file, or the header "
                   "\"authorization: Bearer TOKEN\"");
}

bool gl_credentials_trust(SSL_CTX *tls, SSL *connection, gl_shown_credentials *shown) {
    X509 *certificate = SSL_get0_peer_certificate(connection);
    X509_STORE_CTX *check = X509_STORE_CTX_new();
    bool trusted = certificate && check &&
                   X509_STORE_CTX_init(check, SSL_CTX_get_cert_store(tls), certificate,
                                       SSL_get_peer_cert_chain(connection)) &&
                   X509_STORE_CTX_set_default(check, "ssl_client") &&
                   X509_verify_cert(check) == 1 &&
                   X509_digest(certificate, EVP_sha256(), shown->certificate, NULL);
    X509_STORE_CTX_free(check);
    ERR_clear_error();
    return trusted;
}

gl_status gl_credentials_check(const gl_credentials *credentials, bool has_certificate,
                               const grpc_metadata_array *headers, gl_shown_credentials *shown,
                               gl_error *err) {
    if (credentials->authority && !has_certificate)
        return gl_fail(err, GL_UNAUTHENTICATED,
                       "the server needs a client certificate: give --tls-cert and --tls-key");
    return credentials->tokens ? check_token(credentials->tokens, headers, shown->token, err)
                               : GL_OK;
}
