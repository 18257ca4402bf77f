/* digest.h: a quick 64-bit hash that tells whether two things have the same content. It is the same
 * on every host and in every release, because result files keep it. It does not resist forgery. */
#ifndef GL_BASE_DIGEST_H
#define GL_BASE_DIGEST_H
#include <jansson.h>
#include <stddef.h>
#include <stdint.h>

/* Each of these adds one item to `digest`, which starts at 0. Where items end counts too. */
uint64_t gl_digest_bytes(uint64_t digest, const void *bytes, size_t size);
uint64_t gl_digest_string(uint64_t digest, const char *text);
uint64_t gl_digest_number(uint64_t digest, uint64_t number);
/* The order of keys and the spacing of the file do not count. Accepts NULL. */
uint64_t gl_digest_json(uint64_t digest, const json_t *value);

#endif
