#include "proto/rpc/core.h"

#include <grpc/byte_buffer_reader.h>
#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <zlib.h>

#include "base/log.h"
#include "base/memory.h"

enum { MALLOC_OVERHEAD = 16, LARGE_MESSAGE_BYTES = 4 << 20 };

static void start_library(void) {
    /* Every failure also comes back as a status, which we report in plainer words. */
    setenv("GRPC_VERBOSITY", "NONE", 0);
    grpc_init();
}

void gl_rpc_init(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_library);
}

gpr_timespec gl_rpc_deadline(double seconds) {
    if (seconds == 0)
        return gpr_inf_future(GPR_CLOCK_MONOTONIC);
    return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                        gpr_time_from_millis((int64_t)(seconds * 1000), GPR_TIMESPAN));
}

void gl_rpc_start_batch(grpc_call *call, const grpc_op *ops, size_t count, void *tag) {
    /* Only misuse fails here. What the peer does shows in the batch's completion. */
    grpc_call_error error = grpc_call_start_batch(call, ops, count, tag, NULL);
    if (error != GRPC_CALL_OK) {
        gl_log("gRPC refused a batch: %s", grpc_call_error_to_string(error));
        abort();
    }
}

grpc_byte_buffer *gl_rpc_pack(const ProtobufCMessage *message) {
    grpc_slice slice = grpc_slice_malloc(protobuf_c_message_get_packed_size(message));
    protobuf_c_message_pack(message, GRPC_SLICE_START_PTR(slice));
    grpc_byte_buffer *buffer = grpc_raw_byte_buffer_create(&slice, 1);
    grpc_slice_unref(slice);
    return buffer;
}

/* What protobuf-c has allocated for one message, and the limits on that. */
typedef struct {
    size_t taken, most;
    gl_rpc_may_take *may_take;
    void *context;
} budget;

static void *allocate_within(void *context, size_t size) {
    budget *b = context;
    if (size > b->most - b->taken)
        return NULL;
    b->taken = GL_MIN(b->taken + size + MALLOC_OVERHEAD, b->most);
    return !b->may_take || b->may_take(b->context, GL_RPC_UNPACKING, b->taken) ? malloc(size)
                                                                               : NULL;
}

static void release(void *context, void *memory) {
    (void)context;
    free(memory);
}

/* gRPC would inflate a message with no limit. Replaces *slice, and returns whether that worked. */
static bool inflate_within(grpc_slice *slice, gl_rpc_may_take *may_take, void *context) {
    enum { GZIP_OR_ZLIB = MAX_WBITS + 32 };
    z_stream z = {.next_in = GRPC_SLICE_START_PTR(*slice), .avail_in = GRPC_SLICE_LENGTH(*slice)};
    uint8_t *bytes = NULL;
    int result = inflateInit2(&z, GZIP_OR_ZLIB);
    while (result == Z_OK) {
        z.avail_out = GL_MAX(z.total_out / 16, 4096);
        bytes = gl_resize(bytes, z.total_out + z.avail_out, 1);
        z.next_out = bytes + z.total_out;
        result = inflate(&z, Z_NO_FLUSH);
        if (z.total_out > INT32_MAX ||
            (may_take && !may_take(context, GL_RPC_INFLATING, z.total_out)))
            result = Z_MEM_ERROR;
    }
    grpc_slice_unref(*slice);
    *slice = grpc_slice_new(bytes, z.total_out, free);
    inflateEnd(&z);
    return result == Z_STREAM_END;
}

void *gl_rpc_unpack(grpc_byte_buffer *buffer, const ProtobufCMessageDescriptor *type,
                    gl_rpc_may_take *may_take, void *context) {
    bool compressed = buffer->data.raw.compression != GRPC_COMPRESS_NONE;
    grpc_byte_buffer_reader reader;
    grpc_byte_buffer_reader_init(&reader, buffer);
    grpc_slice slice = grpc_byte_buffer_reader_readall(&reader);
    grpc_byte_buffer_reader_destroy(&reader);
    grpc_byte_buffer_destroy(buffer);
    if (GRPC_SLICE_LENGTH(slice) >= LARGE_MESSAGE_BYTES)
        malloc_trim(0); /* or the pieces that it came in would stay, as a third copy */
    ProtobufCMessage *message = NULL;
    if (!compressed || inflate_within(&slice, may_take, context)) {
        /* Two bytes on the wire can become an empty request of two hundred. */
        budget allowed = {0, GRPC_SLICE_LENGTH(slice) + GL_RPC_MAX_GROWTH_BYTES, may_take, context};
        ProtobufCAllocator allocator = {allocate_within, release, &allowed};
        message = protobuf_c_message_unpack(type, &allocator, GRPC_SLICE_LENGTH(slice),
                                            GRPC_SLICE_START_PTR(slice));
    }
    grpc_slice_unref(slice);
    return message;
}

void gl_rpc_trim_memory(gl_quota *memory) {
    uint64_t given = memory->given;
    if (given >= GL_MIN(GL_MAX(memory->most / 16, 1 << 20), 64 << 20) &&
        atomic_compare_exchange_strong(&memory->given, &given, 0))
        malloc_trim(0);
}
