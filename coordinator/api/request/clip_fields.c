#include "coordinator/api/request/clip_fields.h"

#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "coordinator/api/request/fields.h"

static const char *const KINDS[] = {
    [GL_MASK_FULL] = "full", [GL_MASK_LOCAL] = "local", [GL_MASK_CHUNKED] = "chunked"};

gl_mask_name gl_name_mask(gl_key_mask mask) {
    gl_mask_name name = {"full"};
    if (mask.kind != GL_MASK_FULL)
        snprintf(name.text, sizeof name.text, "%s:%u,%u", KINDS[mask.kind], mask.left, mask.right);
    return name;
}

/* Steps over `before` and then a number below 2^31. */
static bool read_count(const char **text, char before, uint32_t *count) {
    if (*(*text)++ != before)
        return false;
    const char *first = *text;
    uint64_t number = 0;
    for (; **text >= '0' && **text <= '9' && number <= INT32_MAX; ++*text)
        number = 10 * number + (uint64_t)(**text - '0');
    *count = (uint32_t)number;
    return *text > first && number <= INT32_MAX;
}

bool gl_parse_mask(const char *text, gl_key_mask *mask) {
    for (size_t kind = 0; kind < GL_COUNT(KINDS); kind++) {
        if (strncmp(text, KINDS[kind], strlen(KINDS[kind])) != 0)
            continue;
        *mask = (gl_key_mask){.kind = (gl_mask_kind)kind};
        text += strlen(KINDS[kind]);
        return (kind == GL_MASK_FULL ||
                (read_count(&text, ':', &mask->left) && read_count(&text, ',', &mask->right))) &&
               !*text;
    }
    return false;
}

static gl_status refuse_mask(const char *text, gl_error *err) {
    char shown[48];
    snprintf(shown, sizeof shown, "\"%.40s\"", text);
    for (char *c = shown; *c; c++)
        *c = *c >= ' ' && *c <= '~' ? *c : '?';
    return gl_field_refuse("attention", "attention", shown, err);
}

/* Names the first field that has no meaning for audio, or returns NULL. Three fields are harmless
 * at one value, since a transcript is decoded greedily, with no alternatives or special tokens. */
static const char *find_text_field(const gl_api_request *request) {
    for (const gl_field *field = gl_fields; field < gl_fields + gl_field_count; field++) {
        if (field->with_audio || !gl_field_is_set(request, field))
            continue;
        const char *shown = field->name;
        if (strcmp(field->name, "skip_special_tokens") == 0)
            shown = request->skip_special_tokens ? NULL : "skip_special_tokens: false";
        else if (strcmp(field->name, "temperature") == 0)
            shown = request->temperature > 0 ? "a temperature above 0" : NULL;
        else if (strcmp(field->name, "logprobs") == 0)
            shown = request->logprobs > 0 ? "logprobs above 0" : NULL;
        if (shown)
            return shown;
    }
    return NULL;
}

gl_status gl_clip_fields_take(const gl_api_request *request, gl_clip_request *out, gl_error *err) {
    const char *text = request->prompt_set_case ? "prompt"
                       : request->n_prompt_ids  ? "prompt_ids"
                       : request->n_messages    ? "messages"
                                                : NULL;
    if (text)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "%s needs a text model, but this is a speech model; give audio alone", text);
    if (!request->audio_set_case)
        return gl_fail(err, GL_INVALID_ARGUMENT, "audio is missing, and this is a speech model");
    const char *misplaced = find_text_field(request);
    if (misplaced)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "%s does not apply to audio, which takes only id, attention and logprobs: 0",
                       misplaced);
    out->has_mask = *request->attention;
    if (out->has_mask && !gl_parse_mask(request->attention, &out->mask))
        return refuse_mask(request->attention, err);
    return GL_OK;
}
