/* How a batch runs. A batch of any size travels in parts of about a thousand requests, each of
 * which is one call, so that memory does not grow with the input.
 *
 * A reader thread (start_parts) reads lines until a part is full or the input pauses, starts the
 * part's call at once, and queues the part. It stays up to WEIGHT_AHEAD ahead, so that the engine
 * never runs dry, and each call says how many requests are before it, so that earlier lines go
 * first.
 *
 * The main thread (write_part) takes the parts in order. It receives a part's updates, and writes
 * each line as soon as it and all before it have ended. So the output is always in the order of the
 * input, and --resume can go on from any crash. The results of later parts wait in their streams.
 *
 * If a call ends with requests unanswered, the main thread waits for the server and sends just
 * those again. If the target is gone for good, reading stops, and every request that has been
 * read and not answered gets an error, which --resume will run again. */
#include "launch/batch/batch.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "coordinator/api/openai/model_name.h"
#include "launch/batch/input/audio.h"
#include "launch/batch/journal.h"
#include "launch/batch/part.h"
#include "launch/batch/printer.h"
#include "launch/batch/retry.h"
#include "launch/cli/exit_status.h"

/* A part's weight is its number of requests, or more if they are long. Each part takes a thread of
 * the server, so even one line from a slow pipe weighs LEAST_WEIGHT, which limits the number of
 * open parts. */
enum { BYTES_PER_WEIGHT = 4096, LEAST_WEIGHT = 32, FULL_WEIGHT = 1024, WEIGHT_AHEAD = 8192 };

struct gl_batch_job {
    const char *input_path;
    gl_journal journal;
    gl_batch_target target;
    gl_retry retry;
    gl_progress progress;
    gl_error read_fault, write_fault, target_fault;
    atomic_uint open_requests; /* of the parts that are not wholly written */

    pthread_mutex_t lock; /* guards the members below */
    pthread_cond_t changed;
    gl_part *first, *last;
    size_t weight; /* of the parts that wait to be written */
    uint64_t lines_read;
    bool all_read, abandoned;
};

gl_status gl_batch_open(gl_batch_files files, gl_batch_job **out, gl_error *err) {
    gl_batch_job *batch = *out = gl_alloc(1, sizeof *batch);
    *batch = (gl_batch_job){.input_path = files.input,
                            .lock = PTHREAD_MUTEX_INITIALIZER,
                            .changed = PTHREAD_COND_INITIALIZER};
    if (gl_journal_open(files, &batch->journal, err) == GL_OK)
        return GL_OK;
    gl_batch_close(batch);
    *out = NULL;
    return err->status;
}

gl_status gl_batch_check_model(gl_batch_job *batch, const gl_identity *identity, gl_error *err) {
    return batch->journal.identity ? GL_OK : gl_journal_set_model(&batch->journal, identity, err);
}

void gl_batch_close(gl_batch_job *batch) {
    if (!batch)
        return;
    gl_journal_close(&batch->journal, &batch->write_fault);
    gl_target_clear(&batch->target);
    pthread_cond_destroy(&batch->changed);
    pthread_mutex_destroy(&batch->lock);
    free(batch);
}

static size_t weigh(const gl_part *part) {
    size_t count = GL_MAX(part->line_count, part->request_count);
    return GL_MAX(GL_MAX(count, LEAST_WEIGHT), part->bytes / BYTES_PER_WEIGHT);
}

/* Adds what the line itself does not hold: a recording's bytes, and the adapter that it means. */
static void complete_line(const gl_batch_job *batch, gl_batch_line *line) {
    char *refusal = gl_openai_choose_model(&line->openai, batch->target.model);
    if (refusal)
        gl_batch_line_break(line, refusal);
    free(refusal);
    gl_batch_audio_load(line, batch->input_path);
}

/* Takes lines until the part is full or the input pauses. *more is whether others may follow. */
static gl_part *read_part(gl_batch_job *batch, bool *more) {
    gl_part *part = gl_alloc(1, sizeof *part);
    gl_input_event event = GL_INPUT_LINE;
    while (weigh(part) < FULL_WEIGHT) {
        gl_batch_line line;
        event = gl_journal_next(&batch->journal, part->line_count == 0, &line, &batch->read_fault);
        if (event != GL_INPUT_LINE)
            break;
        complete_line(batch, &line);
        gl_part_add(part, line);
    }
    *more = event == GL_INPUT_LINE || event == GL_INPUT_PAUSED;
    return part;
}

static void *start_parts(void *context) {
    gl_batch_job *batch = context;
    for (bool more = true; more;) {
        gl_part *part = read_part(batch, &more);
        gl_part_start_call(part, &batch->target, UINT32_MAX, batch->open_requests);
        batch->open_requests += part->request_count;
        pthread_mutex_lock(&batch->lock);
        *(batch->first ? &batch->last->next : &batch->first) = part;
        batch->last = part;
        batch->weight += weigh(part);
        batch->lines_read += part->line_count;
        more = more && !batch->abandoned;
        batch->all_read = !more;
        pthread_cond_broadcast(&batch->changed);
        while (more && batch->weight >= WEIGHT_AHEAD)
            pthread_cond_wait(&batch->changed, &batch->lock);
        pthread_mutex_unlock(&batch->lock);
    }
    return NULL;
}

/* Waits for the next part. Returns NULL after the last. */
static gl_part *take_part(gl_batch_job *batch) {
    pthread_mutex_lock(&batch->lock);
    while (!batch->first && !batch->all_read)
        pthread_cond_wait(&batch->changed, &batch->lock);
    gl_part *part = batch->first;
    if (part) {
        batch->first = part->next;
        batch->weight -= weigh(part);
        pthread_cond_broadcast(&batch->changed);
    }
    pthread_mutex_unlock(&batch->lock);
    return part;
}

static gl_status record(gl_batch_job *batch, gl_batch_line *line, gl_api_result *results) {
    gl_text_buffer text = {0};
    gl_progress_count_end(&batch->progress,
                          gl_batch_print(line, results, batch->target.model, &text));
    gl_status status =
        gl_journal_record(&batch->journal, line, gl_text_of(&text), &batch->write_fault);
    free(text.bytes);
    for (uint32_t i = 0; i < line->request_count; i++)
        gl_api_result_clear(&results[i]);
    return status;
}

/* Writes the results that the order of the input allows. Returns whether the output took them. */
static bool write_ready(gl_batch_job *batch, gl_part *part) {
    gl_api_result *results;
    bool written = true;
    for (gl_batch_line *line; written && (line = gl_part_take(part, &results));) {
        gl_progress_hide(&batch->progress);
        written = record(batch, line, results) == GL_OK;
    }
    if (written && part->line_count > 0)
        written = gl_journal_flush(&batch->journal, &batch->write_fault) == GL_OK;
    if (!written)
        gl_journal_interrupt(&batch->journal);

    pthread_mutex_lock(&batch->lock);
    batch->abandoned = !written;
    batch->progress.read = batch->journal.earlier.kept + batch->lines_read;
    batch->progress.all_read = batch->all_read;
    pthread_mutex_unlock(&batch->lock);
    gl_progress_show(&batch->progress);
    return written;
}

/* A later part's call holds room on the server until its results are read, and that may be the
 * very room that this part waits for. */
static void read_a_later_part(gl_batch_job *batch) {
    pthread_mutex_lock(&batch->lock);
    gl_part *later = batch->first;
    while (later && !later->stream)
        later = later->next;
    pthread_mutex_unlock(&batch->lock);
    if (!later)
        return;
    while (gl_part_receive(later, &batch->target, &batch->progress))
        continue;
    gl_part_finish_call(later, &batch->target, &(gl_error){0}); /* its turn will bring a retry */
}

/* Unless the failed call can be made again, gives its requests an error. */
static void handle_failure(gl_batch_job *batch, gl_part *part, gl_error *fault) {
    uint32_t asked = (uint32_t)part->call.n_requests;
    bool goes_on = batch->target_fault.status == GL_OK;
    if (gl_rpc_was_busy(fault) && gl_retry_is_stuck(&batch->retry))
        read_a_later_part(batch);
    if (goes_on &&
        gl_retry_await(&batch->retry, &batch->target, asked, &batch->progress, fault) == GL_OK)
        return;
    if (goes_on && fault->status == GL_RESOURCE_EXHAUSTED) { /* one request, too large to send */
        gl_api_result_fail(&part->results[part->asked[0]], GL_INVALID_ARGUMENT, fault->message);
        part->unanswered--;
        return;
    }
    if (goes_on)
        batch->target_fault = *fault;
    gl_journal_interrupt(&batch->journal);
    /* Whatever the cause was, this code makes --resume run them again. */
    gl_part_fail(part, GL_UNAVAILABLE, batch->target_fault.message);
}

/* Only this thread sets `abandoned`, so it reads that without the lock. */
static void write_part(gl_batch_job *batch, gl_part *part) {
    for (;;) {
        uint32_t unanswered = part->unanswered;
        while (!batch->abandoned && write_ready(batch, part) &&
               gl_part_receive(part, &batch->target, &batch->progress))
            continue;
        gl_error fault;
        gl_status status = gl_part_finish_call(part, &batch->target, &fault);
        gl_retry_note(&batch->retry, part->call.n_requests, unanswered - part->unanswered);
        if (batch->abandoned || part->lines_taken == part->line_count)
            return;
        if (status != GL_OK)
            handle_failure(batch, part, &fault);
        gl_part_start_call(part, &batch->target, batch->retry.most_requests, 0);
    }
}

static bool log_fault(const gl_error *fault) {
    if (fault->status != GL_OK)
        gl_log("%s", fault->message);
    return fault->status != GL_OK;
}

/* Closes the output and says how the batch went. */
static int conclude(gl_batch_job *batch) {
    gl_journal *journal = &batch->journal;
    gl_progress_hide(&batch->progress);
    bool cut_short = log_fault(&batch->target_fault);
    if (log_fault(&batch->read_fault) && batch->lines_read == 0)
        return GL_EXIT_USAGE;
    if (batch->target.engine) {
        gl_engine_status status = gl_engine_get_status(batch->target.engine);
        batch->progress.drafted_tokens = status.drafted_tokens;
        batch->progress.accepted_tokens = status.accepted_tokens;
    }
    /* The flush makes an empty batch leave an empty file. */
    if (!batch->abandoned && gl_journal_finish(journal, &batch->write_fault) == GL_OK)
        gl_progress_summarise(&batch->progress);
    const char *resumable = journal->output.is_named_file ? journal->output.name : NULL;
    if (batch->write_fault.status == GL_OK)
        gl_batch_output_close(&journal->output, &batch->write_fault);
    cut_short = log_fault(&batch->write_fault) || cut_short || batch->read_fault.status != GL_OK;
    if (cut_short && resumable)
        gl_log("%s is not complete; --resume goes on with it", resumable);
    return cut_short || batch->progress.failed ? GL_EXIT_FAILED : GL_EXIT_OK;
}

static bool start_thread(pthread_t *thread, void *(*run)(void *), gl_batch_job *batch) {
    int fault = pthread_create(thread, NULL, run, batch);
    if (fault)
        gl_log("cannot start a thread: %s", strerror(fault));
    return !fault;
}

static int process(gl_batch_job *batch) {
    gl_error err;
    if (gl_target_fetch_tokens(&batch->target, &err) != GL_OK ||
        gl_batch_check_model(batch, &batch->target.identity, &err) != GL_OK)
        return gl_failed_to_start(&err);
    batch->progress = gl_progress_start();
    batch->progress.ended = batch->journal.earlier.kept;
    batch->progress.failed = batch->journal.earlier.failed;
    pthread_t reader;
    if (!start_thread(&reader, start_parts, batch))
        return GL_EXIT_USAGE;
    for (gl_part *part; (part = take_part(batch)); gl_part_destroy(part)) {
        write_part(batch, part);
        batch->open_requests -= part->request_count;
    }
    pthread_join(reader, NULL);
    return conclude(batch);
}

/* A signal or a dead worker must end the batch even while it waits for its next line. */
static void *end_input_with_engine(void *context) {
    gl_batch_job *batch = context;
    gl_engine_wait(batch->target.engine);
    gl_journal_interrupt(&batch->journal);
    return NULL;
}

int gl_batch_run(gl_batch_job *batch, gl_engine *engine, const gl_api_request *defaults) {
    batch->target = gl_target_of_engine(engine, defaults);
    batch->retry = gl_retry_start(0);
    pthread_t watcher;
    if (!start_thread(&watcher, end_input_with_engine, batch))
        return GL_EXIT_USAGE;
    int exit_status = process(batch);
    gl_engine_stop(engine);
    pthread_join(watcher, NULL);
    return exit_status;
}

int gl_batch_submit(gl_batch_job *batch, gl_rpc_client *client, uint32_t reconnect_seconds) {
    batch->retry = gl_retry_start(reconnect_seconds);
    gl_error err;
    if (gl_retry_connect(&batch->retry, client, &batch->target, &err) != GL_OK)
        return gl_failed_to_start(&err);
    return process(batch);
}
