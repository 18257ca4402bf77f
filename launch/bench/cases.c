#include "launch/bench/cases.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/memory.h"
#include "coordinator/api/request/clip_fields.h"
#include "kernels/ops.h"

enum {
    DEFAULT_TOKENS = 32,
    DEFAULT_DECODE_TOKENS = 64,
    DEFAULT_PREFILL_TOKENS = 512,
    DEFAULT_ARRIVALS = 100,
    DEFAULT_CLIP_SECONDS = 30,
    MOST_AUDIO_SECONDS = 36 * 3600, /* in a run: 4 GB of samples */
    MOST_GRID_SIDE = 1024,
};
static const double LEAST_RATE = 1e-3, MOST_RATE = 1e6;
/* A run's requests and the time of each token are all in memory at once. */
static const uint64_t MOST_REQUESTS = 1 << 20, MOST_TOKENS = 1 << 28;

typedef struct {
    uint32_t count;
    double items[GL_MOST_CASES];
} rate_list;

static gl_status parse_rates(const char *text, rate_list *rates, gl_error *err) {
    for (const char *at = text; rates->count < GL_MOST_CASES;) {
        char *end;
        double rate = rates->items[rates->count++] = strtod(at, &end);
        if (!(rate >= LEAST_RATE && rate <= MOST_RATE) || (*end && *end != ','))
            break;
        if (!*end)
            return GL_OK;
        at = end + 1;
    }
    return gl_fail(err, GL_INVALID_ARGUMENT,
                   "--rate takes up to %d numbers from %g to %.0f, separated by commas, not '%s'",
                   GL_MOST_CASES, LEAST_RATE, MOST_RATE, text);
}

static uint32_t item_or(const gl_number_list *list, uint32_t index, uint32_t otherwise) {
    return list->count ? list->items[list->count == 1 ? 0 : index] : otherwise;
}

static gl_status count_cases(const gl_load_flags *flags, const rate_list *rates, uint32_t *count,
                             gl_error *err) {
    uint32_t lengths[] = {flags->prompt_tokens.count,
                          flags->output_tokens.count,
                          flags->audio_seconds.count,
                          flags->concurrency.count,
                          flags->requests.count,
                          flags->context.count,
                          rates->count};
    for (size_t i = 0; i < GL_COUNT(lengths); i++) {
        if (lengths[i] > 1 && *count > 1 && lengths[i] != *count)
            return gl_fail(
                err, GL_INVALID_ARGUMENT,
                "the lists of --prompt-tokens, --output-tokens, --context, --audio-seconds, "
                "--concurrency, --rate and --requests must have one length, or a single number");
        *count = GL_MAX(*count, lengths[i]);
    }
    return GL_OK;
}

static gl_status check_size(const gl_bench_case *shape, const gl_request_list *file,
                            gl_error *err) {
    if (file && shape->requests > file->count)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--requests is %u, but --input has only %u",
                       shape->requests, file->count);
    if (shape->concurrency > shape->requests)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "--concurrency is %u, but there are only %u requests", shape->concurrency,
                       shape->requests);
    uint64_t prompt = shape->decode_only ? 1 : shape->prompt_tokens;
    if (shape->requests > MOST_REQUESTS ||
        shape->requests * (prompt + shape->output_tokens) > MOST_TOKENS)
        return gl_fail(err, GL_INVALID_ARGUMENT, "a run has at most %llu requests and %llu tokens",
                       (unsigned long long)MOST_REQUESTS, (unsigned long long)MOST_TOKENS);
    return GL_OK;
}

static gl_status check_context(const gl_load_flags *flags, bool has_file, gl_error *err) {
    if (has_file || flags->prompt_tokens.count || flags->spread || flags->rates ||
        flags->requests.count)
        return gl_fail(
            err, GL_INVALID_ARGUMENT,
            "--context is steady decoding without prompts, so --prompt-tokens, --spread, "
            "--input, --rate and --requests do not go with it");
    for (uint32_t i = 0; i < flags->output_tokens.count; i++)
        if (flags->output_tokens.items[i] < 2)
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "--context needs --output-tokens of 2 or more");
    return GL_OK;
}

static gl_status check_flags(const gl_load_flags *flags, const gl_request_list *file,
                             gl_error *err) {
    if (flags->context.count)
        GL_TRY(check_context(flags, file != NULL, err));
    if (flags->rates && flags->concurrency.count)
        return gl_fail(err, GL_INVALID_ARGUMENT, "give --rate or --concurrency, not both");
    if (file && (flags->prompt_tokens.count || flags->output_tokens.count || flags->spread))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "--input sets the lengths, so --prompt-tokens, --output-tokens and --spread "
                       "do not go with it");
    if (file && (flags->audio_seconds.count || flags->attention))
        return gl_fail(
            err, GL_INVALID_ARGUMENT,
            "--input has the clips, so --audio-seconds and --attention do not go with it");
    if (flags->attention && !gl_parse_mask(flags->attention, &(gl_key_mask){0}))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "--attention takes full, local:L,R or chunked:L,R, not '%s'",
                       flags->attention);
    if (flags->spread > 100)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--spread is a percentage, so at most 100");
    return GL_OK;
}

gl_status gl_list_cases(const gl_load_flags *flags, const gl_request_list *file,
                        gl_case_list *cases, gl_error *err) {
    rate_list rates = {0};
    if (flags->rates)
        GL_TRY(parse_rates(flags->rates, &rates, err));
    GL_TRY(check_flags(flags, file, err));
    bool decode_only = flags->context.count > 0;
    *cases = (gl_case_list){.count = file || flags->spread,
                            .must_run_at_once = !file && !rates.count && !flags->requests.count,
                            .sweeps = decode_only && !flags->concurrency.count,
                            .for_text = flags->prompt_tokens.count || flags->output_tokens.count,
                            .for_speech = flags->audio_seconds.count || flags->attention,
                            .attention = flags->attention};
    GL_TRY(count_cases(flags, &rates, &cases->count, err));
    for (uint32_t i = 0; i < cases->count; i++) {
        uint32_t concurrency = rates.count ? 0 : item_or(&flags->concurrency, i, 1);
        uint32_t requests = file ? file->count : rates.count ? DEFAULT_ARRIVALS : concurrency;
        uint32_t length = file ? 0 : decode_only ? DEFAULT_DECODE_TOKENS : DEFAULT_TOKENS;
        const gl_number_list *prompts = decode_only ? &flags->context : &flags->prompt_tokens;
        cases->items[i] =
            (gl_bench_case){.prompt_tokens = item_or(prompts, i, length),
                            .output_tokens = item_or(&flags->output_tokens, i, length),
                            .spread = flags->spread,
                            .audio_seconds = item_or(&flags->audio_seconds, i, 0),
                            .requests = item_or(&flags->requests, i, requests),
                            .concurrency = concurrency,
                            .rate = rates.items[rates.count > 1 ? i : 0],
                            .decode_only = decode_only};
        GL_TRY(check_size(&cases->items[i], file, err));
    }
    return GL_OK;
}

static void list_defaults(gl_case_list *cases, uint32_t max_context) {
    uint32_t longest = GL_MAX(max_context, 2), few = GL_MIN(DEFAULT_TOKENS, longest / 2);
    gl_bench_case one = {
        .prompt_tokens = few, .output_tokens = few, .requests = 1, .concurrency = 1};
    cases->items[0] = cases->items[1] = one;
    cases->items[1].prompt_tokens = GL_MIN(DEFAULT_PREFILL_TOKENS, longest - 1);
    cases->items[1].output_tokens = 1;
    cases->count = 2;
}

/* Returns how many sequences of this length can run at once. */
static uint32_t room_for(uint32_t length, const gl_deployment *grid) {
    uint64_t in_lane = GL_MIN(grid->kv_tokens / GL_ROUND_UP(length, GL_PAGE_TOKENS),
                              (uint64_t)grid->max_sequences * grid->stages);
    if (grid->state_slots > 0)
        in_lane = GL_MIN(in_lane, grid->state_slots);
    return (uint32_t)GL_MIN(in_lane * grid->lanes, UINT32_MAX);
}

static gl_status check_length(const gl_bench_case *shape, const gl_case_list *cases,
                              const gl_bench_target *target, gl_error *err) {
    uint64_t length = gl_bench_case_longest(shape);
    if (length > target->max_context)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "%s %u and --output-tokens %u%s exceed the context of %u tokens",
                       shape->decode_only ? "--context" : "--prompt-tokens", shape->prompt_tokens,
                       shape->output_tokens, shape->spread ? ", with their spread," : "",
                       target->max_context);
    uint32_t room = room_for((uint32_t)length, target->deployment);
    if (cases->must_run_at_once && shape->concurrency > room)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "--concurrency is %u, but only %u sequences of %u tokens can run at once%s",
                       shape->concurrency, room, (uint32_t)length,
                       shape->decode_only ? "" : "; with --requests the others may queue");
    return GL_OK;
}

static gl_status add_load(gl_case_list *cases, gl_bench_case shape, uint32_t load, gl_error *err) {
    const gl_bench_case *last = &cases->items[GL_MAX(cases->count, 1) - 1];
    if (cases->count > 0 && last->concurrency == load && last->prompt_tokens == shape.prompt_tokens)
        return GL_OK;
    if (cases->count == GL_MOST_CASES)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "these contexts make over %d cases; give fewer, or --concurrency",
                       GL_MOST_CASES);
    shape.requests = shape.concurrency = load;
    cases->items[cases->count++] = shape;
    return check_size(&shape, NULL, err);
}

/* With a speed for each user, the loads are the most that get it in each prediction. Otherwise they
 * are a lone user, one for each lane and stage, twice as many and so on, until there is no room. */
static gl_status sweep(gl_case_list *cases, gl_bench_case shape, const gl_bench_target *target,
                       gl_error *err) {
    const gl_deployment *grid = target->deployment;
    uint32_t room = room_for((uint32_t)gl_bench_case_longest(&shape), grid);
    gl_prediction kinds = target->run_design ? GL_PREDICTIONS : GL_FOR_THE_DESIGN;
    for (gl_prediction kind = 0; target->most_at_speed && kind < kinds; kind++) {
        uint32_t most = target->most_at_speed(target, kind, shape.prompt_tokens, room);
        GL_TRY(add_load(cases, shape, GL_MAX(most, 1), err));
    }
    if (target->most_at_speed)
        return GL_OK;
    for (uint64_t load = 1; load < room; load = GL_MAX(2 * load, grid->stages * grid->lanes))
        GL_TRY(add_load(cases, shape, (uint32_t)load, err));
    return add_load(cases, shape, room, err);
}

/* Cases are listed before the model is known, so one with no length has the default for text. */
static gl_status fit_clips(gl_case_list *cases, double longest, gl_error *err) {
    if (cases->for_text)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "this is a speech model; give --audio-seconds in place of --prompt-tokens "
                       "and --output-tokens");
    if (cases->count == 0)
        cases->items[cases->count++] =
            (gl_bench_case){.prompt_tokens = DEFAULT_TOKENS, .requests = 1, .concurrency = 1};
    for (gl_bench_case *shape = cases->items; shape < cases->items + cases->count; shape++) {
        if (shape->prompt_tokens && !shape->audio_seconds)
            shape->audio_seconds = (uint32_t)GL_MAX(GL_MIN(DEFAULT_CLIP_SECONDS, longest), 1);
        shape->prompt_tokens = shape->output_tokens = 0;
        shape->attention = cases->attention;
        if (gl_bench_case_longest_clip(shape) > longest)
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "--audio-seconds %u%s exceeds the limit of %g s", shape->audio_seconds,
                           shape->spread ? ", with its spread," : "", longest);
        if (gl_bench_case_longest_clip(shape) * shape->requests > MOST_AUDIO_SECONDS)
            return gl_fail(err, GL_INVALID_ARGUMENT, "a run has at most %d hours of audio",
                           MOST_AUDIO_SECONDS / 3600);
    }
    return GL_OK;
}

gl_status gl_fit_cases(gl_case_list *cases, const gl_bench_target *target, gl_error *err) {
    if (target->max_audio_seconds > 0)
        return fit_clips(cases, target->max_audio_seconds, err);
    if (cases->for_speech)
        return gl_fail(
            err, GL_INVALID_ARGUMENT,
            "--audio-seconds and --attention need a speech model, but this is a text model");
    if (cases->count == 0)
        list_defaults(cases, target->max_context);
    for (const gl_bench_case *shape = cases->items; shape < cases->items + cases->count; shape++)
        if (shape->prompt_tokens)
            GL_TRY(check_length(shape, cases, target, err));
    if (!cases->sweeps)
        return GL_OK;
    gl_case_list given = *cases;
    cases->count = 0;
    for (uint32_t i = 0; i < given.count; i++)
        GL_TRY(sweep(cases, given.items[i], target, err));
    return GL_OK;
}

static bool read_side(const char **at, uint32_t *side) {
    if (!isdigit((unsigned char)**at))
        return false;
    char *end;
    unsigned long value = strtoul(*at, &end, 10);
    *at = end;
    *side = (uint32_t)value;
    return value >= 1 && value <= MOST_GRID_SIDE;
}

gl_status gl_parse_grids(const char *text, gl_grid_list *grids, gl_error *err) {
    const char *at = text;
    for (grids->count = 0; grids->count < GL_MOST_CASES; at++) {
        gl_grid *grid = &grids->items[grids->count++];
        grid->tp_size = 1;
        if (!read_side(&at, &grid->stages) || *at++ != 'x' || !read_side(&at, &grid->lanes))
            break;
        if (*at == 'x' && (at++, !read_side(&at, &grid->tp_size)))
            break;
        if (*at && *at != ',')
            break;
        if (!*at)
            return GL_OK;
    }
    return gl_fail(
        err, GL_INVALID_ARGUMENT,
        "--layouts takes up to %d of STAGESxLANES or STAGESxLANESxT, such as 4x8,2x4x4, not '%s'",
        GL_MOST_CASES, text);
}
