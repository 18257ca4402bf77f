#include "worker/note_step.h"

/* Only this thread writes, so the sum need not be one atomic step. */
static void add(gl_usage *usage, gl_usage_kind kind, double amount) {
    double old = usage->totals[kind];
    usage->totals[kind] = old + amount;
}

void gl_note_step(gl_usage *usage, const gl_step_time *step, const gl_worker_context *ctx,
                  const gl_table_shard *shard) {
    add(usage, GL_USED_STEPS, 1);
    add(usage, GL_USED_COMPUTE, step->compute);
    add(usage, GL_USED_RECEIVE, step->receive);
    add(usage, GL_USED_TABLE, step->table);
    add(usage, GL_USED_EXCHANGE, step->exchange);
    add(usage, GL_USED_SEND, step->send);
    add(usage, GL_USED_TABLE_ROWS, (double)step->tokens * ctx->tables.count);
    if (!shard || !shard->disk)
        return;
    gl_table_disk_counts disk = gl_table_disk_count(shard->disk);
    usage->totals[GL_USED_DISK_HITS] = (double)disk.hits;
    usage->totals[GL_USED_DISK_MISSES] = (double)disk.misses;
    usage->totals[GL_USED_DISK_READS] = (double)disk.reads;
    usage->totals[GL_USED_DISK_BYTES] = (double)disk.bytes;
}
