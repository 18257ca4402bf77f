/* profiler.h: the service gramline.v1.Profiler, which profiler.proto describes. */
#ifndef GL_COORDINATOR_SERVER_PROFILER_H
#define GL_COORDINATOR_SERVER_PROFILER_H
#include "coordinator/server/service.h"

extern const gl_service gl_profiler_service;

#endif
