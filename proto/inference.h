/* inference.h: short names for the methods and messages of inference.proto. */
#ifndef GL_PROTO_INFERENCE_H
#define GL_PROTO_INFERENCE_H
#include "proto/inference.pb-c.h"
#include "proto/rpc/rpc.h"

#define GL_INFERENCE_SERVICE "gramline.v1.Inference"
#define GL_GENERATE "/" GL_INFERENCE_SERVICE "/Generate"
#define GL_GET_STATUS "/" GL_INFERENCE_SERVICE "/GetStatus"
#define GL_GET_MODEL_INFO "/" GL_INFERENCE_SERVICE "/GetModelInfo"

typedef Gramline__V1__GenerateRequest gl_api_batch;
typedef Gramline__V1__Request gl_api_request;
typedef Gramline__V1__Request__LogitBiasEntry gl_api_bias;
typedef Gramline__V1__Message gl_api_message;
typedef Gramline__V1__ToolCall gl_api_tool_call;
typedef Gramline__V1__FunctionCall gl_api_function_call;
typedef Gramline__V1__GenerateResponse gl_api_response;
typedef Gramline__V1__Update gl_api_update;

#endif
