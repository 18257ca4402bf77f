/* overlay.h: a fixture with some of its files replaced, as one JSON object:
 *
 *     {"llama-odd/config.json": {...}, "llama-odd/model.safetensors": {its header}}
 *
 * The first key's folder is the fixture, which may be an adapter, such as lora/llama-tiny/narrow.
 * A safetensors file keeps the data that follows its header. */
#ifndef GL_TESTS_FUZZ_OVERLAY_H
#define GL_TESTS_FUZZ_OVERLAY_H
#include "tests/fuzz/fuzzer.h"

/* Calls `visit` with each fixture's folder. */
void fuzz_visit_fixtures(void (*visit)(const char *fixture));
/* Adds those of a fixture's files that match a shell pattern. */
void fuzz_overlay_add(json_t *overlay, const char *fixture, const char *pattern);
/* Lays an overlay out in the current folder, and uses the model. Returns false, and does nothing,
 * for an input that is no JSON object. */
bool fuzz_overlay_try(gl_text input, bool random_weights);

#endif
