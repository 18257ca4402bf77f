#include "launch/batch/retry.h"

#include <math.h>

#include "base/clock.h"
#include "base/log.h"
#include "proto/health.pb-c.h"

/* A batch that kills its server must not do so for ever. */
enum { MOST_LOSSES = 10 };

static const double FIRST_PAUSE = 0.01, LONGEST_PAUSE = 1, PROBE_SECONDS = 0.1;

gl_retry gl_retry_start(uint32_t reconnect_seconds) {
    return (gl_retry){reconnect_seconds, UINT32_MAX, .pause = FIRST_PAUSE};
}

typedef enum { SILENT, NOT_READY, READY } server_state;

static server_state probe(gl_rpc_client *client) {
    Grpc__Health__V1__HealthCheckRequest request = GRPC__HEALTH__V1__HEALTH_CHECK_REQUEST__INIT;
    void *reply;
    gl_error unused;
    if (!gl_rpc_client_await(client, PROBE_SECONDS) ||
        gl_rpc_unary(client, "/grpc.health.v1.Health/Check", &request.base,
                     &grpc__health__v1__health_check_response__descriptor, &reply,
                     &unused) != GL_OK)
        return SILENT;
    bool serving = ((Grpc__Health__V1__HealthCheckResponse *)reply)->status ==
                   GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__SERVING;
    gl_message_free(reply);
    return serving ? READY : NOT_READY;
}

/* A large model takes minutes to load, so only silence uses up `reconnect_seconds`. */
static bool await_ready(gl_rpc_client *client, double reconnect_seconds) {
    double heard = gl_seconds();
    for (server_state state; (state = probe(client)) != READY; gl_sleep(PROBE_SECONDS))
        if (state == NOT_READY)
            heard = gl_seconds();
        else if (gl_seconds() - heard >= reconnect_seconds)
            return false;
    return true;
}

gl_status gl_retry_connect(const gl_retry *retry, gl_rpc_client *client, gl_batch_target *target,
                           gl_error *err) {
    gl_status status = gl_target_of_server(client, target, err);
    if (status != GL_UNAVAILABLE || retry->reconnect_seconds == 0 || probe(client) == SILENT)
        return status;
    gl_log("%s; waiting until it is ready", err->message);
    await_ready(client, retry->reconnect_seconds);
    return gl_target_of_server(client, target, err);
}

void gl_retry_note(gl_retry *retry, uint32_t asked, uint32_t answered) {
    if (answered > 0) {
        retry->losses = 0;
        retry->pause = FIRST_PAUSE;
    }
    if (answered == asked && asked >= retry->most_requests)
        retry->most_requests = 2 * asked;
}

static gl_status reconnect(gl_retry *retry, const gl_batch_target *target, gl_progress *progress,
                           gl_error *err) {
    /* A stream that is reset, as a proxy does it, ends with CANCELLED or INTERNAL. */
    bool is_lost =
        err->status == GL_UNAVAILABLE || err->status == GL_CANCELLED || err->status == GL_INTERNAL;
    if (!is_lost || !target->client || retry->reconnect_seconds == 0)
        return err->status;
    if (++retry->losses > MOST_LOSSES)
        return gl_fail_within(err, "lost %u calls in a row", retry->losses);
    /* The other calls that were open fail later, one by one. Those need no line in the log. */
    if (probe(target->client) != READY) {
        gl_progress_hide(progress);
        gl_log("%s; waiting for the server", err->message);
        if (!await_ready(target->client, retry->reconnect_seconds))
            return gl_fail_within(err, "no server for %u s (--reconnect)",
                                  retry->reconnect_seconds);
        gl_log("the server is back");
    }
    return GL_OK;
}

gl_status gl_retry_await(gl_retry *retry, const gl_batch_target *target, uint32_t asked,
                         gl_progress *progress, gl_error *err) {
    if (gl_rpc_was_busy(err)) {
        if (!retry->told_of_wait) {
            gl_progress_hide(progress);
            gl_log("%s; waiting for room", err->message);
        }
        retry->told_of_wait = true;
    } else if (err->status == GL_RESOURCE_EXHAUSTED) { /* the message is too large */
        if (asked == 1)
            return err->status;
        retry->most_requests = asked / 2;
        return GL_OK;
    } else {
        GL_TRY(reconnect(retry, target, progress, err));
    }
    gl_sleep(retry->pause);
    retry->pause = fmin(2 * retry->pause, LONGEST_PAUSE);
    return GL_OK;
}

bool gl_retry_is_stuck(const gl_retry *retry) {
    return retry->pause >= LONGEST_PAUSE;
}
