#include "coordinator/server/http/routes.h"

#include <stdlib.h>

#include "coordinator/api/json_text.h"
#include "coordinator/server/http/generate.h"
#include "coordinator/server/http/tokenize.h"
#include "coordinator/server/http/transcribe.h"
#include "coordinator/server/prometheus.h"

#define MODEL_FOLDER "/v1/models/"

static void put_model(gl_http_request *request, const char *name, bool is_adapter) {
    gl_text_buffer *out = &request->reply;
    gl_put(out, "{\"id\": ");
    gl_put_string(out, gl_text_of_string(name));
    gl_put_format(out,
                  ", \"object\": \"model\", \"created\": %lld, \"owned_by\": \"gramline\", "
                  "\"max_model_len\": %u, \"root\": ",
                  (long long)request->site->started, gl_http_max_context(request));
    gl_put_string(out, gl_text_of_string(is_adapter ? name : request->site->served->name));
    gl_put(out, ", \"parent\": ");
    if (is_adapter)
        gl_put_string(out, gl_text_of_string(request->site->options.names[0]));
    gl_put(out, is_adapter ? "}" : "null}");
}

static gl_status list_models(gl_http_request *request, gl_error *err) {
    (void)err;
    const gl_http_site *site = request->site;
    size_t names = site->options.name_count;
    gl_put(&request->reply, "{\"object\": \"list\", \"data\": [");
    for (size_t i = 0; i < names + site->served->n_adapters; i++) {
        gl_put_separator(&request->reply, i);
        put_model(request, i < names ? site->options.names[i] : site->served->adapters[i - names],
                  i >= names);
    }
    gl_put(&request->reply, "]}");
    return GL_OK;
}

static gl_status show_model(gl_http_request *request, gl_error *err) {
    gl_text name = gl_text_of_string(request->path + strlen(MODEL_FOLDER));
    if (name.size == 0)
        return list_models(request, err);
    gl_openai_model model;
    GL_TRY(gl_http_find_model(request, name, &model, err));
    put_model(request, model.name, model.adapter != NULL);
    return GL_OK;
}

static gl_status show_life(gl_http_request *request, gl_error *err) {
    (void)err;
    request->type = GL_HTTP_TEXT;
    return GL_OK;
}

static gl_status show_health(gl_http_request *request, gl_error *err) {
    request->type = GL_HTTP_TEXT;
    return gl_server_health(request->site->server, err);
}

static gl_status show_version(gl_http_request *request, gl_error *err) {
    (void)err;
    gl_put(&request->reply, "{\"version\": \"" GL_VERSION "\"}");
    return GL_OK;
}

static gl_status show_metrics(gl_http_request *request, gl_error *err) {
    bool ready = gl_server_health(request->site->server, err) == GL_OK;
    char *page = gl_metrics_page(request->site->options.names[0], ready, request->inference.engine);
    gl_put(&request->reply, page);
    free(page);
    request->type = GL_PROMETHEUS_TEXT;
    return GL_OK;
}

static const gl_http_route ROUTES[] = {
    {"/v1/chat/completions", GL_HTTP_POST_JSON, GL_HTTP_WORK, gl_http_generate},
    {"/v1/completions", GL_HTTP_POST_JSON, GL_HTTP_WORK, gl_http_generate},
    {"/v1/responses", GL_HTTP_POST_JSON, GL_HTTP_WORK, gl_http_generate},
    {"/v1/audio/transcriptions", GL_HTTP_POST_FORM, GL_HTTP_WORK, gl_http_transcribe},
    {"/v1/models", GL_HTTP_GET, GL_HTTP_LOOKUP, list_models},
    {MODEL_FOLDER, GL_HTTP_GET, GL_HTTP_LOOKUP, show_model},
    {"/tokenize", GL_HTTP_POST_JSON, GL_HTTP_LOOKUP, gl_http_tokenize},
    {"/detokenize", GL_HTTP_POST_JSON, GL_HTTP_LOOKUP, gl_http_detokenize},
    {"/metrics", GL_HTTP_GET, GL_HTTP_LOOKUP, show_metrics},
    {"/version", GL_HTTP_GET, GL_HTTP_LOOKUP, show_version},
    {"/health", GL_HTTP_GET, GL_HTTP_PROBE, show_health},
    {"/ping", GL_HTTP_GET, GL_HTTP_PROBE, show_health},
    {"/live", GL_HTTP_GET, GL_HTTP_PROBE, show_life},
};

const gl_http_route *gl_http_find_route(const char *path) {
    for (const gl_http_route *route = ROUTES; route < ROUTES + GL_COUNT(ROUTES); route++) {
        size_t size = strlen(route->path);
        if (strncmp(path, route->path, size) == 0 && (!path[size] || path[size - 1] == '/'))
            return route;
    }
    return NULL;
}
