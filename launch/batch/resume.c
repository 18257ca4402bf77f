#include "launch/batch/resume.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/json.h"
#include "base/log.h"
#include "base/memory.h"
#include "launch/batch/input/audio.h"
#include "launch/batch/input/parser.h"
#include "launch/batch/output.h"

typedef struct {
    gl_resumption *resumption;
    gl_checksum_file *checksums;
    gl_batch_input *input;
    uint64_t number;     /* of the output's line */
    off_t start, end;    /* of that line in the file */
    gl_text_buffer text; /* of that line, with a line feed even if it is torn */
    bool is_torn;
} reader;

/* In the file of reruns, the record's text follows it. */
typedef struct {
    gl_record record;
    gl_line_format format;
    uint64_t place;
    off_t old_start, old_end;
} rerun;

static gl_status refuse(const reader *r, bool has_failed, gl_error *err) {
    gl_error cause = *err;
    return gl_fail(err, GL_FAILED_PRECONDITION,
                   "%s is not the output of this input: its line %" PRIu64
                   " %s; pass %s--overwrite to start again",
                   r->resumption->output_path, r->number, cause.message,
                   has_failed ? "--retry-failed to run failed lines as they are now, or " : "");
}

static bool is_result(const json_t *value) {
    return json_object_get(value, "text") || json_object_get(value, "error") ||
           json_object_get(value, "response");
}

/* Without a checksum, the token counts are all that can show whether a result is this line's. */
static bool has_fitting_usage(const json_t *result, const gl_batch_line *line) {
    const json_t *usage = json_object_get(result, "usage");
    if (!usage || line->request_count != 1)
        return !usage;
    const gl_api_request *request = line->requests[0];
    json_int_t prompt = json_integer_value(json_object_get(usage, "prompt_tokens"));
    json_int_t completion = json_integer_value(json_object_get(usage, "completion_tokens"));
    bool is_counted = request->n_prompt_ids > 0 && !request->truncate_prompt_tokens_set_case;
    return (!is_counted || prompt == (json_int_t)request->n_prompt_ids) &&
           (!request->max_tokens_set_case || completion <= request->max_tokens);
}

/* A recording that has been removed since is no reason to lose its transcript. */
static bool has_same_recording(const reader *r, gl_batch_line *line, uint64_t noted) {
    if (noted != 0)
        gl_batch_audio_load(line, r->resumption->input_path);
    return line->recording == 0 || line->recording == noted;
}

/* `entry` is NULL if the checksum file has none for the result. */
static gl_status compare(const reader *r, const json_t *result, gl_batch_line *line,
                         const gl_checksum_entry *entry, gl_error *err) {
    const char *key = line->format == GL_FORMAT_NATIVE ? "id" : "custom_id";
    char *id = json_dumps(json_object_get(result, key), JSON_ENCODE_ANY);
    gl_status status = GL_OK;
    if (!id || strcmp(id, line->id) != 0)
        status = gl_fail(err, GL_FAILED_PRECONDITION,
                         "has the %s %.80s, but line %" PRIu64 " of the input has %.80s", key,
                         id ? id : "null", line->number, line->id);
    else if (entry ? entry->request != line->checksum : !has_fitting_usage(result, line))
        status =
            gl_fail(err, GL_FAILED_PRECONDITION,
                    "answers another request than line %" PRIu64 " of the input", line->number);
    else if (entry && !has_same_recording(r, line, entry->recording))
        status = gl_fail(err, GL_FAILED_PRECONDITION,
                         "is of another recording than the one that line %" PRIu64
                         " of the input now names",
                         line->number);
    free(id);
    return status;
}

static void keep(reader *r, const json_t *result, const gl_batch_line *line, bool is_confirmed) {
    gl_resumption *so_far = r->resumption;
    bool has_failed = gl_json_field(result, "error");
    so_far->kept++;
    so_far->failed += has_failed;
    so_far->unconfirmed += !is_confirmed;
    so_far->lines = line->place;
    so_far->bytes = r->end;
    so_far->lacks_line_feed = r->is_torn;
    so_far->gaps = so_far->reruns_left;
    if (line->openai.model && !has_failed)
        json_object_set_new(so_far->models, line->openai.model, json_true());
    const json_t *body = json_object_get(json_object_get(result, "response"), "body");
    const char *fingerprint = json_string_value(json_object_get(body, "system_fingerprint"));
    if (fingerprint && !is_confirmed)
        snprintf(so_far->fingerprint, sizeof so_far->fingerprint, "%s", fingerprint);
}

static gl_status lose_reruns(const gl_resumption *resumption, gl_error *err) {
    return gl_fail(err, GL_DATA_LOSS, "cannot keep a temporary file beside %s: %s",
                   resumption->output_path, strerror(errno));
}

static gl_status run_again(reader *r, const gl_batch_line *line, gl_error *err) {
    gl_resumption *so_far = r->resumption;
    if (!so_far->reruns) {
        char *path = gl_hidden_beside(so_far->output_path, "reruns");
        int file = path ? gl_create_anew(path, 0600) : -1;
        so_far->reruns = file >= 0 && unlink(path) == 0 ? fdopen(file, "w+") : NULL;
        free(path);
    }
    rerun item = {gl_batch_input_last_record(r->input), line->format, line->place, r->start,
                  r->end};
    gl_text text = item.record.text;
    if (!so_far->reruns || fwrite(&item, sizeof item, 1, so_far->reruns) != 1 ||
        (text.size > 0 && fwrite(text.bytes, text.size, 1, so_far->reruns) != 1))
        return lose_reruns(so_far, err);
    so_far->reruns_left++;
    return GL_OK;
}

static gl_status keep_or_rerun(reader *r, const json_t *result, gl_batch_line *line,
                               gl_error *err) {
    gl_checksum_entry entry;
    bool has_entry = gl_checksum_file_read_entry(r->checksums, gl_text_of(&r->text), &entry);
    const json_t *error = gl_json_field(result, "error");
    /* An earlier release could not read some lines that this one can, and summed them as empty. */
    bool is_read_anew =
        r->checksums->is_format_1 && has_entry && entry.request != line->checksum && !line->fault;
    if (error && (r->resumption->retry_failed || is_read_anew))
        return run_again(r, line, err);
    if (compare(r, result, line, has_entry ? &entry : NULL, err) != GL_OK)
        return refuse(r, error != NULL, err);
    /* Any other error tells of the server's state, and says nothing sure of the request. */
    const char *code = json_string_value(json_object_get(error, "code"));
    if (code && strcmp(code, gl_status_name(GL_INVALID_ARGUMENT)) != 0)
        return run_again(r, line, err);
    keep(r, result, line, has_entry);
    return GL_OK;
}

static gl_status take_result(reader *r, const json_t *result, gl_error *err) {
    gl_batch_line line;
    gl_input_event event =
        is_result(result) ? gl_batch_input_next(r->input, true, &line, err) : GL_INPUT_ENDED;
    if (event == GL_INPUT_FAILED)
        return err->status;
    if (event != GL_INPUT_LINE) {
        gl_fail(err, GL_FAILED_PRECONDITION,
                is_result(result) ? "comes after the input's last request" : "is not a result");
        return refuse(r, false, err);
    }
    gl_status status = keep_or_rerun(r, result, &line, err);
    gl_batch_line_clear(&line);
    return status;
}

/* A crash leaves the start of an object, and a power cut may leave zeros. */
static gl_status take_line(reader *r, gl_error *err) {
    const char *text = r->text.bytes;
    json_t *result = json_loadb(text, r->text.size, JSON_ALLOW_NUL, NULL);
    bool is_blank = strspn(text, " \t\r\n") == r->text.size;
    bool is_fragment = r->is_torn && !result && (text[0] == '{' || text[0] == '\0');
    gl_status status = is_blank || is_fragment ? GL_OK : take_result(r, result, err);
    json_decref(result);
    return status;
}

gl_status gl_batch_resume(gl_resumption *resumption, gl_checksum_file *checksums,
                          gl_batch_input *input, gl_error *err) {
    const char *output = resumption->output_path;
    reader r = {.resumption = resumption, .checksums = checksums, .input = input};
    resumption->models = json_object();
    GL_TRY(gl_checksum_file_read_header(checksums, err));
    FILE *file = fopen(output, "re");
    gl_status status = GL_OK;
    for (ssize_t size;
         file && status == GL_OK && (size = getline(&r.text.bytes, &r.text.capacity, file)) > 0;) {
        r.number++;
        r.start = r.end;
        r.end += size;
        r.text.size = size;
        r.is_torn = r.text.bytes[size - 1] != '\n';
        gl_text_append(&r.text, (gl_text){"\n", r.is_torn});
        status = take_line(&r, err);
    }
    if (status == GL_OK && (!file || !feof(file)))
        status = gl_fail(err, GL_DATA_LOSS, "cannot read %s: %s", output, strerror(errno));
    if (status == GL_OK && resumption->reruns && fseeko(resumption->reruns, 0, SEEK_SET) != 0)
        status = lose_reruns(resumption, err);
    if (file)
        fclose(file);
    free(r.text.bytes);
    return status;
}

/* Lines may have failed for want of an adapter, so a retry may bring it. But an OpenAI line that
 * named it, and that the model itself answered, would now be answered otherwise. */
static void leave_out_added_adapters(const gl_resumption *resumption, const json_t *earlier,
                                     json_t *now) {
    json_t *adapters = json_object_get(now, "adapters"), *digest;
    const char *name;
    void *next;
    json_object_foreach_safe(adapters, next, name, digest) {
        if (!json_object_get(json_object_get(earlier, "adapters"), name) &&
            !json_object_get(resumption->models, name))
            json_object_del(adapters, name);
    }
}

gl_status gl_resumption_check_model(const gl_resumption *resumption,
                                    const gl_checksum_file *checksums, const gl_identity *now,
                                    gl_error *err) {
    const char *output = resumption->output_path;
    gl_error difference = {0};
    if (resumption->kept == 0)
        return GL_OK;
    /* A checksum file that confirms no result may be another output's, so the results' own
     * fingerprint comes first. */
    bool is_outranked = *resumption->fingerprint && resumption->unconfirmed == resumption->kept;
    if (json_object_size(checksums->identity) > 0 && !is_outranked) {
        json_t *parts = json_loads(now->parts, 0, NULL);
        if (resumption->retry_failed)
            leave_out_added_adapters(resumption, checksums->identity, parts);
        gl_identity_compare(checksums->identity, parts, &difference);
        json_decref(parts);
    } else if (!*resumption->fingerprint) {
        gl_log("%s has no record of its model, so that cannot be checked", output);
    }
    if (difference.status == GL_OK && *resumption->fingerprint &&
        strcmp(resumption->fingerprint, now->fingerprint) != 0)
        gl_fail(&difference, GL_FAILED_PRECONDITION, "system_fingerprint");
    if (difference.status == GL_OK)
        return GL_OK;
    return gl_fail(err, GL_FAILED_PRECONDITION,
                   "%s has the results of another model, which differs in %s; resume with that "
                   "one, or pass --overwrite to start again",
                   output, difference.message);
}

gl_status gl_resumption_next(gl_resumption *resumption, gl_batch_line *line, gl_error *err) {
    rerun item;
    if (fread(&item, sizeof item, 1, resumption->reruns) != 1)
        return lose_reruns(resumption, err);
    size_t size = item.record.text.size;
    char *text = gl_alloc(size + 1, 1);
    bool is_whole = fread(text, 1, size, resumption->reruns) == size;
    if (is_whole) {
        item.record.text.bytes = text;
        *line = gl_batch_parse(&item.record, item.format);
        line->place = item.place;
        line->old_start = item.old_start;
        line->old_end = item.old_end;
        resumption->reruns_left--;
    }
    free(text);
    return is_whole ? GL_OK : lose_reruns(resumption, err);
}

void gl_resumption_clear(gl_resumption *resumption) {
    if (resumption->reruns)
        fclose(resumption->reruns);
    json_decref(resumption->models);
    *resumption = (gl_resumption){0};
}
