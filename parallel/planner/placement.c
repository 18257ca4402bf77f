#include "parallel/planner/placement.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "parallel/planner/experts.h"
#include "parallel/planner/link_memory.h"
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

uint32_t gl_table_place_order(gl_table_place place) {
    uint32_t order = 0;
    while (order + 1 < GL_COUNT(PLACES) && PLACES[order] != place)
        order++;
    return order;
}

static void place_stage(const gl_layout_request *request, const gl_layout_layer *layers,
                        gl_stage_part part, const gl_layout_worker *workers,
                        gl_layout_share *shares) {
    const gl_layout_model *model = &request->model;
    uint32_t count = gl_stage_workers(part.grid), hosts[GL_MAX_STAGE_WORKERS];
    for (uint32_t w = 0; w < count; w++)
        hosts[w] = workers[w].host;
    part.hosts = hosts;
    gl_expert_room room = gl_room_for_experts(model->experts, model->redundant_experts, count);
    gl_stage_memory memories[GL_MAX_TP_SIZE];
    for (part.tp_rank = 0; part.tp_rank < part.grid.tp_size; part.tp_rank++)
        memories[part.tp_rank] = model->count_stage(model->context, part);
    for (uint32_t w = 0; w < count; w++) {
        const gl_stage_memory *memory = &memories[w % part.grid.tp_size];
        gl_layout_share *share = &shares[w];
        *share = (gl_layout_share){.first_layer = part.first_layer,
                                   .end_layer = part.end_layer,
                                   .experts = gl_room_of_worker(room, w),
                                   .bytes = memory->weight_bytes,
                                   .working_bytes = memory->working_bytes,
                                   .host_bytes = memory->host_bytes,
                                   .kv_bytes = memory->kv_bytes,
                                   .state_bytes = memory->state_bytes,
                                   .host = hosts[w]};
        for (uint32_t i = part.first_layer; i < part.end_layer; i++) {
            share->bytes += share->experts * layers[i].expert_bytes;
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
    if (!request->split_count)
        gl_split_layers(request, layers, grid, ends);
    double slowest = 0;
    for (uint32_t stage = 0, first = 0; stage < stages; stage++) {
        uint32_t end = request->split_count ? first + request->split[stage] : ends[stage];
        uint32_t rank = stage * gl_stage_workers(grid);
        gl_layout_share *shares = &layout.shares[rank];
        place_stage(request, layers, (gl_stage_part){grid, .first_layer = first, .end_layer = end},
                    &request->workers[rank], shares);
        slowest = fmax(slowest, shares->time);
        first = end;
    }
    for (uint32_t rank = 0; rank < count; rank++) {
        layout.shares[rank].time /= slowest;
        layout.shares[rank].working_bytes += gl_nccl_bytes(request, grid, rank);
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
    uint32_t lists = request->worker_count / layout->tp_size;
    if (request->worker_count > 1)
        share->host_bytes += (uint64_t)((double)rows / (double)model->table_rows *
                                        (double)(model->step_row_bytes * lists));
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

static gl_layout try_tables(const gl_layout_request *request, const gl_layout *weights,
                            gl_table_place place) {
    gl_layout layout = *weights;
    layout.tables = place;
    layout.shares = gl_duplicate(weights->shares, request->worker_count, sizeof *layout.shares);
    if (request->model.table_rows)
        place_rows(request, &layout);
    for (uint32_t rank = 0; rank < request->worker_count; rank++)
        layout.shares[rank].room = (request->gpus ? gpu_room : host_room)(request, &layout, rank);
    layout.lack = lack_of(gl_find_tightest(request, &layout));
    layout.fits = layout.lack <= 0;
    return layout;
}

static bool allows_place(const gl_layout_request *request, gl_table_place place) {
    if (request->tables != GL_TABLES_AUTO)
        return place == request->tables;
    return place != GL_TABLES_DISK || !request->no_disk;
}

gl_layout gl_place_on_grid(const gl_layout_request *request, gl_grid grid) {
    gl_layout weights = place_weights(request, grid), best = {0};
    for (size_t i = 0; i < GL_COUNT(PLACES) && !best.fits; i++) {
        if (!allows_place(request, PLACES[i]))
            continue;
        gl_layout next = try_tables(request, &weights, PLACES[i]);
        bool better = !best.shares || next.lack < best.lack;
        free(better ? best.shares : next.shares);
        if (better)
            best = next;
    }
    free(weights.shares);
    return best;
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
