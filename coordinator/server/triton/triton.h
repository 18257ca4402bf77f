/* triton.h: the service inference.GRPCInferenceService, as Triton's vLLM back end offers it. */
#ifndef GL_COORDINATOR_SERVER_TRITON_TRITON_H
#define GL_COORDINATOR_SERVER_TRITON_TRITON_H
#include "coordinator/server/service.h"

extern const gl_service gl_triton_service;

#endif
