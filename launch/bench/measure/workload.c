#include "launch/bench/measure/workload.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "coordinator/audio/audio.h"
#include "launch/batch/input/audio.h"
#include "launch/batch/input/input.h"
#include "launch/bench/measure/speech.h"

/* The streams of random numbers that one seed gives. */
enum { PROMPT_LENGTHS, OUTPUT_LENGTHS, ARRIVALS };

static gl_status read_requests(gl_batch_input *input, const char *path, gl_request_list *list,
                               gl_error *err) {
    gl_batch_line line;
    for (gl_input_event event;
         (event = gl_batch_input_next(input, true, &line, err)) != GL_INPUT_ENDED;) {
        if (event != GL_INPUT_LINE)
            return err->status;
        gl_batch_audio_load(&line, path);
        gl_status status = line.fault ? gl_fail(err, GL_INVALID_ARGUMENT, "%s", line.fault) : GL_OK;
        for (uint32_t i = 0; i < line.request_count; i++) {
            list->requests = gl_make_room(list->requests, list->count, sizeof *list->requests);
            list->requests[list->count++] = line.requests[i];
            line.requests[i] = NULL;
        }
        gl_batch_line_clear(&line);
        GL_TRY(status);
    }
    return list->count ? GL_OK : gl_fail(err, GL_INVALID_ARGUMENT, "it has no request");
}

gl_status gl_request_list_read(const char *path, gl_request_list *list, gl_error *err) {
    gl_batch_input *input;
    *list = (gl_request_list){0};
    GL_TRY(gl_batch_input_open(path, &input, err));
    gl_status status = read_requests(input, path, list, err);
    gl_batch_input_close(input);
    return status == GL_OK ? GL_OK : gl_fail_within(err, "%s", path);
}

void gl_request_list_free(gl_request_list *list) {
    for (uint32_t i = 0; i < list->count; i++)
        gl_message_free(list->requests[i]);
    free(list->requests);
}

static uint64_t draw(const gl_request_source *source, int stream, uint32_t index) {
    return gl_random(gl_random(source->seed, stream), index);
}

static uint32_t reach(uint32_t length, uint32_t spread) {
    return GL_MIN((uint64_t)length * spread / 100, length - 1);
}

static uint32_t vary(uint32_t length, uint32_t spread, uint64_t random) {
    uint64_t most = reach(length, spread);
    return length - most + random % (2 * most + 1);
}

uint64_t gl_bench_case_longest(const gl_bench_case *shape) {
    if (shape->decode_only)
        return GL_MAX(shape->prompt_tokens, (uint64_t)shape->output_tokens + 1);
    return (uint64_t)shape->prompt_tokens + reach(shape->prompt_tokens, shape->spread) +
           shape->output_tokens + reach(shape->output_tokens, shape->spread);
}

double gl_bench_case_longest_clip(const gl_bench_case *shape) {
    return shape->audio_seconds * (1 + shape->spread / 100.0);
}

/* Requests are sampled, since greedy sequences can fall into one loop and then share their experts.
 */
static gl_api_request *make_request(gl_request_source *source, const gl_bench_case *shape,
                                    uint32_t index) {
    gl_api_request *request = gl_alloc(1, sizeof *request);
    gramline__v1__request__init(request);
    uint64_t key = source->next_prompt++;
    if (shape->audio_seconds) {
        uint32_t samples = vary(shape->audio_seconds * GL_SAMPLE_RATE, shape->spread,
                                draw(source, PROMPT_LENGTHS, index));
        gl_bench_add_clip(request, samples, shape->attention, key);
        return request;
    }
    request->n_prompt_ids = shape->decode_only ? 1
                                               : vary(shape->prompt_tokens, shape->spread,
                                                      draw(source, PROMPT_LENGTHS, index));
    request->prompt_ids = gl_alloc(request->n_prompt_ids, sizeof *request->prompt_ids);
    for (size_t i = 0; i < request->n_prompt_ids; i++)
        request->prompt_ids[i] = (int32_t)(gl_random(key, i) % source->vocab);
    request->ignore_eos = true;
    request->max_tokens_set_case = GRAMLINE__V1__REQUEST__MAX_TOKENS_SET_MAX_TOKENS;
    request->max_tokens =
        (int32_t)vary(shape->output_tokens, shape->spread, draw(source, OUTPUT_LENGTHS, index));
    request->temperature_set_case = GRAMLINE__V1__REQUEST__TEMPERATURE_SET_TEMPERATURE;
    request->temperature = 1;
    request->seed_set_case = GRAMLINE__V1__REQUEST__SEED_SET_SEED;
    request->seed = (int64_t)(key >> 1);
    return request;
}

static double *draw_arrivals(const gl_request_source *source, const gl_bench_case *shape) {
    double *arrivals = gl_alloc(shape->requests, sizeof *arrivals);
    for (uint32_t i = 1; i < shape->requests; i++) {
        double uniform = (double)(draw(source, ARRIVALS, i) >> 11) * 0x1p-53;
        arrivals[i] = arrivals[i - 1] - log1p(-uniform) / shape->rate;
    }
    return arrivals;
}

gl_workload gl_workload_make(gl_request_source *source, const gl_bench_case *shape) {
    gl_api_request **requests = gl_alloc(shape->requests, sizeof *requests);
    for (uint32_t i = 0; i < shape->requests; i++)
        requests[i] = source->file ? source->file->requests[i] : make_request(source, shape, i);
    return (gl_workload){.list = {requests, shape->requests},
                         .owns_requests = !source->file,
                         .concurrency = shape->concurrency,
                         .context = shape->decode_only ? shape->prompt_tokens : 0,
                         .arrivals = shape->rate > 0 ? draw_arrivals(source, shape) : NULL};
}

void gl_workload_free(gl_workload *workload) {
    if (!workload->owns_requests)
        workload->list.count = 0;
    gl_request_list_free(&workload->list);
    free(workload->arrivals);
}

double gl_workload_due(const gl_workload *workload, uint32_t index, uint32_t ended, double now) {
    if (workload->arrivals)
        return workload->arrivals[index];
    return index - ended < workload->concurrency ? now : INFINITY;
}
