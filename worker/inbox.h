/* inbox.h: the coordinator's messages, for each of a worker's threads.
 *
 * A single worker reads its link directly. A worker of a job also serves table rows, so a
 * thread reads for it, and steps reach the table server while earlier ones still compute. */
#ifndef GL_WORKER_INBOX_H
#define GL_WORKER_INBOX_H
#include "parallel/control/control.h"

typedef enum { GL_READER_STAGE, GL_READER_TABLE, GL_READER_COUNT } gl_reader;

typedef struct gl_inbox gl_inbox;

gl_status gl_inbox_open(gl_control *control, bool threaded, gl_inbox **out, gl_error *err);
/* Lets the table's reader see the messages that come from now on. The inbox must be threaded. */
void gl_inbox_add_table_reader(gl_inbox *inbox);
/* Gives the reader's next message, which lives until its next call. *out is NULL if none comes
 * within a finite `timeout_seconds`. Fails when no more will come. */
gl_status gl_inbox_next(gl_inbox *inbox, gl_reader reader, double timeout_seconds,
                        const gl_to_worker **out, gl_error *err);
/* Waits for the stage's next message, and leaves it for gl_inbox_next. Its latest lives on. */
gl_status gl_inbox_peek(gl_inbox *inbox, const gl_to_worker **out, gl_error *err);
/* Makes every reader's next call fail, even if messages have come already. */
void gl_inbox_shut(gl_inbox *inbox);
bool gl_inbox_is_shut(gl_inbox *inbox);
/* Call once no reader is left. Accepts NULL. */
void gl_inbox_close(gl_inbox *inbox);

#endif
