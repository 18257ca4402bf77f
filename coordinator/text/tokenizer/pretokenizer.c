/* The pre-tokenizer. Every kind is a pattern and a rule for joining what it separates. */
#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <pcre2.h>
#include <stdlib.h>

#include "base/digest.h"
#include "base/memory.h"
#include "coordinator/text/tokenizer/internal.h"

#define BYTE_LEVEL_PATTERN                                                                         \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

typedef struct {
    const char *name;
    bool joins[2][2]; /* by whether the first and the second of two neighbours matched */
    bool drops_matches;
} behavior;

static const behavior behaviors[] = {
    {.name = "Isolated"},
    {.name = "Contiguous", .joins = {{true, false}, {false, true}}},
    {.name = "MergedWithPrevious", .joins[false][true] = true},
    {.name = "MergedWithNext", .joins[true][false] = true},
    {.name = "Removed", .drops_matches = true},
};

typedef struct {
    pcre2_code *pattern; /* NULL leaves the text whole */
    uint64_t source;     /* a digest of the pattern as the file has it */
    const behavior *behavior;
    bool invert, add_space;
} step;

struct gl_pretokenizer {
    step *steps;
    size_t count;
    bool byte_level;
};

static void append_string(gl_text_buffer *buffer, const char *string) {
    gl_text_append(buffer, gl_text_of_string(string));
}

/* The length of the construct at `at`, if PCRE2 would silently give it another meaning. */
static int foreign_length(const char *at, bool in_class) {
    if (at[0] == '\\')
        return at[1] && strchr("wWbBhHvV", at[1]) ? 2 : 0;
    if (in_class)
        return at[0] == '[' ? 1 : strncmp(at, "&&", 2) == 0 ? 2 : 0;
    if (strncmp(at, "(?m", 3) == 0)
        return 3;
    int bounds = at[0] == '{' ? (int)strspn(at + 1, "0123456789,") : 0;
    bool foreign = bounds && (at[1] == ',' || strncmp(at + 1 + bounds, "}+", 2) == 0);
    return foreign ? bounds + 3 : 0;
}

/* Patterns are written for Oniguruma, whose \s differs from PCRE2's at U+180E. */
static gl_status translate(const char *source, gl_text_buffer *out, gl_error *err) {
    bool in_class = false;
    append_string(out, "");
    for (const char *at = source; *at;) {
        int foreign = foreign_length(at, in_class);
        if (foreign)
            return gl_fail(err, GL_UNIMPLEMENTED, "\"%.*s\" is not supported in the pattern %s",
                           foreign, at, source);
        size_t size = at[0] == '\\' && at[1] ? 2 : 1;
        if (size == 2 && tolower((uint8_t)at[1]) == 's') {
            append_string(out, at[1] == 's' ? "\\p{White_Space}" : "\\P{White_Space}");
        } else if (size == 2 && at[1] == 'u' && strnlen(at, 6) == 6) {
            append_string(out, "\\x{");
            gl_text_append(out, (gl_text){at + 2, 4});
            append_string(out, "}");
            size = 6;
        } else {
            gl_text_append(out, (gl_text){at, size});
        }
        in_class = at[0] == '[' || (in_class && at[0] != ']');
        at += size;
    }
    return GL_OK;
}

static gl_status fail_pattern(gl_error *err, int code, const char *what) {
    PCRE2_UCHAR message[128];
    pcre2_get_error_message(code, message, sizeof message);
    return gl_fail(err, GL_INVALID_ARGUMENT, "%s: %s", what, (char *)message);
}

static gl_status compile(step *out, const char *pattern, uint32_t options, gl_error *err) {
    int code;
    PCRE2_SIZE offset;
    out->pattern = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, options | PCRE2_UTF,
                                 &code, &offset, NULL);
    if (!out->pattern)
        return fail_pattern(err, code, "a split pattern is invalid");
    pcre2_jit_compile(out->pattern, PCRE2_JIT_COMPLETE); /* without it, matching is only slower */
    return GL_OK;
}

static gl_status compile_regex(step *out, const char *source, gl_error *err) {
    gl_text_buffer pattern = {0};
    out->source = gl_digest_string(0, source);
    gl_status status = translate(source, &pattern, err);
    if (status == GL_OK)
        status = compile(out, pattern.bytes, PCRE2_UCP | PCRE2_MULTILINE, err);
    free(pattern.bytes);
    return status;
}

static const behavior *find_behavior(const char *name) {
    for (size_t i = 0; i < GL_COUNT(behaviors); i++)
        if (strcmp(behaviors[i].name, name) == 0)
            return &behaviors[i];
    return NULL;
}

static gl_status read_split(step *out, const json_t *json, gl_error *err) {
    const char *name = gl_part_string(json, "behavior");
    out->behavior = find_behavior(name);
    out->invert = gl_part_flag(json, "invert");
    if (!out->behavior)
        return gl_fail(err, GL_UNIMPLEMENTED, "the split behavior \"%s\" is not supported", name);
    const json_t *pattern = json_object_get(json, "pattern");
    if (*gl_part_string(pattern, "Regex"))
        return compile_regex(out, gl_part_string(pattern, "Regex"), err);
    out->source = gl_digest_json(0, pattern);
    if (*gl_part_string(pattern, "String"))
        return compile(out, gl_part_string(pattern, "String"), PCRE2_LITERAL, err);
    return gl_fail(err, GL_INVALID_ARGUMENT, "a Split has no pattern");
}

static gl_status read_steps(gl_pretokenizer *pretokenizer, const json_t *json, gl_error *err) {
    if (gl_part_is(json, "Sequence")) {
        const json_t *steps = json_object_get(json, "pretokenizers");
        for (size_t i = 0; i < json_array_size(steps); i++)
            GL_TRY(read_steps(pretokenizer, json_array_get(steps, i), err));
        return GL_OK;
    }
    if (pretokenizer->byte_level)
        return gl_fail(err, GL_UNIMPLEMENTED,
                       "the pre_tokenizer \"%s\" is not supported after ByteLevel",
                       gl_part_string(json, "type"));
    pretokenizer->steps = gl_resize(pretokenizer->steps, pretokenizer->count + 1, sizeof(step));
    step *next = &pretokenizer->steps[pretokenizer->count++];
    *next = (step){.behavior = find_behavior("Isolated")};
    if (gl_part_is(json, "Split"))
        return read_split(next, json, err);
    if (gl_part_is(json, "Digits"))
        return compile_regex(next, gl_part_flag(json, "individual_digits") ? "\\p{N}" : "\\p{N}+",
                             err);
    if (!gl_part_is(json, "ByteLevel"))
        return gl_part_unsupported(json, "pre_tokenizer", err);
    pretokenizer->byte_level = true;
    next->add_space = gl_part_flag(json, "add_prefix_space");
    bool splits = !json_is_false(json_object_get(json, "use_regex"));
    return splits ? compile_regex(next, BYTE_LEVEL_PATTERN, err) : GL_OK;
}

gl_status gl_pretokenizer_read(const json_t *json, gl_pretokenizer **out, gl_error *err) {
    gl_pretokenizer *pretokenizer = *out = gl_alloc(1, sizeof *pretokenizer);
    if (json)
        GL_TRY(read_steps(pretokenizer, json, err));
    if (!pretokenizer->byte_level)
        return gl_fail(err, GL_UNIMPLEMENTED, "the pre_tokenizer must end with ByteLevel");
    return GL_OK;
}

void gl_pretokenizer_destroy(gl_pretokenizer *pretokenizer) {
    if (!pretokenizer)
        return;
    for (size_t i = 0; i < pretokenizer->count; i++)
        pcre2_code_free(pretokenizer->steps[i].pattern);
    free(pretokenizer->steps);
    free(pretokenizer);
}

uint64_t gl_pretokenizer_digest(uint64_t digest, const gl_pretokenizer *pretokenizer) {
    for (const step *at = pretokenizer->steps; at < pretokenizer->steps + pretokenizer->count;
         at++) {
        uint64_t traits[] = {at->source, at->invert, at->add_space};
        digest = gl_digest_bytes(digest, traits, sizeof traits);
        digest = gl_digest_string(digest, at->behavior->name);
    }
    return digest;
}

bool gl_pretokenizer_drops_text(const gl_pretokenizer *pretokenizer) {
    bool drops = false;
    for (size_t i = 0; i < pretokenizer->count; i++)
        drops |= pretokenizer->steps[i].behavior->drops_matches;
    return drops;
}

/* One call of gl_pretokenize. */
typedef struct {
    const gl_pretokenizer *pretokenizer;
    pcre2_match_data *match;
    pcre2_match_context *limits;
    gl_piece_sink sink;
    void *context;
} job;

/* One step's progress through one text. [start, end) is the piece that may still grow. */
typedef struct {
    const step *step;
    gl_text text;
    size_t start, end;
    bool matched;
} cursor;

static gl_status run_step(const job *work, const step *current, gl_text text, gl_error *err);

static gl_status flush(const job *work, cursor *at, gl_error *err) {
    gl_text piece = gl_text_slice(at->text, at->start, at->end);
    at->start = at->end;
    if (!piece.size || (at->matched && at->step->behavior->drops_matches))
        return GL_OK;
    return run_step(work, at->step + 1, piece, err);
}

/* Takes the span from the last one's end up to `end`. */
static gl_status take_span(const job *work, cursor *at, size_t end, bool matched, gl_error *err) {
    matched ^= at->step->invert;
    if (!at->step->behavior->joins[at->matched][matched])
        GL_TRY(flush(work, at, err));
    at->end = end;
    at->matched = matched;
    return GL_OK;
}

static gl_status split_text(const job *work, const step *current, gl_text text, gl_error *err) {
    cursor at = {.step = current, .text = text};
    /* An empty match counts anywhere but at the end of another match. */
    for (uint32_t options = PCRE2_NO_UTF_CHECK; current->pattern && at.end < text.size;
         options |= PCRE2_NOTEMPTY_ATSTART) {
        int found = pcre2_match(current->pattern, (PCRE2_SPTR)text.bytes, text.size, at.end,
                                options, work->match, work->limits);
        if (found == PCRE2_ERROR_NOMATCH)
            break;
        if (found < 0)
            return fail_pattern(err, found, "the text cannot be split");
        const PCRE2_SIZE *range = pcre2_get_ovector_pointer(work->match);
        size_t start = range[0], end = range[1]; /* later steps reuse the match data */
        if (at.end < start)
            GL_TRY(take_span(work, &at, start, false, err));
        GL_TRY(take_span(work, &at, end, true, err));
    }
    if (at.end < text.size)
        GL_TRY(take_span(work, &at, text.size, false, err));
    return flush(work, &at, err);
}

static gl_status run_step(const job *work, const step *current, gl_text text, gl_error *err) {
    if (current == work->pretokenizer->steps + work->pretokenizer->count)
        return work->sink(work->context, text, err);
    if (!current->add_space || text.bytes[0] == ' ')
        return split_text(work, current, text, err);
    gl_text_buffer spaced = {0};
    append_string(&spaced, " ");
    gl_text_append(&spaced, text);
    gl_status status = split_text(work, current, gl_text_of(&spaced), err);
    free(spaced.bytes);
    return status;
}

gl_status gl_pretokenize(const gl_pretokenizer *pretokenizer, gl_text text, gl_piece_sink sink,
                         void *context, gl_error *err) {
    enum { LEAST_STEPS = 1 << 20, STEPS_PER_BYTE = 16 };
    job work = {pretokenizer, pcre2_match_data_create(1, NULL), pcre2_match_context_create(NULL),
                sink, context};
    /* A match may go over a long run several times, but may not backtrack without end. */
    if (work.limits)
        pcre2_set_match_limit(
            work.limits, (uint32_t)GL_MIN(LEAST_STEPS + STEPS_PER_BYTE * text.size, UINT32_MAX));
    gl_status status = run_step(&work, pretokenizer->steps, text, err);
    pcre2_match_data_free(work.match);
    pcre2_match_context_free(work.limits);
    return status;
}
