/* mutate.h: changes an input's values rather than its bytes. A changed byte seldom leaves JSON or a
 * message that parses, and libFuzzer cannot see into the libraries that parse them. */
#ifndef GL_TESTS_FUZZ_MUTATE_H
#define GL_TESTS_FUZZ_MUTATE_H
#include <protobuf-c/protobuf-c.h>

#include "base/text.h"

/* Each target's. It returns no bytes to leave the input to libFuzzer, as do the next two. */
gl_text_buffer fuzz_mutate(gl_text input);
gl_text_buffer fuzz_mutate_json(gl_text input);
gl_text_buffer fuzz_mutate_message(const ProtobufCMessageDescriptor *type, gl_text input);
/* `whole` with `part`, a slice of it, replaced. It takes over `replacement`. */
gl_text_buffer fuzz_splice(gl_text whole, gl_text part, gl_text_buffer replacement);

/* Reads a libFuzzer dictionary. */
void fuzz_learn_words(const char *path);
/* The choices for one mutation follow from its seed. */
void fuzz_start_choosing(unsigned seed);
size_t fuzz_choose(size_t count);
const char *fuzz_choose_word(void);
/* Near `old`, or at the edge of some range. */
int64_t fuzz_choose_integer(int64_t old);
double fuzz_choose_real(double old);
gl_text_buffer fuzz_choose_text(gl_text old);

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);

#endif
