#include "parallel/planner/placement.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "parallel/planner/split.h"

/* Of a host's free memory, the part that is left for the processes themselves. */
static const double HOST_RESERVE = 0.03;
/* The places for tables, from the most wanted to the least. */
static const gl_table_place PLACES[] = {GL_TABLES_HOST, GL_TABLES_DEVICE, GL_TABLES_DISK};

const char *gl_table_place_name(gl_table_place place) {
    return (const char *const[]){"auto", "device", "host", "disk"}[place];
}

const char *gl_table_place_phrase(gl_table_place place) {
    return (const char *const[]){"anywhere", "on the device", "in host memory", "on disk"}[place];
}

static void place_stage(const gl_layout_request *request, const gl_layout_layer *layers,
                        uint32_t first, uint32_t end, gl_grid grid, gl_layout_share *shares) {
    const gl_layout_model *model = &request->model;
    gl_stage_memory memory = model->count_stage(model->context, grid, first, end);
    for (uint32_t w = 0, count = gl_stage_workers(grid); w < count; w++) {
        gl_layout_share *share = &shares[w];
        *share =
            (gl_layout_share){.first_layer = first,
                              .end_layer = end,
                              .first_expert = (uint32_t)gl_part_start(model->experts, count, w),
                              .end_expert = (uint32_t)gl_part_start(model->experts, count, w + 1),
                              .bytes = memory.weight_bytes,
                              .working_bytes = memory.working_bytes,
                              .host_bytes = memory.host_bytes,
                              .kv_bytes = memory.kv_bytes};
        for (uint32_t i = first; i < end; i++) {
            share->bytes += (share->end_expert - share->first_expert) * layers[i].expert_bytes;
            share->kv_bytes += layers[i].kv_bytes;
            share->state_bytes += layers[i].state_bytes;
            share->time += layers[i].time;
        }
    }
}

/* Gives each worker its layers and experts. Table rows come later, into the room that is left. */
static gl_layout place_weights(const gl_layout_request *request, gl_grid grid) {
    const gl_layout_model *model = &request->model;
    uint32_t count = request->worker_count, stages = grid.stages;
    gl_layout layout = {stages, grid.lanes, grid.tp_size,
                        .shares = gl_alloc(count, sizeof(gl_layout_share))};
    gl_layout_layer *layers = gl_alloc(model->layers, sizeof *layers);
    uint32_t *ends = gl_alloc(stages, sizeof *ends);
    model->describe_layers(model->context, grid, layers);
    if (!request->split)
        gl_split_layers(request, layers, grid, ends);
    double slowest = 0;
    for (uint32_t stage = 0, first = 0; stage < stages; stage++) {
        uint32_t end = request->split ? first + request->split[stage] : ends[stage];
        gl_layout_share *shares = &layout.shares[(size_t)stage * gl_stage_workers(grid)];
        place_stage(request, layers, first, end, grid, shares);
        slowest = fmax(slowest, shares->time);
        first = end;
    }
    for (uint32_t rank = 0; rank < count; rank++) {
        layout.shares[rank].time /= slowest;
        layout.shares[rank].host = request->workers[rank].host;
    }
    free(ends);
    free(layers);
    return layout;
}

/* The rows that a GPU has room for beside a KV cache of `tokens`, and a state pool to match. */
static uint64_t row_room(const gl_layout_request *request, const gl_layout *layout, uint32_t rank,
                         uint64_t tokens) {
    const gl_layout_model *model = &request->model;
    const gl_layout_share *share = &layout->shares[rank];
    uint64_t more = tokens - GL_MIN(tokens, request->kv_tokens);
    uint64_t slots =
        request->state_slots + (model->tokens_per_slot ? more / model->tokens_per_slot : 0);
    double left = (double)request->workers[rank].device_bytes -
                  (double)(share->bytes + share->working_bytes) -
                  (double)tokens * (double)share->kv_bytes -
                  (double)slots * (double)share->state_bytes;
    return (uint64_t)(fmax(left, 0) / (double)model->table_row_bytes);
}

/* The rows that the GPUs hold beside a KV cache of `tokens`, if none takes more than `most`. */
static uint64_t rows_held(const gl_layout_request *request, const gl_layout *layout,
                          uint64_t tokens, uint64_t most) {
    uint64_t rows = 0;
    for (uint32_t rank = 0; rank < request->worker_count; rank++) {
        uint64_t room = row_room(request, layout, rank, tokens);
        rows += GL_MIN(room, most);
    }
    return rows;
}

/* Shares the table rows among the GPUs. One binary search finds the largest KV cache that leaves
 * room for them, and a second the most even shares at that size. Returns whether the rows fit at
 * all. */
static bool fill_gpus(const gl_layout_request *request, const gl_layout *layout, uint64_t *counts) {
    uint64_t rows = request->model.table_rows, tokens = 0, level = 0;
    if (rows_held(request, layout, 0, rows) < rows)
        return false;
    for (uint64_t step = GL_ANY_NUMBER; step > 0; step /= 2)
        if (rows_held(request, layout, tokens + step, rows) >= rows)
            tokens += step;
    for (uint64_t step = GL_ANY_NUMBER; step > 0; step /= 2)
        if (level + step <= rows && rows_held(request, layout, tokens, level + step) <= rows)
            level += step;
    uint64_t left = rows - rows_held(request, layout, tokens, level);
    for (uint32_t rank = 0; rank < request->worker_count; rank++) {
        uint64_t room = row_room(request, layout, rank, tokens), extra = left > 0 && room > level;
        counts[rank] = GL_MIN(room, level) + extra;
        left -= extra;
    }
    return true;
}

static void count_rows(const gl_layout_request *request, const gl_layout *layout,
                       gl_layout_share *share) {
    const gl_layout_model *model = &request->model;
    uint64_t rows = share->end_table_row - share->first_table_row;
    if (layout->tables == GL_TABLES_DEVICE)
        share->bytes += rows * model->table_row_bytes;
    else if (layout->tables == GL_TABLES_HOST)
        share->host_bytes += rows * model->table_row_bytes;
    else if (rows > 0)
        share->host_bytes += model->disk_bytes;
    /* Its part of the rows of every lane, for each step in flight, may be waiting to be sent. */
    if (request->worker_count > 1)
        share->host_bytes += (uint64_t)((double)rows / (double)model->table_rows *
                                        (double)(model->step_row_bytes * request->worker_count));
}

static void place_rows(const gl_layout_request *request, gl_layout *layout) {
    uint64_t rows = request->model.table_rows, placed = 0;
    uint64_t *counts = gl_alloc(request->worker_count, sizeof *counts);
    bool filled =
        request->gpus && layout->tables == GL_TABLES_DEVICE && fill_gpus(request, layout, counts);
    for (uint32_t rank = 0; rank < request->worker_count; rank++) {
        gl_layout_share *share = &layout->shares[rank];
        share->first_table_row = placed;
        placed =
            filled ? placed + counts[rank] : gl_part_start(rows, request->worker_count, rank + 1);
        share->end_table_row = placed;
        count_rows(request, layout, share);
    }
    free(counts);
}

static double usable_host_bytes(const gl_layout_request *request, uint32_t rank) {
    return (double)request->workers[rank].host_bytes * (1 - HOST_RESERVE);
}

static gl_cache_room host_room(const gl_layout_request *request, const gl_layout *layout,
                               uint32_t rank) {
    gl_cache_room room = {.bytes = usable_host_bytes(request, rank)};
    for (uint32_t other = 0; other < request->worker_count; other++) {
        const gl_layout_share *share = &layout->shares[other];
        if (request->workers[other].host != request->workers[rank].host)
            continue;
        room.bytes -= (double)share->host_bytes;
        if (!request->gpus) {
            room.bytes -= (double)(share->bytes + share->working_bytes);
            room.kv_bytes += (double)share->kv_bytes;
            room.state_bytes += (double)share->state_bytes;
        }
    }
    return room;
}

static gl_cache_room gpu_room(const gl_layout_request *request, const gl_layout *layout,
                              uint32_t rank) {
    const gl_layout_share *share = &layout->shares[rank];
    return (gl_cache_room){(double)request->workers[rank].device_bytes -
                               (double)(share->bytes + share->working_bytes),
                           (double)share->kv_bytes, (double)share->state_bytes};
}

static double lack_of(gl_tightest memory) {
    return memory.needed - memory.available;
}

gl_tightest gl_find_tightest(const gl_layout_request *request, const gl_layout *layout) {
    gl_tightest tightest = {.available = INFINITY};
    for (uint32_t i = 0; i < request->worker_count * (request->gpus ? 2 : 1); i++) {
        bool is_host = i < request->worker_count; /* the hosts come first, then any GPUs */
        gl_tightest next = {.rank = is_host ? i : i - request->worker_count, .is_host = is_host};
        gl_cache_room room = (next.is_host ? host_room : gpu_room)(request, layout, next.rank);
        next.available = next.is_host ? usable_host_bytes(request, next.rank)
                                      : (double)request->workers[next.rank].device_bytes;
        next.needed = next.available - room.bytes + room.kv_bytes * (double)request->kv_tokens +
                      room.state_bytes * (double)request->state_slots;
        if (lack_of(next) > lack_of(tightest))
            tightest = next;
    }
    return tightest;
}

/* One layout that was tried, with what is needed to rank it. */
typedef struct {
    gl_layout layout;
    double lack;
    size_t preference; /* the index in PLACES of where its tables are */
    bool lanes_span_hosts;
    uint64_t kv_tokens; /* that it has room for, up to the ample number */
} attempt;

static attempt try_tables(const gl_layout_request *request, const gl_layout *weights,
                          size_t preference) {
    attempt a = {.layout = *weights, .preference = preference};
    gl_layout *layout = &a.layout;
    layout->tables = PLACES[preference];
    layout->shares = gl_duplicate(weights->shares, request->worker_count, sizeof *layout->shares);
    if (request->model.table_rows)
        place_rows(request, layout);
    for (uint32_t rank = 0; rank < request->worker_count; rank++)
        layout->shares[rank].room = (request->gpus ? gpu_room : host_room)(request, layout, rank);
    for (size_t stage = 0; stage < layout->stages && !request->model.speech; stage++) {
        const gl_layout_worker *lanes = request->workers + stage * layout->lanes * layout->tp_size;
        for (uint32_t lane = 1; lane < layout->lanes * layout->tp_size; lane++)
            a.lanes_span_hosts |= lanes[lane].host != lanes[0].host;
    }
    a.lack = lack_of(gl_find_tightest(request, layout));
    layout->fits = a.lack <= 0;
    uint64_t room = gl_layout_kv_tokens(layout, 1, request->state_slots);
    a.kv_tokens = GL_MIN(room, request->ample_kv_tokens);
    return a;
}

/* GPUs prefer lanes, which all work on every step, as long as their traffic stays within a host.
 * CPUs prefer stages, since each lane repeats the dense weights in memory that they share. */
static bool is_better(const gl_layout_request *request, const attempt *a, const attempt *b) {
    if (!a->layout.fits || !b->layout.fits)
        return a->lack < b->lack;
    if (a->preference != b->preference)
        return a->preference < b->preference;
    if (a->lanes_span_hosts != b->lanes_span_hosts)
        return b->lanes_span_hosts;
    if (a->kv_tokens != b->kv_tokens)
        return a->kv_tokens > b->kv_tokens;
    return request->gpus == (a->layout.stages < b->layout.stages);
}

static bool allows_place(const gl_layout_request *request, gl_table_place place) {
    if (request->tables != GL_TABLES_AUTO)
        return place == request->tables;
    return place != GL_TABLES_DISK || !request->no_disk;
}

/* `wanted` is a number of stages, or 0 for any. */
static bool is_allowed_grid(uint32_t workers, uint32_t stages, uint32_t tp_size, uint32_t wanted) {
    return (!wanted || stages == wanted) && workers % (stages * tp_size) == 0 &&
           workers / stages <= GL_MAX_STAGE_WORKERS;
}

gl_layout gl_layout_choose(const gl_layout_request *request) {
    attempt best = {0};
    uint32_t tp_size = GL_MAX(request->tp_size, 1);
    for (uint32_t stages = 1; stages <= GL_MIN(request->worker_count, request->model.layers);
         stages++) {
        if (!is_allowed_grid(request->worker_count, stages, tp_size, request->stages))
            continue;
        gl_layout weights = place_weights(
            request, (gl_grid){stages, request->worker_count / stages / tp_size, tp_size});
        for (size_t i = 0; i < GL_COUNT(PLACES); i++) {
            if (!allows_place(request, PLACES[i]))
                continue;
            attempt next = try_tables(request, &weights, i);
            bool better = !best.layout.shares || is_better(request, &next, &best);
            free(better ? best.layout.shares : next.layout.shares);
            if (better)
                best = next;
        }
        free(weights.shares);
    }
    return best.layout;
}

static uint64_t how_many(double bytes, double each) {
    return each > 0 ? (uint64_t)fmin(fmax(bytes, 0) / each, GL_ANY_NUMBER) : GL_ANY_NUMBER;
}

uint64_t gl_layout_kv_tokens(const gl_layout *layout, double part, uint64_t state_slots) {
    uint64_t least = GL_ANY_NUMBER;
    for (uint32_t rank = 0; rank < gl_grid_workers(gl_layout_grid(layout)); rank++) {
        gl_cache_room room = layout->shares[rank].room;
        double left = room.bytes * part - room.state_bytes * (double)state_slots;
        least = left < 0 ? 0 : GL_MIN(least, how_many(left, room.kv_bytes));
    }
    return least;
}

uint64_t gl_layout_state_slots(const gl_layout *layout, double part, uint64_t kv_tokens) {
    uint64_t least = GL_ANY_NUMBER;
    for (uint32_t rank = 0; rank < gl_grid_workers(gl_layout_grid(layout)); rank++) {
        gl_cache_room room = layout->shares[rank].room;
        double left = room.bytes * part - room.kv_bytes * (double)kv_tokens;
        least = left < 0 ? 0 : GL_MIN(least, how_many(left, room.state_bytes));
    }
    return least;
}

gl_status gl_layout_check_grid(uint32_t workers, uint32_t stages, uint32_t tp_size, uint32_t layers,
                               gl_error *err) {
    tp_size = GL_MAX(tp_size, 1);
    if (tp_size > GL_MAX_TP_SIZE)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--tensor-parallel is %u, but the most is %d",
                       tp_size, GL_MAX_TP_SIZE);
    if (stages > layers)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--stages is %u, but the model has only %u layers",
                       stages, layers);
    if (stages && workers % stages)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "--stages is %u, which does not divide the number of workers, %u", stages,
                       workers);
    if (workers / GL_MAX(stages, 1) % tp_size)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "--tensor-parallel is %u, which does not divide a stage's workers", tp_size);
    for (uint32_t count = 1; count <= layers; count++)
        if (is_allowed_grid(workers, count, tp_size, stages))
            return GL_OK;
    return gl_fail(err, GL_INVALID_ARGUMENT,
                   "%u workers would leave a stage with more than %d of them; change %s", workers,
                   GL_MAX_STAGE_WORKERS, stages ? "--stages or --workers" : "--workers");
}
