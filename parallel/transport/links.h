/* links.h: moves device memory between workers while they compute, through NCCL on GPUs and MPI on
 * CPUs.
 *
 * A step uses three channels, in this order. GL_FROM_STAGE brings its activations from the stage
 * before. GL_AMONG_LANES carries the expert exchange: rows go out to the workers that hold their
 * experts, and sums come back (model/blocks/exchange.c). GL_TO_STAGE takes the activations to the
 * stage after. Each exchange is a `start` and a later `join`, so that the caller can queue other
 * work between them. Neither reports a failure: the first one is kept for `finish`, so that a
 * forward pass needs no error handling. Both ends of a transfer know its size, and either both
 * record it in a graph or neither does.
 *
 * No order of calls can deadlock if, in each step, a worker receives from the stage before, then
 * makes the same exchanges and gathers as its peers and in their order, then sends to the stage
 * after: every wait is for an earlier step, an earlier stage, or the same exchange. On a GPU any
 * call may wait for the transfers that have been started, so start none while a peer still needs
 * another thread of this worker to use the device for that step. A gather may wait until they have
 * begun to move, so queue it before any that it is to overlap. */
#ifndef GL_PARALLEL_TRANSPORT_LINKS_H
#define GL_PARALLEL_TRANSPORT_LINKS_H
#include "kernels/device.h"
#include "parallel/grid.h"

enum { GL_MAX_LANES = 256 };

typedef enum { GL_FROM_STAGE, GL_AMONG_LANES, GL_TO_STAGE, GL_CHANNEL_COUNT } gl_channel;

/* Transfers between two workers match in the order given, and have equal sizes. */
typedef struct {
    uint32_t peer; /* a worker's rank, never one's own */
    bool send;
    void *data;
    size_t bytes; /* 0 is skipped */
} gl_transfer;

/* Each of a lane's workers has some columns of the same rows, and all are to get the whole rows.
 * Worker t has the bytes [starts[t], starts[t + 1]) of each row, which may be none. */
typedef struct {
    void *whole;     /* [rows, starts[tp_size]] */
    const void *own; /* apart from `whole`, or else in its very place there */
    size_t own_stride;
    uint32_t rows;
    size_t starts[GL_MAX_TP_SIZE + 1];
} gl_all_gather;

/* Each of a lane's workers has a partial sum of the same rows, and all are to get the total. The
 * partials are added in f32 and in the workers' order, so all get the same bits. */
typedef struct {
    float *out;           /* [rows, width] */
    const void *partials; /* act [rows, width], apart from `out` */
    uint32_t rows, width;
    bool adds; /* to what `out` holds, which must be the same on all the workers */
} gl_all_reduce;

/* Returns whether each worker gets all the partials, in one exchange. Otherwise it gets and adds up
 * a slice of them, and an all-gather of the totals follows, which is for when bytes matter most. */
static inline bool gl_reduces_at_once(uint32_t rows, uint32_t workers, gl_dtype act) {
    return rows <= 16 || (workers - 1) * gl_dtype_size(act) < sizeof(float);
}

/* This says which of the stage's workers a kernel may store into. All of them have the same. */
typedef enum { GL_STORES_NOWHERE, GL_STORES_IN_HOST, GL_STORES_IN_STAGE } gl_store_reach;

/* A leg joins a region here to one of a peer, who lists the same leg the other way round. */
typedef struct {
    uint32_t peer; /* a worker's rank, never one's own */
    bool send;
    uint32_t region, peer_region; /* below 65,536 */
} gl_leg;

/* A leg that sends carries the first counts[region] records of its region, which may be none. One
 * that receives has its records, and their number in counts[region], once the channel is joined.
 * Records may be stored as soon as the sender starts, so the caller must know by then that the peer
 * has done with the region, and has joined all but the last of this worker's earlier sends. */
typedef struct {
    void *regions;                     /* in the window, at the same offset on every worker */
    size_t region_bytes, record_bytes; /* multiples of 16 are the fastest */
    uint32_t *counts;                  /* on the device; no peer touches them */
    uint32_t most_records;             /* of any leg; it only sizes launches */
    const gl_leg *legs;                /* on the host; at most one each way for a peer */
    size_t leg_count;
} gl_all_to_all;

typedef struct gl_links gl_links;
struct gl_links {
    gl_store_reach store_reach;
    char choice[640]; /* a line for the log, on one of the workers that have chosen how to exchange
                       */

    /* Starts the transfers together, after what `stream` has got so far. A channel carries one
     * exchange at a time. Only GL_AMONG_LANES may be recorded in a graph. */
    void (*start)(gl_links *, gl_channel, gl_stream stream, const gl_transfer *, size_t count);
    /* Allocates the window, which is the memory that peers may store into. The stage's workers call
     * it together, at most once and with one size, and only if stores reach some of them. */
    gl_status (*allocate_window)(gl_links *, size_t bytes, void **out, gl_error *);
    /* Does what `start` does on GL_AMONG_LANES, with counts that only the device knows. Its peers
     * must be within `store_reach`. Join it on the same stream. */
    void (*start_all_to_all)(gl_links *, gl_stream stream, const gl_all_to_all *);
    /* What `stream` gets from now on runs after the channel's exchange, if one is open. */
    void (*join)(gl_links *, gl_channel, gl_stream stream);
    /* Queues an all-gather of any size on MAIN or EXPERTS, in a graph too. A lane's workers, of
     * which there are several, make the same calls in the same order. */
    void (*all_gather)(gl_links *, gl_stream stream, const gl_all_gather *);
    /* Queues an all-reduce on MAIN, in the same way. Only GPUs have it. */
    void (*all_reduce)(gl_links *, const gl_all_reduce *);
    /* Returns how long both kinds have taken, up to the last `finish`. */
    double (*gather_seconds)(gl_links *);
    /* Blocks until `stream` is idle. Reports the first failure of the links or the device; after a
     * failure or a time-out the links are aborted, and the message names the peers awaited. */
    gl_status (*finish)(gl_links *, gl_stream stream, gl_error *);
    /* Waits for no peer. Call before closing the device. */
    void (*close)(gl_links *);
};

/* These are the workers `first + i * stride`, for each i below `count`. */
typedef struct {
    uint32_t first, stride, count;
} gl_ranks;

typedef struct {
    gl_device *device;
    uint32_t rank;
    gl_grid grid;
    bool experts;           /* without which GL_AMONG_LANES is never used */
    const uint32_t *hosts;  /* by rank: the first worker of that worker's host */
    double timeout_seconds; /* for connecting, and from then on for any wait on the device */
    /* `all` has an entry of `bytes` for each of the workers, who call this together. It gives each
     * the others' own entries. It is used only while the links are being opened. */
    gl_status (*share)(void *context, gl_ranks workers, void *all, size_t bytes, gl_error *);
    void *context;
} gl_links_options;

typedef gl_status gl_open_links_fn(const gl_links_options *, gl_links **, gl_error *);

/* This lives in the CUDA module. All workers call it together; a single worker needs no NCCL. */
gl_open_links_fn gl_nccl_links_open;

#endif
