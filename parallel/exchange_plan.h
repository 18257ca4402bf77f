/* exchange_plan.h: how rows reach the experts of a stage, and the traffic that results. These are
 * pure functions, which model/blocks/exchange.c follows and the simulator charges.
 *
 * In a hop, a worker sends one record, a row with its choices, to each peer that needs the row, and
 * gets back one partial sum for each record. A path is one direct hop, or two: to the same-numbered
 * worker of each other host, which relays the row within that host and adds up the answers.
 * Each peer has a region that holds the worst routing of a pass, and a larger step takes several
 * passes. Workers are numbered from 0 within their stage. */
#ifndef GL_PARALLEL_EXCHANGE_PLAN_H
#define GL_PARALLEL_EXCHANGE_PLAN_H
#include "parallel/transport/links.h"

typedef struct {
    uint32_t workers;
    const uint32_t *hosts; /* as in gl_stage_plan; may be NULL */
    uint32_t rows;         /* the most that one worker routes in a step */
    uint32_t width, top_k, experts, identity_experts;
    gl_dtype act;
    bool deterministic; /* true on a CPU */
    gl_store_reach store_reach;
    uint32_t most_pass_rows; /* 0 leaves them to the memory that a path may take */
} gl_exchange_shape;

typedef enum { GL_HOP_DIRECT, GL_HOP_BETWEEN_HOSTS, GL_HOP_WITHIN_HOST } gl_hop_kind;

typedef enum {
    GL_COUNTED_ON_HOST,   /* counts go first, and the host waits for them */
    GL_COUNTED_ON_DEVICE, /* kernels store the records and counts into their peers */
    GL_FIXED_SIZES,       /* there is room for every row in each message, used or not */
} gl_hop_way;

typedef struct {
    gl_hop_kind kind;
    gl_hop_way way;
    uint32_t regions;      /* the most that any worker needs */
    uint32_t most_senders; /* whose rows may share a region */
} gl_hop_plan;

typedef struct {
    gl_exchange_shape shape;
    uint32_t hop_count; /* 0 for a single worker */
    gl_hop_plan hops[2];
    uint32_t pass_rows;                 /* of each worker */
    size_t record_bytes, partial_bytes; /* of one record */
    /* Hosts are numbered from 0. `members` has the workers host by host, from `host_starts` on. */
    uint32_t host_count;
    uint16_t host_of[GL_MAX_STAGE_WORKERS], place_in_host[GL_MAX_STAGE_WORKERS];
    uint16_t members[GL_MAX_STAGE_WORKERS], host_starts[GL_MAX_STAGE_WORKERS + 1];
} gl_exchange_plan;

/* A padded step may be a graph, so its plan never has the host wait for counts. */
gl_exchange_plan gl_plan_exchange(gl_exchange_shape shape, bool padded);

/* Returns where a hop takes a row from `worker` on its way to `holder`, or -1 if that is another
 * worker's task. A worker is its own peer too, though nothing then travels. */
int32_t gl_next_worker(const gl_exchange_plan *, gl_hop_kind, uint32_t worker, uint32_t holder);

static inline bool gl_hop_joins(const gl_exchange_plan *plan, gl_hop_kind kind, uint32_t sender,
                                uint32_t receiver) {
    return gl_next_worker(plan, kind, sender, receiver) == (int32_t)receiver;
}

/* Given each worker's rows in a step, fills in how many rows each has to send in one hop of one
 * pass, whatever the routing. */
void gl_hop_rows(const gl_exchange_plan *, gl_hop_kind, const uint32_t *step_rows, uint32_t pass,
                 uint32_t *hop_rows);
uint32_t gl_exchange_passes(const gl_exchange_plan *, const uint32_t *step_rows);

/* These are the bytes that one worker sends in one hop of one layer, over all passes, to the other
 * workers of its host and to other hosts. They include choices and counts. */
typedef struct {
    double out_within, out_between, back_within, back_between;
} gl_hop_traffic;

/* Fills in one hop's expected traffic for each worker, if routing is uniform and experts are spread
 * evenly. `step_rows` has the rows that each routes, and `live_rows` those that are not padding. */
void gl_expect_hop_traffic(const gl_exchange_plan *, uint32_t hop, const uint32_t *step_rows,
                           const uint32_t *live_rows, gl_hop_traffic *traffic);

#endif
