/* model_name.h: what the `model` of a line in OpenAI's format chooses. */
#ifndef GL_COORDINATOR_API_OPENAI_MODEL_NAME_H
#define GL_COORDINATOR_API_OPENAI_MODEL_NAME_H
#include "launch/batch/input/line.h"
#include "launch/batch/target.h"

/* Gives the line's requests the adapter that it names. While adapters are loaded, a name that is
 * neither theirs nor the model's breaks the line, or the model would answer in an adapter's place.
 */
void gl_batch_choose_model(gl_batch_line *line, const gl_batch_target *target);

#endif
