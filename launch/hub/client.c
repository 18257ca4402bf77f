#include "launch/hub/client.h"

#include <curl/curl.h>
#include <dlfcn.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/memory.h"
#include "launch/hub/settings.h"

/* libcurl brings some twenty libraries with it. It is loaded on demand, so that workers, clients
 * and starts from a whole cache do not pay for them. */
#define FUNCTIONS(X) X(init) X(setopt) X(perform) X(getinfo) X(header) X(strerror) X(cleanup)
#define DECLARE(name) __typeof__(curl_easy_##name) *(name);
static struct { FUNCTIONS(DECLARE) } easy;

static gl_status load_library(gl_error *err) {
    void *library = dlopen("libcurl.so.4", RTLD_NOW);
#define LOAD(name) &&(easy.name = (__typeof__(easy.name))dlsym(library, "curl_easy_" #name))
    if (library FUNCTIONS(LOAD))
        return GL_OK;
    return gl_fail(err, GL_FAILED_PRECONDITION, "downloads need libcurl 7.85 or later: %s",
                   dlerror());
}

typedef struct {
    const gl_hub_client *client;
    const gl_hub_request *request;
    uint64_t received;
    gl_status status;
    gl_error *err;
} transfer;

static long http_status(const gl_hub_client *client) {
    long code = 0;
    easy.getinfo(client->handle, CURLINFO_RESPONSE_CODE, &code);
    return code;
}

static const char *header_of(const gl_hub_client *client, const char *name) {
    struct curl_header *header;
    return easy.header(client->handle, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK
               ? header->value
               : "";
}

static size_t receive(const char *bytes, size_t size, size_t count, void *context) {
    transfer *now = context;
    const gl_hub_request *request = now->request;
    long code = http_status(now->client);
    if (code != 200 && code != 206)
        return 0;
    uint64_t offset = (code == 206 ? request->from : 0) + now->received;
    now->status = request->take(request->context, offset, (gl_text){bytes, size * count}, now->err);
    now->received += size * count;
    return now->status == GL_OK ? size * count : 0;
}

static gl_status open_client(gl_hub_client *client, gl_error *err) {
    GL_TRY(load_library(err));
    GL_TRY(gl_hub_token(&client->token, err));
    client->endpoint = gl_hub_endpoint();
    const char *password_end = strrchr(client->endpoint, '@');
    client->host = password_end ? password_end + 1 : client->endpoint;
    CURL *handle = client->handle = easy.init();
    bool is_plain = strncmp(client->endpoint, "http://", strlen("http://")) == 0;
    if (!handle ||
        easy.setopt(handle, CURLOPT_PROTOCOLS_STR, is_plain ? "http,https" : "https") != CURLE_OK)
        return gl_fail(err, GL_FAILED_PRECONDITION, "downloads need libcurl 7.85 or later");
    easy.setopt(handle, CURLOPT_DEFAULT_PROTOCOL, "https");
    easy.setopt(handle, CURLOPT_USERAGENT, "gramline/" GL_VERSION);
    easy.setopt(handle, CURLOPT_NOSIGNAL, 1L);
    easy.setopt(handle, CURLOPT_FOLLOWLOCATION, 1L);
    easy.setopt(handle, CURLOPT_MAXREDIRS, 10L);
    easy.setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
    easy.setopt(handle, CURLOPT_BUFFERSIZE, 512L << 10);
    easy.setopt(handle, CURLOPT_WRITEFUNCTION, receive);
    /* libcurl keeps this from a redirect that changes the host, the port or the protocol. */
    if (client->token) {
        easy.setopt(handle, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        easy.setopt(handle, CURLOPT_XOAUTH2_BEARER, client->token);
    }
    const char *authorities = getenv("SSL_CERT_FILE");
    if (authorities && *authorities)
        easy.setopt(handle, CURLOPT_CAINFO, authorities);
    return GL_OK;
}

/* The hub's own words are left out, since they might repeat the token. */
static gl_status explain_refusal(const gl_hub_client *client, long code, gl_error *err) {
    const char *advice = client->token ? "check that your token may read it"
                                       : "set HF_TOKEN to a token that may read it";
    if (strcmp(header_of(client, "X-Error-Code"), "GatedRepo") == 0)
        return gl_fail(err, GL_UNAUTHENTICATED, "it is gated; accept its terms at %s, and %s",
                       client->host, advice);
    if (code == 401 || code == 403 || code == 404)
        return gl_fail(err, GL_NOT_FOUND,
                       "%s does not have it (HTTP %ld); check the name, and if it is private, %s",
                       client->host, code, advice);
    return gl_fail(err, code == 429 || code >= 500 ? GL_UNAVAILABLE : GL_INTERNAL,
                   "%s answered HTTP %ld", client->host, code);
}

gl_status gl_hub_get(gl_hub_client *client, const gl_hub_request *request, gl_error *err) {
    if (!client->endpoint)
        GL_TRY(open_client(client, err));
    transfer now = {client, request, .err = err};
    char *url = gl_format("%s/%s", client->endpoint, request->path);
    char *range = gl_format("%" PRIu64 "-", request->from);
    easy.setopt(client->handle, CURLOPT_URL, url);
    easy.setopt(client->handle, CURLOPT_RANGE, request->from ? range : NULL);
    easy.setopt(client->handle, CURLOPT_CONNECTTIMEOUT, request->seconds);
    easy.setopt(client->handle, CURLOPT_LOW_SPEED_TIME, request->seconds);
    easy.setopt(client->handle, CURLOPT_WRITEDATA, &now);
    CURLcode result = easy.perform(client->handle);
    free(range);
    free(url);
    GL_TRY(now.status);
    long code = http_status(client);
    bool has_answered = result == CURLE_OK || result == CURLE_WRITE_ERROR;
    if (has_answered && code != 200 && code != 206)
        return explain_refusal(client, code, err);
    if (result != CURLE_OK)
        return gl_fail(err, GL_UNAVAILABLE, "the connection to %s failed: %s", client->host,
                       easy.strerror(result));
    return GL_OK;
}

/* Only the link's query is taken, so that it cannot lead the token to another host. */
char *gl_hub_next_query(const gl_hub_client *client) {
    const char *link = header_of(client, "Link"), *query = strchr(link, '?');
    if (!query || !strstr(query, "rel=\"next\""))
        return NULL;
    return gl_format("%.*s", (int)strcspn(query + 1, ">"), query + 1);
}

void gl_hub_client_clear(gl_hub_client *client) {
    if (client->handle)
        easy.cleanup(client->handle);
    free(client->endpoint);
    free(client->token);
    *client = (gl_hub_client){0};
}
