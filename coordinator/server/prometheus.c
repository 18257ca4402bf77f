/* Where a metric means what one of vLLM's does, it has that name after the prefix. */
#include "coordinator/server/prometheus.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "coordinator/cluster/cluster.h"
#include "coordinator/engine/request_metrics.h"
#include "kernels/ops.h"

typedef struct {
    gl_text_buffer text;
    gl_text_buffer labels; /* of the next sample; model_name is always the first */
    size_t common_labels;
    const char *name; /* of the metric being written */
} page;

static void add(gl_text_buffer *buffer, const char *text) {
    gl_text_append(buffer, gl_text_of_string(text));
}

static void label(page *p, const char *name, const char *value) {
    add(&p->labels, p->labels.size ? "," : "");
    add(&p->labels, name);
    add(&p->labels, "=\"");
    gl_text text = {value, strlen(value)};
    for (size_t at = 0; at < text.size;) {
        int32_t c = gl_text_next(text, &at);
        at += c < 0;
        if (c == '"' || c == '\\' || c == '\n')
            add(&p->labels, "\\");
        gl_text_append_character(&p->labels, c < 0 ? 0xFFFD : c == '\n' ? 'n' : c);
    }
    add(&p->labels, "\"");
}

static void number_label(page *p, const char *name, double value) {
    char digits[32];
    snprintf(digits, sizeof digits, "%.15g", value);
    label(p, name, isinf(value) ? "+Inf" : digits);
}

static void add_owned(page *p, char *lines) {
    add(&p->text, lines);
    free(lines);
}

static void begin(page *p, const char *type, const char *name, const char *help) {
    p->name = name;
    add_owned(p,
              gl_format("# HELP gramline_%s %s\n# TYPE gramline_%s %s\n", name, help, name, type));
}

static void sample(page *p, const char *suffix, double value) {
    add_owned(p, gl_format("gramline_%s%s{%.*s} %.15g\n", p->name, suffix, (int)p->labels.size,
                           p->labels.bytes, value));
    p->labels.size = p->common_labels;
}

static void gauge(page *p, const char *name, const char *help, double value) {
    begin(p, "gauge", name, help);
    sample(p, "", value);
}

static void counter(page *p, const char *name, const char *help, uint64_t value) {
    begin(p, "counter", name, help);
    sample(p, "", (double)value);
}

static double share(uint64_t part, uint64_t whole) {
    return whole ? (double)part / (double)whole : 0;
}

static void write_scheduler(page *p, const gl_engine_status *now) {
    gauge(p, "num_requests_running", "Requests that have a place in a lane.", now->running);
    gauge(p, "num_requests_waiting", "Requests in the queue.", now->waiting);
    gauge(p, "kv_cache_usage_perc", "Share of the KV cache that running requests hold, 0 to 1.",
          share(now->used_pages, now->total_pages));
    gauge(p, "kv_cache_reusable_ratio", "Share of the KV cache that only the prefix cache holds.",
          share(now->cached_pages, now->total_pages));
    gauge(p, "kv_cache_capacity_tokens", "Size of the KV cache, over all lanes.",
          (double)now->total_pages * GL_PAGE_TOKENS);
    gauge(p, "state_pool_usage_ratio", "Share of the recurrent states that running requests hold.",
          share(now->used_states, now->total_states));
    counter(p, "num_preemptions_total", "Times that a running request went back to the queue.",
            now->preemptions);
    counter(p, "spec_decode_num_draft_tokens_total", "Drafted tokens that were verified.",
            now->drafted_tokens);
    counter(p, "spec_decode_num_accepted_tokens_total", "Drafted tokens that were kept.",
            now->accepted_tokens);
    counter(p, "restarts_total", "Times that the workers were started again.", now->restarts);
}

static void write_counts(page *p, const gl_metric_values *metrics) {
    counter(p, "prompt_tokens_total", "Tokens of the prompts that are done, cached or not.",
            metrics->prompt_tokens);
    counter(p, "generation_tokens_total", "Tokens generated.", metrics->generated_tokens);
    counter(p, "prefix_cache_queries_total", "Prompt tokens that the prefix cache could have had.",
            metrics->prompt_tokens);
    counter(p, "prefix_cache_hits_total", "Prompt tokens that came from the prefix cache.",
            metrics->cached_tokens);
    begin(p, "counter", "request_success_total", "Requests that ended with a result.");
    for (gl_finish finish = GL_FINISH_STOP; finish <= GL_FINISH_LENGTH; finish++) {
        label(p, "finished_reason", finish == GL_FINISH_STOP ? "stop" : "length");
        sample(p, "", (double)metrics->successes[finish]);
    }
    /* A series that is there from the start lets Prometheus see its first increase. */
    begin(p, "counter", "request_failure_total",
          "Requests that were refused, cancelled or failed.");
    for (int code = GL_OK + 1; code < GL_STATUS_CODES; code++) {
        label(p, "code", gl_status_name(code));
        sample(p, "", (double)metrics->failures[code]);
    }
}

static const struct {
    const char *name, *help;
} HISTOGRAMS[GL_MEASURE_COUNT] = {
    [GL_TO_FIRST_TOKEN] = {"time_to_first_token_seconds", "From arrival to the first token."},
    [GL_BETWEEN_TOKENS] = {"inter_token_latency_seconds", "From one token to the next."},
    [GL_PER_OUTPUT_TOKEN] = {"request_time_per_output_token_seconds",
                             "A request's mean time from one token to the next."},
    [GL_END_TO_END] = {"e2e_request_latency_seconds", "From arrival to the end."},
    [GL_IN_QUEUE] = {"request_queue_time_seconds", "From arrival to admission."},
    [GL_IN_PREFILL] = {"request_prefill_time_seconds", "From admission to the first token."},
    [GL_IN_DECODE] = {"request_decode_time_seconds", "From the first token to the end."},
    [GL_IN_INFERENCE] = {"request_inference_time_seconds", "From admission to the end."},
    [GL_PROMPT_LENGTH] = {"request_prompt_tokens", "Tokens of a request's prompt."},
    [GL_OUTPUT_LENGTH] = {"request_generation_tokens", "Tokens of a request's output."},
};

static void write_histogram(page *p, gl_measure measure, const gl_histogram *histogram) {
    const double *bounds = gl_bucket_bounds(measure);
    uint64_t count = 0;
    begin(p, "histogram", HISTOGRAMS[measure].name, HISTOGRAMS[measure].help);
    for (size_t i = 0; i == 0 || !isinf(bounds[i - 1]); i++) {
        count += histogram->counts[i];
        number_label(p, "le", bounds[i]);
        sample(p, "_bucket", (double)count);
    }
    sample(p, "_sum", histogram->sum);
    sample(p, "_count", (double)count);
}

/* A row with no name goes on with the metric above it. */
static const struct {
    const char *name, *help, *cause;
} WORKER_COUNTERS[GL_USAGE_KINDS] = {
    [GL_USED_STEPS] = {"stage_steps_total", "Steps that a worker has run.", NULL},
    [GL_USED_COMPUTE] = {"stage_busy_seconds_total", "Time that a worker has computed.", NULL},
    [GL_USED_RECEIVE] = {"stage_wait_seconds_total", "Time that a worker's steps have waited.",
                         "receive"},
    [GL_USED_TABLE] = {.cause = "table"},
    [GL_USED_EXCHANGE] = {.cause = "exchange"},
    [GL_USED_SEND] = {.cause = "send"},
    [GL_USED_TABLE_ROWS] = {"table_rows_read_total", "Table rows that a worker's layers have read.",
                            NULL},
    [GL_USED_DISK_HITS] = {"table_cache_hits_total",
                           "Rows on disk that were in their owner's cache.", NULL},
    [GL_USED_DISK_MISSES] = {"table_cache_misses_total", "Rows on disk that a step waited for.",
                             NULL},
    [GL_USED_DISK_READS] = {"table_disk_reads_total", "Reads of table rows from disk.", NULL},
    [GL_USED_DISK_BYTES] = {"table_disk_read_bytes_total", "Bytes of those reads.", NULL},
};

static void place_labels(page *p, const gl_cluster *cluster, uint32_t rank) {
    const gl_worker_info *worker = &cluster->workers[rank];
    number_label(p, "stage", worker->stage);
    number_label(p, "lane", worker->lane);
    if (cluster->layout.tp_size > 1)
        number_label(p, "tp_rank", worker->tp_rank);
}

static void write_workers(page *p, const gl_cluster *cluster) {
    const gl_worker_info *workers = cluster->workers;
    uint32_t count = cluster->worker_count;
    begin(p, "gauge", "worker_info", "Where each worker runs.");
    for (uint32_t rank = 0; rank < count; rank++) {
        place_labels(p, cluster, rank);
        label(p, "host", workers[rank].host);
        label(p, "device", workers[rank].device);
        sample(p, "", 1);
    }
    for (size_t i = 0; i < GL_COUNT(WORKER_COUNTERS); i++) {
        if (WORKER_COUNTERS[i].name)
            begin(p, "counter", WORKER_COUNTERS[i].name, WORKER_COUNTERS[i].help);
        for (uint32_t rank = 0; rank < count; rank++) {
            place_labels(p, cluster, rank);
            if (WORKER_COUNTERS[i].cause)
                label(p, "cause", WORKER_COUNTERS[i].cause);
            sample(p, "", cluster->usage[rank].totals[i]);
        }
    }
}

/* The counts of single experts stay out of the page, since routing tells something of the text. */
static void write_experts(page *p, const gl_cluster *cluster) {
    gl_expert_room room = cluster->expert_room;
    if (room.experts == 0 || !cluster->expert_loads)
        return;
    begin(p, "gauge", "expert_imbalance_ratio",
          "Load of the experts on each layer's busiest worker, over an even share.");
    for (uint32_t rank = 0; rank < cluster->worker_count; rank += room.workers) {
        const gl_worker_info *worker = &cluster->workers[rank];
        number_label(p, "stage", worker->stage);
        sample(p, "",
               gl_expert_imbalance(cluster->expert_loads, room, cluster->experts,
                                   worker->first_layer, worker->end_layer));
    }
}

static void write_engine(page *p, gl_engine *engine) {
    gl_engine_status status = gl_engine_get_status(engine);
    write_scheduler(p, &status);
    gl_metric_values metrics;
    gl_engine_read_metrics(engine, &metrics);
    write_counts(p, &metrics);
    for (gl_measure measure = 0; measure < GL_MEASURE_COUNT; measure++)
        write_histogram(p, measure, &metrics.histograms[measure]);
    gl_cluster *cluster = gl_engine_hold_cluster(engine);
    write_workers(p, cluster);
    write_experts(p, cluster);
    gl_cluster_release(cluster);
}

char *gl_metrics_page(const char *model_name, bool ready, gl_engine *engine) {
    page p = {0};
    label(&p, "model_name", model_name);
    p.common_labels = p.labels.size;
    label(&p, "version", GL_VERSION);
    gauge(&p, "build_info", "The server's version.", 1);
    gauge(&p, "ready", "1 while health is SERVING, else 0.", ready);
    if (engine)
        write_engine(&p, engine);
    free(p.labels.bytes);
    return p.text.bytes;
}
