/* format.h: readies a format, which is JSON in XGrammar's language of structural tags. */
#ifndef GL_COORDINATOR_GRAMMAR_FORMAT_H
#define GL_COORDINATOR_GRAMMAR_FORMAT_H
#include <jansson.h>

#include "coordinator/grammar/matcher.h"

/* Rewrites each schema in the format, bounds its whitespace, and compiles the whole. Only those
 * special tokens are allowed that a tag spells. `request.format` is not read. */
gl_status gl_format_compile(gl_grammar_cache *cache, const gl_tokenizer *tokenizer, uint32_t vocab,
                            json_t *format, gl_grammar_request request, gl_matcher **out,
                            gl_error *err);

#endif
