/* triton.h: the service inference.GRPCInferenceService, as Triton's vLLM back end offers it. */
#ifndef GL_TRITON_H
#define GL_TRITON_H
#include "coordinator/server/service.h"

extern const gl_service gl_triton_service;

#endif
