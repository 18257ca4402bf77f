#include "base/digest.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

uint64_t gl_digest_bytes(uint64_t digest, const void *bytes, size_t size) {
    return XXH3_64bits_withSeed(bytes, size, digest);
}

uint64_t gl_digest_string(uint64_t digest, const char *text) {
    return gl_digest_bytes(digest, text, strlen(text));
}

uint64_t gl_digest_number(uint64_t digest, uint64_t number) {
    return gl_digest_bytes(digest, &number, sizeof number);
}

uint64_t gl_digest_json(uint64_t digest, const json_t *value) {
    char *text = json_dumps(value, JSON_COMPACT | JSON_SORT_KEYS | JSON_ENCODE_ANY);
    digest = gl_digest_string(digest, text ? text : "");
    free(text);
    return digest;
}
