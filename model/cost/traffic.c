#include "model/cost/traffic.h"

#include <math.h>

#include "base/memory.h"
#include "model/cost/constants.h"
#include "model/tables.h"
#include "parallel/exchange_plan.h"

static double link_seconds(gl_link_rate link, double messages, double bytes) {
    return bytes > 0 ? messages * link.latency_seconds + bytes / link.bytes_per_second : 0;
}

static uint32_t host_of(const gl_timed_grid *on, uint32_t rank) {
    return rank / on->per_host;
}

/* A worker's links inside and outside its host run at once. Those that carry the most, in either
 * direction, set the time of a hop. */
typedef struct {
    double within, between; /* records */
} hop_load;

static hop_load add_hop_traffic(const gl_exchange_plan *plan, const gl_hop_traffic *traffic,
                                gl_wire_bytes *sum) {
    double record = (double)plan->record_bytes, partial = (double)plan->partial_bytes;
    hop_load most = {0};
    for (const gl_hop_traffic *own = traffic; own < traffic + plan->shape.workers; own++) {
        sum->within_hosts += own->out_within + own->back_within;
        sum->between_hosts += own->out_between + own->back_between;
        most.within = fmax(most.within, fmax(own->out_within / record, own->back_within / partial));
        most.between =
            fmax(most.between, fmax(own->out_between / record, own->back_between / partial));
    }
    return most;
}

/* A kernel writes each record, and one at the other end reads it. */
static double hop_seconds(const gl_rates *rates, gl_hop_way way, hop_load load, double messages,
                          size_t record_bytes) {
    bool stores = way == GL_COUNTED_ON_DEVICE;
    double within = load.within * (double)record_bytes,
           between = load.between * (double)record_bytes;
    return fmax(link_seconds(stores ? rates->peer_store : rates->peer, messages, within),
                link_seconds(stores ? rates->network_store : rates->network, messages, between)) +
           (rates->small_rate > 0 ? 2 * (within + between) / rates->small_rate : 0);
}

gl_exchange_cost gl_cost_of_exchange(const gl_timed_grid *grid, uint32_t stage,
                                     const uint32_t *lane_rows, uint32_t padded_rows) {
    const gl_model_info *info = grid->costs->info;
    const gl_rates *rates = grid->rates;
    uint32_t workers = gl_stage_workers(grid->grid), parts = grid->grid.tp_size;
    uint32_t hosts[GL_MAX_STAGE_WORKERS], step_rows[GL_MAX_STAGE_WORKERS];
    uint32_t live_rows[GL_MAX_STAGE_WORKERS], most = 1;
    for (uint32_t i = 0; i < workers; i++) {
        uint32_t live = lane_rows[i / parts], rows = padded_rows ? padded_rows : live;
        uint32_t first = (uint32_t)gl_part_start(rows, parts, i % parts);
        hosts[i] = host_of(grid, stage * workers + i);
        step_rows[i] = (uint32_t)gl_part_start(rows, parts, i % parts + 1) - first;
        live_rows[i] = GL_MIN(step_rows[i], live - GL_MIN(live, first));
        most = GL_MAX(most, step_rows[i]);
    }
    gl_exchange_plan plan = gl_plan_exchange(
        (gl_exchange_shape){.workers = workers,
                            .hosts = hosts,
                            .rows = most,
                            .width = info->width,
                            .top_k = info->top_k,
                            .experts = info->experts,
                            .identity_experts = info->identity_experts,
                            .act = rates->device.dtype,
                            .deterministic = rates->device.deterministic || !rates->device.gpu,
                            .store_reach = rates->store_reach},
        padded_rows > 0);
    gl_exchange_cost cost = {0};
    double passes = gl_exchange_passes(&plan, step_rows);
    for (uint32_t hop = 0; hop < plan.hop_count; hop++) {
        gl_hop_traffic traffic[GL_MAX_STAGE_WORKERS];
        gl_expect_hop_traffic(&plan, hop, step_rows, live_rows, traffic);
        hop_load load = add_hop_traffic(&plan, traffic, &cost.bytes);
        gl_hop_way way = plan.hops[hop].way;
        /* Counts that the host waits for are a message of their own. A hop starts with a kernel
         * that fills its records, and a relay's sums take another. */
        double messages = passes * (way == GL_COUNTED_ON_HOST ? 2 : 1);
        cost.out_seconds += passes * rates->launch_seconds +
                            hop_seconds(rates, way, load, messages, plan.record_bytes);
        cost.back_seconds += (hop > 0 ? passes * rates->launch_seconds : 0) +
                             hop_seconds(rates, way, load, passes, plan.partial_bytes);
    }
    return cost;
}

/* Each worker sends its part of every row to each of the others. */
gl_link_cost gl_cost_of_gathers(const gl_timed_grid *grid, gl_grid_place lane, double count,
                                double bytes) {
    uint32_t size = grid->grid.tp_size, first = gl_grid_rank(grid->grid, lane), far_pairs = 0;
    for (uint32_t i = 0; i < size; i++)
        for (uint32_t j = 0; j < size; j++)
            far_pairs += host_of(grid, first + i) != host_of(grid, first + j);
    gl_link_rate link = far_pairs ? grid->rates->network : grid->rates->peer_store;
    return (gl_link_cost){
        link_seconds(link, count, bytes * (size - 1) / size),
        {bytes / size * (size * (size - 1) - far_pairs), bytes / size * far_pairs}};
}

/* Each worker of the lane sends the whole rows to the one with its place in the next stage. */
gl_link_cost gl_cost_of_hand_over(const gl_timed_grid *grid, gl_grid_place lane, uint32_t rows) {
    double bytes = (double)rows * grid->costs->info->stream_width * sizeof(float);
    gl_link_cost cost = {0};
    for (lane.tp_rank = 0; lane.tp_rank < grid->grid.tp_size; lane.tp_rank++) {
        uint32_t rank = gl_grid_rank(grid->grid, lane);
        bool near = host_of(grid, rank) == host_of(grid, rank + gl_stage_workers(grid->grid));
        *(near ? &cost.bytes.within_hosts : &cost.bytes.between_hosts) += bytes;
        cost.seconds = fmax(
            cost.seconds, link_seconds(near ? grid->rates->peer : grid->rates->network, 1, bytes));
    }
    return cost;
}

double gl_table_seconds(const gl_timed_grid *grid, uint32_t first_layer, uint32_t end_layer,
                        uint32_t rows) {
    double fetched =
        (double)rows * gl_tables_of_layers(grid->costs->info, first_layer, end_layer).count;
    /* Table rows travel between the hosts' memories, as a CPU's messages do. */
    uint32_t workers = gl_grid_workers(grid->grid);
    gl_link_rate link = workers <= grid->per_host
                            ? (gl_link_rate){GL_SHARED_MEMORY_RATE, GL_SHARED_MEMORY_SECONDS}
                            : (gl_link_rate){GL_ETHERNET_RATE, GL_ETHERNET_SECONDS};
    double bytes = fetched * (double)grid->costs->table_row_bytes * (workers - 1) / workers;
    return fetched * grid->rates->table_row_seconds + link_seconds(link, 1, bytes);
}

/* Every worker holds an even share of the tables. A step fetches a row once, however many of its
 * tokens hash to it. */
gl_wire_bytes gl_table_wire_bytes(const gl_timed_grid *grid, gl_grid_place lane,
                                  uint32_t first_layer, uint32_t end_layer, uint32_t rows) {
    const gl_model_info *info = grid->costs->info;
    uint32_t tables = gl_tables_of_layers(info, first_layer, end_layer).count;
    gl_wire_bytes sum = {0};
    if (tables == 0)
        return sum;
    uint32_t workers = gl_grid_workers(grid->grid);
    double size = (double)info->table_rows / info->tables, distinct = -size * expm1(-(rows / size));
    double from_each = tables * distinct * (double)grid->costs->table_row_bytes / workers;
    for (lane.tp_rank = 0; lane.tp_rank < grid->grid.tp_size; lane.tp_rank++) {
        uint32_t first = host_of(grid, gl_grid_rank(grid->grid, lane)) * grid->per_host;
        uint32_t near = GL_MIN(grid->per_host, workers - first);
        gl_add_wire_bytes(&sum, (gl_wire_bytes){near - 1, workers - near}, from_each);
    }
    return sum;
}
