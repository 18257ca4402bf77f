#include "model/blocks/exchange.h"

#include "base/memory.h"

enum { ALIGNMENT = 256 };
/* A padded step seldom has more rows than this in a lane. One that has takes several passes. */
enum { PADDED_ROWS = 1024 };

/* Returns how many of the workers before `end`, other than `worker`, it sends to or hears from. */
static uint32_t peers_before(const gl_exchange_plan *plan, gl_hop_kind kind, uint32_t worker,
                             bool send, uint32_t end) {
    uint32_t count = 0;
    for (uint32_t peer = 0; peer < end; peer++)
        count +=
            peer != worker && gl_hop_joins(plan, kind, send ? worker : peer, send ? peer : worker);
    return count;
}

/* Returns the region in which `worker` keeps what it sends to `peer`, or gets from it. */
static uint32_t region_for(const gl_exchange_plan *plan, gl_hop_kind kind, uint32_t worker,
                           bool send, uint32_t peer) {
    uint32_t own = peers_before(plan, kind, worker, true, plan->shape.workers);
    return peer == worker ? own
                          : (send ? 0 : own + 1) + peers_before(plan, kind, worker, send, peer);
}

/* Lists the legs, and fills in the region that leads to each worker. */
static void find_legs(const gl_path *path, gl_hop *hop, int32_t *regions_of) {
    const gl_exchange_plan *plan = &path->plan;
    gl_hop_kind kind = hop->plan.kind;
    uint32_t own = path->worker, workers = plan->shape.workers;
    hop->outgoing = peers_before(plan, kind, own, true, workers) + 1;
    hop->incoming = peers_before(plan, kind, own, false, workers) + 1;
    for (uint32_t peer = 0; peer < workers; peer++) {
        int32_t next = gl_next_worker(plan, kind, own, peer);
        regions_of[peer] = next < 0 ? -1 : (int32_t)region_for(plan, kind, own, true, next);
        for (int send = 0; send < 2 && peer != own; send++)
            if (gl_hop_joins(plan, kind, send ? own : peer, send ? peer : own))
                hop->legs[hop->leg_count++] =
                    (gl_leg){path->first_rank + peer, send, region_for(plan, kind, own, send, peer),
                             region_for(plan, kind, peer, !send, own)};
    }
}

static size_t regions_bytes(const gl_hop *hop, size_t record_bytes) {
    return GL_ROUND_UP((size_t)hop->plan.regions * hop->capacity * record_bytes, ALIGNMENT);
}

static void load_hop(gl_loader *loader, gl_path *path, uint32_t number) {
    const gl_exchange_plan *plan = &path->plan;
    gl_hop *hop = &path->hops[number];
    hop->plan = plan->hops[number];
    hop->capacity = plan->pass_rows * hop->plan.most_senders;
    size_t rows = (size_t)plan->pass_rows * (number > 0 ? plan->hops[0].regions : 1);
    hop->places = gl_load_buffer(loader, rows, plan->shape.top_k * sizeof *hop->places);
    hop->counts = gl_load_buffer(loader, hop->plan.regions, sizeof *hop->counts);
    hop->host_counts = gl_load_pinned(loader, hop->plan.regions, sizeof *hop->host_counts);
    int32_t regions_of[GL_MAX_STAGE_WORKERS];
    if (loader->device)
        find_legs(path, hop, regions_of);
    hop->regions_of = gl_load_constants(loader, regions_of, plan->shape.workers);
    if (number + 1 == plan->hop_count) {
        uint32_t incoming = number > 0 ? (hop->plan.regions + 1) / 2 : plan->shape.workers;
        loader->limits.expert_rows = GL_MAX(loader->limits.expert_rows, incoming * hop->capacity);
    }
}

/* Returns the bytes of those of a path's hops that peers store into, or of the others, and places
 * them in `memory` unless that is NULL. */
static size_t lay_out(gl_path *path, bool stored, char *memory) {
    size_t bytes = 0;
    for (gl_hop *hop = path->hops; hop < path->hops + path->plan.hop_count; hop++) {
        if ((hop->plan.way == GL_COUNTED_ON_DEVICE) != stored)
            continue;
        size_t records = regions_bytes(hop, path->plan.record_bytes);
        if (memory) {
            hop->records = memory + bytes;
            hop->partials = hop->records + records;
        }
        bytes += records + regions_bytes(hop, path->plan.partial_bytes);
    }
    return bytes;
}

void gl_load_paths(gl_loader *loader, const gl_stage_plan *plan, gl_exchange_shape shape,
                   gl_path paths[2]) {
    bool pads = loader->device ? loader->device->begin_graph != NULL
                               : loader->planned.kind == GL_DEVICE_CUDA;
    size_t bytes = 0;
    for (int padded = 0; padded <= pads; padded++) {
        gl_path *path = &paths[padded];
        if (padded)
            shape.rows = GL_MIN(shape.rows, PADDED_ROWS / plan->tp_size);
        path->plan = gl_plan_exchange(shape, padded);
        path->worker = gl_plan_worker(plan);
        path->first_rank = plan->first_rank;
        for (uint32_t hop = 0; hop < path->plan.hop_count; hop++)
            load_hop(loader, path, hop);
        bytes = GL_MAX(bytes, lay_out(path, false, NULL));
    }
    char *memory = gl_load_buffer(loader, 1, bytes);
    lay_out(&paths[0], false, memory);
    lay_out(&paths[1], false, memory);

    /* A peer that is a step ahead may store at any time, so nothing else can use the window. */
    void *window = NULL;
    bytes = lay_out(&paths[1], true, NULL);
    loader->buffer_bytes += bytes;
    if (bytes > 0 && loader->device && gl_loader_ok(loader))
        plan->links->allocate_window(plan->links, bytes, &window, &loader->error);
    lay_out(&paths[1], true, window);
}

static void join(const gl_exchange_pass *pass) {
    pass->links->join(pass->links, GL_AMONG_LANES, GL_STREAM_EXPERTS);
}

typedef enum { COUNTS = 1, RECORDS = 2, PARTIALS = 4 } cargo;

/* Fills in how many records each region holds as far as the host knows, and `rows` with what each
 * worker has to send. A count cannot exceed those unless a transfer has failed. */
static void size_regions(const gl_exchange_pass *pass, const gl_hop *hop, bool counted,
                         uint32_t *rows, uint32_t *sizes) {
    const gl_path *path = pass->path;
    gl_hop_rows(&path->plan, hop->plan.kind, pass->step_rows, pass->number, rows);
    for (uint32_t region = 0; region < hop->outgoing; region++)
        sizes[region] = rows[path->worker];
    for (const gl_leg *leg = hop->legs; leg < hop->legs + hop->leg_count; leg++)
        if (!leg->send)
            sizes[leg->region] = rows[leg->peer - path->first_rank];
    for (uint32_t region = 0; counted && region < hop->outgoing + hop->incoming - 1; region++)
        sizes[region] = GL_MIN(sizes[region], hop->host_counts[region]);
}

/* Starts a hop's transfers, of which partials go the other way. Both ends leave out a leg whose
 * sender has no rows. */
static void start(const gl_exchange_pass *pass, const gl_hop *hop, unsigned carried) {
    const gl_exchange_plan *plan = &pass->path->plan;
    uint32_t rows[GL_MAX_STAGE_WORKERS], sizes[2 * GL_MAX_STAGE_WORKERS] = {0};
    size_regions(pass, hop, hop->plan.way == GL_COUNTED_ON_HOST && carried != COUNTS, rows, sizes);
    bool back = carried == PARTIALS;
    size_t record_bytes = back ? plan->partial_bytes : plan->record_bytes;
    gl_leg legs[2 * GL_MAX_STAGE_WORKERS];
    gl_all_to_all all = {back ? hop->partials : hop->records, hop->capacity * record_bytes,
                         record_bytes, hop->counts, .legs = legs};
    for (const gl_leg *leg = hop->legs; leg < hop->legs + hop->leg_count; leg++)
        if (sizes[leg->region] > 0) {
            legs[all.leg_count++] =
                (gl_leg){leg->peer, leg->send != back, leg->region, leg->peer_region};
            all.most_records = GL_MAX(all.most_records, sizes[leg->region]);
        }
    if (hop->plan.way == GL_COUNTED_ON_DEVICE) {
        pass->links->start_all_to_all(pass->links, GL_STREAM_EXPERTS, &all);
        return;
    }
    gl_transfer transfers[4 * GL_MAX_STAGE_WORKERS], *next = transfers;
    for (const gl_leg *leg = legs; leg < legs + all.leg_count; leg++) {
        if (carried & COUNTS)
            *next++ =
                (gl_transfer){leg->peer, leg->send, hop->counts + leg->region, sizeof(uint32_t)};
        if (carried != COUNTS)
            *next++ = (gl_transfer){leg->peer, leg->send,
                                    (char *)all.regions + leg->region * all.region_bytes,
                                    sizes[leg->region] * record_bytes};
    }
    pass->links->start(pass->links, GL_AMONG_LANES, GL_STREAM_EXPERTS, transfers,
                       (size_t)(next - transfers));
}

/* A CPU has nothing queued while it waits, so it sends its records as early as it can. A GPU's host
 * first queues the work that is to run meanwhile. */
static bool waits_at_once(const gl_exchange_pass *pass) {
    return pass->device->kind != GL_DEVICE_CUDA;
}

/* A failure is kept for the end of the step. */
static void send_counted_records(const gl_exchange_pass *pass, const gl_hop *hop) {
    join(pass);
    pass->device->download(pass->device, GL_STREAM_EXPERTS, hop->host_counts, hop->counts,
                           (hop->outgoing + hop->incoming - 1) * sizeof *hop->counts);
    gl_error failure;
    if (pass->links->finish(pass->links, GL_STREAM_EXPERTS, &failure) != GL_OK)
        memset(hop->host_counts, 0, hop->plan.regions * sizeof *hop->host_counts);
    start(pass, hop, RECORDS);
}

/* `from` has the rows, their choices and their layout. */
static void send(const gl_exchange_pass *pass, const gl_hop *hop, const gl_experts_op *from) {
    const gl_exchange_shape *shape = &pass->path->plan.shape;
    pass->device->dispatch(pass->device, GL_STREAM_EXPERTS,
                           &(gl_dispatch_op){.out = hop->records,
                                             .counts = hop->counts,
                                             .places = hop->places,
                                             .in = from->in,
                                             .choices = from->choices,
                                             .regions_of = hop->regions_of,
                                             .rows = from->rows,
                                             .width = shape->width,
                                             .top_k = shape->top_k,
                                             .workers = shape->workers,
                                             .slots = pass->slots,
                                             .regions = hop->outgoing,
                                             .capacity = hop->capacity,
                                             .cleared = hop->incoming - 1,
                                             .records = from->records});
    bool counted = hop->plan.way == GL_COUNTED_ON_HOST;
    start(pass, hop, counted ? COUNTS : COUNTS | RECORDS);
    if (counted && waits_at_once(pass))
        send_counted_records(pass, hop);
}

/* Describes the incoming regions. */
static gl_experts_op arrivals(const gl_exchange_pass *pass, const gl_hop *hop) {
    const gl_exchange_plan *plan = &pass->path->plan;
    uint32_t rows[GL_MAX_STAGE_WORKERS], sizes[2 * GL_MAX_STAGE_WORKERS] = {0},
                                                   own = hop->outgoing - 1;
    size_regions(pass, hop, hop->plan.way == GL_COUNTED_ON_HOST, rows, sizes);
    const char *first = hop->records + (size_t)own * hop->capacity * plan->record_bytes;
    gl_experts_op op = {
        .partials = hop->partials + (size_t)own * hop->capacity * plan->partial_bytes,
        .in = first,
        .choices = (const gl_choice *)(first + gl_record_choices_offset(plan->shape.width,
                                                                        plan->shape.act)),
        .top_k = plan->shape.top_k,
        .first_expert = pass->path->worker * pass->slots,
        .records = {hop->incoming, hop->capacity, (uint32_t)plan->record_bytes, hop->counts + own}};
    for (uint32_t region = own; region < own + hop->incoming; region++) {
        op.rows = GL_MAX(op.rows, sizes[region]);
        op.records.total += sizes[region];
    }
    for (uint32_t worker = 0; worker < plan->shape.workers; worker++)
        if (gl_hop_joins(plan, hop->plan.kind, worker, pass->path->worker))
            op.routed_rows += rows[worker];
    return op;
}

static gl_experts_op receive(const gl_exchange_pass *pass, const gl_hop *hop) {
    if (hop->plan.way == GL_COUNTED_ON_HOST && !waits_at_once(pass))
        send_counted_records(pass, hop);
    join(pass);
    return arrivals(pass, hop);
}

void gl_send_rows(const gl_exchange_pass *pass, const void *in, const gl_choice *choices,
                  uint32_t rows) {
    send(pass, pass->path->hops, &(gl_experts_op){.in = in, .choices = choices, .rows = rows});
}

gl_experts_op gl_receive_rows(const gl_exchange_pass *pass) {
    const gl_hop *hops = pass->path->hops;
    gl_experts_op arrived = receive(pass, &hops[0]);
    if (pass->path->plan.hop_count == 1)
        return arrived;
    send(pass, &hops[1], &arrived);
    return receive(pass, &hops[1]);
}

void gl_return_sums(const gl_exchange_pass *pass) {
    const gl_hop *hops = pass->path->hops;
    if (pass->path->plan.hop_count > 1) {
        start(pass, &hops[1], PARTIALS);
        join(pass);
        gl_experts_op relayed = arrivals(pass, &hops[0]);
        pass->device->reduce(pass->device, GL_STREAM_EXPERTS,
                             &(gl_reduce_op){.out = relayed.partials,
                                             .partials = hops[1].partials,
                                             .places = hops[1].places,
                                             .rows = relayed.rows,
                                             .width = pass->path->plan.shape.width,
                                             .top_k = relayed.top_k,
                                             .records = relayed.records});
    }
    start(pass, &hops[0], PARTIALS);
}

void gl_await_sums(const gl_exchange_pass *pass, gl_combine_op *combine) {
    join(pass);
    combine->partials = pass->path->hops[0].partials;
    combine->places = pass->path->hops[0].places;
}
