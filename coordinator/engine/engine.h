/* engine.h: runs checked requests on the workers. A call (api/call.h) submits requests here and
 * gets their updates back; the engine's thread, in engine.c, carries steps and results between the
 * scheduler and the workers.
 *
 * Threads: the engine has one of its own, and any thread may call in. */
#ifndef GL_COORDINATOR_ENGINE_ENGINE_H
#define GL_COORDINATOR_ENGINE_ENGINE_H
#include "coordinator/cluster/identity.h"
#include "coordinator/scheduler/request.h"
#include "coordinator/scheduler/update.h"
#include "coordinator/text/chat_template.h"
#include "coordinator/text/tokenizer/tokenizer.h"
#include "model/model.h"

typedef struct gl_engine gl_engine;
struct gl_cluster;
struct gl_metric_values;

/* What requests are checked against. Only `kv_tokens` changes, when new workers take over. */
typedef struct {
    const gl_model_info *model;
    const gl_tokenizer *tokenizer; /* may be NULL */
    const gl_chat *chat;           /* NULL without a tokenizer */
    const char *name;              /* of the model, as the user typed it */
    const gl_identity *identity;
    /* A request's prompt and completion together must not exceed either of these. */
    uint32_t max_context;
    _Atomic uint32_t kv_tokens;        /* an engine's is at most its max_context */
    struct gl_grammar_cache *grammars; /* NULL without a tokenizer */
} gl_engine_info;

typedef enum {
    GL_ENGINE_SERVING,
    GL_ENGINE_RECOVERING, /* it has no workers, and requests wait */
    GL_ENGINE_DRAINING,   /* it takes no more requests, and finishes those that it has */
    GL_ENGINE_ENDED,
} gl_engine_phase;

/* What anyone may know of a request that runs or waits. */
typedef struct {
    uint64_t number;
    const char *state;
    int32_t lane; /* -1 while it waits */
    double age_seconds;
    uint32_t prompt_tokens, completion_tokens;
} gl_open_request;

/* Steps wait while a list is made, so its length is bounded. */
enum { GL_MOST_LISTED_RUNNING = 4096, GL_MOST_LISTED_WAITING = 100 };

typedef struct {
    size_t count;
    gl_open_request items[GL_MOST_LISTED_RUNNING + GL_MOST_LISTED_WAITING];
} gl_open_requests;

/* Creates the scheduler that an engine on this cluster would have, for the simulator. */
struct gl_scheduler *gl_engine_create_scheduler(const struct gl_cluster *cluster,
                                                const gl_tokenizer *tokenizer, bool prefix_cache);
/* Starts the engine's thread on a cluster that is ready for steps, and takes a reference to the
 * cluster. The tokenizer must outlive the engine. */
gl_engine *gl_engine_start(struct gl_cluster *cluster, const gl_tokenizer *tokenizer,
                           const gl_chat *chat, bool prefix_cache);
const gl_engine_info *gl_engine_describe(const gl_engine *engine);
/* Takes a reference to the latest cluster, for reading its workers, sizing and layout. Follow it
 * with gl_cluster_release. */
struct gl_cluster *gl_engine_hold_cluster(gl_engine *engine);
gl_engine_status gl_engine_get_status(gl_engine *engine);
/* Returns the same, and adds the requests of that same moment to `list`, unless it is NULL. */
gl_engine_status gl_engine_list_requests(gl_engine *engine, gl_open_requests *list);
void gl_engine_read_metrics(gl_engine *engine, struct gl_metric_values *readings);
/* Adds failed requests to the metrics. The caller counts them because only it knows which errors
 * reach a client, and many never reach the engine. */
void gl_engine_count_failures(gl_engine *engine, gl_status status, uint64_t requests);
/* This takes no lock, so `on_phase` may call it. */
gl_engine_phase gl_engine_get_phase(const gl_engine *engine);
/* `on_phase` runs after each change of phase, on any thread and under the engine's lock. NULL
 * withdraws it. */
void gl_engine_on_phase(gl_engine *engine, void (*on_phase)(void *context), void *context);
/* Returns GL_OK while the engine takes requests, even if they must wait, and after that
 * GL_UNAVAILABLE with the cause. */
gl_status gl_engine_health(gl_engine *engine, gl_error *err);

/* Takes the request's arrays and zeroes it. `on_update` gets its results in order, and exactly one
 * update that ends it, after which `context` is not used again. It runs on the engine's thread, so
 * it must be quick; it may call submit or cancel. If the engine takes no more it runs at once, on
 * the caller's thread. `deadline` is in gl_seconds, or 0 for none. Returns a number for cancel. */
uint64_t gl_engine_submit(gl_engine *engine, gl_request *request, double deadline,
                          gl_update_fn *on_update, void *context);

typedef struct gl_follow_up {
    void (*run)(void *context);
    void *context;
    struct gl_follow_up *next; /* the engine's */
} gl_follow_up;

/* Lets `on_update` put off slow work, such as waking a thread. `follow_up` runs once, after
 * this iteration's other updates and the steps that they allow have gone out. On any thread but the
 * engine's, this does nothing and returns false. */
bool gl_engine_follow_up(gl_engine *engine, gl_follow_up *follow_up);
/* Returns at once. Unless it has ended already, the request soon ends with GL_CANCELLED. */
void gl_engine_cancel(gl_engine *engine, uint64_t number);

typedef gl_status gl_control_operation_fn(struct gl_cluster *cluster, void *context, gl_error *err);
/* Lets the steps in flight end, runs the operation on the engine's thread, and returns once that is
 * done. Requests go on afterwards. An operation that fails counts as a failure of the workers.
 * While there are none, this is GL_UNAVAILABLE. */
gl_status gl_engine_run_operation(gl_engine *engine, gl_control_operation_fn *run_it, void *context,
                                  gl_error *err);

/* ---- The failure of a cluster ends the engine, unless the cluster is `replaceable`. Then its
 * owner must await failures, and answer each with gl_engine_resume or gl_engine_give_up. */

typedef struct {
    gl_error cause;
    bool request_blamed;        /* a request has been failed for killing workers */
    uint64_t completion_tokens; /* so far */
} gl_engine_failure;

/* Blocks until the engine has let go of its cluster's links. Returns false once it has ended. */
bool gl_engine_await_failure(gl_engine *engine, gl_engine_failure *failure);
/* Takes a reference to a new cluster that is ready for steps, and recomputes the open requests on
 * it. */
void gl_engine_resume(gl_engine *engine, struct gl_cluster *cluster);
void gl_engine_give_up(gl_engine *engine, const gl_error *cause);

/* ---- The end. */

/* Returns at once. The engine stops when its requests have ended, or after `seconds`. */
void gl_engine_drain(gl_engine *engine, double seconds);
/* Blocks until the engine has ended, and every request with it. */
void gl_engine_wait(gl_engine *engine);
/* Ends every open request with GL_UNAVAILABLE before it returns. Later ones end the same way. */
void gl_engine_stop(gl_engine *engine);
/* Returns whether the engine has ended because it lost its workers. */
bool gl_engine_has_failed(const gl_engine *engine);
/* Stops the engine, then frees it. Accepts NULL. */
void gl_engine_destroy(gl_engine *engine);

#endif
