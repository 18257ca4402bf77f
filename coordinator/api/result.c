/* Packed messages that follow each other unpack as one, with their lists joined. A later string
 * replaces an earlier one, though, so the text is joined here and sent with the last piece. */
#include "coordinator/api/result.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "coordinator/api/update_pack.h"

/* Returns what the piece that is packed has of the string: all of it, or nothing. */
static ProtobufCBinaryData join(gl_text_buffer *joined, ProtobufCBinaryData more, bool is_last) {
    gl_text_append(joined, (gl_text){(const char *)more.data, more.len});
    return (ProtobufCBinaryData){is_last ? joined->size : 0, (uint8_t *)joined->bytes};
}

void gl_api_result_add(gl_api_result *result, const gl_api_update *update) {
    bool is_last = update->usage || update->error;
    gl_api_update piece = *update;
    piece.index = 0;
    piece.id = (ProtobufCBinaryData){0};
    piece.text = join(&result->text, update->text, is_last);
    piece.reasoning_content = join(&result->reasoning, update->reasoning_content, is_last);
    gl_put_message(&result->packed, &piece.base);
    if (!is_last)
        return;
    gl_api_update *whole =
        gramline__v1__update__unpack(NULL, result->packed.size, (uint8_t *)result->packed.bytes);
    assert(whole);
    gl_api_result_clear(result);
    result->whole = whole;
}

void gl_api_result_fail(gl_api_result *result, gl_status status, const char *message) {
    Gramline__V1__Error error = GRAMLINE__V1__ERROR__INIT;
    error.code = (char *)gl_status_name(status);
    error.message = (char *)message;
    gl_api_update update = GRAMLINE__V1__UPDATE__INIT;
    update.error = &error;
    gl_api_result_clear(result);
    gl_api_result_add(result, &update);
}

void gl_api_result_clear(gl_api_result *result) {
    free(result->text.bytes);
    free(result->reasoning.bytes);
    free(result->packed.bytes);
    gl_message_free(result->whole);
    *result = (gl_api_result){0};
}

gl_status gl_transient_status(const char *code) {
    static const gl_status transient[] = {GL_UNAVAILABLE, GL_RESOURCE_EXHAUSTED};
    for (size_t i = 0; i < GL_COUNT(transient); i++)
        if (strcmp(code, gl_status_name(transient[i])) == 0)
            return transient[i];
    return GL_OK;
}
