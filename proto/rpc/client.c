#include "proto/rpc/client.h"

#include <grpc/support/alloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "base/memory.h"
#include "proto/rpc/address.h"
#include "proto/rpc/credentials.h"

static const double UNARY_TIMEOUT = 20;

struct gl_rpc_client {
    grpc_channel *channel;
    char *address;
    bool tls;
    char *authorization;  /* may be NULL */
    pthread_mutex_t lock; /* for `streams` */
    LIST_HEAD(, gl_rpc_stream) streams;
};

struct gl_rpc_stream {
    gl_rpc_client *client;
    LIST_ENTRY(gl_rpc_stream) siblings;
    grpc_completion_queue *queue;
    grpc_call *call;
    grpc_metadata_array headers;
    bool drained;
};

static grpc_channel *create_channel(const gl_address *server, const gl_credentials *credentials,
                                    bool tls, const char *name) {
    grpc_arg args[] = {
        GL_RPC_KEEPALIVE_ARGS,
        GL_RPC_ARG(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, GL_RPC_MAX_MESSAGE_BYTES),
        /* http_proxy is set for the way out of a cluster, and its servers are inside. */
        GL_RPC_ARG(GRPC_ARG_ENABLE_HTTP_PROXY, 0),
        /* By default a server that has come back goes unnoticed for up to two minutes. */
        GL_RPC_ARG(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100),
        GL_RPC_ARG(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000),
        /* A draining server turns calls away unseen, and gRPC sends again those that it has kept.
         */
        GL_RPC_ARG(GRPC_ARG_PER_RPC_RETRY_BUFFER_SIZE, GL_RPC_MAX_MESSAGE_BYTES),
        /* The target is numeric, so gRPC must be told what the certificate is to say. */
        {GRPC_ARG_STRING, GRPC_SSL_TARGET_NAME_OVERRIDE_ARG, {.string = (char *)name}},
    };
    char *target = gl_format("%s:%s:%d", server->socket.any.sa_family == AF_INET ? "ipv4" : "ipv6",
                             server->host, server->port);
    grpc_channel_credentials *security = gl_credentials_for_channel(credentials, tls);
    grpc_channel *channel =
        grpc_channel_create(target, security, &(grpc_channel_args){GL_COUNT(args) - !tls, args});
    grpc_channel_credentials_release(security);
    free(target);
    return channel;
}

gl_status gl_rpc_client_connect(const gl_rpc_connection *to, gl_rpc_client **out, gl_error *err) {
    *out = NULL;
    const char *address = to->address ? to->address : GL_DEFAULT_ADDRESS;
    gl_address server;
    GL_TRY(gl_address_resolve(address, &server, err));
    gl_credentials credentials;
    gl_status status = gl_credentials_load(&to->files, &credentials, err);
    if (status == GL_OK) {
        gl_rpc_init();
        bool tls = to->tls || to->name || credentials.certificate || credentials.authority;
        char *host = gl_address_name(address);
        gl_rpc_client *client = *out = gl_alloc(1, sizeof *client);
        client->channel = create_channel(&server, &credentials, tls, to->name ? to->name : host);
        client->address = gl_format("%s", address);
        client->tls = tls;
        client->authorization = gl_credentials_header(&credentials);
        pthread_mutex_init(&client->lock, NULL);
        free(host);
    }
    gl_credentials_free(&credentials);
    return status;
}

void gl_rpc_client_destroy(gl_rpc_client *client) {
    if (!client)
        return;
    grpc_channel_destroy(client->channel);
    pthread_mutex_destroy(&client->lock);
    free(client->address);
    free(client->authorization);
    free(client);
}

bool gl_rpc_client_await(gl_rpc_client *client, double seconds) {
    gpr_timespec deadline = gl_rpc_deadline(GL_MAX(seconds, 0.001));
    grpc_completion_queue *queue = grpc_completion_queue_create_for_next(NULL);
    grpc_connectivity_state state;
    while ((state = grpc_channel_check_connectivity_state(client->channel, 1)) !=
           GRPC_CHANNEL_READY) {
        grpc_channel_watch_connectivity_state(client->channel, state, deadline, queue, client);
        if (!grpc_completion_queue_next(queue, gl_rpc_deadline(0), NULL).success)
            break;
    }
    grpc_completion_queue_destroy(queue);
    return state == GRPC_CHANNEL_READY;
}

void gl_rpc_client_cancel_calls(gl_rpc_client *client) {
    pthread_mutex_lock(&client->lock);
    for (gl_rpc_stream *open = LIST_FIRST(&client->streams); open; open = LIST_NEXT(open, siblings))
        grpc_call_cancel(open->call, NULL);
    pthread_mutex_unlock(&client->lock);
}

/* A batch fails only with its call, whose status then says why. */
static void perform(gl_rpc_stream *stream, const grpc_op *ops, size_t count) {
    gl_rpc_start_batch(stream->call, ops, count, stream);
    grpc_completion_queue_next(stream->queue, gl_rpc_deadline(0), NULL);
}

gl_rpc_stream *gl_rpc_stream_start(gl_rpc_client *client, const char *path,
                                   const ProtobufCMessage *request, double timeout) {
    gl_rpc_stream *stream = gl_alloc(1, sizeof *stream);
    grpc_slice method = grpc_slice_from_copied_string(path);
    stream->client = client;
    stream->queue = grpc_completion_queue_create_for_next(NULL);
    stream->call =
        grpc_channel_create_call(client->channel, NULL, GRPC_PROPAGATE_DEFAULTS, stream->queue,
                                 method, NULL, gl_rpc_deadline(timeout), NULL);
    grpc_slice_unref(method);
    pthread_mutex_lock(&client->lock);
    LIST_INSERT_HEAD(&client->streams, stream, siblings);
    pthread_mutex_unlock(&client->lock);
    grpc_metadata_array_init(&stream->headers);
    grpc_byte_buffer *buffer = gl_rpc_pack(request);
    grpc_metadata token = {
        .key = grpc_slice_from_static_string("authorization"),
        .value = grpc_slice_from_copied_string(client->authorization ? client->authorization : "")};
    grpc_op ops[] = {
        {.op = GRPC_OP_SEND_INITIAL_METADATA,
         .data.send_initial_metadata = {.count = client->authorization != NULL,
                                        .metadata = &token}},
        {.op = GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = buffer},
        {.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT},
        {.op = GRPC_OP_RECV_INITIAL_METADATA, .data.recv_initial_metadata = {&stream->headers}},
    };
    perform(stream, ops, GL_COUNT(ops));
    grpc_slice_unref(token.value);
    grpc_byte_buffer_destroy(buffer);
    return stream;
}

void *gl_rpc_stream_read(gl_rpc_stream *stream, const ProtobufCMessageDescriptor *type) {
    grpc_byte_buffer *buffer = NULL;
    perform(stream, &(grpc_op){.op = GRPC_OP_RECV_MESSAGE, .data.recv_message = {&buffer}}, 1);
    stream->drained = !buffer;
    if (!buffer)
        return NULL;
    void *reply = gl_rpc_unpack(buffer, type, NULL, NULL);
    if (!reply)
        grpc_call_cancel_with_status(stream->call, GRPC_STATUS_INTERNAL, "its reply is malformed",
                                     NULL);
    return reply;
}

/* gRPC tells of a failed ping or handshake only in its own words, or those of its libraries. */
static const char *advise(const gl_rpc_client *client, const char *details) {
    if (strstr(details, "keepalive") || strstr(details, "ping timeout"))
        return " (the server has stopped answering)";
    if (!strstr(details, "failed to connect"))
        return "";
    if (strstr(details, "certificate verify failed"))
        return " (does --tls-ca have the authority that signed the server's certificate?)";
    if (strstr(details, "wrong version number"))
        return " (the server does not seem to use TLS)";
    if (!strstr(details, "Socket closed") && !strstr(details, "reset by peer"))
        return "";
    return client->tls ? " (the server may have refused the client certificate)"
                       : " (if the server uses TLS, give --tls or --tls-ca)";
}

gl_status gl_rpc_stream_finish(gl_rpc_stream *stream, gl_error *err) {
    if (!stream->drained)
        grpc_call_cancel(stream->call, NULL);
    grpc_status_code code = GRPC_STATUS_UNKNOWN;
    grpc_slice details = grpc_empty_slice();
    grpc_metadata_array trailers;
    grpc_metadata_array_init(&trailers);
    perform(stream,
            &(grpc_op){.op = GRPC_OP_RECV_STATUS_ON_CLIENT,
                       .data.recv_status_on_client = {&trailers, &code, &details, NULL}},
            1);
    if (code != GRPC_STATUS_OK) {
        char *text = grpc_slice_to_c_string(details);
        gl_fail(err, (gl_status)code, "the call to %s failed: %s%s", stream->client->address, text,
                advise(stream->client, text));
        gpr_free(text);
    }
    grpc_slice_unref(details);
    grpc_metadata_array_destroy(&trailers);
    grpc_metadata_array_destroy(&stream->headers);
    pthread_mutex_lock(&stream->client->lock);
    LIST_REMOVE(stream, siblings);
    pthread_mutex_unlock(&stream->client->lock);
    grpc_call_unref(stream->call);
    grpc_completion_queue_destroy(stream->queue);
    free(stream);
    return (gl_status)code;
}

gl_status gl_rpc_unary(gl_rpc_client *client, const char *path, const ProtobufCMessage *request,
                       const ProtobufCMessageDescriptor *type, void **reply, gl_error *err) {
    gl_rpc_stream *stream = gl_rpc_stream_start(client, path, request, UNARY_TIMEOUT);
    *reply = gl_rpc_stream_read(stream, type);
    if (*reply)
        gl_message_free(gl_rpc_stream_read(stream, type));
    gl_status status = gl_rpc_stream_finish(stream, err);
    if (status == GL_OK && !*reply)
        return gl_fail(err, GL_INTERNAL, "%s sent no reply", client->address);
    if (status != GL_OK) {
        gl_message_free(*reply);
        *reply = NULL;
    }
    return status;
}

bool gl_rpc_was_busy(const gl_error *err) {
    return err->status == GL_RESOURCE_EXHAUSTED && strstr(err->message, GL_BUSY);
}
