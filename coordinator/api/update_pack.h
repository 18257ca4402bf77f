/* update_pack.h: writes the engine's updates in the API's wire format. */
#ifndef GL_COORDINATOR_API_UPDATE_PACK_H
#define GL_COORDINATOR_API_UPDATE_PACK_H
#include "coordinator/scheduler/update.h"
#include "proto/inference.h"

/* Appends a GenerateResponse that holds `update`, with the fields that request `index` of the
 * batch asked for. Packed responses that follow each other read as one. */
void gl_update_pack(const gl_api_batch *batch, uint32_t index, const gl_update *update,
                    gl_text_buffer *out);
/* Appends any message, packed. */
void gl_put_message(gl_text_buffer *out, const ProtobufCMessage *message);

#endif
