/* The input is a batch file, and after a form feed the output of an earlier run to resume. It is
 * run on a very small model with the demo's tokenizer, then cut short and resumed. */
#include <unistd.h>

#include "launch/batch/batch.h"
#include "launch/cli/exit_status.h"
#include "tests/fuzz/fuzzer.h"
#include "tests/fuzz/mutate.h"
#include "tests/fuzz/rig.h"

static const char CONFIG[] =
    "{\"architectures\": [\"LlamaForCausalLM\"], \"vocab_size\": 2048, \"hidden_size\": 2, "
    "\"intermediate_size\": 2, \"num_hidden_layers\": 1, \"num_attention_heads\": 1, "
    "\"max_position_embeddings\": 24, \"rms_norm_eps\": 1e-5, \"eos_token_id\": 2}";

static gl_batch_job *batch;
static int exit_status;

static void run_batch(gl_engine *engine, const gl_api_request *defaults) {
    exit_status = gl_batch_run(batch, engine, defaults);
}

/* Returns whether it ran. */
static bool run(fuzz_rig *rig) {
    gl_batch_files files = {.input = "input", .output = "output", .resume = true};
    gl_error err;
    if (!fuzz_ok(gl_batch_open(files, &batch, &err), &err))
        return false;
    assert(fuzz_rig_run(rig) == FUZZ_SERVED);
    gl_batch_close(batch);
    return exit_status != GL_EXIT_USAGE;
}

/* Each must be a whole line that holds a JSON object. */
static size_t count_results(void) {
    gl_text_buffer output = fuzz_read_file("output");
    size_t count = 0;
    assert(fuzz_is_utf8(gl_text_of(&output)));
    for (char *line = output.bytes, *end; *line; line = end + 1, count++) {
        end = strchr(line, '\n');
        assert(end);
        json_t *result =
            json_loadb(line, end - line, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, NULL);
        assert(json_is_object(result));
        json_decref(result);
    }
    free(output.bytes);
    return count;
}

static void run_then_resume(fuzz_rig *rig, size_t kept_bytes) {
    if (!run(rig))
        return;
    size_t results = count_results();
    gl_text_buffer output = fuzz_read_file("output");
    assert(truncate("output", (off_t)(kept_bytes % (output.size + 1))) == 0);
    free(output.bytes);
    assert(run(rig) && count_results() == results);
}

/* The tokenizer and the template are the same for every input, so they are loaded once. */
static void add_text_parts(fuzz_rig *rig) {
    static gl_tokenizer *tokenizer;
    static gl_chat *chat;
    gl_error err;
    if (!tokenizer) {
        fuzz_write_file("chat_template.jinja", fuzz_text("{{ messages[-1].content }}"));
        assert(symlink(DEMO "/model/tokenizer.json", "tokenizer.json") == 0);
        assert(gl_tokenizer_load(".", &tokenizer, &err) == GL_OK);
        chat = gl_chat_load(".", tokenizer);
    }
    rig->tokenizer = tokenizer;
    rig->chat = chat;
}

void fuzz_try(gl_text input) {
    const char *feed = memchr(input.bytes, '\f', input.size);
    size_t end = feed ? (size_t)(feed - input.bytes) : input.size;
    gl_model *model;
    gl_error err;
    if (memmem(input.bytes, input.size, "audio", 5) && memchr(input.bytes, '/', input.size))
        return; /* it could name any file */
    fuzz_write_file("config.json", fuzz_text(CONFIG));
    fuzz_write_file("input", gl_text_slice(input, 0, end));
    assert(gl_model_open(".", &(gl_model_options){.random_weights = true}, &model, &err) == GL_OK);
    fuzz_rig rig = {model, .work = fuzz_work, .use = run_batch};
    add_text_parts(&rig);
    assert(gl_request_defaults_load(".", &rig.defaults, &err) == GL_OK);
    rig.defaults.max_tokens = 1;
    if (feed) {
        fuzz_write_file("output", gl_text_slice(input, end + 1, input.size));
        run(&rig);
    } else {
        run_then_resume(&rig, 37 * input.size);
    }
    gl_request_defaults_clear(&rig.defaults);
    gl_model_close(model);
}

/* Changes one line. */
gl_text_buffer fuzz_mutate(gl_text input) {
    size_t start = fuzz_choose(input.size + 1), end = start;
    while (start > 0 && input.bytes[start - 1] != '\n' && input.bytes[start - 1] != '\f')
        start--;
    while (end < input.size && input.bytes[end] != '\n')
        end++;
    gl_text line = gl_text_slice(input, start, end);
    return fuzz_choose(4) ? fuzz_splice(input, line, fuzz_mutate_json(line)) : (gl_text_buffer){0};
}

static void add_in_utf16(const char *ascii) {
    gl_text_buffer wide = {0};
    gl_text_append(&wide, fuzz_text("\xFF\xFE"));
    for (; *ascii; ascii++)
        gl_text_append(&wide, (gl_text){(char[]){*ascii, '\0'}, 2});
    fuzz_add_seed(gl_text_of(&wide));
    free(wide.bytes);
}

void fuzz_make_seeds(void) {
    static const char *const batches[] = {
        "{'id': 'a', 'prompt': 'And é', 'max_tokens': 3, 'stop': ['th', 'é'], 'temperature': 0.5, "
        "'top_p': 0.9, 'top_k': 4, 'min_p': 0.1, 'seed': 7, 'logprobs': 2, 'prompt_logprobs': 1}\n"
        "{'id': 4, 'prompt_ids': [5, 9], 'max_tokens': 2.0, 'stop_token_ids': [3], 'adapter': "
        "null, "
        "'repetition_penalty': 1.5, 'presence_penalty': 1, 'ignore_eos': true}\n",
        "\xEF\xBB\xBF{'messages': [{'role': 'user', 'content': 'Hi'}]}\r\n\r\n{'prompt': NaN}",
        "[\n{'prompt': 'a'},\n{'prompt': 'b', 'max_tokens': 0}\n]",
        "{'custom_id': 'a', 'method': 'POST', 'url': '/v1/completions', 'body': {'model': 'm', "
        "'prompt': ['a', 'b'], 'max_tokens': 2, 'n': 2, 'echo': true, 'logprobs': 1, 'stop': "
        "'x'}}\n",
        "{'custom_id': 'b', 'url': '/v1/chat/completions', 'body': {'messages': [{'role': 'user', "
        "'content': [{'type': 'text', 'text': 'Hi'}]}], 'logprobs': true, 'top_logprobs': 2}}\n",
        "{'custom_id': 'c', 'url': '/v1/responses', 'body': {'instructions': 'a', 'input': "
        "[{'type': "
        "'reasoning', 'content': [{'text': 'b'}]}, {'type': 'function_call', 'call_id': 'c', "
        "'name': "
        "'f', 'arguments': '{}'}, {'type': 'function_call_output', 'call_id': 'c', 'output': 'd'}, "
        "{'role': 'user', 'content': 'e'}], 'reasoning': {'effort': 'low'}, 'truncation': 'auto', "
        "'text': {'format': {'type': 'text'}}, 'metadata': {}, 'max_output_tokens': 1}}\n",
        "{'id': 1, 'prompt': 'a'}\n{'prompt': 'b'}\n{'prompt': 'c'}\n\f"
        "{'id': 1, 'text': '', 'token_ids': [], 'finish_reason': 'stop'}\n"
        "{'id': 2, 'error': {'code': 'UNAVAILABLE', 'message': 'm'}}\n{'id': 3, 'te",
    };
    for (size_t i = 0; i < GL_COUNT(batches); i++) {
        char *text = fuzz_requote(batches[i]);
        fuzz_add_seed(fuzz_text(text));
        free(text);
    }
    add_in_utf16("{\"prompt\": \"a\"}\r\n{\"prompt_ids\": [1]}");
    gl_text_buffer demo = fuzz_read_file(DEMO "/prompts.jsonl");
    fuzz_add_seed(gl_text_of(&demo));
    free(demo.bytes);
}
