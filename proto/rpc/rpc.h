/* rpc.h: what both ends of the binding to gRPC core agree on. */
#ifndef GL_PROTO_RPC_RPC_H
#define GL_PROTO_RPC_RPC_H
#include <protobuf-c/protobuf-c.h>
#include <stdlib.h>

#include "base/memory.h"

#define GL_DEFAULT_ADDRESS "127.0.0.1:50051"
/* Starts the message of a RESOURCE_EXHAUSTED that will pass, so that the call is worth retrying. */
#define GL_BUSY "the server is busy"

enum {
    /* The largest reply that our client takes. It keeps its batches of text under this too. */
    GL_RPC_MAX_MESSAGE_BYTES = 64 << 20,
    /* The default of --max-message. An hour of 48 kHz stereo in float32 takes 1,319 MiB. */
    GL_RPC_MAX_REQUEST_BYTES = 1536 << 20,
    /* What unpacking may add to a message's size. */
    GL_RPC_MAX_GROWTH_BYTES = 512 << 20,
};

/* What one end shows the other, and checks it by. Each is a path, or NULL. */
typedef struct {
    const char *token;
    const char *certificate, *key; /* this end's, in PEM */
    const char *authority;         /* PEM certificates, of which one signed the other end's */
} gl_credential_files;

/* Frees a message that was read from a call. Accepts NULL. */
static inline void gl_message_free(void *message) {
    protobuf_c_message_free_unpacked(message, NULL);
}

/* Makes a deep copy, for gl_message_free. */
static inline void *gl_message_copy(const ProtobufCMessage *message) {
    uint8_t *packed = gl_alloc(protobuf_c_message_get_packed_size(message), 1);
    size_t size = protobuf_c_message_pack(message, packed);
    void *copy = protobuf_c_message_unpack(message->descriptor, NULL, size, packed);
    free(packed);
    return copy;
}

#endif
