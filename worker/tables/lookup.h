/* lookup.h: the table rows that one lane of one stage reads in a step.
 *
 * Every worker gets every step, so a row's owner and its reader work out the same list, and the
 * owner can send its rows unasked. */
#ifndef GL_WORKER_TABLES_LOOKUP_H
#define GL_WORKER_TABLES_LOOKUP_H
#include "worker/context.h"
#include "worker/tables/disk.h"

typedef struct {
    const gl_worker_context *ctx;
    size_t count;
    uint64_t *rows;  /* `count` of them, token by token */
    uint32_t *which; /* for each of `rows`, its place in `distinct` */
    /* In the order of their first use; those of worker w are from starts[w] to starts[w + 1].
     * Where no row comes from a disk or another worker, repeats stay, since one thread would
     * take longer to find them than several take to copy them. */
    uint64_t *distinct;
    uint32_t *starts;

    uint32_t *seen, *owners, *next; /* scratch */
} gl_lookup;

gl_lookup gl_lookup_create(const gl_worker_context *ctx);
void gl_lookup_free(gl_lookup *lookup);
/* Lists the rows of `tables` that a lane of a checked step reads. With `only_own`, other workers'
 * rows are left out. */
void gl_lookup_find(gl_lookup *lookup, const gl_lane_message *lane, gl_table_range tables,
                    bool only_own);
/* Tells `disk` of this worker's rows for the prompt tokens that the step says are due next. */
void gl_lookup_read_ahead(gl_lookup *lookup, const gl_step_message *step, gl_table_disk *disk);

#endif
