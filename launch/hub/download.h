/* download.h: completes a model or a LoRA in the Hugging Face cache. */
#ifndef GL_LAUNCH_HUB_DOWNLOAD_H
#define GL_LAUNCH_HUB_DOWNLOAD_H
#include "base/status.h"

/* Each of the first three includes those before it. */
typedef enum { GL_NEED_CONFIG, GL_NEED_TOKENIZER, GL_NEED_WEIGHTS, GL_NEED_LORA } gl_hub_need;

/* Downloads what is needed of ORG/NAME and is not in the cache, after which gl_locate_model finds
 * it. It makes no request if nothing is lacking, and does nothing for a path. */
gl_status gl_hub_download(const char *name, gl_hub_need need, gl_error *err);

#endif
