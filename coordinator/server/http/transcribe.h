/* transcribe.h: OpenAI's audio transcriptions. */
#ifndef GL_COORDINATOR_SERVER_HTTP_TRANSCRIBE_H
#define GL_COORDINATOR_SERVER_HTTP_TRANSCRIBE_H
#include "coordinator/server/http/request.h"

gl_http_handler gl_http_transcribe;

#endif
