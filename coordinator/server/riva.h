/* riva.h: the service nvidia.riva.asr.RivaSpeechRecognition, without its streaming call. */
#ifndef GL_COORDINATOR_SERVER_RIVA_H
#define GL_COORDINATOR_SERVER_RIVA_H
#include "coordinator/server/service.h"

extern const gl_service gl_riva_service;

#endif
