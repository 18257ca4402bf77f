/* json.c: the report for scripts. A key, once released, keeps its meaning. */
#include <jansson.h>

#include "launch/bench/report/report.h"
#include "model/cost/constants.h"

enum { FORMAT = 1 };

/* A figure of 0 is unknown, so it is written as null. */
static json_t *positive(double number) {
    return number > 0 ? json_real(number) : json_null();
}

static json_t *count_or_null(uint32_t count) {
    return count ? json_integer(count) : json_null();
}

static json_t *limits_json(double bytes_per_second, double flops, double fp8_flops) {
    return flops > 0 ? json_pack("{sf sf so}", "bytes_per_second", bytes_per_second, "flops", flops,
                                 "fp8_flops", positive(fp8_flops))
                     : json_null();
}

static json_t *phase_json(gl_phase phase) {
    if (phase.tokens <= 0)
        return json_null();
    return json_pack("{sf sI sf so so so}", "seconds", phase.seconds, "tokens",
                     (json_int_t)phase.tokens, "tokens_per_second", gl_phase_rate(phase),
                     "bandwidth_share", positive(phase.bandwidth_share), "arithmetic_share",
                     positive(phase.arithmetic_share), "limit_share", positive(phase.limit_share));
}

static json_t *latency_json(gl_latency latency) {
    return latency.count ? json_pack("{sf sf}", "median", latency.median, "p99", latency.p99)
                         : json_null();
}

static json_t *window_json(const gl_window *window, uint32_t stages) {
    if (!window->stages)
        return json_null();
    json_t *list = json_array();
    for (uint32_t stage = 0; stage < stages; stage++) {
        json_t *shares = json_object();
        for (gl_activity activity = 0; activity < GL_ACTIVITIES; activity++)
            json_object_set_new(shares, GL_ACTIVITY_NAMES[activity].key,
                                json_real(window->stages[stage].of[activity]));
        json_array_append_new(list, shares);
    }
    return json_pack("{sf sf sf so}", "seconds", window->time.to - window->time.from,
                     "output_tokens_per_second", gl_window_rate(window), "busy",
                     1 - window->mean.of[GL_IDLE], "stages", list);
}

static json_t *memory_count(const gl_figures *run, uint64_t count) {
    return gl_has_memory_counts(run) ? json_integer((json_int_t)count) : json_null();
}

static json_t *step_json(const gl_figures *run) {
    json_t *parts = json_object();
    for (gl_time_part part = 0; part < GL_TIME_PARTS; part++)
        json_object_set_new(parts, gl_time_part_name(part), json_real(gl_step_part(run, part)));
    return parts;
}

static json_t *wire_json(gl_wire_bytes bytes) {
    return json_pack("{sI sI}", "within_hosts", (json_int_t)bytes.within_hosts, "between_hosts",
                     (json_int_t)bytes.between_hosts);
}

static json_t *traffic_json(const gl_step_traffic *traffic) {
    return json_pack("{so so so so}", "exchange", wire_json(traffic->exchange), "gathers",
                     wire_json(traffic->gathers), "hand_over", wire_json(traffic->hand_over),
                     "tables", wire_json(traffic->tables));
}

static json_t *run_json(const gl_series *series, const gl_figures *run) {
    uint32_t stages = series->deployment->stages;
    bool text = !gl_is_speech(series);
    const struct {
        const char *key;
        json_t *value;
    } fields[] = {
        {"prefill", phase_json(run->prefill)},
        {"decode", phase_json(run->decode)},
        {"total", phase_json(run->total)},
        {"failed", json_integer(run->failed)},
        {"prompt_tokens", json_integer((json_int_t)run->prompt_tokens)},
        {"cached_tokens", json_integer((json_int_t)run->cached_tokens)},
        {"output_tokens", json_integer((json_int_t)run->output_tokens)},
        {"drafted_tokens", json_integer((json_int_t)run->drafts.drafted)},
        {"accepted_tokens", json_integer((json_int_t)run->drafts.accepted)},
        {"audio_seconds", positive(run->audio_seconds)},
        {"times_real_time", positive(gl_times_real_time(run))},
        {"first_token_seconds", latency_json(run->first_token)},
        {"between_tokens_seconds", latency_json(run->between_tokens)},
        {"request_seconds", latency_json(run->request)},
        {"user_tokens_per_second", positive(run->user_rate)},
        {"worker_tokens_per_second", positive(text ? gl_rate_per_worker(series, run) : 0)},
        {"step_seconds", series->predicted ? step_json(run) : json_null()},
        {"wire_bytes", series->predicted ? traffic_json(&run->forecast.traffic) : json_null()},
        {"whole", window_json(&run->whole, stages)},
        {"steady", window_json(&run->steady, stages)},
        {"limits", limits_json(run->bytes_per_second, run->flops, run->fp8_flops)},
        {"steps", json_integer((json_int_t)run->steps)},
        {"minor_faults", memory_count(run, run->minor_faults)},
        {"major_faults", memory_count(run, run->major_faults)},
        {"peak_resident_bytes", memory_count(run, run->peak_resident_bytes)},
    };
    json_t *object = json_object();
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        json_object_set_new(object, fields[i].key, fields[i].value);
    return object;
}

static json_t *case_json(const gl_series *series, uint32_t layout, uint32_t index) {
    const gl_case_result *result = &series->cases[index];
    const gl_bench_case *shape = &result->shape;
    json_t *runs = json_array();
    for (uint32_t run = 0; run < result->run_count; run++)
        json_array_append_new(runs, run_json(series, &result->runs[run]));
    json_t *error = series->predicts_previous
                        ? json_real(gl_prediction_error(result, &series[-1].cases[index]))
                        : NULL;
    return json_pack(
        "{si sb so so so ss? si si so so so* so so so sb so}", "layout", layout, "predicted",
        series->predicted, "prompt_tokens", count_or_null(shape->prompt_tokens), "output_tokens",
        count_or_null(shape->output_tokens), "audio_seconds", count_or_null(shape->audio_seconds),
        "attention", shape->attention, "spread", shape->spread, "requests", shape->requests,
        "concurrency", count_or_null(shape->concurrency), "rate", positive(shape->rate),
        "prediction_error", error, "warm_up",
        result->warmed ? run_json(series, &result->warm_up) : json_null(), "warm",
        run_json(series, &result->warm), "runs", runs, "decode_only", shape->decode_only, "design",
        series->has_design ? run_json(series, &result->design) : json_null());
}

static json_t *sentences_json(const gl_assumptions *list) {
    json_t *sentences = json_array();
    for (uint32_t i = 0; i < list->count; i++)
        json_array_append_new(sentences, json_string(list->items[i]));
    return sentences;
}

static json_t *assumptions_json(const gl_series *series) {
    if (series->assumptions[GL_FROM_MEASURED_RATES].count == 0)
        return json_null();
    return json_pack("{so so}", "measured_rates",
                     sentences_json(&series->assumptions[GL_FROM_MEASURED_RATES]), "design",
                     sentences_json(&series->assumptions[GL_FOR_THE_DESIGN]));
}

static json_t *constants_json(void) {
    static const char *const KINDS[] = {"measured", "published", "assumed"};
    static const struct {
        const char *name;
        double value;
        gl_evidence evidence;
        const char *source;
    } ROWS[] = {
#define ROW(name, value, evidence, source) {#name, value, GL_##evidence, source},
        GL_CONSTANTS(ROW)
#undef ROW
    };
    json_t *all = json_object();
    for (size_t i = 0; i < sizeof ROWS / sizeof *ROWS; i++)
        json_object_set_new(all, ROWS[i].name,
                            json_pack("{sf ss ss}", "value", ROWS[i].value, "kind",
                                      KINDS[ROWS[i].evidence], "source", ROWS[i].source));
    return all;
}

static json_t *layout_json(const gl_series *series) {
    const gl_deployment *d = series->deployment;
    gl_peaks peaks = gl_series_peaks(series);
    json_t *startup = series->startup_seconds > 0
                          ? json_pack("{sf sf}", "first_token_seconds", series->startup_seconds,
                                      "copy_seconds", series->copy_seconds)
                          : json_null();
    return json_pack("{sb so? so? so? ss sb si si si si so? si si sI so so so so}", "predicted",
                     series->predicted, "device", json_string(d->device), "dtype",
                     json_string(d->dtype), "quantize", json_string(d->quantize), "activations",
                     d->fp8_activations ? "fp8" : "auto", "deterministic", d->deterministic,
                     "stages", d->stages, "lanes", d->lanes, "tensor_parallel",
                     gl_deployment_grid(d).tp_size, "threads", d->threads, "tables",
                     json_string(d->tables), "max_batch_tokens", d->max_batch_tokens, "kv_tokens",
                     d->kv_tokens, "weight_bytes", (json_int_t)d->weight_bytes, "limits",
                     limits_json(peaks.bytes_per_second, peaks.flops, peaks.fp8_flops), "startup",
                     startup, "assumptions", assumptions_json(series), "stated_acceptance",
                     positive(series->stated_drafts.acceptance / 100.0));
}

void gl_write_json(const gl_bench_report *report, FILE *to) {
    json_t *layouts = json_array(), *cases = json_array();
    for (uint32_t s = 0; s < report->series_count; s++) {
        json_array_append_new(layouts, layout_json(&report->series[s]));
        for (uint32_t i = 0; i < report->series[s].case_count; i++)
            json_array_append_new(cases, case_json(&report->series[s], s, i));
    }
    json_t *all = json_pack("{si ss so? so?}", "format", FORMAT, "version", GL_VERSION, "model",
                            json_string(report->model), "input", json_string(report->input));
    json_object_update(all, json_array_get(layouts, 0));
    json_object_set_new(all, "layouts", layouts);
    json_object_set_new(all, "cases", cases);
    if (report->series[report->series_count - 1].predicted)
        json_object_set_new(all, "constants", constants_json());
    json_dumpf(all, to, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
    fprintf(to, "\n");
    json_decref(all);
}
