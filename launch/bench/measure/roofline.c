#include "launch/bench/measure/roofline.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "coordinator/api/request/clip_fields.h"
#include "kernels/ops.h"
#include "model/cost/costs.h"

typedef Gramline__V1__SpanShape span_shape;

typedef struct {
    double bytes, flops, fp8_flops, seconds;
} work;

typedef struct {
    gl_bench_target *target;
    gl_peaks peaks;
    const gl_recording *recording;
} accountant;

static span_shape shape_of(double sequences, double tokens, double cached) {
    span_shape shape = GRAMLINE__V1__SPAN_SHAPE__INIT;
    shape.sequences = (uint32_t)sequences;
    shape.tokens = (uint32_t)tokens;
    shape.cached = (uint32_t)cached;
    return shape;
}

static gl_status add_steps(accountant *self, double steps, span_shape *spans, size_t count,
                           work *sum, gl_error *err) {
    gl_step_limit_request request = GRAMLINE__V1__GET_STEP_LIMIT_REQUEST__INIT;
    request.peaks = &self->peaks;
    request.spans = gl_alloc(count, sizeof *request.spans);
    for (size_t i = 0; i < count; i++)
        if (spans[i].sequences > 0 && spans[i].tokens > 0)
            request.spans[request.n_spans++] = &spans[i];
    gl_step_limit limit;
    gl_status status = self->target->step_limit(self->target, &request, &limit, err);
    free(request.spans);
    GL_TRY(status);
    *sum = (work){sum->bytes + steps * limit.bytes, sum->flops + steps * limit.flops,
                  sum->fp8_flops + steps * limit.fp8_flops, sum->seconds + steps * limit.seconds};
    return GL_OK;
}

/* Returns the mean of the tokens that a sequence got from one step. A server's counters include
 * other clients' drafts, so this is held to what a span can have. */
static double tokens_a_step(const gl_recording *recording) {
    double tokens = (double)recording->token_count;
    return tokens > 0 ? tokens / fmax(tokens - (double)recording->drafts.accepted,
                                      tokens / (1 + GL_MAX_DRAFTS))
                      : 1;
}

/* Counts the steps in which spans[0] decodes `tokens` tokens for each of its sequences. A step
 * reads the weights once for all the tokens that it makes. The draft layer and rejected drafts are
 * not work that the model needs. */
static gl_status add_decoding(accountant *self, double tokens, span_shape *spans, size_t count,
                              work *sum, gl_error *err) {
    double each = tokens_a_step(self->recording), steps = tokens / each, longer = fmod(each, 1);
    spans[0].tokens = (uint32_t)each;
    GL_TRY(add_steps(self, steps * (1 - longer), spans, count, sum, err));
    spans[0].tokens++;
    return longer > 0 ? add_steps(self, steps * longer, spans, count, sum, err) : GL_OK;
}

/* Counts the prompts as one step, which reads each weight only once. */
static gl_status add_prompts(accountant *self, work *sum, gl_error *err) {
    const gl_recording *recording = self->recording;
    span_shape *spans = gl_alloc(recording->request_count, sizeof *spans);
    gl_mask_name *masks = gl_alloc(recording->request_count, sizeof *masks);
    for (uint32_t i = 0; i < recording->request_count; i++) {
        gl_token_counts tokens = recording->requests[i].tokens;
        spans[i] = shape_of(recording->requests[i].status == GL_OK, tokens.prompt - tokens.cached,
                            tokens.cached);
        if (recording->requests[i].audio_seconds > 0)
            masks[i] = gl_name_mask(recording->requests[i].mask);
        spans[i].attention = masks[i].text;
    }
    gl_status status = GL_OK;
    for (uint32_t first = 0; first < recording->request_count && status == GL_OK;
         first += GL_MOST_SPAN_SHAPES)
        status = add_steps(self, 1, spans + first,
                           GL_MIN(recording->request_count - first, GL_MOST_SPAN_SHAPES), sum, err);
    free(masks);
    free(spans);
    return status;
}

/* The tokens that each request got after `time`, for the caller to free. */
static uint32_t *count_tokens_after(const gl_recording *recording, double time) {
    uint32_t *counts = gl_alloc(recording->request_count, sizeof *counts);
    for (size_t i = 0; i < recording->token_count; i++) {
        const gl_token_record *token = &recording->tokens[i];
        counts[token->request] +=
            token->time > time && recording->requests[token->request].status == GL_OK;
    }
    return counts;
}

/* Counts decoding as if each step gave tokens to every request that still lacked one. */
static gl_status add_decode(accountant *self, double from, work *sum, gl_error *err) {
    const gl_recording *recording = self->recording;
    uint32_t *left = count_tokens_after(recording, from);
    gl_status status = GL_OK;
    while (status == GL_OK) {
        uint32_t sequences = 0, steps = UINT32_MAX;
        double context = 0;
        for (uint32_t i = 0; i < recording->request_count; i++) {
            if (left[i] == 0)
                continue;
            gl_token_counts tokens = recording->requests[i].tokens;
            sequences++;
            steps = GL_MIN(steps, left[i]);
            context += tokens.prompt + tokens.output - 1 - left[i];
        }
        if (sequences == 0)
            break;
        context =
            recording->context ? recording->context - 1 : context / sequences + (steps - 1) / 2.0;
        span_shape span = shape_of(sequences, 1, context);
        status = add_decoding(self, steps, &span, 1, sum, err);
        for (uint32_t i = 0; i < recording->request_count; i++)
            left[i] -= GL_MIN(left[i], steps);
    }
    free(left);
    return status;
}

typedef struct {
    double time;
    int change;
} edge;

static int compare_edges(const void *a, const void *b) {
    double left = ((const edge *)a)->time, right = ((const edge *)b)->time;
    return (left > right) - (left < right);
}

static uint32_t most_decoding_at_once(const gl_recording *recording) {
    edge *edges = gl_alloc(2 * (size_t)recording->request_count, sizeof *edges);
    size_t count = 0;
    for (uint32_t i = 0; i < recording->request_count; i++) {
        const gl_request_record *request = &recording->requests[i];
        edges[count++] = (edge){request->first_token, +1};
        edges[count++] = (edge){nextafter(request->last_token, INFINITY), -1};
    }
    qsort(edges, count, sizeof *edges, compare_edges);
    int now = 0, most = 1;
    for (size_t i = 0; i < count; i++) {
        now += edges[i].change;
        most = GL_MAX(most, now);
    }
    free(edges);
    return (uint32_t)most;
}

/* Counts a mixed load as if every step decoded as many requests as ever did at once, and took an
 * even part of the prompts along. Where that is no token a step, the prompts add no time. */
static gl_status add_mixed(accountant *self, work *sum, gl_error *err) {
    const gl_recording *recording = self->recording;
    double prompt = 0, prompt_context = 0, decoded = 0, decode_context = 0;
    for (uint32_t i = 0; i < recording->request_count; i++) {
        gl_token_counts tokens = recording->requests[i].tokens;
        if (recording->requests[i].status != GL_OK)
            continue;
        double computed = tokens.prompt - tokens.cached, later = GL_MAX(tokens.output, 1) - 1;
        prompt += computed;
        prompt_context += computed * (tokens.cached + computed / 2);
        decoded += later;
        decode_context += later * (tokens.prompt + later / 2);
    }
    if (decoded == 0)
        return add_prompts(self, sum, err);
    double sequences = fmin(most_decoding_at_once(recording), decoded), each = decoded / sequences;
    double steps = each / tokens_a_step(recording);
    double chunk = floor(prompt / steps), context = prompt_context / fmax(prompt, 1);
    double pieces = ceil(chunk / fmax(2 * context, 1)), piece = floor(chunk / fmax(pieces, 1));
    span_shape spans[] = {shape_of(sequences, 1, decode_context / decoded),
                          shape_of(pieces, piece, fmax(context - piece / 2, 0))};
    return add_decoding(self, each, spans, GL_COUNT(spans), sum, err);
}

static void set_shares(gl_phase *phase, work needed, gl_peaks peaks) {
    if (phase->seconds <= 0)
        return;
    phase->bandwidth_share = needed.bytes / peaks.bytes_per_second / phase->seconds;
    double flops = gl_equivalent_flops((gl_effort){0, needed.flops, needed.fp8_flops},
                                       (gl_effort){0, peaks.flops, peaks.fp8_flops});
    phase->arithmetic_share = flops / peaks.flops / phase->seconds;
    phase->limit_share = needed.seconds / phase->seconds;
}

gl_status gl_figures_add_limits(gl_figures *figures, const gl_recording *recording,
                                gl_bench_target *target, gl_peaks peaks, gl_error *err) {
    accountant self = {target, peaks, recording};
    figures->bytes_per_second = peaks.bytes_per_second;
    figures->flops = peaks.flops;
    figures->fp8_flops = peaks.fp8_flops;
    work all = {0}, decode = {0};
    if (figures->audio_seconds > 0) {
        GL_TRY(add_prompts(&self, &all, err));
    } else if (recording->all_at_once) {
        GL_TRY(add_prompts(&self, &all, err));
        set_shares(&figures->prefill, all, peaks);
        GL_TRY(add_decode(&self, figures->prefill.seconds, &decode, err));
        set_shares(&figures->decode, decode, peaks);
        all = (work){all.bytes + decode.bytes, all.flops + decode.flops,
                     all.fp8_flops + decode.fp8_flops, all.seconds + decode.seconds};
    } else {
        GL_TRY(add_mixed(&self, &all, err));
    }
    set_shares(&figures->total, all, peaks);
    return GL_OK;
}
