/* runner.h: takes recordings through an engine or a server, many at once, and writes in order. */
#ifndef GL_LAUNCH_TRANSCRIBE_RUNNER_H
#define GL_LAUNCH_TRANSCRIBE_RUNNER_H
#include "launch/batch/target.h"
#include "launch/transcribe/writer.h"

typedef struct gl_transcription gl_transcription;

/* Reads those of the writer's files that are pipes, while a signal can still end the wait.
 * `attention` may be NULL. The arguments must outlive it. */
gl_transcription *gl_transcription_create(gl_transcript_writer *writer, const char *attention);
/* Logs each failure and a summary, and returns the exit status. */
int gl_transcription_run(gl_transcription *transcription, const gl_batch_target *target);
/* Accepts NULL. */
void gl_transcription_destroy(gl_transcription *transcription);

#endif
