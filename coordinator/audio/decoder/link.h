/* link.h: the decoder's end of decoder_protocol.h. Each call ends the process if the socket closes.
 */
#ifndef GL_COORDINATOR_AUDIO_DECODER_LINK_H
#define GL_COORDINATOR_AUDIO_DECODER_LINK_H
#include <stddef.h>

#include "coordinator/audio/decoder_protocol.h"

void gl_link_receive(void *out, size_t size);
/* Sends a message, and the `size` bytes that follow it. */
void gl_link_send(gl_decoder_message message, const void *bytes, size_t size);
/* Reads bytes that lie within the recording. */
void gl_link_fetch(uint64_t offset, void *out, uint32_t count);

#endif
