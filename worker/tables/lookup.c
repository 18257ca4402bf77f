#include "worker/tables/lookup.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"

static size_t set_size(size_t count) {
    size_t size = 16;
    while (size < 2 * count)
        size *= 2;
    return size;
}

gl_lookup gl_lookup_create(const gl_worker_context *ctx) {
    size_t most = (size_t)ctx->plan.rows * ctx->model->info.tables;
    size_t workers = ctx->setup->n_shares;
    return (gl_lookup){.ctx = ctx,
                       .rows = gl_alloc(most, sizeof(uint64_t)),
                       .which = gl_alloc(most, sizeof(uint32_t)),
                       .distinct = gl_alloc(most, sizeof(uint64_t)),
                       .starts = gl_alloc(workers + 1, sizeof(uint32_t)),
                       .seen = gl_alloc(set_size(most), sizeof(uint32_t)),
                       .owners = gl_alloc(most, sizeof(uint32_t)),
                       .next = gl_alloc(workers, sizeof(uint32_t))};
}

void gl_lookup_free(gl_lookup *lookup) {
    free(lookup->rows);
    free(lookup->which);
    free(lookup->distinct);
    free(lookup->starts);
    free(lookup->seen);
    free(lookup->owners);
    free(lookup->next);
}

static uint32_t owner_of(const gl_setup_message *setup, uint64_t row) {
    uint32_t low = 0, high = (uint32_t)setup->n_shares - 1;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (row < setup->shares[middle]->end_table_row)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/* Sets which[i] to the first use of rows[i]. */
static void find_first_uses(gl_lookup *lookup) {
    size_t mask = set_size(lookup->count) - 1;
    uint32_t *seen = memset(lookup->seen, 0xFF, (mask + 1) * sizeof *seen);
    for (uint32_t i = 0; i < lookup->count; i++) {
        size_t slot = gl_mix(lookup->rows[i]) & mask;
        while (seen[slot] != UINT32_MAX && lookup->rows[seen[slot]] != lookup->rows[i])
            slot = (slot + 1) & mask;
        if (seen[slot] == UINT32_MAX)
            seen[slot] = i;
        lookup->which[i] = seen[slot];
    }
}

static void group_by_owner(gl_lookup *lookup, const gl_setup_message *setup) {
    memset(lookup->starts, 0, (setup->n_shares + 1) * sizeof *lookup->starts);
    for (uint32_t i = 0; i < lookup->count; i++)
        if (lookup->which[i] == i) {
            lookup->owners[i] = owner_of(setup, lookup->rows[i]);
            lookup->starts[lookup->owners[i] + 1]++;
        }
    for (size_t owner = 0; owner < setup->n_shares; owner++) {
        lookup->next[owner] = lookup->starts[owner];
        lookup->starts[owner + 1] += lookup->starts[owner];
    }
    for (uint32_t i = 0; i < lookup->count; i++) {
        uint32_t first = lookup->which[i];
        lookup->which[i] = first == i ? lookup->next[lookup->owners[i]]++ : lookup->which[first];
        lookup->distinct[lookup->which[i]] = lookup->rows[i];
    }
}

/* Keeps those of the `tokens` rows just hashed that are in `tables` and from `first` to `end`. */
static void keep_rows(gl_lookup *lookup, size_t tokens, gl_table_range tables, uint64_t first,
                      uint64_t end) {
    const uint64_t *hashed = lookup->rows + lookup->count + tables.first;
    size_t kept = lookup->count;
    for (size_t token = 0; token < tokens; token++, hashed += lookup->ctx->model->info.tables)
        for (uint32_t i = 0; i < tables.count; i++) {
            uint64_t row = hashed[i];
            lookup->rows[kept] = row;
            kept += row >= first && row < end;
        }
    lookup->count = kept;
}

static void add_span(gl_lookup *lookup, const gl_span_message *span, gl_table_range tables,
                     bool only_own) {
    const gl_worker_context *ctx = lookup->ctx;
    const gl_model *model = ctx->model;
    const Gramline__Control__Share *own = ctx->setup->shares[ctx->rank];
    model->family->hash(model->config, span->history, span->n_history, span->tokens, span->n_tokens,
                        lookup->rows + lookup->count);
    keep_rows(lookup, span->n_tokens, tables, only_own ? own->first_table_row : 0,
              only_own ? own->end_table_row : UINT64_MAX);
}

static void list_every_use(gl_lookup *lookup) {
    for (uint32_t i = 0; i < lookup->count; i++)
        lookup->which[i] = i;
    memcpy(lookup->distinct, lookup->rows, lookup->count * sizeof *lookup->rows);
    lookup->starts[0] = 0;
    lookup->starts[1] = (uint32_t)lookup->count;
}

void gl_lookup_find(gl_lookup *lookup, const gl_lane_message *lane, gl_table_range tables,
                    bool only_own) {
    lookup->count = 0;
    for (size_t i = 0; i < lane->n_spans; i++)
        add_span(lookup, lane->spans[i], tables, only_own);
    const gl_setup_message *setup = lookup->ctx->setup;
    if (setup->n_shares == 1 && !setup->tables_on_disk) {
        list_every_use(lookup);
        return;
    }
    find_first_uses(lookup);
    group_by_owner(lookup, setup);
}

void gl_lookup_read_ahead(gl_lookup *lookup, const gl_step_message *step, gl_table_disk *disk) {
    for (size_t i = 0; i < step->n_ahead; i++) {
        lookup->count = 0;
        add_span(lookup, step->ahead[i], (gl_table_range){0, lookup->ctx->model->info.tables},
                 true);
        gl_table_disk_expect(disk, lookup->rows, lookup->count);
    }
}
