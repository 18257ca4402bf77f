/* signals.h: turns signals into an orderly end. SIGINT stops the engine, and SIGTERM and SIGUSR1
 * drain it. SIGHUP has a server reload its credentials, and drains any other command. */
#ifndef GL_LAUNCH_JOB_SIGNALS_H
#define GL_LAUNCH_JOB_SIGNALS_H
#include "coordinator/server/server.h"

/* If the process is still there some seconds after the engine should have ended, it just exits. */
void gl_signals_catch(void);
bool gl_signals_caught(void);
/* Names the engine that signals act on, even those already caught. NULL withdraws it. */
void gl_signals_direct(gl_engine *engine, uint32_t grace_seconds);
/* Names the server that reloads on SIGHUP, and that sends its clients away before a drain. NULL
 * withdraws it. */
void gl_signals_direct_server(gl_server *server);
/* For a worker: leaves to the coordinator the signals that a launcher gives every process. */
void gl_signals_leave(void);

#endif
