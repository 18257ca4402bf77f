/* A browser sends Origin with every POST, preflighted or not, and with every GET whose answer a
 * page from elsewhere could read. So that header alone guards all that starts work.
 *
 * It sends none with a GET to the page's own origin, and by DNS rebinding any page can make its own
 * name lead here. Host then has that name. Proxies and clusters use names too, so only browsers are
 * held to hosts that cannot be rebound: addresses, localhost, and those of allowed origins. */
#include "coordinator/server/http/origin.h"

#include <arpa/inet.h>
#include <microhttpd.h>
#include <stdio.h>
#include <strings.h>

static const char *host_of(const char *origin) {
    const char *separator = strstr(origin, "://");
    return separator && separator > origin ? separator + strlen("://") : "";
}

static bool is_origin(const char *text) {
    for (const char *c = text; *c; c++)
        if (*c <= ' ' || *c > '~' || strchr("\",*", *c))
            return false;
    return *host_of(text) && !strchr(host_of(text), '/');
}

gl_status gl_http_check_origin_list(const gl_http_options *options, gl_error *err) {
    for (size_t i = 0; i < options->origin_count; i++)
        if (strcmp(options->origins[i], "*") != 0 && !is_origin(options->origins[i]))
            return gl_fail(
                err, GL_INVALID_ARGUMENT,
                "--allowed-origins is %s, but must be * or one origin with no path, such "
                "as http://localhost:3000; repeat the option for more",
                options->origins[i]);
    return GL_OK;
}

static const char *find_entry(const gl_http_options *options, const char *text, bool is_host) {
    for (size_t i = 0; i < options->origin_count; i++) {
        const char *entry = options->origins[i];
        if (strcmp(entry, "*") == 0 || strcasecmp(is_host ? host_of(entry) : entry, text) == 0)
            return entry;
    }
    return NULL;
}

const char *gl_http_allowed_origin(const gl_http_request *request) {
    const char *origin = gl_http_header(request, MHD_HTTP_HEADER_ORIGIN);
    return origin ? find_entry(&request->site->options, origin, false) : NULL;
}

gl_status gl_http_check_origin(gl_http_request *request, gl_error *err) {
    const char *origin = gl_http_header(request, MHD_HTTP_HEADER_ORIGIN);
    if (!origin || gl_http_allowed_origin(request))
        return GL_OK;
    request->status = MHD_HTTP_FORBIDDEN;
    return gl_fail(err, GL_FAILED_PRECONDITION,
                   "the origin \"%.200s\" is not among the server's --allowed-origins", origin);
}

static bool cannot_be_rebound(const char *host) {
    char name[64];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(host, ":"), host);
    return name[0] == '[' || strcasecmp(name, "localhost") == 0 ||
           inet_pton(AF_INET, name, &(struct in_addr){0}) == 1;
}

/* Browsers send Sec-Fetch-Site only over TLS or to localhost. PowerShell calls itself Mozilla. */
gl_status gl_http_check_browser(gl_http_request *request, bool is_post, gl_error *err) {
    const char *site = gl_http_header(request, "Sec-Fetch-Site");
    const char *agent = gl_http_header(request, MHD_HTTP_HEADER_USER_AGENT);
    const char *host = gl_http_header(request, MHD_HTTP_HEADER_HOST);
    bool is_named_a_browser = agent && strncmp(agent, "Mozilla/", strlen("Mozilla/")) == 0 &&
                              !strstr(agent, "PowerShell");
    if (gl_http_header(request, MHD_HTTP_HEADER_ORIGIN) || !host ||
        !(site || (is_named_a_browser && !is_post)))
        return GL_OK;
    bool is_from_elsewhere = site && strcmp(site, "none") != 0 && strcmp(site, "same-origin") != 0;
    if (!is_from_elsewhere &&
        (cannot_be_rebound(host) || find_entry(&request->site->options, host, true)))
        return GL_OK;
    request->status = MHD_HTTP_FORBIDDEN;
    return gl_fail(
        err, GL_FAILED_PRECONDITION, "%s",
        is_from_elsewhere
            ? "a web page must send an Origin that is among the server's --allowed-origins"
            : "a browser must name the server by its address, as localhost, or as the host of one "
              "of its --allowed-origins");
}
