/* trace.c: the report as Trace Event JSON, which ui.perfetto.dev opens.
 * Cases follow one another in time. Each has a process for its workers and one for its requests. */
#include <stdlib.h>

#include "base/memory.h"
#include "launch/bench/report/report.h"

/* This bounds all cases together, so that the file stays under about 60 MB. */
enum { MOST_WORKER_STEPS = 100000 };

typedef struct {
    FILE *to;
    const char *separator;
    uint32_t process;
    double origin;
} trace;

/* Names are the program's own words and numbers, so they need no escaping. */
static void name(trace *self, const char *kind, uint32_t thread, const char *text) {
    fprintf(
        self->to,
        "%s{\"ph\":\"M\",\"name\":\"%s_name\",\"pid\":%u,\"tid\":%u,\"args\":{\"name\":\"%s\"}}",
        self->separator, kind, self->process, thread, text);
    self->separator = ",\n";
}

static void begin_process(trace *self, const gl_series *series, const gl_case_result *result,
                          const char *part) {
    char *text = gl_format("%s: %s: %s", gl_series_label(series).text,
                           gl_case_label(&result->shape).text, part);
    self->process++;
    name(self, "process", 0, text);
    free(text);
}

/* Both ends are rounded alike, since Perfetto drops slices that overlap in part. The caller adds
 * the arguments and two closing braces. */
static void begin_slice(trace *self, uint32_t thread, const char *title, gl_interval time) {
    long long from = (long long)(1e6 * (self->origin + time.from));
    long long to = (long long)(1e6 * (self->origin + time.to));
    fprintf(self->to,
            ",\n{\"ph\":\"X\",\"name\":\"%s\",\"pid\":%u,\"tid\":%u,\"ts\":%lld,\"dur\":%lld,"
            "\"args\":{",
            title, self->process, thread, from, to - from);
}

static void write_worker(trace *self, const gl_recording *recording, uint32_t rank, size_t count) {
    char text[64];
    gl_grid_place place = gl_grid_place_of(recording->grid, rank);
    int length = snprintf(text, sizeof text, "stage %u, lane %u", place.stage, place.lane);
    if (recording->grid.tp_size > 1)
        snprintf(text + length, sizeof text - (size_t)length, ", part %u", place.tp_rank);
    uint32_t thread = self->process << 20 | (rank + 1);
    name(self, "thread", thread, text);
    const gl_worker_record *worker = &recording->workers[rank];
    size_t first = (worker->count - count) / 2;
    double reached = -self->origin;
    for (size_t step = first; step < first + count; step++) {
        gl_segment segments[GL_STEP_SEGMENTS];
        uint32_t made = gl_step_segments(recording, rank, step, segments);
        for (uint32_t i = 0; i < made; i++) {
            gl_interval time = {GL_MAX(segments[i].time.from, reached), segments[i].time.to};
            if (time.to - time.from < 1e-6)
                continue;
            reached = time.to;
            begin_slice(self, thread, GL_ACTIVITY_NAMES[segments[i].activity].title, time);
            fprintf(self->to, "\"step\":%llu,\"tokens\":%u,\"sequences\":%u}}",
                    (unsigned long long)recording->steps_lost + step, worker->steps[step].tokens,
                    worker->steps[step].sequences);
        }
    }
}

static void write_workers(trace *self, const gl_series *series, const gl_case_result *result,
                          size_t most_worker_steps) {
    const gl_recording *recording = &result->recording;
    uint32_t workers = gl_grid_workers(recording->grid);
    size_t count = GL_MIN(recording->workers[0].count, GL_MAX(most_worker_steps / workers, 1));
    char part[80] = "workers";
    if (count < result->warm.steps)
        snprintf(part, sizeof part, "workers, %zu of %zu steps", count, (size_t)result->warm.steps);
    begin_process(self, series, result, part);
    for (uint32_t rank = 0; rank < workers; rank++)
        write_worker(self, recording, rank, count);
}

static void write_request(trace *self, uint32_t thread, const gl_request_record *request,
                          uint32_t number) {
    const struct {
        const char *title;
        gl_interval time;
    } parts[] = {{request->status == GL_OK ? "to first token" : "failed",
                  {request->sent, request->first_token}},
                 {"decode", {request->first_token, request->ended}}};
    for (size_t i = 0; i < 1U + (request->tokens.output > 1); i++) {
        begin_slice(self, thread, parts[i].title, parts[i].time);
        fprintf(self->to, "\"request\":%u,\"prompt_tokens\":%u,\"output_tokens\":%u}}", number,
                request->tokens.prompt, request->tokens.output);
    }
}

/* A request takes the first row that is free. */
static void write_requests(trace *self, const gl_recording *recording) {
    double *free_from = gl_alloc(recording->request_count, sizeof *free_from);
    for (uint32_t i = 0, rows = 0; i < recording->request_count; i++) {
        const gl_request_record *request = &recording->requests[i];
        uint32_t row = 0;
        while (row < rows && free_from[row] > request->sent)
            row++;
        uint32_t thread = self->process << 20 | (row + 1);
        if (row == rows) {
            name(self, "thread", thread, "requests");
            rows++;
        }
        free_from[row] = request->ended;
        write_request(self, thread, request, i + 1);
    }
    free(free_from);
}

void gl_write_trace(const gl_bench_report *report, FILE *to) {
    trace self = {.to = to, .separator = "\n"};
    fprintf(to, "{\"displayTimeUnit\":\"ms\",\"traceEvents\":[");
    for (const gl_series *series = report->series; series < report->series + report->series_count;
         series++)
        for (uint32_t i = 0; i < series->case_count; i++) {
            const gl_case_result *result = &series->cases[i];
            write_workers(&self, series, result,
                          MOST_WORKER_STEPS / report->series_count / series->case_count);
            begin_process(&self, series, result, "requests");
            write_requests(&self, &result->recording);
            self.origin += 1.05 * result->warm.total.seconds;
        }
    fprintf(to, "\n]}\n");
}
