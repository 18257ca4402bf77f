/* The binding to gRPC, with both of its ends in this process, on loopback. */
#include <semaphore.h>
#include <stdlib.h>

#include "base/memory.h"
#include "coordinator/server/server.h"
#include "proto/health.pb-c.h"
#include "proto/inference.h"
#include "proto/rpc/address.h"
#include "proto/rpc/client.h"
#include "proto/rpc/server.h"
#include "tests/support/expect.h"

enum { MAX_MESSAGE = 8 << 20 };

static const ProtobufCMessageDescriptor *const type = &gramline__v1__request__descriptor;
static const gl_api_request empty = GRAMLINE__V1__REQUEST__INIT;
static gl_rpc_server *server;
static gl_rpc_client *client;
static gl_error err;
static sem_t handler_ended;

static gl_status echo(gl_rpc_call *call, gl_error *fault) {
    void *request;
    GL_TRY(gl_rpc_read_one(call, type, &request, fault));
    gl_status status = gl_rpc_write(call, request, fault);
    gl_message_free(request);
    return status;
}

static void post(void *semaphore) {
    sem_post(semaphore);
}

static gl_status await_cancel(gl_rpc_call *call, gl_error *fault) {
    GL_TRY(gl_rpc_skip_one(call, type, fault));
    sem_t cancelled;
    sem_init(&cancelled, 0, 0);
    gl_rpc_on_cancel(call, post, &cancelled);
    gl_rpc_acknowledge(call);
    sem_wait(&cancelled);
    gl_rpc_on_cancel(call, NULL, NULL);
    sem_post(&handler_ended);
    return gl_fail(fault, GL_CANCELLED, "cancelled");
}

static gl_status flood(gl_rpc_call *call, gl_error *fault) {
    static uint8_t bytes[1 << 20];
    gl_api_request reply = empty;
    reply.id = (ProtobufCBinaryData){sizeof bytes, bytes};
    while (gl_rpc_write(call, &reply.base, fault) == GL_OK)
        continue;
    sem_post(&handler_ended);
    return fault->status;
}

static gl_status dispatch(gl_rpc_call *call, const char *path, void *context, gl_error *fault) {
    (void)context;
    if (strcmp(path, "/t/Echo") == 0)
        return echo(call, fault);
    return strcmp(path, "/t/Flood") == 0 ? flood(call, fault) : await_cancel(call, fault);
}

static gl_status connect_to(const char *address, gl_rpc_client **out) {
    return gl_rpc_client_connect(&(gl_rpc_connection){.address = address}, out, &err);
}

static int set_up(void **state) {
    (void)state;
    gl_rpc_listener listener = {"localhost:0", .max_message = MAX_MESSAGE,
                                .memory = UINT64_C(2) << 30};
    return sem_init(&handler_ended, 0, 0) ||
           gl_rpc_server_start(&listener, dispatch, NULL, &server, &err) ||
           connect_to(gl_rpc_server_address(server), &client);
}

static int tear_down(void **state) {
    (void)state;
    gl_rpc_client_destroy(client);
    gl_rpc_server_stop(server);
    return 0;
}

static gl_status echo_bytes(size_t size) {
    gl_api_request request = empty;
    request.id = (ProtobufCBinaryData){size, gl_alloc(size, 1)};
    void *reply;
    gl_status status = gl_rpc_unary(client, "/t/Echo", &request.base, type, &reply, &err);
    if (status == GL_OK)
        assert_int_equal(((gl_api_request *)reply)->id.len, size);
    gl_message_free(reply);
    free(request.id.data);
    return status;
}

static void the_largest_message_fits_and_a_larger_fails_alone(void **state) {
    (void)state;
    enum { FIELD_HEADER = 5 };
    assert_int_equal(echo_bytes(MAX_MESSAGE - FIELD_HEADER + 1), GL_RESOURCE_EXHAUSTED);
    assert_false(gl_rpc_was_busy(&err));
    assert_int_equal(echo_bytes(MAX_MESSAGE - FIELD_HEADER), GL_OK);
}

static void cancels_and_deadlines_reach_the_handler(void **state) {
    (void)state;
    gl_rpc_stream *stream = gl_rpc_stream_start(client, "/t/Wait", &empty.base, 0);
    assert_int_not_equal(sem_trywait(&handler_ended), 0);
    assert_int_equal(gl_rpc_stream_finish(stream, &err), GL_CANCELLED);
    sem_wait(&handler_ended);

    stream = gl_rpc_stream_start(client, "/t/Wait", &empty.base, 1);
    assert_null(gl_rpc_stream_read(stream, type));
    assert_int_equal(gl_rpc_stream_finish(stream, &err), GL_DEADLINE_EXCEEDED);
    sem_wait(&handler_ended);
}

static void an_unread_stream_stalls_no_other_on_its_connection(void **state) {
    (void)state;
    gl_rpc_stream *stream = gl_rpc_stream_start(client, "/t/Flood", &empty.base, 0);
    for (int i = 0; i < 20; i++)
        assert_int_equal(echo_bytes(1 << 20), GL_OK);
    assert_int_equal(gl_rpc_stream_finish(stream, &err), GL_CANCELLED);
    sem_wait(&handler_ended);
}

static void calls_to_health_have_a_limit_of_their_own(void **state) {
    (void)state;
    static const char path[] = "/" GL_HEALTH_SERVICE "/Watch";
    static gl_rpc_stream *open[GL_RPC_MAX_HEALTH_CALLS];
    for (size_t i = 0; i < GL_COUNT(open); i++)
        open[i] = gl_rpc_stream_start(client, path, &empty.base, 0);
    void *reply;
    gl_rpc_unary(client, path, &empty.base, type, &reply, &err);
    assert_true(gl_rpc_was_busy(&err));
    assert_int_equal(echo_bytes(1), GL_OK);
    for (size_t i = 0; i < GL_COUNT(open); i++)
        assert_int_equal(gl_rpc_stream_finish(open[i], &err), GL_CANCELLED);
}

static void stopping_ends_open_calls(void **state) {
    (void)state;
    gl_rpc_stream *stream = gl_rpc_stream_start(client, "/t/Wait", &empty.base, 0);
    gl_rpc_server_stop(server);
    server = NULL;
    assert_int_equal(sem_trywait(&handler_ended), 0);
    assert_null(gl_rpc_stream_read(stream, type));
    assert_int_equal(gl_rpc_stream_finish(stream, &err), GL_UNAVAILABLE);
}

static void a_taken_port_is_refused_under_any_name(void **state) {
    (void)state;
    gl_rpc_server *second;
    char *address = gl_format("localhost%s", strchr(gl_rpc_server_address(server), ':'));
    assert_int_equal(
        gl_rpc_server_start(&(gl_rpc_listener){.address = address}, dispatch, NULL, &second, &err),
        GL_UNAVAILABLE);
    assert_contains(err.message, "Address already in use");
    free(address);
}

static void addresses_are_checked(void **state) {
    (void)state;
    static const char *const malformed[] = {
        "", "50051", ":1", "localhost", "localhost:", "127.0.0.1:65536", "127.0.0.1:-1", "::1:5"};
    gl_address address;
    for (size_t i = 0; i < GL_COUNT(malformed); i++)
        assert_int_equal(gl_address_resolve(malformed[i], &address, &err), GL_INVALID_ARGUMENT);
    static const struct {
        const char *text;
        bool loopback;
    } valid[] = {{"127.9.0.1:7", true}, {"[::1]:7", true}, {"0.0.0.0:7", false}, {"[::]:7", false}};
    for (size_t i = 0; i < GL_COUNT(valid); i++) {
        assert_int_equal(gl_address_resolve(valid[i].text, &address, &err), GL_OK);
        assert_int_equal(address.port, 7);
        assert_int_equal(address.loopback, valid[i].loopback);
    }
}

static void a_server_is_not_ready_before_it_has_an_engine(void **state) {
    (void)state;
    gl_server *loading;
    gl_rpc_client *caller;
    void *reply;
    assert_int_equal(
        gl_server_start(&(gl_server_options){.rpc.address = "127.0.0.1:0"}, &loading, &err), GL_OK);
    assert_int_equal(connect_to(gl_server_address(loading), &caller), GL_OK);
    assert_int_equal(gl_rpc_unary(caller, GL_GENERATE, &empty.base, type, &reply, &err),
                     GL_UNAVAILABLE);
    assert_contains(err.message, "still loading");
    assert_int_equal(gl_rpc_unary(caller, "/grpc.health.v1.Health/Check", &empty.base,
                                  &grpc__health__v1__health_check_response__descriptor, &reply,
                                  &err),
                     GL_OK);
    assert_int_equal(((Grpc__Health__V1__HealthCheckResponse *)reply)->status,
                     GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__NOT_SERVING);
    gl_message_free(reply);
    gl_rpc_client_destroy(caller);
    gl_server_stop(loading);
}

#define WITH_SERVER(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_SERVER(the_largest_message_fits_and_a_larger_fails_alone),
        WITH_SERVER(cancels_and_deadlines_reach_the_handler),
        WITH_SERVER(an_unread_stream_stalls_no_other_on_its_connection),
        WITH_SERVER(calls_to_health_have_a_limit_of_their_own),
        WITH_SERVER(stopping_ends_open_calls),
        WITH_SERVER(a_taken_port_is_refused_under_any_name),
        cmocka_unit_test(addresses_are_checked),
        cmocka_unit_test(a_server_is_not_ready_before_it_has_an_engine),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
