/* inference.h: the service gramline.v1.Inference. */
#ifndef GL_COORDINATOR_SERVER_INFERENCE_H
#define GL_COORDINATOR_SERVER_INFERENCE_H
#include "coordinator/server/service.h"

extern const gl_service gl_inference_service;

#endif
