#include "launch/batch/journal.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/log.h"

static gl_status resume(gl_journal *journal, gl_error *err) {
    const char *name = journal->output.name;
    if (!journal->output.is_named_file)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--resume needs a regular file as --output");
    if (journal->output.created)
        return GL_OK;
    gl_resumption *earlier = &journal->earlier;
    GL_TRY(gl_batch_resume(earlier, &journal->checksums, journal->input, err));
    journal->output.kept_bytes = earlier->bytes;
    gl_log("resuming %s, which has %" PRIu64 " result%s", name, earlier->kept,
           earlier->kept == 1 ? "" : "s");
    if (earlier->unconfirmed > 0)
        gl_log("%" PRIu64 " of them have no checksum, and were matched by id and length alone",
               earlier->unconfirmed);
    return GL_OK;
}

gl_status gl_journal_open(gl_batch_files files, gl_journal *journal, gl_error *err) {
    *journal =
        (gl_journal){.earlier = {files.input, files.output, files.retry_failed}, .output.file = -1};
    if (files.retry_failed && !files.resume)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--retry-failed needs --resume");
    if (files.resume && files.overwrite)
        return gl_fail(err, GL_INVALID_ARGUMENT, "give --resume or --overwrite, but not both");
    GL_TRY(gl_batch_input_open(files.input, &journal->input, err));
    if (gl_batch_output_open(files.output, files.overwrite || files.resume,
                             gl_batch_input_descriptor(journal->input), &journal->output,
                             err) != GL_OK) {
        gl_error cause = *err;
        return cause.status != GL_FAILED_PRECONDITION
                   ? cause.status
                   : gl_fail(err, cause.status, "%s, or --resume to go on with it", cause.message);
    }
    GL_TRY(gl_batch_output_lock(&journal->output, err));
    if (journal->output.is_named_file)
        journal->checksums = gl_checksum_file_open(files.output);
    return files.resume ? resume(journal, err) : GL_OK;
}

gl_status gl_journal_set_model(gl_journal *journal, const gl_identity *identity, gl_error *err) {
    journal->identity = identity->parts;
    return gl_resumption_check_model(&journal->earlier, &journal->checksums, identity, err);
}

gl_status gl_journal_close(gl_journal *journal, gl_error *err) {
    gl_batch_input_close(journal->input);
    gl_resumption_clear(&journal->earlier);
    gl_checksum_file_close(&journal->checksums);
    free(journal->unwritten.bytes);
    gl_status status = gl_batch_output_close(&journal->output, err);
    *journal = (gl_journal){.output.file = -1};
    return status;
}

gl_input_event gl_journal_next(gl_journal *journal, bool wait, gl_batch_line *line, gl_error *err) {
    if (journal->earlier.reruns_left == 0)
        return gl_batch_input_next(journal->input, wait, line, err);
    if (journal->interrupted)
        gl_fail(err, GL_CANCELLED, "stopped with %" PRIu64 " failed lines still to run again",
                journal->earlier.reruns_left);
    else if (gl_resumption_next(&journal->earlier, line, err) == GL_OK)
        return GL_INPUT_LINE;
    return GL_INPUT_FAILED;
}

void gl_journal_interrupt(gl_journal *journal) {
    journal->interrupted = true;
    gl_batch_input_interrupt(journal->input);
}

static gl_status end_last_kept_line(gl_journal *journal, gl_error *err) {
    return gl_batch_output_write(&journal->output,
                                 (gl_text){"\n", journal->earlier.lacks_line_feed}, err);
}

/* Results that are not kept go before the checksum file names this model, or a crash in between
 * would leave them under its name. */
static gl_status begin(gl_journal *journal, gl_error *err) {
    if (journal->begun)
        return GL_OK;
    journal->begun = true;
    journal->gaps_left = journal->earlier.gaps;
    GL_TRY(journal->gaps_left > 0 ? gl_batch_output_begin_rewrite(&journal->output, err)
                                  : end_last_kept_line(journal, err));
    gl_checksum_file_begin(&journal->checksums, journal->identity, journal->earlier.lines);
    return GL_OK;
}

gl_status gl_journal_flush(gl_journal *journal, gl_error *err) {
    GL_TRY(begin(journal, err));
    gl_checksum_file_flush(&journal->checksums);
    gl_text text = gl_text_of(&journal->unwritten);
    journal->unwritten.size = 0;
    return gl_batch_output_write(&journal->output, text, err);
}

static gl_status copy_old_lines(gl_journal *journal, off_t end, gl_error *err) {
    if (journal->copied == end)
        return GL_OK;
    GL_TRY(gl_journal_flush(journal, err));
    return gl_batch_output_copy(&journal->output, journal->copied, end, err);
}

static gl_status end_rewrite(gl_journal *journal, gl_error *err) {
    journal->gaps_left = 0;
    GL_TRY(copy_old_lines(journal, journal->earlier.bytes, err));
    GL_TRY(end_last_kept_line(journal, err));
    return gl_batch_output_end_rewrite(&journal->output, err);
}

gl_status gl_journal_record(gl_journal *journal, const gl_batch_line *line, gl_text result,
                            gl_error *err) {
    GL_TRY(begin(journal, err));
    bool fills_gap = journal->gaps_left > 0;
    if (fills_gap) {
        GL_TRY(copy_old_lines(journal, line->old_start, err));
        journal->copied = line->old_end;
    }
    gl_checksum_file_note(
        &journal->checksums, line->place,
        (gl_checksum_entry){line->checksum, gl_checksum(0, result), line->recording});
    gl_text_append(&journal->unwritten, result);
    return fills_gap && --journal->gaps_left == 0 ? end_rewrite(journal, err) : GL_OK;
}

gl_status gl_journal_finish(gl_journal *journal, gl_error *err) {
    GL_TRY(gl_journal_flush(journal, err));
    return journal->gaps_left > 0 ? end_rewrite(journal, err) : GL_OK;
}
