/* call.h: a call, which is one batch of requests on its way through the engine. Every front end
 * makes these: each gRPC service, and `run`. call.c says what happens in what order. */
#ifndef GL_COORDINATOR_API_CALL_H
#define GL_COORDINATOR_API_CALL_H
#include "coordinator/api/request/check.h"

/* The most requests of one batch that are in the engine, or have results waiting to be read. */
enum { GL_CALL_WINDOW = 4096 };

/* Threads: one thread uses a call at a time, but any thread may interrupt it. */
typedef struct gl_call gl_call;

/* The arguments must outlive it. `deadline` is in gl_seconds, or 0 for none. */
gl_call *gl_call_create(gl_engine *engine, const gl_request_rules *rules, const gl_api_batch *batch,
                        double deadline);
/* Checks and submits as many more requests as the window, the queue and the reader allow. Reading
 * does this too. */
void gl_call_admit(gl_call *call);
/* Waits for updates, and returns them for gl_message_free. Returns NULL once every request has
 * ended, or after an interrupt. A response stays under the 4 MiB that clients accept by default. */
gl_api_response *gl_call_read(gl_call *call);
/* Reads as gl_call_read does, but returns the response packed for the wire. The caller frees the
 * bytes, which are NULL at the end. */
gl_text_buffer gl_call_read_packed(gl_call *call);
/* Makes a read that is waiting, and every later one, return as at the end. */
void gl_call_interrupt(gl_call *call);
/* Cancels the requests that are left, and frees the call. Fails if the batch was cut short: by this
 * function, by the deadline, by the end of the engine, or because the server is busy. */
gl_status gl_call_finish(gl_call *call, gl_error *err);

#endif
