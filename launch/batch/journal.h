/* journal.h: a batch's two files. It gives the lines that are still to do, and records their
 * results so that a later run can go on from them. */
#ifndef GL_LAUNCH_BATCH_JOURNAL_H
#define GL_LAUNCH_BATCH_JOURNAL_H
#include <stdatomic.h>

#include "launch/batch/files.h"
#include "launch/batch/output.h"
#include "launch/batch/resume.h"

/* Threads: one may read while another records. */
typedef struct {
    gl_batch_input *input;
    gl_resumption earlier;
    atomic_bool interrupted;

    gl_batch_output output;
    gl_checksum_file checksums;
    const char *identity;
    gl_text_buffer unwritten;
    bool begun;
    uint64_t gaps_left; /* among the kept results; the output is rewritten until they are filled */
    off_t copied;       /* the old contents are dealt with up to here */
} gl_journal;

/* Close it even if this fails. Until the first flush, an existing output keeps its contents. */
gl_status gl_journal_open(gl_batch_files files, gl_journal *journal, gl_error *err);
/* Call it before recording. Fails if the kept results are of another model. The identity must
 * outlive the journal. */
gl_status gl_journal_set_model(gl_journal *journal, const gl_identity *identity, gl_error *err);
/* Closing twice is harmless. */
gl_status gl_journal_close(gl_journal *journal, gl_error *err);

/* Gives the lines that are run again first, and then reads on as gl_batch_input_next does. */
gl_input_event gl_journal_next(gl_journal *journal, bool wait, gl_batch_line *line, gl_error *err);
/* Makes the next read fail, or the one that is waiting. Any thread may call it. */
void gl_journal_interrupt(gl_journal *journal);
/* `result` is the whole line of the output that answers the next `line`. After one of these three
 * has failed, only close it. */
gl_status gl_journal_record(gl_journal *journal, const gl_batch_line *line, gl_text result,
                            gl_error *err);
gl_status gl_journal_flush(gl_journal *journal, gl_error *err);
/* Flushes for the last time. Gaps that were not reached keep their old errors. */
gl_status gl_journal_finish(gl_journal *journal, gl_error *err);

#endif
