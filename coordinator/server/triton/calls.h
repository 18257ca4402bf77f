/* calls.h: the methods ModelInfer and ModelStreamInfer. */
#ifndef GL_COORDINATOR_SERVER_TRITON_CALLS_H
#define GL_COORDINATOR_SERVER_TRITON_CALLS_H
#include "coordinator/server/service.h"

gl_status gl_triton_infer(gl_rpc_call *call, const gl_inference *inference, gl_error *err);
gl_status gl_triton_stream_infer(gl_rpc_call *call, const gl_inference *inference, gl_error *err);

#endif
