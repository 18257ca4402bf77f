/* retry.h: whether, and when, to call again a server that is busy or lost. */
#ifndef GL_LAUNCH_BATCH_RETRY_H
#define GL_LAUNCH_BATCH_RETRY_H
#include "launch/batch/target.h"
#include "launch/cli/progress.h"

enum { GL_DEFAULT_RECONNECT_SECONDS = 15 };

typedef struct {
    uint32_t reconnect_seconds; /* how long a server may be silent; 0 never reconnects */
    uint32_t most_requests;     /* for the next call */
    uint32_t losses;            /* calls lost since the last result */
    double pause;
    bool told_of_wait;
} gl_retry;

gl_retry gl_retry_start(uint32_t reconnect_seconds);
/* Connects as gl_target_of_server does, but waits for a server that is loading, unless
 * `reconnect_seconds` is 0. */
gl_status gl_retry_connect(const gl_retry *retry, gl_rpc_client *client, gl_batch_target *target,
                           gl_error *err);

/* Notes a call that brought `answered` results for `asked` requests. */
void gl_retry_note(gl_retry *retry, uint32_t asked, uint32_t answered);
/* After a call of `asked` requests has failed with *err. Returns GL_OK once it is time for the
 * next, and otherwise leaves in *err why there should be none. */
gl_status gl_retry_await(gl_retry *retry, const gl_batch_target *target, uint32_t asked,
                         gl_progress *progress, gl_error *err);
/* Whether calls have failed for a second or more, with no result. */
bool gl_retry_is_stuck(const gl_retry *retry);

#endif
