#include "launch/cli/progress.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"

#define ERASE_LINE "\r\033[K"

gl_progress gl_progress_start(void) {
    return (gl_progress){.started = gl_seconds(), .on_terminal = isatty(STDERR_FILENO)};
}

void gl_progress_count_tokens(gl_progress *progress, const gl_api_update *update) {
    progress->completion_tokens += update->n_token_ids;
    progress->prompt_tokens += update->usage ? update->usage->prompt_tokens : 0;
    progress->audio_seconds += update->duration;
}

void gl_progress_count_end(gl_progress *progress, bool failed) {
    progress->ended++;
    progress->failed += failed;
}

void gl_progress_show(gl_progress *progress) {
    double now = gl_seconds();
    if (!progress->on_terminal || (progress->visible && now - progress->drawn < 0.1))
        return;
    fprintf(stderr, ERASE_LINE "%" PRIu64 "/%" PRIu64 "%s done, %" PRIu64 " failed, %.1f tokens/s",
            progress->ended, progress->read, progress->all_read ? "" : "+", progress->failed,
            (double)progress->completion_tokens / (now - progress->started));
    progress->drawn = now;
    progress->visible = true;
}

void gl_progress_hide(gl_progress *progress) {
    if (progress->visible)
        fputs(ERASE_LINE, stderr);
    progress->visible = false;
}

void gl_progress_summarise(gl_progress *progress) {
    double seconds = gl_seconds() - progress->started;
    gl_progress_hide(progress);
    if (progress->audio_seconds > 0) {
        gl_log("%" PRIu64 " request%s, %" PRIu64
               " failed; %.1f s of audio in %.2f s: %.1f times real time",
               progress->ended, progress->ended == 1 ? "" : "s", progress->failed,
               progress->audio_seconds, seconds, progress->audio_seconds / seconds);
        return;
    }
    if (progress->drafted_tokens > 0)
        gl_log("%" PRIu64 " of %" PRIu64 " drafted tokens were accepted (%.0f%%)",
               progress->accepted_tokens, progress->drafted_tokens,
               100.0 * (double)progress->accepted_tokens / (double)progress->drafted_tokens);
    gl_log("%" PRIu64 " request%s, %" PRIu64 " failed; %" PRIu64 " prompt and %" PRIu64
           " generated tokens in %.2f s: %.1f tokens/s generated, %.1f in all",
           progress->ended, progress->ended == 1 ? "" : "s", progress->failed,
           progress->prompt_tokens, progress->completion_tokens, seconds,
           (double)progress->completion_tokens / seconds,
           (double)(progress->prompt_tokens + progress->completion_tokens) / seconds);
}

gl_byte_progress gl_byte_progress_start(uint64_t total, bool is_off) {
    double now = gl_seconds();
    return (gl_byte_progress){total, .started = now, .drawn = now, .is_off = is_off,
                              .on_terminal = isatty(STDERR_FILENO)};
}

void gl_byte_progress_show(gl_byte_progress *progress, uint64_t file_size, uint64_t received) {
    progress->received += received;
    double now = gl_seconds(), pause = !progress->on_terminal ? 10 : progress->visible ? 0.1 : 0;
    if (progress->is_off || now - progress->drawn < pause)
        return;
    double done = (double)(progress->earlier_files + file_size), total = (double)progress->total;
    char line[128];
    snprintf(line, sizeof line, "%.0f%%: %.1f of %.1f MB, %.1f MB/s", 100 * done / total,
             done / 1e6, total / 1e6, (double)progress->received / 1e6 / (now - progress->started));
    if (progress->on_terminal)
        fprintf(stderr, ERASE_LINE "%s", line);
    else
        gl_log("downloaded %s", line);
    progress->drawn = now;
    progress->visible = progress->on_terminal;
}

void gl_byte_progress_hide(gl_byte_progress *progress) {
    if (progress->visible)
        fputs(ERASE_LINE, stderr);
    progress->visible = false;
}
