/* xgrammar.h: the part of XGrammar that is used, with its exceptions turned into results. A process
 * has one vocabulary and one grammar. */
#ifndef GL_COORDINATOR_GRAMMAR_PROCESS_XGRAMMAR_H
#define GL_COORDINATOR_GRAMMAR_PROCESS_XGRAMMAR_H
#include <stdbool.h>

#include "coordinator/grammar/protocol.h"

/* A token of no bytes is never allowed. */
bool gl_xgrammar_load_vocabulary(uint32_t tokens, const uint32_t *sizes, const char *bytes);
/* XGrammar only warns of what it does not enforce, so a warning is a failure too. */
gl_compiled_message gl_xgrammar_compile(const char *format);
/* Fills each row's state and mask, in `words` + 1 words. The matcher keeps only the fresh tokens.
 */
void gl_xgrammar_answer(gl_query_message query, const int32_t *tokens, uint32_t words,
                        uint32_t *rows);

#endif
