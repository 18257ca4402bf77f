#include "parallel/exchange_plan.h"

#include <math.h>

#include "base/memory.h"

/* The regions of a path take at most this much memory, or the second if peers store into them. Each
 * pass reads the experts' weights again, so it needs some 300 rows an expert to hide that. */
enum { MOST_MIB = 2048, MOST_WINDOW_MIB = 768 };

static void find_hosts(gl_exchange_plan *plan) {
    const uint32_t *hosts = plan->shape.hosts;
    uint32_t workers = plan->shape.workers, listed = 0;
    bool found[GL_MAX_STAGE_WORKERS] = {false};
    for (uint32_t first = 0; first < workers; first++) {
        if (found[first])
            continue;
        for (uint32_t worker = first; worker < workers; worker++) {
            if (hosts && hosts[worker] != hosts[first])
                continue;
            found[worker] = true;
            plan->host_of[worker] = (uint16_t)plan->host_count;
            plan->place_in_host[worker] = (uint16_t)(listed - plan->host_starts[plan->host_count]);
            plan->members[listed++] = (uint16_t)worker;
        }
        plan->host_starts[++plan->host_count] = (uint16_t)listed;
    }
}

static uint32_t host_size(const gl_exchange_plan *plan, uint32_t host) {
    return plan->host_starts[host + 1] - plan->host_starts[host];
}

/* The workers of a smaller host take turns to relay for those of a larger one. */
static uint32_t relay_on(const gl_exchange_plan *plan, uint32_t host, uint32_t worker) {
    return plan
        ->members[plan->host_starts[host] + plan->place_in_host[worker] % host_size(plan, host)];
}

int32_t gl_next_worker(const gl_exchange_plan *plan, gl_hop_kind kind, uint32_t worker,
                       uint32_t holder) {
    if (kind == GL_HOP_BETWEEN_HOSTS)
        return (int32_t)relay_on(plan, plan->host_of[holder], worker);
    bool reached = kind == GL_HOP_DIRECT || plan->host_of[holder] == plan->host_of[worker];
    return reached ? (int32_t)holder : -1;
}

/* Returns the chance that a row chooses any of `experts` given experts. */
static double chance_of_any(const gl_exchange_shape *shape, double experts) {
    double options = shape->experts + shape->identity_experts, none = 1;
    for (uint32_t k = 0; k < shape->top_k; k++)
        none *= fmax(options - experts - k, 0) / (options - k);
    return 1 - none;
}

static double experts_of(const gl_exchange_shape *shape, uint32_t worker) {
    return (double)(gl_part_start(shape->experts, shape->workers, worker + 1) -
                    gl_part_start(shape->experts, shape->workers, worker));
}

/* A relay adds a hop, which pays if a row so often has several holders on one host that the network
 * carries a quarter less. */
static bool relays_pay(const gl_exchange_plan *plan) {
    const gl_exchange_shape *shape = &plan->shape;
    double relayed =
        plan->host_count * chance_of_any(shape, (double)shape->experts / plan->host_count);
    double direct = shape->workers * chance_of_any(shape, (double)shape->experts / shape->workers);
    return relayed <= 0.75 * direct;
}

/* A worker has a region for each peer that it sends to and each that it hears from. Its own rows
 * take one region, which counts as both. */
static void add_hop(gl_exchange_plan *plan, gl_hop_kind kind, gl_hop_way way) {
    gl_hop_plan hop = {kind, way, .most_senders = 1};
    uint32_t workers = plan->shape.workers;
    for (uint32_t worker = 0; worker < workers; worker++) {
        uint32_t regions = 0, relayed = 0;
        for (uint32_t peer = 0; peer < workers; peer++) {
            regions += gl_hop_joins(plan, kind, worker, peer);
            regions += gl_hop_joins(plan, kind, peer, worker);
            relayed += gl_hop_joins(plan, GL_HOP_BETWEEN_HOSTS, peer, worker);
        }
        hop.regions = GL_MAX(hop.regions, regions - 1);
        if (kind == GL_HOP_WITHIN_HOST)
            hop.most_senders = GL_MAX(hop.most_senders, relayed);
    }
    plan->hops[plan->hop_count++] = hop;
}

static void add_hops(gl_exchange_plan *plan, bool padded) {
    gl_store_reach reach = plan->shape.store_reach;
    gl_hop_way within = reach == GL_STORES_NOWHERE ? GL_FIXED_SIZES : GL_COUNTED_ON_DEVICE;
    gl_hop_way between = reach == GL_STORES_IN_STAGE ? GL_COUNTED_ON_DEVICE : GL_FIXED_SIZES;
    if (!padded)
        within = between = GL_COUNTED_ON_HOST;
    /* Stores serve small steps, where a second hop would cost more time than it saves. */
    bool relayed = padded ? between == GL_FIXED_SIZES : relays_pay(plan);
    if (plan->host_count == 1) {
        add_hop(plan, GL_HOP_DIRECT, within);
    } else if (plan->host_count == plan->shape.workers || !relayed) {
        add_hop(plan, GL_HOP_DIRECT, between);
    } else {
        add_hop(plan, GL_HOP_BETWEEN_HOSTS, between);
        add_hop(plan, GL_HOP_WITHIN_HOST, within);
    }
}

static uint32_t rows_that_fit(const gl_exchange_plan *plan) {
    const gl_hop_plan *last = &plan->hops[plan->hop_count - 1];
    uint64_t mib = last->way == GL_COUNTED_ON_DEVICE ? MOST_WINDOW_MIB : MOST_MIB;
    uint64_t records = (uint64_t)last->regions * last->most_senders;
    if (plan->hop_count > 1)
        records += plan->hops[0].regions;
    uint64_t row_bytes = GL_MAX(records * (plan->record_bytes + plan->partial_bytes), 1);
    return (uint32_t)((mib << 20) / row_bytes);
}

gl_exchange_plan gl_plan_exchange(gl_exchange_shape shape, bool padded) {
    gl_exchange_plan plan = {.shape = shape, .pass_rows = shape.rows};
    plan.record_bytes = gl_record_bytes(shape.width, shape.act, shape.top_k);
    plan.partial_bytes = shape.width * gl_record_partial_size(shape.act, shape.deterministic);
    find_hosts(&plan);
    if (shape.workers <= 1)
        return plan;
    add_hops(&plan, padded);
    uint32_t rows = GL_MIN(shape.rows, rows_that_fit(&plan));
    if (shape.most_pass_rows)
        rows = GL_MIN(rows, shape.most_pass_rows);
    plan.pass_rows = GL_MAX(rows, 1);
    return plan;
}

void gl_hop_rows(const gl_exchange_plan *plan, gl_hop_kind kind, const uint32_t *step_rows,
                 uint32_t pass, uint32_t *hop_rows) {
    uint32_t workers = plan->shape.workers, done = pass * plan->pass_rows;
    memset(hop_rows, 0, workers * sizeof *hop_rows);
    for (uint32_t worker = 0; worker < workers; worker++) {
        uint32_t left = step_rows[worker] - GL_MIN(step_rows[worker], done);
        uint32_t rows = GL_MIN(left, plan->pass_rows);
        if (kind != GL_HOP_WITHIN_HOST)
            hop_rows[worker] = rows;
        for (uint32_t host = 0; kind == GL_HOP_WITHIN_HOST && host < plan->host_count; host++)
            hop_rows[relay_on(plan, host, worker)] += rows;
    }
}

uint32_t gl_exchange_passes(const gl_exchange_plan *plan, const uint32_t *step_rows) {
    uint32_t most = 0;
    for (uint32_t worker = 0; worker < plan->shape.workers; worker++)
        most = GL_MAX(most, step_rows[worker]);
    return GL_CEIL_DIV(most, plan->pass_rows);
}

/* Fills in, for each worker, the chance that a row which may go to it in this hop does. */
static void find_chances(const gl_exchange_plan *plan, gl_hop_kind kind, double *chances) {
    double on_host[GL_MAX_STAGE_WORKERS] = {0};
    for (uint32_t worker = 0; worker < plan->shape.workers; worker++)
        on_host[plan->host_of[worker]] += experts_of(&plan->shape, worker);
    for (uint32_t worker = 0; worker < plan->shape.workers; worker++)
        chances[worker] = chance_of_any(&plan->shape, kind == GL_HOP_BETWEEN_HOSTS
                                                          ? on_host[plan->host_of[worker]]
                                                          : experts_of(&plan->shape, worker));
}

/* Adds one leg's records and their answers. The sender has `rows` rows, of which `live` are not
 * padding. */
static void add_leg(const gl_exchange_plan *plan, gl_hop_way way, uint32_t rows, uint32_t live,
                    double chance, double *out, double *back) {
    double records = way == GL_FIXED_SIZES ? rows : live * chance;
    *out += records * (double)plan->record_bytes + sizeof(uint32_t);
    *back += records * (double)plan->partial_bytes;
}

void gl_expect_hop_traffic(const gl_exchange_plan *plan, uint32_t hop, const uint32_t *step_rows,
                           const uint32_t *live_rows, gl_hop_traffic *traffic) {
    gl_hop_kind kind = plan->hops[hop].kind;
    uint32_t workers = plan->shape.workers, passes = gl_exchange_passes(plan, step_rows);
    double chances[GL_MAX_STAGE_WORKERS];
    find_chances(plan, kind, chances);
    memset(traffic, 0, workers * sizeof *traffic);
    for (uint32_t pass = 0; pass < passes; pass++) {
        uint32_t rows[GL_MAX_STAGE_WORKERS], live[GL_MAX_STAGE_WORKERS];
        gl_hop_rows(plan, kind, step_rows, pass, rows);
        gl_hop_rows(plan, kind, live_rows, pass, live);
        for (uint32_t from = 0; from < workers; from++)
            for (uint32_t to = 0; rows[from] > 0 && to < workers; to++) {
                if (to == from || !gl_hop_joins(plan, kind, from, to))
                    continue;
                bool within = plan->host_of[from] == plan->host_of[to];
                add_leg(plan, plan->hops[hop].way, rows[from], live[from], chances[to],
                        within ? &traffic[from].out_within : &traffic[from].out_between,
                        within ? &traffic[to].back_within : &traffic[to].back_between);
            }
    }
}
