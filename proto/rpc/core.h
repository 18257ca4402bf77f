/* core.h: the parts of the binding that its client and its server share. */
#ifndef GL_PROTO_RPC_CORE_H
#define GL_PROTO_RPC_CORE_H
#include <grpc/grpc.h>
#include <grpc/grpc_security.h>
#if __has_include(<grpc/credentials.h>) /* where current releases declare credentials */
#include <grpc/credentials.h>
#endif
#include <stdbool.h>

#include "base/quota.h"
#include "proto/rpc/rpc.h"

/* Each end pings a silent peer this often, and gives it up when a ping goes this long unanswered.
 */
#define GL_RPC_KEEPALIVE_ARGS                                                                      \
    GL_RPC_ARG(GRPC_ARG_KEEPALIVE_TIME_MS, 30000),                                                 \
        GL_RPC_ARG(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 60000),                                          \
        GL_RPC_ARG(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0)
#define GL_RPC_ARG(name, number)                                                                   \
    { .type = GRPC_ARG_INTEGER, .key = (name), .value.integer = (number) }

/* Starts gRPC for the rest of the process's life. */
void gl_rpc_init(void);
/* The time `seconds` from now, or never for 0. */
gpr_timespec gl_rpc_deadline(double seconds);
void gl_rpc_start_batch(grpc_call *call, const grpc_op *ops, size_t count, void *tag);

grpc_byte_buffer *gl_rpc_pack(const ProtobufCMessage *message);
/* A message is inflated if it came compressed, and then unpacked. */
typedef enum { GL_RPC_INFLATING, GL_RPC_UNPACKING } gl_rpc_growth;
/* Says whether a message may grow to `bytes` in that step. It is asked at each allocation. */
typedef bool gl_rpc_may_take(void *context, gl_rpc_growth step, size_t bytes);
/* Destroys `buffer`. Returns NULL if it does not hold a `type`, grows past the limit, or is refused
 * by `may_take`, which may be NULL. */
void *gl_rpc_unpack(grpc_byte_buffer *buffer, const ProtobufCMessageDescriptor *type,
                    gl_rpc_may_take *may_take, void *context);
/* Returns free memory to the system, if much of `memory` has been given back since the last time.
 */
void gl_rpc_trim_memory(gl_quota *memory);

#endif
