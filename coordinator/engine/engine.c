#include "coordinator/engine/engine.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/host/cores.h"
#include "base/log.h"
#include "base/memory.h"
#include "coordinator/cluster/cluster.h"
#include "coordinator/engine/request_metrics.h"
#include "coordinator/scheduler/scheduler.h"
#include "kernels/ops.h"
#include "model/cost/steady.h"

/* A GPU's decode step is so short that waking from sleep would add a noticeable part to it. */
static const double GPU_SPIN_SECONDS = 0.02;

/* What other threads have asked for since the engine last looked. */
typedef struct {
    gl_submission *submissions;
    uint64_t *cancels;
    size_t submission_count, cancel_count;
    gl_cluster *replacement;
} engine_inbox;

/* Work that needs the workers to itself, such as asking for their step times. It lives on the stack
 * of the thread that waits for it. */
typedef struct {
    gl_control_operation_fn *run;
    void *context;
    gl_error *err;
    gl_status status;
    bool done;
} control_operation;

struct gl_engine {
    gl_engine_info info;
    bool prefix_cache;
    pthread_t thread;
    /* Other threads write to this eventfd to wake the engine's thread from its poll. */
    int wake_fd;
    _Atomic gl_engine_phase
        phase; /* derived from what `lock` guards, so that reading it needs no lock */
    _Atomic uint64_t failures[GL_STATUS_CODES];

    /* Only the engine's thread uses this group. */
    struct pollfd *fds; /* wake_fd, then each worker's link */
    double spin_seconds;
    double
        last_step_end; /* on the cluster's clock: when a step last ended, or none was in flight */
    gl_follow_up *follow_ups;
    uint32_t *masks;
    size_t mask_capacity; /* in words */

    /* This lock guards the scheduler and the metrics. It is held while updates are delivered, so
     * that a status never lags behind what a client has seen. */
    pthread_mutex_t scheduling;
    gl_scheduler *scheduler;
    gl_request_metrics metrics;

    pthread_mutex_t lock;   /* guards the rest; it may be taken after `scheduling` */
    pthread_cond_t changed; /* of the phase, `finished`, `unreported` or an operation */
    gl_cluster *cluster;    /* only the engine's thread changes it or `broken`, under both locks */
    bool broken;            /* the cluster has failed, and its links are no longer the engine's */
    gl_engine_failure failure;
    bool unreported;              /* gl_engine_await_failure has yet to tell of it */
    control_operation *operation; /* waits for the pipeline to empty */
    engine_inbox inbox;
    uint64_t last_number;
    double drain_until; /* INFINITY unless it drains */
    gl_error end;       /* once its status is set, the inbox takes no more */
    bool failed;        /* the end was a failure, not a stop or a drain */
    bool finished;      /* every request has ended */
    void (*on_phase)(void *context);
    void *phase_context;
};

/* Returns the guesses that a test supplies, or NULL. They last as long as the process. */
static const json_t *draft_scripts(void) {
    static json_t *scripts;
    const char *path = getenv("GRAMLINE_DRAFT_SCRIPTS");
    json_error_t error;
    if (path && !scripts && !(scripts = json_load_file(path, 0, &error)))
        gl_log("ignoring GRAMLINE_DRAFT_SCRIPTS: %s", error.text);
    return scripts;
}

static gl_draft_config draft_config(const gl_sizing *sizing) {
    if (sizing->max_drafts == 0)
        return (gl_draft_config){0};
    bool layer = sizing->costs->info->draft_layer;
    uint32_t tokens = sizing->options.draft_tokens;
    return (gl_draft_config){.lookup =
                                 !layer || (sizing->options.draft == GL_DRAFT_AUTO && tokens == 0),
                             .layer = layer,
                             .tokens = tokens,
                             .max_context = gl_sizing_longest(sizing),
                             .weights = gl_weigh_steps(sizing->costs, sizing->gpus),
                             .scripts = draft_scripts()};
}

/* A request that stops wastes the row that follows its last. A GPU gains more than that by never
 * waiting for the coordinator, whereas a CPU's step is so long that it would only lose. */
static bool overlaps_steps(const gl_cluster *cluster) {
    const gl_model_info *model = cluster->sizing.costs->info;
    const char *wanted = getenv("GRAMLINE_OVERLAP");
    return (wanted ? strcmp(wanted, "0") != 0 : cluster->sizing.gpus) &&
           gl_steps_can_overlap(model, gl_layout_grid(&cluster->layout));
}

static gl_scheduler_config scheduler_config(const gl_cluster *cluster,
                                            const gl_tokenizer *tokenizer, bool prefix_cache) {
    const gl_model_info *model = gl_model_describe(cluster->sizing.model);
    return (gl_scheduler_config){
        .stages = cluster->layout.stages,
        .lanes = cluster->layout.lanes,
        .pages = cluster->pages,
        .state_slots = cluster->state_slots,
        .max_batch_tokens = cluster->sizing.max_batch_tokens,
        .max_sequences = cluster->sizing.max_sequences,
        .history = model->history,
        .max_seen_tokens = gl_most_seen_tokens(model, cluster->sizing.max_sequences,
                                               gl_sizing_longest(&cluster->sizing)),
        .read_ahead = cluster->layout.tables == GL_TABLES_DISK,
        .attention = gl_weigh_attention(cluster->sizing.costs, cluster->sizing.gpus),
        .drafts = draft_config(&cluster->sizing),
        .overlap = overlaps_steps(cluster),
        .speech_model = gl_is_speech_model(model) ? model : NULL,
        .prefix_cache = prefix_cache,
        .tokenizer = tokenizer,
    };
}

gl_scheduler *gl_engine_create_scheduler(const gl_cluster *cluster, const gl_tokenizer *tokenizer,
                                         bool prefix_cache) {
    gl_scheduler_config config = scheduler_config(cluster, tokenizer, prefix_cache);
    return gl_scheduler_create(&config);
}

/* Works out the phase, and wakes all who wait for a change. Call it with `lock`, after changing
 * `broken`, `drain_until` or `end`. */
static void publish_phase(gl_engine *engine) {
    engine->phase = engine->end.status != GL_OK     ? GL_ENGINE_ENDED
                    : isfinite(engine->drain_until) ? GL_ENGINE_DRAINING
                    : engine->broken                ? GL_ENGINE_RECOVERING
                                                    : GL_ENGINE_SERVING;
    pthread_cond_broadcast(&engine->changed);
    eventfd_write(engine->wake_fd, 1);
    if (engine->on_phase)
        engine->on_phase(engine->phase_context);
}

/* Tells the engine's thread to end. The first cause is the one that is kept. */
static void end_engine(gl_engine *engine, const char *cause, bool failed) {
    pthread_mutex_lock(&engine->lock);
    if (engine->end.status == GL_OK) {
        gl_fail(&engine->end, GL_UNAVAILABLE, "%s", cause);
        engine->failed = failed;
        publish_phase(engine);
    }
    pthread_mutex_unlock(&engine->lock);
}

/* ---- The engine's thread. */

static _Thread_local gl_engine *engine_of_thread;

bool gl_engine_follow_up(gl_engine *engine, gl_follow_up *follow_up) {
    if (engine != engine_of_thread)
        return false;
    follow_up->next = engine->follow_ups;
    engine->follow_ups = follow_up;
    return true;
}

/* Releases the scheduler, then runs the follow-ups that updates asked for. They run outside the
 * lock so that they do not hold up a thread that wants the status. */
static void stop_scheduling(gl_engine *engine) {
    pthread_mutex_unlock(&engine->scheduling);
    for (gl_follow_up *due; (due = engine->follow_ups);) {
        engine->follow_ups = due->next;
        due->run(due->context);
    }
}

/* Takes over a reference to the cluster. Call it with both locks, or before the thread starts. */
static void adopt_cluster(gl_engine *engine, gl_cluster *cluster) {
    gl_cluster_release(engine->cluster);
    engine->cluster = cluster;
    engine->broken = false;
    engine->info.kv_tokens = GL_MIN(cluster->pages * GL_PAGE_TOKENS, engine->info.max_context);
    free(engine->fds);
    engine->fds = gl_alloc(1 + cluster->worker_count, sizeof *engine->fds);
    /* Spinning pays only if there is a core that nobody else wants. */
    engine->spin_seconds = cluster->sizing.gpus && gl_host_cores() >= 8 ? GPU_SPIN_SECONDS : 0;
    engine->last_step_end = cluster->clock;
}

static void resume(gl_engine *engine, gl_cluster *cluster) {
    pthread_mutex_lock(&engine->lock);
    adopt_cluster(engine, cluster);
    publish_phase(engine);
    pthread_mutex_unlock(&engine->lock);
    gl_scheduler_config config =
        scheduler_config(cluster, engine->info.tokenizer, engine->prefix_cache);
    gl_scheduler_regrid(engine->scheduler, &config);
}

/* Gives the scheduler what other threads have asked for. Returns false once it is time to end. */
static bool read_inbox(gl_engine *engine, double *drain_until) {
    pthread_mutex_lock(&engine->lock);
    engine_inbox taken = engine->inbox;
    engine->inbox = (engine_inbox){0};
    bool open = engine->end.status == GL_OK;
    *drain_until = engine->drain_until;
    pthread_mutex_unlock(&engine->lock);

    engine->metrics.now = gl_seconds();
    if (taken.replacement)
        resume(engine, taken.replacement);
    for (size_t i = 0; i < taken.submission_count; i++)
        gl_scheduler_submit(engine->scheduler, &taken.submissions[i]);
    gl_scheduler_cancel(engine->scheduler, taken.cancels, taken.cancel_count);
    free(taken.submissions);
    free(taken.cancels);
    return open;
}

/* Reads all that one worker has sent. Only a lane's first worker in the last stage sends results.
 */
static gl_status read_results(gl_engine *engine, uint32_t rank, gl_error *err) {
    gl_cluster *cluster = engine->cluster;
    const gl_worker_info *worker = &cluster->workers[rank];
    bool reports = worker->stage + 1 == cluster->layout.stages && worker->tp_rank == 0;
    int kind = reports ? GL_FROM_WORKER(RESULT) : GL_NO_REPLY;
    for (;;) {
        gl_from_worker *message;
        GL_TRY(gl_cluster_collect(cluster, rank, kind, &message, err));
        if (!message)
            return GL_OK;
        gl_status status =
            gl_scheduler_complete(engine->scheduler, worker->lane, message->result, err);
        gl_control_free(message);
        if (status != GL_OK)
            return gl_cluster_blame(cluster, rank, err);
    }
}

/* Reads the links that are ready, and fails if a worker is silent or no step has ended for too
 * long. Heartbeats alone would not do: a worker sends them even while it waits for ever on a device
 * or a peer. */
static gl_status check_workers(gl_engine *engine, gl_error *err) {
    gl_cluster *cluster = engine->cluster;
    uint32_t awaited = gl_scheduler_steps_in_flight(engine->scheduler);
    for (uint32_t rank = 0; rank < cluster->worker_count; rank++)
        if (engine->fds[1 + rank].revents)
            GL_TRY(read_results(engine, rank, err));
    GL_TRY(gl_cluster_check_heartbeats(cluster, err));
    if (awaited == 0 || gl_scheduler_steps_in_flight(engine->scheduler) < awaited)
        engine->last_step_end = cluster->clock;
    if (cluster->clock - engine->last_step_end <= cluster->timeouts.step_seconds)
        return GL_OK;
    return gl_fail(err, GL_DEADLINE_EXCEEDED,
                   "a step is stuck: none has ended for %u s (--step-timeout)",
                   cluster->timeouts.step_seconds);
}

static control_operation *waiting_operation(gl_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    control_operation *waiting = engine->operation;
    pthread_mutex_unlock(&engine->lock);
    return waiting;
}

/* Wakes the thread that waits for the operation, if any. Call it with `lock`. `failure` is NULL if
 * all went well. */
static void finish_operation(gl_engine *engine, const gl_error *failure) {
    control_operation *operation = engine->operation;
    if (!operation)
        return;
    operation->status =
        failure ? gl_fail(operation->err, GL_UNAVAILABLE, "%s", failure->message) : GL_OK;
    operation->done = true;
    engine->operation = NULL;
    pthread_cond_broadcast(&engine->changed);
}

static gl_status run_operation(gl_engine *engine, control_operation *due, gl_error *err) {
    stop_scheduling(engine);
    gl_status status = due->run(engine->cluster, due->context, err);
    pthread_mutex_lock(&engine->scheduling);
    GL_TRY(status);
    engine->last_step_end = engine->cluster->clock;
    pthread_mutex_lock(&engine->lock);
    finish_operation(engine, NULL);
    pthread_mutex_unlock(&engine->lock);
    return GL_OK;
}

/* The workers are busy with the step's forward pass meanwhile. */
static gl_status send_due_masks(gl_engine *engine, gl_error *err) {
    const gl_mask_query *queries;
    size_t count = gl_scheduler_due_masks(engine->scheduler, &queries);
    if (count == 0)
        return GL_OK;
    size_t row_words = gl_mask_words(engine->info.model), lane_words[GL_MAX_LANES] = {0}, words = 0;
    for (size_t i = 0; i < count; i++) {
        lane_words[queries[i].lane] += queries[i].rows * row_words;
        words += queries[i].rows * row_words;
    }
    if (words > engine->mask_capacity)
        engine->masks = gl_resize(engine->masks, engine->mask_capacity = words, sizeof(uint32_t));
    gl_matchers_fill(queries, count, engine->info.model->vocab, engine->masks);
    const uint32_t *masks = engine->masks;
    for (uint32_t lane = 0; lane < engine->cluster->layout.lanes; masks += lane_words[lane++])
        GL_TRY(gl_cluster_post_masks(engine->cluster, lane, masks, lane_words[lane], err));
    return GL_OK;
}

/* Takes results, then sends as many steps as the pipeline has room for. A waiting control operation
 * holds back new steps until the pipeline is empty. */
static gl_status advance(gl_engine *engine, gl_error *err) {
    GL_TRY(check_workers(engine, err));
    GL_TRY(send_due_masks(engine, err));
    control_operation *waiting = waiting_operation(engine);
    if (waiting && gl_scheduler_steps_in_flight(engine->scheduler) > 0)
        return GL_OK;
    if (waiting)
        GL_TRY(run_operation(engine, waiting, err));
    for (gl_step_message *step; (step = gl_scheduler_plan(engine->scheduler));) {
        GL_TRY(gl_cluster_post_step(engine->cluster, step, err));
        GL_TRY(send_due_masks(engine, err));
    }
    return GL_OK;
}

/* Puts every request back in the queue, and tells the cluster's owner, who starts new workers. */
static void lose_workers(gl_engine *engine, const gl_error *cause) {
    gl_log("%s", cause->message);
    engine->cluster->failed = true;
    if (!engine->cluster->replaceable) {
        end_engine(engine, cause->message, true);
        return;
    }
    bool request_blamed = gl_scheduler_abandon_steps(
        engine->scheduler, cause, gl_cluster_failed_from_outside(engine->cluster));
    uint64_t tokens = gl_scheduler_status(engine->scheduler).completion_tokens;
    pthread_mutex_lock(&engine->lock);
    engine->broken = engine->unreported = true;
    engine->failure = (gl_engine_failure){*cause, request_blamed, tokens};
    finish_operation(engine, cause);
    publish_phase(engine);
    pthread_mutex_unlock(&engine->lock);
}

static void end_if_drained(gl_engine *engine, double drain_until) {
    if (isinf(drain_until))
        return;
    gl_engine_status status = gl_scheduler_status(engine->scheduler);
    uint32_t open = status.waiting + status.running;
    if (open > 0 && gl_seconds() < drain_until)
        return;
    if (open > 0)
        gl_log("the grace time (--grace) is over; ending %u open requests", open);
    end_engine(engine, "Gramline is shutting down", false);
}

/* Sleeps until another thread or a worker has something, or `deadline` comes. While `busy`, a
 * result is due soon, so it may spin first. */
static void await_events(gl_engine *engine, double deadline, bool busy) {
    uint32_t workers = engine->broken ? 0 : engine->cluster->worker_count;
    engine->fds[0] = (struct pollfd){.fd = engine->wake_fd, .events = POLLIN};
    for (uint32_t rank = 0; rank < workers; rank++)
        engine->fds[1 + rank] = gl_control_interest(engine->cluster->links[rank]);
    if (!engine->broken)
        deadline = fmin(deadline, engine->cluster->next_check);
    double ms = ceil(1000 * fmax(deadline - gl_seconds(), 0));
    gl_control_poll(engine->fds, 1 + workers, busy ? engine->spin_seconds : 0,
                    ms < INT32_MAX ? (int)ms : -1);
    eventfd_t wakes;
    if (engine->fds[0].revents)
        eventfd_read(engine->wake_fd, &wakes);
}

/* The engine's loop. Each iteration does five things, in this order.
 *
 * 1. It reads the inbox, so that new requests can be in the very next step and cancelled ones are
 * not.
 *
 * 2. It ends the requests whose deadline has passed.
 *
 * 3. It reads the workers' results. The scheduler turns them into updates, whose callbacks run
 * here, and they free room in the pipeline.
 *
 * 4. It plans steps and sends them. Sending never blocks, so one slow worker cannot keep the loop
 * from noticing another's death.
 *
 * 5. It runs the follow-ups, which wake the calls' threads, and then sleeps. They come after the
 * steps so that the workers compute while the clients are written to.
 *
 * While the workers are being replaced it skips 3 and 4, and requests wait. */
static void *run_engine(void *context) {
    gl_engine *engine = engine_of_thread = context;
    pthread_mutex_lock(&engine->scheduling);
    for (double drain_until; read_inbox(engine, &drain_until);) {
        double deadline = gl_scheduler_expire(engine->scheduler, engine->metrics.now);
        gl_error err;
        if (!engine->broken && advance(engine, &err) != GL_OK)
            lose_workers(engine, &err);
        end_if_drained(engine, drain_until);
        bool busy = gl_scheduler_steps_in_flight(engine->scheduler) > 0;
        stop_scheduling(engine);
        await_events(engine, fmin(deadline, drain_until), busy);
        pthread_mutex_lock(&engine->scheduling);
    }
    gl_scheduler_fail_all(engine->scheduler, &engine->end);
    stop_scheduling(engine);

    pthread_mutex_lock(&engine->lock);
    finish_operation(engine, &engine->end);
    engine->finished = true;
    pthread_cond_broadcast(&engine->changed);
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}

/* ---- Calls from other threads. */

gl_engine *gl_engine_start(gl_cluster *cluster, const gl_tokenizer *tokenizer, const gl_chat *chat,
                           bool prefix_cache) {
    gl_engine *engine = gl_alloc(1, sizeof *engine);
    engine->info = (gl_engine_info){.model = gl_model_describe(cluster->sizing.model),
                                    .tokenizer = tokenizer,
                                    .chat = chat,
                                    .name = cluster->baseline->name,
                                    .identity = &cluster->baseline->identity,
                                    .max_context = cluster->sizing.max_context};
    if (tokenizer)
        engine->info.grammars = gl_grammar_cache_create(tokenizer, engine->info.model->vocab);
    engine->prefix_cache = prefix_cache;
    engine->drain_until = INFINITY;
    adopt_cluster(engine, gl_cluster_hold(cluster));
    engine->scheduler = gl_engine_create_scheduler(cluster, tokenizer, prefix_cache);
    pthread_mutex_init(&engine->scheduling, NULL);
    pthread_mutex_init(&engine->lock, NULL);
    pthread_cond_init(&engine->changed, NULL);
    engine->wake_fd = eventfd(0, EFD_CLOEXEC);
    if (engine->wake_fd < 0 || pthread_create(&engine->thread, NULL, run_engine, engine) != 0) {
        gl_log("the system has no thread or file descriptor left for the engine");
        abort();
    }
    return engine;
}

const gl_engine_info *gl_engine_describe(const gl_engine *engine) {
    return &engine->info;
}

gl_cluster *gl_engine_hold_cluster(gl_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    gl_cluster *cluster = gl_cluster_hold(engine->cluster);
    pthread_mutex_unlock(&engine->lock);
    return cluster;
}

static void list_request(void *context, const gl_sequence *sequence, int32_t lane) {
    gl_open_requests *list = context;
    uint32_t prompt = sequence->submitted.request.prompt_length;
    uint32_t generated = sequence->length - prompt;
    bool decodes = generated > 0 && sequence->scheduled + 1 >= sequence->length;
    const char *state = lane >= 0                 ? (decodes ? "decode" : "prefill")
                        : sequence->admitted != 0 ? "preempted"
                                                  : "waiting";
    double age = gl_seconds() - gl_request_metrics_arrival(&sequence->submitted);
    list->items[list->count++] =
        (gl_open_request){sequence->submitted.number, state, lane, age, prompt, generated};
}

gl_engine_status gl_engine_get_status(gl_engine *engine) {
    return gl_engine_list_requests(engine, NULL);
}

gl_engine_status gl_engine_list_requests(gl_engine *engine, gl_open_requests *list) {
    pthread_mutex_lock(&engine->scheduling);
    if (list)
        gl_scheduler_visit(engine->scheduler, GL_MOST_LISTED_RUNNING, GL_MOST_LISTED_WAITING,
                           list_request, list);
    gl_engine_status status = gl_scheduler_status(engine->scheduler);
    status.restarts = engine->cluster->restarts;
    pthread_mutex_unlock(&engine->scheduling);
    return status;
}

void gl_engine_read_metrics(gl_engine *engine, gl_metric_values *readings) {
    pthread_mutex_lock(&engine->scheduling);
    *readings = engine->metrics.readings;
    pthread_mutex_unlock(&engine->scheduling);
    for (size_t code = 0; code < GL_STATUS_CODES; code++)
        readings->failures[code] = engine->failures[code];
}

void gl_engine_count_failures(gl_engine *engine, gl_status status, uint64_t requests) {
    engine->failures[(unsigned)status < GL_STATUS_CODES ? status : GL_INTERNAL] += requests;
}

/* ---- Phases. */

gl_engine_phase gl_engine_get_phase(const gl_engine *engine) {
    return engine->phase;
}

void gl_engine_on_phase(gl_engine *engine, void (*on_phase)(void *context), void *context) {
    pthread_mutex_lock(&engine->lock);
    engine->on_phase = on_phase;
    engine->phase_context = context;
    pthread_mutex_unlock(&engine->lock);
}

/* Returns why no request is taken, or NULL if they are. */
static const gl_error *refusal(const gl_engine *engine) {
    static const gl_error draining = {GL_UNAVAILABLE, "Gramline is shutting down"};
    gl_engine_phase phase = engine->phase;
    return phase == GL_ENGINE_ENDED ? &engine->end : phase == GL_ENGINE_DRAINING ? &draining : NULL;
}

gl_status gl_engine_health(gl_engine *engine, gl_error *err) {
    const gl_error *cause = refusal(engine);
    if (cause)
        *err = *cause;
    return cause ? cause->status : GL_OK;
}

/* ---- Work. */

uint64_t gl_engine_submit(gl_engine *engine, gl_request *request, double deadline,
                          gl_update_fn *on_update, void *context) {
    pthread_mutex_lock(&engine->lock);
    uint64_t number = ++engine->last_number;
    const gl_error *refused = refusal(engine);
    if (!refused) {
        engine_inbox *inbox = &engine->inbox;
        inbox->submissions =
            gl_make_room(inbox->submissions, inbox->submission_count, sizeof *inbox->submissions);
        inbox->submissions[inbox->submission_count++] =
            (gl_submission){number, *request, deadline, on_update, context};
        gl_request_metrics_watch(&engine->metrics,
                                 &inbox->submissions[inbox->submission_count - 1]);
        *request = (gl_request){0};
        eventfd_write(engine->wake_fd, 1);
    }
    pthread_mutex_unlock(&engine->lock);
    if (refused) {
        gl_request_clear(request);
        on_update(context,
                  &(gl_update){.text = {"", 0}, .finish = GL_FINISH_ERROR, .error = refused});
    }
    return number;
}

void gl_engine_cancel(gl_engine *engine, uint64_t number) {
    pthread_mutex_lock(&engine->lock);
    if (engine->end.status == GL_OK) {
        engine_inbox *inbox = &engine->inbox;
        inbox->cancels = gl_make_room(inbox->cancels, inbox->cancel_count, sizeof *inbox->cancels);
        inbox->cancels[inbox->cancel_count++] = number;
        eventfd_write(engine->wake_fd, 1);
    }
    pthread_mutex_unlock(&engine->lock);
}

gl_status gl_engine_run_operation(gl_engine *engine, gl_control_operation_fn *run_it, void *context,
                                  gl_error *err) {
    control_operation mine = {.run = run_it, .context = context, .err = err};
    pthread_mutex_lock(&engine->lock);
    while (!mine.done && !engine->finished && !engine->broken) {
        if (!engine->operation) {
            engine->operation = &mine;
            eventfd_write(engine->wake_fd, 1);
        }
        pthread_cond_wait(&engine->changed, &engine->lock);
    }
    if (!mine.done)
        mine.status =
            gl_fail(err, GL_UNAVAILABLE, "%s",
                    engine->finished ? engine->end.message : "the workers are restarting");
    pthread_mutex_unlock(&engine->lock);
    return mine.status;
}

/* ---- Recovery. */

bool gl_engine_await_failure(gl_engine *engine, gl_engine_failure *failure) {
    pthread_mutex_lock(&engine->lock);
    while (!engine->unreported && engine->end.status == GL_OK)
        pthread_cond_wait(&engine->changed, &engine->lock);
    bool open = engine->end.status == GL_OK;
    *failure = engine->failure;
    engine->unreported = false;
    pthread_mutex_unlock(&engine->lock);
    return open;
}

void gl_engine_resume(gl_engine *engine, gl_cluster *cluster) {
    pthread_mutex_lock(&engine->lock);
    if (engine->end.status == GL_OK) {
        engine->inbox.replacement = gl_cluster_hold(cluster);
        eventfd_write(engine->wake_fd, 1);
    }
    pthread_mutex_unlock(&engine->lock);
}

void gl_engine_give_up(gl_engine *engine, const gl_error *cause) {
    end_engine(engine, cause->message, true);
}

/* ---- The end. */

void gl_engine_drain(gl_engine *engine, double seconds) {
    pthread_mutex_lock(&engine->lock);
    engine->drain_until = fmin(engine->drain_until, gl_seconds() + seconds);
    publish_phase(engine);
    pthread_mutex_unlock(&engine->lock);
}

void gl_engine_wait(gl_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    while (!engine->finished)
        pthread_cond_wait(&engine->changed, &engine->lock);
    pthread_mutex_unlock(&engine->lock);
}

void gl_engine_stop(gl_engine *engine) {
    end_engine(engine, "Gramline is shutting down", false);
    gl_engine_wait(engine);
}

bool gl_engine_has_failed(const gl_engine *engine) {
    return engine->phase == GL_ENGINE_ENDED && engine->failed;
}

void gl_engine_destroy(gl_engine *engine) {
    if (!engine)
        return;
    gl_engine_stop(engine);
    pthread_join(engine->thread, NULL);
    gl_scheduler_destroy(engine->scheduler);
    gl_grammar_cache_destroy(engine->info.grammars);
    free(engine->masks);
    gl_cluster_release(engine->cluster);
    close(engine->wake_fd);
    pthread_cond_destroy(&engine->changed);
    pthread_mutex_destroy(&engine->lock);
    pthread_mutex_destroy(&engine->scheduling);
    free(engine->fds);
    free(engine);
}
