/* exchange.h: one request of OpenAI's API, from its body to its response or its stream of events.
 * It knows nothing of HTTP or of the engine: its owner runs the batch, and passes the updates in.
 * Threads: one at a time. */
#ifndef GL_COORDINATOR_API_OPENAI_EXCHANGE_H
#define GL_COORDINATOR_API_OPENAI_EXCHANGE_H
#include "coordinator/api/openai/error.h"
#include "coordinator/api/openai/request.h"
#include "coordinator/api/served_model.h"

typedef struct gl_openai_exchange gl_openai_exchange;

/* What the body's `model` has chosen. All of it must outlive the exchange. */
typedef struct {
    const gl_served_model *served; /* with its vocabulary */
    const char *name;              /* for the response's `model` */
    const char *adapter;           /* NULL for the model itself */
} gl_openai_model;

/* Reads `body`, which it may change and does not keep. On failure *out is NULL. */
gl_status gl_openai_exchange_create(json_t *body, gl_openai_endpoint endpoint,
                                    const gl_openai_model *model, gl_openai_exchange **out,
                                    gl_error *err);
/* The requests to run. They last as long as the exchange. */
const gl_api_batch *gl_openai_exchange_batch(const gl_openai_exchange *exchange);
bool gl_openai_exchange_streams(const gl_openai_exchange *exchange);
/* Takes the batch's next update, which has no `error`. A stream appends whole server-sent events to
 * `out`, with those that open it before the first. Otherwise the update is kept for the end. */
void gl_openai_exchange_add(gl_openai_exchange *exchange, const gl_api_update *update,
                            gl_text_buffer *out);
/* Call it once every request has ended. It appends the response, or a stream's last events. */
void gl_openai_exchange_finish(gl_openai_exchange *exchange, gl_text_buffer *out);
/* Appends the events that end a stream that has failed midway. */
void gl_openai_exchange_fail(gl_openai_exchange *exchange, int http_status, const char *message,
                             gl_text_buffer *out);
/* Accepts NULL. */
void gl_openai_exchange_destroy(gl_openai_exchange *exchange);

#endif
