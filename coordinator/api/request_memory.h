/* request_memory.h: what a request counts against a server's memory, beside its message. */
#ifndef GL_COORDINATOR_API_REQUEST_MEMORY_H
#define GL_COORDINATOR_API_REQUEST_MEMORY_H
#include "coordinator/api/request/check.h"

/* Before it is checked: the most that tokenising it and running it are likely to take. */
uint64_t gl_request_most_bytes(const gl_request_rules *rules, const gl_api_request *request);
/* What the engine holds for it until it ends. A recording's features have a limit of their own. */
uint64_t gl_request_bytes(const gl_request *request);

#endif
