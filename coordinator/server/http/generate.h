/* generate.h: completions, chat completions and responses, whole or streamed. */
#ifndef GL_COORDINATOR_SERVER_HTTP_GENERATE_H
#define GL_COORDINATOR_SERVER_HTTP_GENERATE_H
#include "coordinator/server/http/request.h"

gl_http_handler gl_http_generate;

#endif
