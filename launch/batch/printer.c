#include "launch/batch/printer.h"

#include <inttypes.h>

#include "base/memory.h"
#include "coordinator/api/json_text.h"
#include "coordinator/api/openai/response.h"

/* Nothing predicts the prompt's first token, so its lists start with null. */
static void open_list(gl_text_buffer *out, const char *name, bool of_prompt) {
    gl_put_format(out, of_prompt ? ", \"prompt_%s\": [null" : ", \"%s\": [", name);
}

static void put_logprobs(gl_text_buffer *out, bool of_prompt, const float *values, size_t count) {
    open_list(out, "logprobs", of_prompt);
    for (size_t i = 0; i < count; i++) {
        gl_put_separator(out, i + of_prompt);
        gl_put_float(out, values[i]);
    }
    gl_put(out, "]");
}

static void put_alternatives(gl_text_buffer *out, bool of_prompt,
                             Gramline__V1__Alternatives *const *rows, size_t count) {
    open_list(out, "top_logprobs", of_prompt);
    for (size_t row = 0; row < count; row++) {
        gl_put_separator(out, row + of_prompt);
        gl_put(out, "[");
        for (size_t i = 0; i < GL_MIN(rows[row]->n_token_ids, rows[row]->n_logprobs); i++) {
            gl_put_separator(out, i);
            gl_put_format(out, "{\"token_id\": %d, \"logprob\": ", rows[row]->token_ids[i]);
            gl_put_float(out, rows[row]->logprobs[i]);
            gl_put(out, "}");
        }
        gl_put(out, "]");
    }
    gl_put(out, "]");
}

static void put_transcript(gl_text_buffer *out, const gl_api_update *answer) {
    gl_put(out, ", \"frames\": ");
    gl_put_integers(out, (const int32_t *)answer->frames, answer->n_frames);
    gl_put(out, ", \"words\": [");
    for (size_t i = 0; i < answer->n_words; i++) {
        gl_put_separator(out, i);
        gl_put(out, "{\"word\": ");
        gl_put_string(out, gl_text_of_string(answer->words[i]->word));
        gl_put(out, ", \"start\": ");
        gl_put_float(out, answer->words[i]->start);
        gl_put(out, ", \"end\": ");
        gl_put_float(out, answer->words[i]->end);
        gl_put(out, "}");
    }
    gl_put(out, "], \"attention\": ");
    gl_put_string(out, gl_text_of_string(answer->attention));
    gl_put(out, ", \"duration\": ");
    gl_put_float(out, answer->duration);
}

static void put_calls(gl_text_buffer *out, const gl_api_update *answer) {
    gl_put(out, ", \"tool_calls\": [");
    for (size_t i = 0; i < answer->n_tool_calls; i++) {
        const gl_api_tool_call *call = answer->tool_calls[i];
        gl_put_separator(out, i);
        gl_put(out, "{\"id\": ");
        gl_put_string(out, gl_text_of_field(call->id));
        gl_put(out, ", \"type\": \"function\", \"function\": {\"name\": ");
        gl_put_string(out, gl_text_of_string(call->function->name));
        gl_put(out, ", \"arguments\": ");
        gl_put_string(out, gl_text_of_field(call->function->arguments));
        gl_put(out, "}}");
    }
    gl_put(out, "]");
}

static void put_answer(gl_text_buffer *out, const gl_api_request *request,
                       const gl_api_update *answer) {
    gl_put(out, ", \"text\": ");
    gl_put_string(out, gl_text_of_field(answer->text));
    if (answer->reasoning_content.len > 0 || request->separate_reasoning) {
        gl_put(out, ", \"reasoning_content\": ");
        gl_put_string(out, gl_text_of_field(answer->reasoning_content));
    }
    if (request->tools.len > 0)
        put_calls(out, answer);
    gl_put(out, ", \"token_ids\": ");
    gl_put_integers(out, answer->token_ids, answer->n_token_ids);
    gl_put(out, ", \"finish_reason\": ");
    gl_put_string(out, gl_text_of_string(answer->finish_reason));
    if (request->logprobs_set_case)
        put_logprobs(out, false, answer->logprobs, answer->n_logprobs);
    if (request->logprobs > 0)
        put_alternatives(out, false, answer->top_logprobs, answer->n_top_logprobs);
    if (request->prompt_logprobs_set_case)
        put_logprobs(out, true, answer->prompt_logprobs, answer->n_prompt_logprobs);
    if (request->prompt_logprobs > 0)
        put_alternatives(out, true, answer->prompt_top_logprobs, answer->n_prompt_top_logprobs);
    if (request->return_prompt_token_ids) {
        gl_put(out, ", \"prompt_token_ids\": ");
        gl_put_integers(out, answer->prompt_token_ids, answer->n_prompt_token_ids);
    }
    if (request->audio_set_case)
        put_transcript(out, answer);
    gl_put_format(
        out,
        ", \"usage\": {\"prompt_tokens\": %u, \"completion_tokens\": %u, \"cached_tokens\": %u",
        answer->usage->prompt_tokens, answer->usage->completion_tokens,
        answer->usage->cached_tokens);
    if (answer->usage->reasoning_tokens > 0)
        gl_put_format(out, ", \"reasoning_tokens\": %u", answer->usage->reasoning_tokens);
    gl_put(out, "}");
}

static void put_error(gl_text_buffer *out, const Gramline__V1__Error *error) {
    gl_put(out, ", \"error\": {\"code\": ");
    gl_put_string(out, gl_text_of_string(error->code));
    gl_put(out, ", \"message\": ");
    gl_put_string(out, gl_text_of_string(error->message));
    gl_put(out, "}");
}

/* Opens a line of OpenAI's Batch API, which wraps the response that HTTP would have carried. */
static void put_openai_fields(gl_text_buffer *out, const gl_batch_line *line,
                              const gl_api_result *results, const Gramline__V1__Error *error,
                              const gl_served_model *served) {
    gl_put_format(out, "{\"id\": \"batch_req_%" PRIu64 "\", \"custom_id\": ", line->place);
    gl_put_value(out, line->id);
    gl_put_format(out,
                  ", \"response\": {\"status_code\": %d, \"request_id\": \"req_%" PRIu64
                  "\", \"body\": ",
                  gl_openai_http_status(error), line->place);
    if (error)
        gl_openai_put_error(out, error);
    else
        gl_openai_put_response(out, &line->openai, results, served, line->place);
    gl_put(out, error ? "}" : "}, \"error\": null");
}

bool gl_batch_print(const gl_batch_line *line, const gl_api_result *results,
                    const gl_served_model *served, gl_text_buffer *out) {
    Gramline__V1__Error broken = GRAMLINE__V1__ERROR__INIT;
    broken.code = (char *)gl_status_name(GL_INVALID_ARGUMENT);
    broken.message = line->fault;
    const Gramline__V1__Error *error = line->fault ? &broken : NULL;
    for (uint32_t i = 0; i < line->request_count && !error; i++)
        error = results[i].whole->error;

    if (line->format == GL_FORMAT_NATIVE) {
        gl_put(out, "{\"id\": ");
        gl_put_value(out, line->id);
        if (!error)
            put_answer(out, line->requests[0], results[0].whole);
    } else {
        put_openai_fields(out, line, results, error, served);
    }
    if (error)
        put_error(out, error);
    gl_put(out, "}\n");
    return error;
}
