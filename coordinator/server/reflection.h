/* reflection.h: gRPC's reflection service, which lets a client work without the .proto files. */
#ifndef GL_COORDINATOR_SERVER_REFLECTION_H
#define GL_COORDINATOR_SERVER_REFLECTION_H
#include "coordinator/server/service.h"

/* v1 and v1alpha are the same on the wire. */
extern const gl_service gl_reflection_service, gl_alpha_reflection_service;

#endif
