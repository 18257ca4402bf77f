/* exit_status.h: how every command ends. */
#ifndef GL_LAUNCH_CLI_EXIT_STATUS_H
#define GL_LAUNCH_CLI_EXIT_STATUS_H
#include "base/log.h"
#include "base/status.h"

enum {
    GL_EXIT_OK = 0,
    GL_EXIT_FAILED = 1, /* some requests failed */
    GL_EXIT_USAGE = 2,  /* bad usage, or failure to start */
};

/* Logs the error, and returns the exit status for it. */
static inline int gl_failed_to_start(const gl_error *err) {
    gl_log("%s", err->message);
    return GL_EXIT_USAGE;
}

#endif
