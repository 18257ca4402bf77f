#include "launch/bench/measure/figures.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"

static int compare_values(const void *a, const void *b) {
    double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

static size_t rank_of(size_t count, uint32_t percent) {
    return GL_CEIL_DIV(percent * count, 100) - 1;
}

double gl_percentile(double *values, size_t count, uint32_t percent) {
    qsort(values, count, sizeof *values, compare_values);
    return values[rank_of(count, percent)];
}

static gl_latency latency_of(double *seconds, size_t count) {
    if (count == 0)
        return (gl_latency){0};
    double median = gl_percentile(seconds, count, 50); /* which sorts them */
    return (gl_latency){count, median, seconds[rank_of(count, 99)]};
}

static bool succeeded(const gl_recording *recording, uint32_t request) {
    return recording->requests[request].status == GL_OK;
}

/* Lists the times between tokens, and returns how many there are. Tokens that came together, as
 * accepted drafts do, share the time since the one before. */
static size_t list_gaps(const gl_recording *recording, double *seconds) {
    uint32_t *together = gl_alloc(recording->request_count, sizeof *together);
    size_t count = 0;
    for (size_t i = recording->token_count; i-- > 0;) {
        const gl_token_record *token = &recording->tokens[i];
        if (!succeeded(recording, token->request))
            continue;
        uint32_t sharing = ++together[token->request];
        for (; token->gap > 0 && together[token->request] > 0; together[token->request]--)
            seconds[count++] = (double)token->gap / sharing;
    }
    for (uint32_t i = 0; i < recording->request_count; i++)
        for (; together[i] > 0; together[i]--) /* these came with the first token */
            seconds[count++] = 0;
    free(together);
    return count;
}

static void find_latencies(const gl_recording *recording, gl_figures *figures) {
    double *seconds =
        gl_alloc(GL_MAX(recording->request_count, recording->token_count), sizeof *seconds);
    size_t count = 0;
    for (uint32_t i = 0; i < recording->request_count; i++)
        if (succeeded(recording, i) && recording->requests[i].tokens.output > 0)
            seconds[count++] = recording->requests[i].first_token - recording->requests[i].sent;
    figures->first_token = latency_of(seconds, count);
    count = 0;
    for (uint32_t i = 0; i < recording->request_count; i++)
        if (succeeded(recording, i))
            seconds[count++] = recording->requests[i].ended - recording->requests[i].sent;
    figures->request = latency_of(seconds, count);
    figures->between_tokens = latency_of(seconds, list_gaps(recording, seconds));
    count = 0;
    for (uint32_t i = 0; i < recording->request_count; i++) {
        const gl_request_record *request = &recording->requests[i];
        if (succeeded(recording, i) && request->last_token > request->first_token)
            seconds[count++] =
                (request->last_token - request->first_token) / (request->tokens.output - 1);
    }
    figures->user_rate = count ? 1 / gl_percentile(seconds, count, 50) : 0;
    free(seconds);
}

static bool is_within(gl_interval window, double time) {
    return time > window.from && time <= window.to;
}

static double count_output(const gl_recording *recording, gl_interval window) {
    double tokens = 0;
    for (uint32_t i = 0; i < recording->request_count; i++)
        tokens += succeeded(recording, i) && recording->requests[i].tokens.output > 0 &&
                  is_within(window, recording->requests[i].first_token);
    for (size_t i = 0; i < recording->token_count; i++)
        tokens += succeeded(recording, recording->tokens[i].request) &&
                  is_within(window, recording->tokens[i].time);
    return tokens;
}

static gl_window window_of(const gl_recording *recording, gl_interval time) {
    gl_window window = {.time = time, .output_tokens = count_output(recording, time)};
    gl_interval recorded = gl_recorded_part(recording, time);
    if (recorded.to <= recorded.from)
        return window;
    window.stages = gl_alloc(recording->grid.stages, sizeof *window.stages);
    for (uint32_t stage = 0; stage < recording->grid.stages; stage++) {
        gl_stage_shares(recording, stage, recorded, &window.stages[stage], 1);
        for (gl_activity activity = 0; activity < GL_ACTIVITIES; activity++)
            window.mean.of[activity] += window.stages[stage].of[activity] / recording->grid.stages;
    }
    return window;
}

gl_figures gl_figures_of(const gl_recording *recording) {
    gl_figures figures = {.requests = recording->request_count,
                          .failed = recording->failed,
                          .steps = recording->steps_lost + recording->workers[0].count,
                          .minor_faults = recording->minor_faults,
                          .major_faults = recording->major_faults,
                          .peak_resident_bytes = recording->peak_resident_bytes,
                          .drafts = recording->drafts,
                          .forecast = recording->forecast};
    double first_end = INFINITY, last_end = 0, last_sent = 0, prefilled = 0;
    for (uint32_t i = 0; i < recording->request_count; i++) {
        const gl_request_record *request = &recording->requests[i];
        last_sent = fmax(last_sent, request->sent);
        if (!succeeded(recording, i))
            continue;
        figures.prompt_tokens += request->tokens.prompt;
        figures.cached_tokens += request->tokens.cached;
        figures.output_tokens += request->tokens.output;
        figures.audio_seconds += request->audio_seconds;
        first_end = fmin(first_end, request->ended);
        last_end = fmax(last_end, request->ended);
        prefilled = fmax(prefilled, request->first_token);
    }
    find_latencies(recording, &figures);
    double computed = (double)(figures.prompt_tokens - figures.cached_tokens);
    bool is_speech = figures.audio_seconds > 0; /* whose work goes by its frames */
    figures.total = (gl_phase){.seconds = last_end,
                               .tokens = computed + (is_speech ? 0 : figures.output_tokens)};
    if (recording->all_at_once && !is_speech) {
        figures.prefill = (gl_phase){.seconds = prefilled, .tokens = computed};
        figures.decode =
            (gl_phase){.seconds = last_end - prefilled,
                       .tokens = count_output(recording, (gl_interval){prefilled, last_end})};
    }
    figures.whole = window_of(recording, (gl_interval){0, last_end});
    if (recording->context > 0)
        figures.steady = window_of(recording, (gl_interval){prefilled, first_end});
    /* A steady stretch under a tenth of the run would show only noise. */
    else if (last_sent - first_end > last_end / 10)
        figures.steady = window_of(recording, (gl_interval){first_end, last_sent});
    return figures;
}

void gl_figures_free(gl_figures *figures) {
    free(figures->whole.stages);
    free(figures->steady.stages);
}
