/* tokenize.h: vLLM's /tokenize and /detokenize. */
#ifndef GL_COORDINATOR_SERVER_HTTP_TOKENIZE_H
#define GL_COORDINATOR_SERVER_HTTP_TOKENIZE_H
#include "coordinator/server/http/request.h"

gl_http_handler gl_http_tokenize, gl_http_detokenize;

#endif
