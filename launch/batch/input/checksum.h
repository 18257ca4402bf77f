/* checksum.h: the checksum by which --resume matches results to requests. Files keep it, so it
 * must be the same in every release. */
#ifndef GL_LAUNCH_BATCH_INPUT_CHECKSUM_H
#define GL_LAUNCH_BATCH_INPUT_CHECKSUM_H
#include "base/text.h"

/* Continues `sum` over more bytes. */
uint32_t gl_checksum(uint32_t sum, gl_text bytes);

#endif
