/* settings.h: what the HF_ variables say, as huggingface_hub reads them. */
#ifndef GL_LAUNCH_HUB_SETTINGS_H
#define GL_LAUNCH_HUB_SETTINGS_H
#include <stdbool.h>

#include "base/status.h"

typedef struct {
    bool offline, hides_progress;
    /* These are the seconds of silence after which a listing, or a file's transfer, fails. */
    long listing_seconds, download_seconds;
} gl_hub_settings;

gl_hub_settings gl_hub_read_settings(void);
/* Returns the hub's address with no slash at its end, for free. It may hold a password. */
char *gl_hub_endpoint(void);
/* Gives the user's token, for free, or NULL if there is none to send. */
gl_status gl_hub_token(char **token, gl_error *err);

#endif
