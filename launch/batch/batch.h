/* batch.h: takes a batch file through an engine or a server, and writes its results. */
#ifndef GL_LAUNCH_BATCH_BATCH_H
#define GL_LAUNCH_BATCH_BATCH_H
#include "coordinator/engine/engine.h"
#include "launch/batch/files.h"
#include "proto/inference.h"
#include "proto/rpc/client.h"

typedef struct gl_batch_job gl_batch_job;

/* Call it before loading a model, so that a mistake shows at once. Until the batch runs, an
 * existing output keeps its contents. The paths must outlive the batch. */
gl_status gl_batch_open(gl_batch_files files, gl_batch_job **out, gl_error *err);
/* Fails if the results that it resumes are of another model. Running it checks that too, so call
 * this only to spare a long load. */
gl_status gl_batch_check_model(gl_batch_job *batch, const gl_identity *identity, gl_error *err);
/* Removes an output that it created if the batch never ran. Accepts NULL. */
void gl_batch_close(gl_batch_job *batch);

/* These two show progress on a terminal, log any fault and a summary, and return the exit status.
 * If the engine ends, or the server stays away, reading stops, and each request that has been read
 * gets an error. gl_batch_run stops the engine when it is done. */
int gl_batch_run(gl_batch_job *batch, gl_engine *engine, const gl_api_request *defaults);
int gl_batch_submit(gl_batch_job *batch, gl_rpc_client *client, uint32_t reconnect_seconds);

#endif
